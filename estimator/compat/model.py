"""tf.estimator.Estimator: TensorFlow's signatures, over the back end's ModelFnEstimator."""

import copy
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import monitors
from estimator.backends.tensorflow import checkpoints, inference, tf
from estimator.backends.tensorflow.model import ModelFnEstimator
from estimator.backends.tensorflow.sessions import Weights
from estimator.backends.tensorflow.spec import ModeKeys, call_with_known
from estimator.backends.tensorflow.variables import TEXT, decoded
from estimator.compat import export, stored
from estimator.compat.config import RunConfig, whole
from estimator.compat.towers import CannedModel
from estimator.compat.unsupported import refuse
from estimator.errors import ConfigError, NotFittedError, check_optional_counts, unknown_variable


class WarmStartSettings(NamedTuple):
    """The arguments of `tf.train.warm_start`."""

    ckpt_to_initialize_from: Any
    vars_to_warm_start: Any = ".*"
    var_name_to_vocab_info: Any = None
    var_name_to_prev_var_name: Any = None


class NanLossDuringTrainingError(monitors.NanLossDuringTrainingError, tf.train.NanLossDuringTrainingError):
    """Is caught under TensorFlow's names and under ours, whichever noticed the NaN."""


class Estimator:
    """Trains, evaluates and exports the graphs that `model_fn(features, labels, mode, params, config)` builds."""

    _version = 1
    _metric_fns: Sequence[Callable[..., Any]] = ()  # From `add_metrics`.

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: Any = None,
        config: RunConfig | None = None,
        params: Any = None,
        warm_start_from: Any = None,
    ) -> None:
        if not callable(model_fn):
            raise ConfigError(f"model_fn must be a function, not {model_fn!r}.")
        config = config or RunConfig()
        if not isinstance(config, RunConfig):
            raise ConfigError(f"config must be a tf.estimator.RunConfig, not {config!r:.80}.")
        kind = stored.CannedEstimator if isinstance(model_fn, CannedModel) else ModelFnEstimator
        engine = kind(model_fn, _text(model_dir), config.ours, copy.copy(params))
        engine.run_config = config.replace(model_dir=str(_text(model_dir) or config.model_dir or engine.model_dir))
        engine.session_config = config.session_config
        engine.version = self._version
        if warm_start_from is not None:
            given = warm_start_from if isinstance(warm_start_from, WarmStartSettings) else (warm_start_from,)
            engine.warm_start = functools.partial(_warm_start, *given)
        self._engine = engine

    @property
    def model_dir(self) -> str:
        return self.config.model_dir

    @property
    def config(self) -> RunConfig:
        return self._engine.run_config

    @property
    def params(self) -> Any:
        return copy.copy(self._engine.params)

    @property
    def model_fn(self) -> Callable[..., Any]:
        """The user's, as a function of features, labels, mode and config."""

        def model_fn(features: Any, labels: Any, mode: str, config: Any) -> Any:
            given = {"features": features, "labels": labels, "mode": mode, "config": config}
            return call_with_known(self._engine.model_fn, **given, params=self.params)

        return model_fn

    def train(
        self,
        input_fn: Any,
        hooks: Sequence[Any] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Sequence[Any] | None = None,
    ) -> "Estimator":
        """`hooks` may include our monitors."""
        steps = whole(steps)
        max_steps = whole(max_steps)
        if steps is not None and max_steps is not None:
            raise ConfigError(f"Got both steps={steps} and max_steps={max_steps}. Give only one of them.")
        check_optional_counts(1, steps=steps, max_steps=max_steps)
        engine = self._engine
        engine.config = engine.config.replace(on_change=self._on_change(max_steps))
        given = [*(hooks or ()), *([_LossLog(every)] if (every := self.config.log_step_count_steps) else [])]
        try:
            engine.train(input_fn, given, steps, max_steps, list(saving_listeners or ()))
        except (monitors.NanLossDuringTrainingError, tf.train.NanLossDuringTrainingError) as error:
            either = NanLossDuringTrainingError()
            either.__dict__.update(error.__dict__)
            raise either.with_traceback(error.__traceback__) from None
        return self

    def evaluate(
        self,
        input_fn: Any,
        steps: int | None = None,
        hooks: Sequence[Any] | None = None,
        checkpoint_path: Any = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        check_optional_counts(1, steps=whole(steps))
        results = self._engine.evaluate(
            input_fn=input_fn,
            steps=whole(steps),
            hooks=hooks or (),
            checkpoint_path=_text(checkpoint_path),
            name=name,
            metric_fns=self._metric_fns,
        )
        shown = ", ".join(f"{key} = {value!s}" for key, value in sorted(results.items()))
        tf.logging.info("Saving dict for global step %d: %s", results["global_step"], shown)
        return {key: results[key] for key in sorted(results, key=lambda key: (key == "global_step", key))}

    def predict(
        self,
        input_fn: Any,
        predict_keys: Sequence[str] | None = None,
        hooks: Sequence[Any] | None = None,
        checkpoint_path: Any = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Any]:
        for batch in self._engine.predict_batches(input_fn, predict_keys, hooks or (), _text(checkpoint_path)):
            yield from inference.examples_of(batch) if yield_single_examples else [batch]

    def export_saved_model(
        self,
        export_dir_base: Any,
        serving_input_receiver_fn: Any,
        assets_extra: Any = None,
        as_text: bool = False,
        checkpoint_path: Any = None,
        experimental_mode: str = ModeKeys.PREDICT,
    ) -> bytes:
        """Returns the SavedModel's folder, which is the newest one if that holds the same already."""
        if experimental_mode != ModeKeys.PREDICT:
            refuse(f"experimental_mode={experimental_mode!r}", "Export for prediction, and train from the model_dir")
        recipe = export.Recipe(serving_input_receiver_fn, assets_extra, as_text)
        return recipe.export(self._engine, export_dir_base, _text(checkpoint_path))

    def export_savedmodel(
        self,
        export_dir_base: Any,
        serving_input_receiver_fn: Any,
        assets_extra: Any = None,
        as_text: bool = False,
        checkpoint_path: Any = None,
        strip_default_attrs: bool = False,
    ) -> bytes:
        recipe = export.Recipe(serving_input_receiver_fn, assets_extra, as_text, strip_default_attrs)
        return recipe.export(self._engine, export_dir_base, _text(checkpoint_path))

    def eval_dir(self, name: str | None = None) -> str:
        return os.path.join(self.model_dir, f"eval_{name}" if name else "eval")

    def latest_checkpoint(self) -> str | None:
        """Returns its prefix in TensorFlow's format. In an object store, it returns our own checkpoint's folder."""
        run = self._engine.stored_run
        copied = checkpoints.prefix_for(run.path, run.saved_step())
        if run.saved_step():
            return str(copied if copied.with_name(f"{copied.name}.index").exists() else run.latest())
        return next(map(str, reversed(checkpoints.trained_by_tensorflow(run.path))), None)

    def get_variable_names(self) -> list[str]:
        return sorted({name.removesuffix(TEXT) for name in self._weights().names})

    def get_variable_value(self, name: str) -> Any:
        weights = self._weights()
        plain = name.removesuffix(":0")
        stored = next((each for each in (plain, plain + TEXT) if each in weights.names), None)
        if stored is None:
            raise unknown_variable(name, self.get_variable_names(), self.model_dir)
        return np.array(decoded(stored, weights.read(stored)))[()]

    def _weights(self) -> Weights:
        if weights := self._engine.find_weights():
            return weights
        raise NotFittedError(f"There is no checkpoint in {self.model_dir}. Train the model first, or check model_dir.")

    def _on_change(self, max_steps: int | None) -> str:
        """As in TensorFlow, a script may go on with other settings. But no edit gets a finished run's result."""
        is_finished = not self._engine.previous_outcome() and self._engine.stored_run.saved_step() == max_steps
        return self.config.on_change or ("refuse" if is_finished else "continue")


class _LossLog(tf.train.SessionRunHook):
    """What `log_step_count_steps` prints."""

    def __init__(self, every_n_steps: int) -> None:
        self._runs = itertools.cycle(range(every_n_steps))

    def before_run(self, run_context: Any) -> Any:
        return None if next(self._runs) else tf.train.SessionRunArgs(run_context.original_args.fetches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if results := run_values.results:
            tf.logging.info("loss = %s, step = %d", results["loss"], results["global_step"])


def _warm_start(path: Any, *options: Any) -> None:
    """The source may also be a SavedModel."""
    of_export = os.path.join(_text(path), "variables", "variables")
    source = of_export if tf.train.checkpoint_exists(of_export) else stored.for_warm_start(_text(path))
    tf.train.warm_start(source, *options)


def _text(path: Any) -> Any:
    return os.fsdecode(path) if isinstance(path, bytes | os.PathLike) else path
