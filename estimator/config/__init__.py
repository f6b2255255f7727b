"""A config file: its sections, and the Experiment that they describe."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from pydantic import NonNegativeInt, PositiveInt

from estimator import storage
from estimator.config import annotations, checks, column_types, document, names, plan, read_options, resolved
from estimator.config.plan import Block
from estimator.data import Dataset, InputFn
from estimator.estimator import Estimator
from estimator.experiment import Experiment
from estimator.metrics import Metric, TorchMetric, resolve
from estimator.metrics.base import PerExample
from estimator.redaction import redact_data
from estimator.run.folder import CONFIG_HEADER, Run
from estimator.run_config import RunConfig
from estimator.storage import PathArg
from monitors import BaseMonitor, ProgressBar, ValidationMonitor


@dataclasses.dataclass
class _Train:
    input_fn: InputFn | None
    max_steps: NonNegativeInt | None = None
    skip_steps: list[PositiveInt] | None = None


@dataclasses.dataclass
class _Eval:
    input_fn: InputFn | None = None
    steps: PositiveInt | None = None
    metrics: Sequence[str] | Mapping[str, Metric | TorchMetric | str | PerExample] | None = None


@dataclasses.dataclass
class _Export:
    export_dir: Path | None = None
    exports_to_keep: PositiveInt | None = None


@dataclasses.dataclass(kw_only=True)
class _File:
    model_dir: Path
    run_config: RunConfig | None = None
    estimator: Estimator
    train: _Train | None = None
    eval: _Eval | None = None
    monitors: list[BaseMonitor] | None = None
    export: _Export | None = None
    sweep: None = None  # `estimator sweep` reads it.


def load_experiment(path: PathArg, overrides: Sequence[str] = ()) -> Experiment:
    """Returns the Experiment that a YAML file describes. Each override is a "dotted.key=value"."""
    return Config(path, overrides).experiment()


def model_dir_of(path: PathArg) -> Any:
    """Returns a config's model_dir. It reads no other key, so none of the config's code runs."""
    root = document.read(path)
    node = root.entries.get("model_dir")
    if node is None or not isinstance(node.value, str):
        raise root.error("The key 'model_dir' must give the run's folder.")
    return plan.build(checks.check(node, Path))


class Config:
    """A YAML file with its `dotted.key=value` overrides. All keys are checked at once; objects are built on demand."""

    def __init__(self, path: PathArg | document.Node, overrides: Sequence[str] = ()) -> None:
        root = path if isinstance(path, document.Node) else document.read(path)
        for assignment in overrides:
            document.override(root, assignment)
        root.entries.pop("sweep", None)
        self._file: Block = checks.check(root, _File)
        self._sections = {name: section for name, section in self._file.arguments.items() if section is not None}
        self.model_dir = plan.build(self._sections["model_dir"])

    def to_yaml(self, folder: PathArg | None = None, header: str = CONFIG_HEADER) -> str:
        """Returns the resolved config, with paths relative to the folder where it is kept, by default model_dir."""
        place = storage.resolve(folder or self.model_dir).resolve()
        plain = plan.to_plain(self._file, Run(place).original_path())  # See `document.read`.
        plain["model_dir"] = plan.to_plain(self._sections["model_dir"], place)
        return header + yaml.dump(redact_data("", plain), Dumper=resolved.Dumper, sort_keys=False, allow_unicode=True)

    def estimator(self) -> Estimator:
        block = self._sections["estimator"]
        config = self._sections["run_config"].build() if "run_config" in self._sections else RunConfig()
        parameters, takes_kwargs = annotations.parameters(block.factory)
        if "config" not in parameters and not takes_kwargs:
            raise block.node.error(
                f"{block.name.node.value} must take the argument `config`, or **kwargs, and pass it on to Estimator: "
                "that is how it gets model_dir and run_config."
            )
        model = block.build(config=config.replace(model_dir=self.model_dir))
        model.config_read_options = read_options.of(self.inputs())
        return model

    def experiment(self, *, training: bool = True) -> Experiment:
        """Builds the experiment. Without `training`, only the `eval` section's files have to exist."""
        if (needed := "train" if training else "eval") not in self._sections:
            raise self._file.node.error(f"This command needs the section {needed!r}, with an `input`.")
        train = self._sections["train"].build() if training else _Train(None)
        model = self.estimator()
        evaluation = _Eval()
        if training:
            model.resolved_yaml = self.to_yaml()
            if self._input("train").factory in names.INPUTS.values():
                train.input_fn = cast(Dataset, train.input_fn).with_spec(reader="config")
            trained = column_types.types_in_input(self._input("train"), train.input_fn)
        else:
            trained = column_types.types_in_checkpoint(model)
        if "eval" in self._sections:
            section = self._sections["eval"]
            if batches := section.arguments.get("input_fn"):
                evaluation = section.build(input_fn=column_types.build_with_types(batches, trained))
                _refuse_endless(batches, evaluation.steps, "eval.steps")
            elif training and model.validates_itself and section.arguments.keys() == {"metrics"}:
                evaluation = section.build()
            else:
                raise section.node.error(
                    "The key 'input' is missing. Only an Ensemble's training takes just `metrics`."
                )
            with section.locating_errors():
                resolve(evaluation.metrics)  # A wrong name fails now, and not after all the training.
        return Experiment(
            model,
            train.input_fn,
            evaluation.input_fn,
            eval_metrics=evaluation.metrics,
            train_steps=train.max_steps,
            skip_steps=train.skip_steps,
            eval_steps=evaluation.steps,
            train_monitors=self._monitors(model, evaluation, trained) if training else (),
            **self.export_options(),
        )

    def export_options(self, *, required: bool = False) -> dict[str, Any]:
        """Returns the `export` section as arguments. If there is none, they are empty unless `required`."""
        if "export" not in self._sections and not required:
            return {}
        section = self._sections["export"].build() if "export" in self._sections else _Export()
        section.export_dir = section.export_dir or Run(self.model_dir).export_dir
        return dict(vars(section))  # `dataclasses.asdict` would take a URL apart too.

    def inputs(self) -> list[Block]:
        """Returns the `eval` and `train` inputs. The first one's options are used to read files for prediction."""
        sections = [self._sections[name] for name in ("eval", "train") if name in self._sections]
        return [each.arguments["input_fn"] for each in sections if each.arguments.get("input_fn")]

    def _monitors(self, model: Estimator, evaluation: _Eval, trained: Mapping[str, Any]) -> list[BaseMonitor]:
        blocks: list[Block] = self._sections.get("monitors", [])
        built = [block.build(**self._from_eval(block, evaluation, trained)) for block in blocks]
        if not model.adds_validator:  # Or else only `fit` knows all the peers.
            for block, monitor in zip(blocks, built, strict=True):
                with block.locating_errors():
                    monitor.check_peers(built)
        if model.config.progress and not any(isinstance(monitor, ProgressBar) for monitor in built):
            built.append(ProgressBar())  # Which writes to a log too.
        return built

    def _from_eval(self, block: Block, evaluation: _Eval, trained: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what a ValidationMonitor takes from the `eval` section because it does not give its own."""
        if ValidationMonitor not in getattr(block.factory, "__mro__", ()):
            return {}
        shared: dict[str, Any] = {"metrics": evaluation.metrics}
        if (own := block.arguments.get("input_fn")) is None:
            if evaluation.input_fn is None:
                raise block.node.error("A ValidationMonitor needs data. Give it an `input`, or add eval.input.")
            shared |= {"input_fn": evaluation.input_fn, "eval_steps": evaluation.steps}
        else:
            _refuse_endless(own, block.arguments.get("eval_steps"), "eval_steps")
        with block.locating_errors():
            resolve(plan.build(block.arguments.get("metrics")))
        parameters, _ = annotations.parameters(block.factory)
        shared = {key: value for key, value in shared.items() if key in parameters and block.arguments.get(key) is None}
        return shared | ({"input_fn": column_types.build_with_types(own, trained)} if own else {})

    def _input(self, section: str) -> Block:
        return self._sections[section].arguments["input_fn"]


def _refuse_endless(batches: Block, steps: int | None, limit: str) -> None:
    if steps is None and batches.factory in names.INPUTS.values() and batches.arguments.get("num_epochs", 1) is None:
        raise batches.node.error(
            f"With num_epochs: null this input never ends, nor would its evaluation. Remove that, or set {limit}."
        )
