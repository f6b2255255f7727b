"""Gradient-boosted trees, grown by LightGBM. A step is one boosting round over all the training rows."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from estimator import combinations
from estimator.data import Batch, InputFn
from estimator.distribute import Distribution
from estimator.errors import ConfigError
from estimator.model.context import Context
from estimator.model.feed import Feed
from estimator.model.fixed_settings import own_list
from estimator.model.protocol import inherits, live_session
from estimator.model.step import Step
from estimator.run_config import RunConfig
from estimator.storage import PathArg
from estimator.tabular.columns.base import to_plain
from estimator.tabular.layers.heads import head_for
from estimator.tabular.model import CannedModel, Classifier, Regressor
from estimator.tabular.preprocessing import checked_weights
from estimator.tabular.preprocessing.class_weights import ClassWeight
from estimator.tabular.preprocessing.features import Columns
from estimator.tabular.preprocessing.targets import Classes, Scores, Target
from estimator.tabular.trees import inputs, objectives
from estimator.tabular.trees.encoding import Encoder, check_columns
from estimator.tabular.trees.forest import Forest, ForestGraph, import_lightgbm
from estimator.tabular.trees.inputs import MATRIX, HeldOutBatches
from estimator.tabular.trees.objectives import ObjectiveHead, PoissonHead, QuantileHead
from estimator.tabular.trees.step import BoostingStep, Settings, Table
from estimator.training.request import FitRequest
from monitors import BaseMonitor, ProgressBar

_FIXED_METHODS = ("build", "loss", "penalty", "objective", "gradients")


class BoostedTrees(CannedModel):
    """The logits are a sum of trees. `forward` gets the Forest as its variables, and a matrix as `input_layer`."""

    _graph_type = ForestGraph  # type: ignore[assignment]

    steps_per_validation = 10
    training_only_settings = (
        *CannedModel.training_only_settings,
        *(each.name for each in dataclasses.fields(Settings)),
    )

    def __init__(self, feature_columns: Columns | None, target: Target, booster: Settings, **options: Any) -> None:
        import_lightgbm()
        super().__init__({"trees": feature_columns}, None, target, **options)
        self.feature_columns = own_list(feature_columns)
        vars(self).update(vars(booster))
        check_columns(self._preprocessor.features.declared("trees"))
        self._held_out: HeldOutBatches | None = None

    def run_fit(self, request: FitRequest) -> None:
        """The input is read once and held in memory, and each step is an epoch over it."""
        if changed := [method for method in _FIXED_METHODS if not inherits(self, BoostedTrees, method)]:
            raise ConfigError(
                f"{type(self).__name__} overrides {changed[0]}, which boosting would ignore. Subclass a network."
            )
        self._counts_epochs = request.num_epochs is not None
        self._can_end = request.has_limit or not all(each.is_passive for each in request.monitors)
        try:
            super().run_fit(request)
        finally:
            self._held_out = None
            if isinstance(self.graph.variables, Forest):
                self.graph.variables.stop_growing()

    def options_in_use(self) -> set[str]:
        options = super().options_in_use() - {combinations.OWN_MODEL} | {combinations.TREES}
        return options - {"virtual_workers"} if self.config.virtual_workers == 1 else options

    def build(self, features: Any, context: Context) -> Any:
        return Forest(self._encoder.width, self._head.units, self.config.tf_config.intra_op_parallelism_threads)

    def forward(self, variables: Any, features: Any, context: Context) -> dict[str, Any]:
        logits = variables.logits(features[MATRIX])
        return self._head.predictions(logits if isinstance(self._head, ObjectiveHead) else logits.astype(np.float32))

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
        self._study(input_fn)
        self._assemble()

    def transform(self, features: Any, labels: Any) -> Batch:
        if self._held_out and labels is not None and live_session(self):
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
        self._head = head_for(self._preprocessor.target)
        self._encoder = Encoder(features.columns("trees"), features.scaling)

    def _settings(self) -> Settings:
        return Settings(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Settings)})


class BoostedTreesClassifier(BoostedTrees, Classifier):
    """Gradient-boosted trees that assign each example to one class. It needs the extra `trees`.

    Each step adds one tree, or with more than two classes one for each class. `fit` reads its input once and holds
    it in memory, so `batch_size` and shuffling change no tree. Arguments that are not listed here are
    as in DNNClassifier.

    Args:
        learning_rate: The factor on each new tree, at most 1.
        num_leaves: The most leaves that a tree may have.
        max_depth: The most levels that a tree may have. None sets no limit.
        min_child_samples: The fewest rows in a leaf, as LightGBM estimates them from the hessians. None is a
            hundredth of the rows, from 2 to 10. For a median or quantile it is raised until two rows lie beyond that,
            up to a tenth of the table.
        min_child_weight: The least sum of hessians in a leaf. Example weights are divided by their mean first.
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
        min_child_samples: int | None = None,
        min_child_weight: float = 0.001,
        reg_lambda: float = 1.0,
        max_delta_step: float | None = 2.0,
        subsample: float = 0.8,
        colsample_bynode: float = 0.5,
        max_bin: int = 255,
        infer_dates: bool | None = None,
        infer_text: bool | None = None,
    ) -> None:
        booster = Settings(
            learning_rate=learning_rate,
            num_leaves=num_leaves,
            max_depth=max_depth,
            min_child_samples=min_child_samples,
            min_child_weight=min_child_weight,
            reg_lambda=reg_lambda,
            max_delta_step=max_delta_step,
            subsample=subsample,
            colsample_bynode=colsample_bynode,
            max_bin=max_bin,
        )
        super().__init__(
            feature_columns,
            Classes(n_classes, label_keys),
            booster,
            model_dir=model_dir,
            config=config,
            weight_column_name=weight_column_name,
            infer_dates=infer_dates,
            infer_text=infer_text,
            class_weight=class_weight,
            threshold=threshold,
        )


class BoostedTreesRegressor(BoostedTrees, Regressor):
    """Gradient-boosted trees that predict `label_dimension` numbers, with one tree for each in a step.

    Other arguments are as in BoostedTreesClassifier and DNNRegressor. `max_delta_step` is in standardised labels.

    Args:
        objective: The loss, and so what a score estimates: "squared_error" the mean, "absolute_error" the median,
            "quantile" that `quantile`, and "poisson" the mean of a count or other label that is never negative. The
            reported `loss` is the mean squared error, mean absolute error, pinball loss or Poisson deviance. For a
            median or quantile, `reg_lambda` bears only on splits. Under "poisson", the trees and `max_delta_step` work
            on the logarithm.
        quantile: The share of the labels that are to lie below their score, such as 0.9.
    """

    def __init__(
        self,
        feature_columns: Columns | None = None,
        model_dir: PathArg | None = None,
        weight_column_name: str | None = None,
        *,
        config: RunConfig | None = None,
        label_dimension: int = 1,
        standardize_labels: bool | None = None,
        objective: str = "squared_error",
        quantile: float | None = None,
        learning_rate: float = 0.04,
        num_leaves: int = 31,
        max_depth: int | None = None,
        min_child_samples: int | None = None,
        min_child_weight: float = 0.001,
        reg_lambda: float = 1.0,
        max_delta_step: float | None = None,
        subsample: float = 0.8,
        colsample_bynode: float = 0.5,
        max_bin: int = 255,
        infer_dates: bool | None = None,
        infer_text: bool | None = None,
    ) -> None:
        booster = Settings(
            learning_rate=learning_rate,
            num_leaves=num_leaves,
            max_depth=max_depth,
            min_child_samples=min_child_samples,
            min_child_weight=min_child_weight,
            reg_lambda=reg_lambda,
            max_delta_step=max_delta_step,
            subsample=subsample,
            colsample_bynode=colsample_bynode,
            max_bin=max_bin,
        )
        super().__init__(
            feature_columns,
            Scores(label_dimension, standardize_labels),
            booster,
            model_dir=model_dir,
            config=config,
            weight_column_name=weight_column_name,
            infer_dates=infer_dates,
            infer_text=infer_text,
        )
        self.label_dimension = label_dimension
        objectives.check(objective, quantile)
        self._objective = objective  # Every Estimator has a method of that name.
        self.quantile = quantile

    def export_arguments(self) -> dict[str, Any] | None:
        arguments = super().export_arguments()
        return arguments and arguments | {"objective": self._objective, "quantile": to_plain(self.quantile)}

    def _assemble(self) -> None:
        super()._assemble()
        target = cast(Scores, self._preprocessor.target)
        if self._objective == "poisson":
            self._head = PoissonHead(target.units)
        elif self._objective == "absolute_error":
            self._head = QuantileHead(target.units, target.scale, 0.5, factor=2)
        elif self.quantile:
            self._head = QuantileHead(target.units, target.scale, self.quantile)
