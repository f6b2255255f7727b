"""Gradient-boosted trees, grown by LightGBM. A step is one boosting round over all the training rows."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from estimator.data import Batch, InputFn
from estimator.distribute import Distribution
from estimator.errors import ConfigError
from estimator.model.context import Context
from estimator.model.feed import Feed
from estimator.model.protocol import inherits
from estimator.model.step import Step
from estimator.run_config import RunConfig
from estimator.storage import PathArg
from estimator.tabular.layers.heads import head_for
from estimator.tabular.model import CannedModel, Classifier, Regressor
from estimator.tabular.preprocessing import checked_weights
from estimator.tabular.preprocessing.class_weights import ClassWeight
from estimator.tabular.preprocessing.features import Columns
from estimator.tabular.preprocessing.targets import Classes, Scores, Target
from estimator.tabular.trees import inputs
from estimator.tabular.trees.encoding import Encoder, check_columns
from estimator.tabular.trees.forest import Forest, ForestGraph, import_lightgbm
from estimator.tabular.trees.inputs import MATRIX, HeldOutBatches
from estimator.tabular.trees.step import BoostingStep, Settings, Table
from monitors import BaseMonitor, ProgressBar

Self = TypeVar("Self", bound="BoostedTrees")

_FIXED_METHODS = ("build", "loss", "penalty", "objective", "gradients")
_NOT_FOR_TREES = {"optimizer": None, "gradient_clip_norm": None, "accumulate_steps": 1, "warm_start_from": None}


class BoostedTrees(CannedModel):
    """The logits are a sum of trees. `forward` gets the Forest as its variables, and a matrix as `input_layer`."""

    _graph_type = ForestGraph  # type: ignore[assignment]

    def __init__(self, target: Target, given: Mapping[str, Any]) -> None:
        import_lightgbm()
        super().__init__({"trees": given["feature_columns"]}, None, target, given)
        self.feature_columns = given["feature_columns"]
        vars(self).update({field.name: given[field.name] for field in dataclasses.fields(Settings)})
        self._settings()
        check_columns(self._preprocessor.features.declared("trees"))
        schema = self._preprocessor
        schema.steps_per_validation = 10
        schema.always_scales_labels = True
        schema.replay_obstacle = "a boosting round has no batch and no gradients of variables to show"
        self._held_out: HeldOutBatches | None = None
        self._counts_epochs = self._can_end = False

    def fit(
        self: Self,
        x: Any = None,
        y: Any = None,
        input_fn: InputFn | None = None,
        *,
        steps: int | None = None,
        batch_size: int | None = None,
        monitors: Sequence[BaseMonitor] | None = None,
        max_steps: int | None = None,
        num_epochs: int | None = None,
        **options: Any,
    ) -> Self:
        """As `Estimator.fit`, but the input is read once and held in memory, and each step is an epoch over it.

        So `batch_size` and shuffling change no tree, and an input of one pass serves for any number of steps.
        """
        self._check_run()
        monitors = [monitors] if isinstance(monitors, BaseMonitor) else list(monitors or ())
        may_stop = any(not (isinstance(each, ProgressBar) or getattr(each, "_unlisted", False)) for each in monitors)
        self._counts_epochs = num_epochs is not None
        self._can_end = may_stop or (steps, max_steps) != (None, None)
        limits: dict[str, Any] = {"steps": steps, "max_steps": max_steps, "num_epochs": num_epochs}
        try:
            return super().fit(x, y, input_fn, batch_size=batch_size, monitors=monitors, **limits, **options)
        finally:
            self._held_out = None
            if isinstance(self.graph.variables, Forest):
                self.graph.variables.stop_growing()

    def build(self, features: Any, context: Context) -> Any:
        return Forest(self._encoder.width, self._head.units, self.config.tf_config.intra_op_parallelism_threads)

    def forward(self, variables: Any, features: Any, context: Context) -> dict[str, Any]:
        return self._head.predictions(variables.logits(features[MATRIX]).astype(np.float32))

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        feed = cast(Feed, dataset_fn)
        weight = self.weight_column_name
        if (epochs := inputs.epochs_of(feed)) == 1 and not self._counts_epochs:
            epochs = None
        if epochs is None and not self._can_end:
            raise ConfigError(
                f"Nothing would end the training of {type(self).__name__}. Give max_steps, the number of boosting "
                "rounds, or a ValidationMonitor with early_stopping_rounds."
            )
        features, by_batch = zip(*inputs.read_once(feed), strict=True)
        labels = np.concatenate(by_batch)
        weights = None if weight is None else np.concatenate([each[weight] for each in features])
        table = Table(
            np.concatenate([each[MATRIX] for each in features]),
            labels,
            self._preprocessor.training_weights(weights, labels),
            self._encoder.categorical,
        )
        del features
        self._held_out = HeldOutBatches(self.graph.variables, self._encode)
        return BoostingStep(table, self._head, self._settings(), epochs)

    def prepare(self, input_fn: InputFn) -> None:
        self._preprocessor.fit(input_fn)
        self._assemble()

    def transform(self, features: Any, labels: Any) -> Batch:
        if self._held_out and labels is not None and self._runner.finder.live:
            return self._held_out.encode(features, labels)
        return self._encode(features, labels)

    def _encode(self, features: Any, labels: Any) -> Batch:
        """Shares no memory with the input, whose arrays a generator may refill."""
        values = self._preprocessor.features.values(features)
        encoded = {MATRIX: self._encoder(values)}
        if labels is None:
            return encoded, None
        if (weight := self.weight_column_name) is not None:
            encoded[weight] = checked_weights(values.features, weight, values.size).copy()
        return encoded, self._preprocessor.encode_labels(labels, values.size)

    def _assemble(self) -> None:
        features = self._preprocessor.features
        vars(self).update({f"_{name}": True for name in features.options})  # Saved columns keep their settings.
        self._head = head_for(self._preprocessor.target)
        self._encoder = Encoder(features.columns("trees"), features.scaling)

    def _settings(self) -> Settings:
        return Settings(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Settings)})

    def _check_run(self) -> None:
        config = self.config
        name = type(self).__name__
        if config.num_worker_replicas > 1 or config.num_ps_replicas or (config.virtual_workers or 1) > 1:
            raise ConfigError(
                f"{name} trains in one process, and uses its cores by itself. "
                "Start it without other workers, ps tasks and virtual_workers."
            )
        if changed := [method for method in _FIXED_METHODS if not inherits(self, BoostedTrees, method)]:
            raise ConfigError(
                f"{name} overrides {changed[0]}, which boosting would ignore. Subclass a network instead."
            )
        if given := [setting for setting, default in _NOT_FOR_TREES.items() if getattr(self, setting) != default]:
            raise ConfigError(f"{name} cannot use {given[0]}, as trees have no weights to train. Leave it unset.")


class BoostedTreesClassifier(BoostedTrees, Classifier):
    """Gradient-boosted trees that assign each example to one class. It needs the extra `trees`.

    Each step adds one tree, or with more than two classes one for each class. Arguments that are not listed here are
    as in DNNClassifier.

    Args:
        learning_rate: The factor on each new tree, at most 1.
        num_leaves: The most leaves that a tree may have.
        max_depth: The most levels that a tree may have. None sets no limit.
        min_child_samples: The fewest rows in a leaf, as LightGBM estimates them from the hessians.
        min_child_weight: The least sum of hessians in a leaf.
        reg_lambda: The L2 penalty on a leaf's value.
        max_delta_step: The largest value of a leaf, before the learning rate.
        subsample: The share of the rows that a round learns from.
        colsample_bynode: The share of the columns that a split chooses from.
        max_bin: The most ranges into which a number is cut.
    """

    def __init__(
        self,
        feature_columns: Columns | None = None,
        model_dir: PathArg | None = None,
        n_classes: int | None = None,
        weight_column_name: str | None = None,
        *,
        config: RunConfig | None = None,
        label_keys: Sequence[str | int] | None = None,
        class_weight: ClassWeight | None = None,
        threshold: float | str | None = None,
        learning_rate: float = 0.04,
        num_leaves: int = 31,
        max_depth: int | None = None,
        min_child_samples: int = 10,
        min_child_weight: float = 0.001,
        reg_lambda: float = 1.0,
        max_delta_step: float | None = 2.0,
        subsample: float = 0.8,
        colsample_bynode: float = 0.5,
        max_bin: int = 255,
        infer_dates: bool = False,
        infer_text: bool = False,
    ) -> None:
        super().__init__(Classes(n_classes, label_keys), locals())


class BoostedTreesRegressor(BoostedTrees, Regressor):
    """Gradient-boosted trees that predict `label_dimension` numbers, with one tree for each in a step.

    Other arguments are as in BoostedTreesClassifier. `max_delta_step` is in standard deviations of the labels.
    """

    def __init__(
        self,
        feature_columns: Columns | None = None,
        model_dir: PathArg | None = None,
        weight_column_name: str | None = None,
        *,
        config: RunConfig | None = None,
        label_dimension: int = 1,
        learning_rate: float = 0.04,
        num_leaves: int = 31,
        max_depth: int | None = None,
        min_child_samples: int = 10,
        min_child_weight: float = 0.001,
        reg_lambda: float = 1.0,
        max_delta_step: float | None = None,
        subsample: float = 0.8,
        colsample_bynode: float = 0.5,
        max_bin: int = 255,
        infer_dates: bool = False,
        infer_text: bool = False,
    ) -> None:
        super().__init__(Scores(label_dimension), locals())
        self.label_dimension = label_dimension
