"""Wide and deep models (Cheng et al., 2016): a linear model and a network, whose logits are added."""

from collections.abc import Mapping, Sequence
from typing import Any

from estimator.errors import ConfigError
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

    def __init__(self, target: Target, given: Mapping[str, Any]) -> None:
        self.linear_feature_columns = given["linear_feature_columns"]
        self.linear_optimizer = given["linear_optimizer"]
        self.dnn_feature_columns = given["dnn_feature_columns"]
        self.dnn_optimizer = given["dnn_optimizer"]
        layers = given["dnn_hidden_units"], given["dnn_activation_fn"], given["dnn_dropout"]
        self.dnn_hidden_units, self.dnn_activation_fn, self.dnn_dropout = units, activation, dropout = layers
        columns: TowerColumns = {"linear": self.linear_feature_columns, "dnn": self.dnn_feature_columns}
        columns = {tower: chosen for tower, chosen in columns.items() if chosen} or columns
        if "linear" not in columns and self.linear_optimizer:
            raise ConfigError("linear_optimizer has nothing to train. Give linear_feature_columns too.")
        is_set = self.dnn_optimizer or units or dropout or activation != "relu" or given["numeric_embeddings"]
        if "dnn" not in columns and is_set:
            raise ConfigError("The network has settings but no columns. Give dnn_feature_columns too.")
        for name in ("linear_optimizer", "dnn_optimizer"):
            if not isinstance(given[name], Optimizer | None):
                raise ConfigError(f"{name} must be an object such as estimator.optimizers.Adam(), not {given[name]!r}.")
        if "dnn" in columns and units is None:
            raise ConfigError("The network needs dnn_hidden_units, such as [128, 64].")
        super().__init__(columns, Network(*layers) if "dnn" in columns else None, target, given)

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
        infer_dates: bool = False,
        infer_text: bool = False,
        numeric_embeddings: bool = False,
    ) -> None:
        super().__init__(Classes(n_classes, label_keys), locals())


class DNNLinearCombinedRegressor(_Combined, Regressor):
    """Predicts `label_dimension` numbers. Other arguments are as in DNNLinearCombinedClassifier."""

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
        accumulate_steps: int = 1,
        warm_start_from: PathArg | WarmStartSettings | None = None,
        ema_decay: float | None = None,
        infer_dates: bool = False,
        infer_text: bool = False,
        numeric_embeddings: bool = False,
    ) -> None:
        super().__init__(Scores(label_dimension), locals())
        self.label_dimension = label_dimension
