"""Linear models for classification and regression."""

from collections.abc import Sequence

from estimator.model.fixed_settings import own_list
from estimator.model.warm_start.settings import WarmStartSettings
from estimator.optimizers import ByPrefix, Optimizer
from estimator.run_config import RunConfig
from estimator.storage import PathArg
from estimator.tabular.model import Classifier, Regressor
from estimator.tabular.preprocessing.class_weights import ClassWeight
from estimator.tabular.preprocessing.features import Columns
from estimator.tabular.preprocessing.targets import Classes, Scores


class LinearClassifier(Classifier):
    """Logistic regression, with a weight for each number and each id. Weights start at zero.

    The default optimizer is FTRL at a rate of `min(0.2, 1 / sqrt(number of columns))`. Other arguments are as in
    DNNClassifier.
    """

    def __init__(
        self,
        feature_columns: Columns | None = None,
        model_dir: PathArg | None = None,
        n_classes: int | None = None,
        weight_column_name: str | None = None,
        optimizer: Optimizer | ByPrefix | None = None,
        gradient_clip_norm: float | None = None,
        *,
        config: RunConfig | None = None,
        label_keys: Sequence[str | int] | None = None,
        class_weight: ClassWeight | None = None,
        threshold: float | str | None = None,
        accumulate_steps: int = 1,
        warm_start_from: PathArg | WarmStartSettings | None = None,
        ema_decay: float | None = None,
        infer_dates: bool | None = None,
        infer_text: bool | None = None,
    ) -> None:
        super().__init__(
            {"linear": feature_columns},
            None,
            Classes(n_classes, label_keys),
            model_dir=model_dir,
            config=config,
            weight_column_name=weight_column_name,
            infer_dates=infer_dates,
            infer_text=infer_text,
            gradient_clip_norm=gradient_clip_norm,
            accumulate_steps=accumulate_steps,
            warm_start_from=warm_start_from,
            ema_decay=ema_decay,
            optimizer=optimizer,
            class_weight=class_weight,
            threshold=threshold,
        )
        self.feature_columns = own_list(feature_columns)


class LinearRegressor(Regressor):
    """Linear regression of `label_dimension` numbers. Other arguments are as in LinearClassifier and DNNRegressor."""

    def __init__(
        self,
        feature_columns: Columns | None = None,
        model_dir: PathArg | None = None,
        weight_column_name: str | None = None,
        optimizer: Optimizer | ByPrefix | None = None,
        gradient_clip_norm: float | None = None,
        *,
        config: RunConfig | None = None,
        label_dimension: int = 1,
        standardize_labels: bool | None = None,
        accumulate_steps: int = 1,
        warm_start_from: PathArg | WarmStartSettings | None = None,
        ema_decay: float | None = None,
        infer_dates: bool | None = None,
        infer_text: bool | None = None,
    ) -> None:
        super().__init__(
            {"linear": feature_columns},
            None,
            Scores(label_dimension, standardize_labels),
            model_dir=model_dir,
            config=config,
            weight_column_name=weight_column_name,
            infer_dates=infer_dates,
            infer_text=infer_text,
            gradient_clip_norm=gradient_clip_norm,
            accumulate_steps=accumulate_steps,
            warm_start_from=warm_start_from,
            ema_decay=ema_decay,
            optimizer=optimizer,
        )
        self.feature_columns = own_list(feature_columns)
        self.label_dimension = label_dimension
