"""What the canned models of tf.estimator and tf.contrib.learn share: one of our models, and the calls to it."""

import functools
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import estimator
from estimator import storage
from estimator.compat import config as configs
from estimator.compat import export, hooks, ops, optimizers, variables
from estimator.compat import logging as tf_logging
from estimator.compat.columns import BARE, Towers
from estimator.compat.engine import WEIGHT, Conventions, Reduction, adapted, loss_scale
from estimator.compat.heads import Classes, Scores
from estimator.compat.inputs import Input, TrainingInput, UsedUp
from estimator.compat.tensors import as_arrays, as_text
from estimator.compat.unsupported import OWN_MODEL, missing_from, refuse, refuse_given
from estimator.errors import ConfigError, DataError, check_optional_counts, listed, unknown_variable
from estimator.inference.export import content_of
from estimator.inference.weights import StoredWeights
from estimator.model import loading
from estimator.model.protocol import live_session
from estimator.run.checkpoints import exports
from estimator.run.readers import tensorflow
from monitors.announcing import announce

EVALUATION = "evaluation"  # The key in an export's section for the results that it was chosen by.

_log = logging.getLogger(__name__)


class ModeKeys:
    TRAIN, EVAL, PREDICT, INFER = "train", "eval", "infer", "infer"


class Model:
    """A subclass passes on the arguments of its constructor, whose names differ little between the models."""

    _is_contrib = False

    def __init__(self, head: Classes | Scores, tower: str | None, given: Mapping[str, Any]) -> None:
        """`tower` is "linear" or "dnn", or None for both."""
        if tower:
            own = ("feature_columns", "optimizer", "hidden_units", "activation_fn", "dropout", "sparse_combiner")
            given = {f"{tower}_{name}" if name in own else name: value for name, value in given.items()}
        unsupported = ("batch_norm", "enable_centered_bias", "embedding_lr_multipliers")
        refuse_given(type(self).__name__, f"Leave it out, or: {OWN_MODEL}", **{k: given.get(k) for k in unsupported})
        config = given["config"] or configs.RunConfig()
        if not isinstance(config, configs.RunConfig):
            raise ConfigError(f"config must be a tf.estimator.RunConfig, not {config!r:.80}.")
        self._head, self._engineer = head, given.get("feature_engineering_fn")
        self._towers = towers = Towers(
            given.get("linear_feature_columns"),
            given.get("dnn_feature_columns"),
            given.get("linear_sparse_combiner", "sum"),
        )
        self._weight = given.get("weight_column", given.get("weight_column_name"))
        self._reduction = given.get("loss_reduction", Reduction.SUM_OVER_BATCH_SIZE)
        loss_scale(self._reduction, np.ones(1), 1)  # Which checks it.

        self._conventions = Conventions(
            Reduction.MEAN if self._is_contrib else self._reduction,
            head.units,
            head.metrics(),
            self._is_contrib,
            {name: self._optimizer(name, given, is_alone=bool(tower)) for name, each in towers.ours.items() if each},
            [
                variables.table_of(ours)
                for ours, column in zip(towers.ours["dnn"], towers.given["dnn"], strict=True)
                if column.scales_by_dimension
            ],
        )
        self._class = getattr(
            estimator, {"linear": "Linear", "dnn": "DNN", None: "DNNLinearCombined"}[tower] + head.kind
        )
        self._arguments = {
            name.removeprefix(f"{tower}_"): value for name, value in self._tower_arguments(given).items()
        } | {"weight_column_name": WEIGHT, **head.arguments}
        names = variables.variable_names(towers, len(given.get("dnn_hidden_units") or ()) if towers.ours["dnn"] else 0)
        self._names = {ours: ours for ours in names.values()} if self._is_contrib else names
        self._warm_start = variables.warm_start(given.get("warm_start_from"), self._names)
        self._engine = self._new_engine(model_dir=as_text(given["model_dir"]), config=configs.ours(config))
        self.model_dir = str(as_text(given["model_dir"]) or config.model_dir or self._engine.model_dir)
        self.config = config.replace(model_dir=self.model_dir)
        self.params: dict[str, Any] = {}

    def eval_dir(self, name: str | None = None) -> str:
        """Returns the folder of an evaluation's curves."""
        return os.path.join(self.model_dir, f"eval_{name}" if name else "eval")

    def latest_checkpoint(self) -> str | None:
        if session := live_session(self._engine):
            session.wait_for_saves()
        return latest_checkpoint(self._engine.model_dir)

    def get_variable_names(self) -> list[str]:
        """Returns TensorFlow's names, without those of the optimizer's slots."""
        return sorted(["global_step", *self._names])

    def get_variable_value(self, name: str) -> Any:
        name = name.removesuffix(":0")
        if name not in self.get_variable_names():
            raise unknown_variable(name, self.get_variable_names(), self.model_dir)
        return self._engine_at(None)[0].get_variable_value(self._names.get(name, name))[()]

    def __getattr__(self, name: str) -> Any:
        return missing_from(type(self).__name__)(name)

    def _is_training(self) -> bool:
        return live_session(self._engine) is not None

    def _optimizer(self, tower: str, given: Mapping[str, Any], *, is_alone: bool) -> optimizers.Clipped:
        chosen, is_usual = given[f"{tower}_optimizer"], is_alone or self._is_contrib
        rate = {"dnn": 0.05, "linear": 0.2}[tower] if is_usual else {"dnn": 0.001, "linear": 0.005}[tower]
        if tower == "linear" and not (self._is_contrib and is_alone and chosen):
            rate = min(rate, 1 / math.sqrt(len(self._towers.ours["linear"])))
        default = "Ftrl" if tower == "linear" else "Adagrad"
        return optimizers.resolve(chosen or default, rate, given.get("gradient_clip_norm"))

    def _tower_arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for tower, (optimizer, _) in self._conventions.optimizers.items():
            arguments |= {f"{tower}_feature_columns": self._towers.ours[tower], f"{tower}_optimizer": optimizer}
        if self._towers.ours["dnn"]:
            activation = given["dnn_activation_fn"]
            name = next((name for name, each in ops.ACTIVATIONS.items() if activation in (name, each)), None)
            if name is None:
                refuse(f"the activation {activation!r}", f"Use tf.nn.relu, tanh or sigmoid, or: {OWN_MODEL}")
            arguments |= {"dnn_activation_fn": name, **{k: given[k] for k in ("dnn_hidden_units", "dnn_dropout")}}
        return arguments

    def _new_engine(self, **where: Any) -> Any:
        engine = adapted(self._class)(**self._arguments, **where)
        engine.conventions = self._conventions
        return engine

    def _engine_at(self, checkpoint_path: Any) -> tuple[Any, Any]:
        """Returns the model that has these weights, or the latest, and the `checkpoint_path` to give it."""
        engine, path = self._engine, as_text(checkpoint_path)
        if self._is_training() and path is None:
            return engine, None
        theirs = None if estimator.list_checkpoints(engine.model_dir) else tensorflow.latest_in(engine.model_dir)
        if path is not None:
            chosen = storage.resolve(path)
            prefix = None if chosen.is_dir() and estimator.list_checkpoints(chosen) else tensorflow.find_prefix(chosen)
            if prefix is None:
                return engine, path
            engine, theirs = engine if prefix == theirs else self._new_engine(), prefix
        engine.warm_start_from = self._warm_start
        if theirs:
            if self._towers.renamed:
                refuse(
                    f"TensorFlow's checkpoints for a model that reads {self._towers.renamed[0]!r} in several forms",
                    "Give each form a feature of its own in the input_fn, or train in a new model_dir",
                )
            engine.warm_start_from = variables.every_variable(theirs, self._names.values())
            engine.step_of_new_run = int(estimator.load_variable(theirs, "global_step"))
        return engine, "latest"

    def _input(self, input_fn: Any, mode: str) -> Input:
        return Input(input_fn, {"mode": mode, "params": self.params, "config": self.config})

    def _batch(self, features: Any, labels: Any, mode: str) -> tuple[dict[str, Any], Any]:
        """Returns a batch as our model takes it."""
        features = features if isinstance(features, Mapping) else {"": features}
        if self._engineer:
            features, labels = as_arrays(self._engineer(features, labels))
        ours = self._towers.features({BARE: features[""], **features} if "" in features else features)
        if mode == ModeKeys.PREDICT:
            return ours, None
        if labels is None:
            raise DataError("The input has no labels. An input_fn to train or evaluate gives (features, labels).")
        weights = self._weights(features, len(next(iter(ours.values()))))
        scale = loss_scale(self._reduction, weights, self._head.units) if mode == ModeKeys.TRAIN else 1
        return ours | {WEIGHT: weights * scale}, self._head.labels(labels)

    def _weights(self, features: Mapping[str, Any], rows: int) -> np.ndarray:
        if self._weight is None:
            return np.ones(rows, np.float32)
        key, normalize = getattr(self._weight, "key", self._weight), getattr(self._weight, "normalizer_fn", None)
        if key not in features:
            raise DataError(f"The weight column is {key!r}, but the input has only {listed(features)}.")
        weights = np.array(features[key], np.float32)
        weights = np.ravel(normalize(weights) if normalize else weights)
        if len(weights) not in (1, rows) or not (np.isfinite(weights) & (weights >= 0)).all():
            raise DataError(f"The weight column {key!r} must hold one finite number, 0 or more, for each example.")
        return np.broadcast_to(weights, rows)

    def _train(
        self, input_fn: Any, given_hooks: Any, steps: Any, max_steps: Any, listeners: Sequence[Any] = ()
    ) -> None:
        if steps is not None and max_steps is not None:
            raise ConfigError(f"Got both steps={steps} and max_steps={max_steps}. Give only one of them.")
        steps, max_steps = (None if count is None else math.ceil(count) for count in (steps, max_steps))
        check_optional_counts(1, steps=steps, max_steps=max_steps)
        engine = self._engine_at(None)[0]
        checkpoint = engine.stored_run.read()
        step, was_killed = engine.step_of_new_run, False
        if checkpoint:
            loading.restore_state(engine, checkpoint)
            ended = engine.stored_run.outcome()
            step, was_killed = checkpoint.manifest.step, ended is None or ended.is_cut_short

        # How many batches the input must have left, or else it starts again. A rerun with max_steps never repeats it.
        wanted, last_step = int(engine.outcome is not None) if max_steps else 1 if was_killed else steps, max_steps
        if steps is not None:
            call = engine.saved_reading or {}
            is_unfinished = was_killed and call.get("steps") == steps and step < call["last_step"]
            wanted, last_step = (0, call["last_step"]) if is_unfinished else (steps, step + steps)
            if is_unfinished:
                announce(_log, f"Finishing the {steps} steps that were cut short, at step {last_step}.")

        given_hooks = list(given_hooks or ())
        if every := self.config.log_step_count_steps:
            given_hooks += [hooks.LoggingTensorHook({"loss": "loss", "step": optimizers.GLOBAL_STEP}, every)]
        monitors = [hooks.HookMonitor(h, self) if isinstance(h, hooks.SessionRunHook) else h for h in given_hooks]
        listeners = [*listeners, *(each for hook in given_hooks for each in getattr(hook, "saving_listeners", ()))]
        if listeners:
            monitors.append(hooks.Listeners(listeners, self, was_killed=was_killed))
        if step and not checkpoint:
            if last_step is not None and step >= last_step:
                announce(_log, f"Nothing to train: TensorFlow reached step {step}. To go on, raise max_steps.")
                return
            announce(_log, f"Going on from TensorFlow's weights at step {step}. The optimizer starts afresh.")
        convert = functools.partial(self._batch, mode=ModeKeys.TRAIN)
        call = {"steps": steps, "last_step": last_step}
        batches = TrainingInput(self._input(input_fn, ModeKeys.TRAIN), engine, convert, wanted, call)
        try:
            engine.fit(input_fn=batches, max_steps=last_step, monitors=monitors)
        except UsedUp:
            announce(_log, f"Nothing to train at step {step}: the input is used up. To go on, repeat it more often.")

    def _evaluation_input(self, input_fn: Any, steps: Any, given_hooks: Any = None) -> Callable[[], Iterator[Any]]:
        check_optional_counts(1, steps=(steps := None if steps is None else math.ceil(steps)))
        source = self._input(input_fn, ModeKeys.EVAL)
        if source.is_endless and not (steps or source.is_constant or given_hooks):
            raise ConfigError("The evaluation input repeats for ever. Make it a single pass, or give `steps`.")
        limit = 1 if source.is_constant and not (given_hooks and steps) else steps
        return lambda: self._batches(source, ModeKeys.EVAL, limit, given_hooks)

    def _batches(self, source: Input, mode: str, limit: int | None, given_hooks: Any) -> Iterator[Any]:
        batches = (self._batch(*batch, mode) for batch in itertools.islice(source.batches(), limit))
        context = hooks.RunContext(self, lambda: self.get_variable_value("global_step"))
        return hooks.around(batches, list(given_hooks or ()), context)

    def _evaluate(
        self, batches: Callable[[], Any], checkpoint_path: Any, name: Any, metrics: Any = None
    ) -> dict[str, Any]:
        engine, which = self._engine_at(checkpoint_path)
        found = engine.evaluate(input_fn=batches, metrics=metrics, name=name or None, checkpoint_path=which)
        keys = [key for key in (found if self._is_contrib else sorted(found)) if key not in ("examples", "global_step")]
        results = {key: np.float32(found[key]) for key in keys} | {"global_step": np.int64(found["global_step"])}
        shown = ", ".join(f"{key} = {value!s}" for key, value in sorted(results.items()))
        tf_logging.info("Saving dict for global step %d: %s", results["global_step"], shown)
        return results

    def _predict(self, input_fn: Any, given_hooks: Any, checkpoint_path: Any) -> Iterator[dict[str, Any]]:
        """Yields our predictions, a batch at a time."""
        source, (engine, which) = self._input(input_fn, ModeKeys.PREDICT), self._engine_at(checkpoint_path)
        batches = functools.partial(self._batches, source, ModeKeys.PREDICT, source.is_constant or None, given_hooks)
        return engine.predict(input_fn=batches, checkpoint_path=which, iterate_batches=True)

    def _signatures(self, receiver_fn: Any) -> dict[str, Any]:
        """Raises if there can be no export, so it also serves as a check before training."""
        if self._engineer or self._towers.normalized:
            function = (
                "feature_engineering_fn" if self._engineer else f"normalizer_fn of {self._towers.normalized[0]!r}"
            )
            refuse(
                f"exporting a model that needs the {function}, as an export cannot store a function",
                "Apply it in the input_fn and in the client, or use estimator.feature_column.numeric_column's "
                "standardize=True (docs/canned.md)",
            )
        return export.signatures_of(export.inputs_of(receiver_fn(), self._towers.keys), self._head.outputs())

    def _export(
        self, folder: Any, receiver_fn: Any, assets_extra: Any, checkpoint_path: Any, keep: Any = None, **notes: Any
    ) -> bytes:
        refuse_given("an export", "Keep those files beside the export folder", assets_extra=assets_extra or None)
        notes["signatures"] = self._signatures(receiver_fn)
        exports.check_folder(folder := as_text(folder), self._engine.model_dir)
        if not self.config.is_chief:
            return os.fsencode(folder)
        engine, which = self._engine_at(checkpoint_path)
        checkpoint = engine.load_predictor(which, stored=True).weights.checkpoint
        plain = self._class(**self._arguments, model_dir=engine.model_dir)  # `load_export` can rebuild no subclass.
        plain.load_state_dict(engine.state_dict())
        content = content_of(plain.make_predictor(StoredWeights(plain, checkpoint)))
        content.manifest.sections[exports.SECTION].update(notes)
        return str(exports.write(storage.resolve(folder), content, keep)).encode()


def latest_checkpoint(checkpoint_dir: Any) -> str | None:
    """Returns the path of a folder's latest checkpoint, ours or else TensorFlow's."""
    found = estimator.latest_checkpoint(as_text(checkpoint_dir))
    return found and str(found)  # type: ignore[return-value]
