"""Wide and deep models (Cheng et al., 2016): a linear model and a network, whose logits are added."""

from collections.abc import Sequence
from typing import Any

from estimator.canned.layers.network import ActivationName, Network
from estimator.canned.model import CannedModel, Classifier, Regressor
from estimator.canned.preprocessing.features import Columns, PartName
from estimator.canned.preprocessing.targets import Classes, Scores, Target
from estimator.checkpoints import WarmStartSettings
from estimator.errors import ConfigError
from estimator.optimizers import Adagrad, ByPrefix, Optimizer
from estimator.run_config import RunConfig
from estimator.storage import PathArg


class _Combined(CannedModel):
    def __init__(
        self,
        target: Target,
        linear_feature_columns: Columns | None,
        linear_optimizer: Optimizer | None,
        dnn_feature_columns: Columns | None,
        dnn_optimizer: Optimizer | None,
        dnn_hidden_units: Sequence[int] | None,
        dnn_activation_fn: ActivationName,
        dnn_dropout: float | None,
        **settings: Any,
    ) -> None:
        columns: dict[PartName, Columns | None] = {"linear": linear_feature_columns, "dnn": dnn_feature_columns}
        columns = {part: given for part, given in columns.items() if given} or columns
        if "linear" not in columns and linear_optimizer:
            raise ConfigError("linear_optimizer has nothing to train. Give linear_feature_columns too.")
        if "dnn" not in columns and (dnn_optimizer or dnn_hidden_units or dnn_dropout or dnn_activation_fn != "relu"):
            raise ConfigError("The network has settings but nothing to read. Give dnn_feature_columns too.")
        for name, optimizer in (("linear_optimizer", linear_optimizer), ("dnn_optimizer", dnn_optimizer)):
            if not isinstance(optimizer, Optimizer | None):
                raise ConfigError(f"{name} must be an object such as estimator.optimizers.Adam(), not {optimizer!r}.")
        network = None
        if "dnn" in columns:
            if dnn_hidden_units is None:
                raise ConfigError("The network needs dnn_hidden_units, such as [128, 64].")
            network = Network(dnn_hidden_units, dnn_activation_fn, dnn_dropout)
        super().__init__(columns, network, target, **settings)
        self.linear_feature_columns, self.linear_optimizer = linear_feature_columns, linear_optimizer
        self.dnn_feature_columns, self.dnn_optimizer = dnn_feature_columns, dnn_optimizer
        self.dnn_hidden_units, self.dnn_activation_fn = dnn_hidden_units, dnn_activation_fn
        self.dnn_dropout = dnn_dropout

    def _default_optimizer(self) -> Optimizer | ByPrefix:
        by_part = {"dnn/": self.dnn_optimizer or Adagrad()} if self._network else {}
        if self._selection.columns("linear"):
            by_part["linear/"] = self.linear_optimizer or self._linear_optimizer()
        return ByPrefix(by_part)


class DNNLinearCombinedClassifier(_Combined, Classifier):
    """A LinearClassifier, which memorises, and a DNNClassifier, which generalises, trained together.

    Each part has its own columns and optimizer, with the defaults of those models. If only one part is given columns,
    the other is left out. If neither is, both have theirs inferred.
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
        accumulate_steps: int = 1,
        warm_start_from: PathArg | WarmStartSettings | None = None,
    ) -> None:
        super().__init__(
            Classes(n_classes, label_keys),
            linear_feature_columns,
            linear_optimizer,
            dnn_feature_columns,
            dnn_optimizer,
            dnn_hidden_units,
            dnn_activation_fn,
            dnn_dropout,
            model_dir=model_dir,
            config=config,
            weight_column_name=weight_column_name,
            gradient_clip_norm=gradient_clip_norm,
            accumulate_steps=accumulate_steps,
            warm_start_from=warm_start_from,
        )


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
    ) -> None:
        super().__init__(
            Scores(label_dimension),
            linear_feature_columns,
            linear_optimizer,
            dnn_feature_columns,
            dnn_optimizer,
            dnn_hidden_units,
            dnn_activation_fn,
            dnn_dropout,
            model_dir=model_dir,
            config=config,
            weight_column_name=weight_column_name,
            gradient_clip_norm=gradient_clip_norm,
            accumulate_steps=accumulate_steps,
            warm_start_from=warm_start_from,
        )
        self.label_dimension = label_dimension
