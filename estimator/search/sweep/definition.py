"""A config with a `sweep` block, checked as a whole before any trial starts, and the default search over it."""

import copy
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from estimator.config import Config, checks, document
from estimator.config.document import Node
from estimator.errors import suggest
from estimator.estimator import Estimator
from estimator.experiment import Experiment
from estimator.inference.evaluation import metric_names
from estimator.redaction import redact_data
from estimator.run import Setup
from estimator.run_config import RunConfig
from estimator.search.sweep import setups
from estimator.search.sweep.record import Trial
from estimator.search.sweep.setups import validator_of
from estimator.search.sweep.space import RANGE_KEYS, Space, Values, to_data
from estimator.storage import PathArg
from estimator.training import directions
from monitors import EarlyStopping, ValidationMonitor
from monitors.session import LOGGED
from monitors.validation import validators

MAX_GRID = 100_000


@dataclasses.dataclass
class _SweepSection:
    parameters: Any = None  # This, `sampler` and `pruner` are checked elsewhere, from their nodes.
    sampler: Any = None
    pruner: Any = None
    trials: PositiveInt | None = None
    parallel: PositiveInt = 1
    metric: str | None = None
    minimize: bool | None = None


class Definition:
    """What a sweep is to try, and how its trials are compared.

    `sampler` and `pruner` are unchecked YAML nodes, since checking them needs Optuna. `sampler` is None for a grid.
    """

    def __init__(self, path: PathArg, overrides: Sequence[str] = ()) -> None:
        self._root = document.read(path)
        changes = [document.read_override(assignment) for assignment in overrides]
        for change in changes:
            document.assign(self._root, _regroup(change.keys), change)
        if "sweep" not in self._root.entries:
            raise self._root.error("This command needs the section 'sweep', with `parameters`.")
        self.node = self._root.entries.pop("sweep")
        self.settings = self._take_own_settings()
        self._given = given = {key: node for key, node in self.node.entries.items() if not node.is_null}
        unread = {key: self.node.child(key, "") for key in ("parameters", "sampler", "pruner")}
        block = checks.check(dataclasses.replace(self.node, value=given | unread), _SweepSection).build()
        if "parameters" not in given:
            raise self.node.error("The key 'parameters' is missing.")

        self.space = Space(given["parameters"])
        for change in changes:
            if self.space.covers(change.keys):
                raise change.error("The sweep sets this key. To change its values, override it in sweep.parameters.")
        self.trials: int | None = block.trials
        self.parallel: int = block.parallel
        self.sampler = given["sampler"] if "sampler" in given and given["sampler"].value != "grid" else None
        self.pruner = given.get("pruner")
        self._check_size()

        self._wanted_metric: str | None = block.metric
        experiment = self._dry_run()
        self.folder: Path = experiment.estimator.model_dir / "sweep"
        self.has_only_datasets = setups.has_only_datasets(experiment)
        self.inputs: dict[str, Setup] = {}  # Those that `setup` has read, by the values that bear on them.
        self.metric, self.minimize = self._goal(experiment, block)

    def tree(self, values: Values, model_dir: Path | None = None) -> Node:
        """Returns the config of a trial."""
        root = copy.deepcopy(self._root)
        for key in sorted(values, key=len):  # A block comes before the keys in it.
            node = copy.deepcopy(self.space.parameters[key].node_of(values[key]))
            document.assign(root, tuple(key.split(".")), node)
        if model_dir:
            root.entries["model_dir"] = root.child("model_dir", str(model_dir))
        return root

    def setup(self, trial: Trial, saved: Setup | None) -> Setup | None:
        """Returns a trial's setup as it is today, or None if its values do not work and so fail only that trial."""
        key = repr(sorted(each for each in trial.values.items() if _bears_on_inputs(each[0])))
        try:
            config = Config(self.tree(trial.values, self.folder / trial.name))
            if key not in self.inputs:
                self.inputs[key] = setups.of_inputs(config.experiment())
            return setups.with_model(self.inputs[key], config.estimator(), saved or Setup(0))
        except Exception:
            if trial.has_ended and trial.values in self.space:
                raise
            return None

    def constants(self) -> dict[str, Any]:
        """Returns the sweep's goal, and the keys of the config that all its trials share, by dotted key."""
        goal = {"sweep.parameters": sorted(self.space.parameters), "sweep.metric": self.metric}
        return goal | {"sweep.minimize": self.minimize} | redact_data("", dict(self._leaves(self._root, ())))

    def _take_own_settings(self) -> RunConfig:
        """They are for the sweep as a whole. With a trial's `on_change`, `train` could replace one that is ranked."""
        section = self._root.entries.get("run_config")
        if not (section and isinstance(section.value, dict)):
            return RunConfig()
        keys: tuple[str, ...] = ("on_change", "time_limit_secs")
        own = {key: section.value.pop(key) for key in keys if key in section.value}
        if own and not section.value:
            del self._root.entries["run_config"]
        return checks.check(dataclasses.replace(section, value=own), RunConfig).build()

    def _leaves(self, node: Node, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if self.space.covers(keys) or keys[:1] in (("model_dir",), ("export",)):
            return
        if isinstance(node.value, str):
            if keys[0] != "run_config" or keys[-1] == "tf_random_seed":
                yield ".".join(keys), to_data(node, os.path.basename)
            return
        for key, item in node.value.items() if isinstance(node.value, dict) else enumerate(node.value):
            yield from self._leaves(item, (*keys, str(key)))

    def _check_size(self) -> None:
        if self.sampler:
            if self.trials is None:
                raise self.node.error("The key 'trials' is missing. A sampler needs to be told how many to run.")
            return
        hint = "or choose a sampler such as TPESampler"
        for parameter in self.space.parameters.values():
            if parameter.size == float("inf"):
                raise parameter.node.error(f"A grid cannot try every number. Give a step, list the values, {hint}.")
        if self.space.size > MAX_GRID:
            raise self._given["parameters"].error(f"This grid has {self.space.size:,} points. Thin it out, {hint}.")

    def _dry_run(self) -> Experiment:
        """Builds the objects of a trial for each listed value and each end of a range. Returns the first trial's."""
        first = {key: parameter.examples()[0] for key, parameter in self.space.parameters.items()}
        experiment = self._checked(self.tree(first))
        for key, parameter in self.space.parameters.items():
            for value in parameter.examples()[1:]:
                tree = self.tree(first | {key: value})
                if _bears_on_inputs(key):
                    self._checked(tree)
                    continue
                model = Config(tree).estimator()  # The inputs are unchanged, so do not read them again.
                if type(model) is not type(experiment.estimator):
                    self._check_metrics(tree, experiment, model)
        return experiment

    def _checked(self, tree: Node) -> Experiment:
        experiment = Config(tree).experiment()
        validator = validator_of(experiment)
        steps = experiment.train_steps
        if experiment.estimator.config.num_worker_replicas > 1:
            raise self.node.error("A sweep runs on one machine, with one process for each trial. Unset TF_CONFIG.")
        if experiment.estimator.validates_itself:
            if self.pruner:
                raise self.pruner.error("An Ensemble has a score only at its end, so it cannot be pruned. Remove this.")
        elif validator is None and experiment.eval_input_fn is None:
            raise self.node.error("Trials need a score. Add a ValidationMonitor without a name, or eval.input.")
        if validator is None and self.pruner:
            raise self.pruner.error("A pruner judges a trial by its validations. Add a ValidationMonitor.")
        if validator and not validator.every_n_epochs and steps is not None and steps < validator.every_n_steps:
            raise self.node.error(
                f"A trial of {steps} steps would get no score, as the first validation is at step "
                f"{validator.every_n_steps}. Lower the ValidationMonitor's every_n_steps."
            )
        self._check_metrics(tree, experiment, experiment.estimator)
        return experiment

    def _check_metrics(self, tree: Node, experiment: Experiment, model: Estimator) -> None:
        """Refuses a name that the sweep or a monitor would look for in vain in `model`'s evaluations."""
        if model.validates_itself:  # Its metrics are those of its trained members, so only a trial can tell.
            return
        watched = [each for each in self._watched_metrics(tree, experiment) if _needs_model(each[1])]
        if watched:
            assert experiment.train_input_fn is not None
            model.prepare(experiment.train_input_fn)  # A classifier's metrics depend on the classes that it finds.
        for where, metric, extra_metrics in watched:
            if (names := metric_names(model, extra_metrics)) is not None and metric not in names:
                raise where.error(f"The evaluation has no metric {metric!r}. {suggest(metric, names)}")

    def _watched_metrics(self, tree: Node, experiment: Experiment) -> Iterator[tuple[Node, str, Any]]:
        """Yields each name with its place in the config, and the `metrics` of the evaluation that should give it."""
        monitors = experiment.train_monitors
        validator = validator_of(experiment)
        if self._wanted_metric:
            extra_metrics = validator.metrics if validator else experiment.eval_metrics
            yield self._given["metric"], self._wanted_metric, extra_metrics
        by_name = validators(monitors)
        listed = tree.entries["monitors"].value if "monitors" in tree.entries else None
        for node, monitor in zip(listed if isinstance(listed, list) else [], monitors, strict=False):  # Ours follow.
            keys = node.value if isinstance(node.value, dict) else {}
            if isinstance(monitor, ValidationMonitor):
                yield keys.get("early_stopping_metric", node), monitor.early_stopping_metric, monitor.metrics
            elif isinstance(monitor, EarlyStopping) and monitor.name in by_name:
                yield keys.get("metric", node), monitor.metric, by_name[monitor.name].metrics

    def _goal(self, experiment: Experiment, block: _SweepSection) -> tuple[str, bool]:
        validator = validator_of(experiment)
        model = experiment.estimator
        directions.fill_in(experiment.train_monitors, model, Setup(0))
        metric = block.metric or (validator.early_stopping_metric if validator else "loss")
        minimize = directions.direction_of(metric, model, validator.metrics if validator else experiment.eval_metrics)
        if validator and validator.early_stopping_metric_minimize is None:
            raise self.node.error(
                f"Is less {validator.early_stopping_metric} better? Give the ValidationMonitor "
                "early_stopping_metric_minimize: true or false."
            )
        if validator and validator.early_stopping_metric == metric:
            minimize = validator.early_stopping_metric_minimize
        if block.minimize is not None:
            return metric, block.minimize
        if minimize is None:
            raise self._given["metric"].error(f"Is less {metric} better? Add minimize: true or minimize: false.")
        return metric, minimize


class Search:
    """Grid search without pruning, which needs no Optuna. It is also the interface that `study.Study` implements."""

    def __init__(self, definition: Definition) -> None:
        self._grid = definition.space.grid()

    def replay(self, trials: Sequence[Trial]) -> None:
        """Replays the trials of earlier runs. Call it before the other methods."""

    def propose(self, trials: Sequence[Trial]) -> Values | None:
        """Returns the values of the next trial, which none of `trials` has, or None if there are none left."""
        taken = [trial.values for trial in trials]
        return next((values for values in self._grid if values not in taken), None)

    def should_prune(self, trial: Trial, curve: list[list[Any]]) -> bool:
        return False

    def tell(self, trial: Trial) -> None:
        """Records a trial's result."""


def _bears_on_inputs(key: str) -> bool:
    return key.partition(".")[0] not in ("estimator", "run_config")


def _regroup(keys: tuple[str, ...]) -> tuple[str, ...]:
    """Treats a parameter's dotted key as one key, as in the override `sweep.parameters.estimator.dropout.high=0.3`."""
    if keys[:2] != ("sweep", "parameters") or len(keys) < 4:
        return keys
    end = len(keys) - (keys[-1] in RANGE_KEYS)
    return (*keys[:2], ".".join(keys[2:end]), *keys[end:])


def _needs_model(metric: str) -> bool:
    """Tells whether a prepared model can say if it has this metric. All have a loss, and what it logs shows later."""
    return metric != "loss" and not metric.startswith(LOGGED)
