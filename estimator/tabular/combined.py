"""Wide and deep models (Cheng et al., 2016): a linear model and a network, whose logits are added."""

from collections.abc import Sequence
from typing import Any

from estimator.errors import ConfigError
from estimator.model.fixed_settings import own_list
from estimator.model.warm_start.settings import WarmStartSettings
from estimator.optimizers import Adagrad, ByPrefix, Optimizer
from estimator.run_config import RunConfig
from estimator.storage import PathArg
from estimator.tabular.layers.network import ActivationName, Network
from estimator.tabular.model import CannedModel, Classifier, Regressor
from estimator.tabular.preprocessing.class_weights import ClassWeight
from estimator.tabular.preprocessing.features import Columns, TowerColumns
from estimator.tabular.preprocessing.targets import Classes, Scores, Target


class _Combined(CannedModel):
    _hidden_units_setting = "dnn_hidden_units"

    def __init__(
        self,
        target: Target,
        *,
        linear_feature_columns: Columns | None,
        linear_optimizer: Optimizer | None,
        dnn_feature_columns: Columns | None,
        dnn_optimizer: Optimizer | None,
        dnn_hidden_units: Sequence[int] | None,
        dnn_activation_fn: ActivationName,
        dnn_dropout: float | None,
        **options: Any,
    ) -> None:
        self.linear_feature_columns = own_list(linear_feature_columns)
        self.linear_optimizer = linear_optimizer
        self.dnn_feature_columns = own_list(dnn_feature_columns)
        self.dnn_optimizer = dnn_optimizer
        self.dnn_hidden_units = own_list(dnn_hidden_units)
        self.dnn_activation_fn = dnn_activation_fn
        self.dnn_dropout = dnn_dropout
        for name, given in (("linear_optimizer", linear_optimizer), ("dnn_optimizer", dnn_optimizer)):
            if not isinstance(given, Optimizer | None):
                raise ConfigError(f"{name} must be an object such as estimator.optimizers.Adam(), not {given!r}.")

        columns: TowerColumns = {"linear": linear_feature_columns, "dnn": dnn_feature_columns}
        columns = {tower: chosen for tower, chosen in columns.items() if chosen} or columns
        if "linear" not in columns and linear_optimizer:
            raise ConfigError("linear_optimizer has nothing to train. Give linear_feature_columns too.")
        network = None
        if "dnn" in columns:
            if dnn_hidden_units is None:
                raise ConfigError("The network needs dnn_hidden_units, such as [128, 64].")
            network = Network(dnn_hidden_units, dnn_activation_fn, dnn_dropout)
        elif any(
            [dnn_optimizer, dnn_hidden_units, dnn_dropout, dnn_activation_fn != "relu", options["numeric_embeddings"]]
        ):
            raise ConfigError("The network has settings but no columns. Give dnn_feature_columns too.")
        super().__init__(columns, network, target, **options)

    def _default_optimizer(self) -> Optimizer | ByPrefix:
        by_prefix = {"dnn/": self.dnn_optimizer or Adagrad()} if self._network else {}
        if self._preprocessor.features.columns("linear"):
            by_prefix["linear/"] = self.linear_optimizer or self._linear_optimizer()
        return ByPrefix(by_prefix)


class DNNLinearCombinedClassifier(_Combined, Classifier):
    """A LinearClassifier, which memorises, and a DNNClassifier, which generalises, trained together.

    Each tower has its own columns and optimizer, with the defaults of those models. If only one is given columns,
    the other is left out. If neither is, the columns of both are inferred from the training data.
    """

    def __init__(
        self,
        model_dir: PathArg | None = None,
        n_classes: int | None = None,
        weight_column_name: str | None = None,
        linear_feature_columns: Columns | None = None,
        linear_optimizer: Optimizer | None = None,
        *,
        dnn_feature_columns: Columns | None = None,
        dnn_optimizer: Optimizer | None = None,
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: ActivationName = "relu",
        dnn_dropout: float | None = None,
        gradient_clip_norm: float | None = None,
        config: RunConfig | None = None,
        label_keys: Sequence[str | int] | None = None,
        class_weight: ClassWeight | None = None,
        threshold: float | str | None = None,
        accumulate_steps: int = 1,
        warm_start_from: PathArg | WarmStartSettings | None = None,
        ema_decay: float | None = None,
        infer_dates: bool | None = None,
        infer_text: bool | None = None,
        numeric_embeddings: bool = False,
    ) -> None:
        super().__init__(
            Classes(n_classes, label_keys),
            linear_feature_columns=linear_feature_columns,
            linear_optimizer=linear_optimizer,
            dnn_feature_columns=dnn_feature_columns,
            dnn_optimizer=dnn_optimizer,
            dnn_hidden_units=dnn_hidden_units,
            dnn_activation_fn=dnn_activation_fn,
            dnn_dropout=dnn_dropout,
            numeric_embeddings=numeric_embeddings,
            model_dir=model_dir,
            config=config,
            weight_column_name=weight_column_name,
            infer_dates=infer_dates,
            infer_text=infer_text,
            gradient_clip_norm=gradient_clip_norm,
            accumulate_steps=accumulate_steps,
            warm_start_from=warm_start_from,
            ema_decay=ema_decay,
            class_weight=class_weight,
            threshold=threshold,
        )


class DNNLinearCombinedRegressor(_Combined, Regressor):
    """Predicts `label_dimension` numbers. Other arguments are as in DNNLinearCombinedClassifier and DNNRegressor."""

    def __init__(
        self,
        model_dir: PathArg | None = None,
        weight_column_name: str | None = None,
        linear_feature_columns: Columns | None = None,
        linear_optimizer: Optimizer | None = None,
        *,
        dnn_feature_columns: Columns | None = None,
        dnn_optimizer: Optimizer | None = None,
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: ActivationName = "relu",
        dnn_dropout: float | None = None,
        gradient_clip_norm: float | None = None,
        config: RunConfig | None = None,
        label_dimension: int = 1,
        standardize_labels: bool | None = None,
        accumulate_steps: int = 1,
        warm_start_from: PathArg | WarmStartSettings | None = None,
        ema_decay: float | None = None,
        infer_dates: bool | None = None,
        infer_text: bool | None = None,
        numeric_embeddings: bool = False,
    ) -> None:
        super().__init__(
            Scores(label_dimension, standardize_labels),
            linear_feature_columns=linear_feature_columns,
            linear_optimizer=linear_optimizer,
            dnn_feature_columns=dnn_feature_columns,
            dnn_optimizer=dnn_optimizer,
            dnn_hidden_units=dnn_hidden_units,
            dnn_activation_fn=dnn_activation_fn,
            dnn_dropout=dnn_dropout,
            numeric_embeddings=numeric_embeddings,
            model_dir=model_dir,
            config=config,
            weight_column_name=weight_column_name,
            infer_dates=infer_dates,
            infer_text=infer_text,
            gradient_clip_norm=gradient_clip_norm,
            accumulate_steps=accumulate_steps,
            warm_start_from=warm_start_from,
            ema_decay=ema_decay,
        )
        self.label_dimension = label_dimension
