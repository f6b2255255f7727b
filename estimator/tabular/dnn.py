"""Fully connected networks for classification and regression."""

from collections.abc import Sequence

from estimator.model.fixed_settings import own_list
from estimator.model.warm_start.settings import WarmStartSettings
from estimator.optimizers import ByPrefix, Optimizer
from estimator.run_config import RunConfig
from estimator.storage import PathArg
from estimator.tabular.layers.network import ActivationName, Network
from estimator.tabular.model import Classifier, Regressor
from estimator.tabular.preprocessing.class_weights import ClassWeight
from estimator.tabular.preprocessing.features import Columns
from estimator.tabular.preprocessing.targets import Classes, Scores


class DNNClassifier(Classifier):
    """A fully connected network that assigns each example to one class. Labels are whole numbers or text.

    Args:
        hidden_units: The width of each hidden layer.
        feature_columns: Columns, and names of features whose columns are to be inferred from the training data.
            By default, every feature but the weight column is inferred.
        n_classes: By default, as many as the training labels have. Ids from 0 to `n_classes - 1` need not all occur.
        optimizer: Adagrad at a rate of 0.05 by default.
        dropout: The probability of dropping a hidden unit during training.
        label_keys: Every class, in the order of `probabilities`; by default the training labels, sorted.
            Of two, the second is the positive one. By default that is the one that says yes, or else the rarer.
        class_weight: What each class's examples count for in training: a dict, in which the default is 1, or
            "balanced", with which all classes count alike, counting any weight column. Evaluation does not use it.
        threshold: The positive class is predicted if its probability is above this. It may also name a metric to
            maximise on the ValidationMonitor's rows: f1, macro_f1, accuracy, balanced_accuracy, precision or recall.
            Ties go to the more accurate. Choosing takes one more pass at each validation and save. Of several
            validators, the unnamed one counts.
        infer_dates: Whether inferred columns read dates as calendar parts, as they do by default, or as categories.
            Text such as `12/31/2020 6:30 PM`, `20201231` or `2020-12` counts. Up to 5% of the column may be other text,
            which is missing. A later date that contradicts the order of day and month in training is an error.
        infer_text: Whether inferred columns read free text as hashed words, as they do by default. That is text of
            three words or more on average, or shorter phrases that seldom recur.
        numeric_embeddings: Whether each number is also read robustly scaled, smoothly clipped and through a periodic
            embedding, and each input has a trained scale. On tables this is usually more accurate. The numbers are then
            standardised whatever their columns say, and their quantiles take a second pass over the data. A warm start
            from a model without it gives the new inputs fresh weights.
    """

    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Columns | None = None,
        model_dir: PathArg | None = None,
        n_classes: int | None = None,
        weight_column_name: str | None = None,
        optimizer: Optimizer | ByPrefix | None = None,
        activation_fn: ActivationName = "relu",
        dropout: float | None = None,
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
        numeric_embeddings: bool = False,
    ) -> None:
        network = Network(hidden_units, activation_fn, dropout)
        super().__init__(
            {"dnn": feature_columns},
            network,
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
            numeric_embeddings=numeric_embeddings,
            class_weight=class_weight,
            threshold=threshold,
        )
        self.hidden_units = own_list(hidden_units)
        self.feature_columns = own_list(feature_columns)
        self.activation_fn = activation_fn
        self.dropout = dropout


class DNNRegressor(Regressor):
    """A fully connected network that predicts `label_dimension` numbers. Other arguments are as in DNNClassifier.

    Args:
        standardize_labels: Whether the output is fitted to the labels' mean and standard deviation, as it is by
            default, except after a warm start from TensorFlow. Scores are in the labels' units either way. They are
            float64, and the optimizer sees the loss on standardised labels, if the deviation is below 0.5 or a
            thousandth of the mean, a label is beyond `2**24`, or outputs' deviations differ over tenfold. The deviation
            must lie between 1e-150 and 1e150, as the loss is its square.
    """

    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Columns | None = None,
        model_dir: PathArg | None = None,
        weight_column_name: str | None = None,
        optimizer: Optimizer | ByPrefix | None = None,
        activation_fn: ActivationName = "relu",
        dropout: float | None = None,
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
        numeric_embeddings: bool = False,
    ) -> None:
        network = Network(hidden_units, activation_fn, dropout)
        super().__init__(
            {"dnn": feature_columns},
            network,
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
            numeric_embeddings=numeric_embeddings,
        )
        self.hidden_units = own_list(hidden_units)
        self.feature_columns = own_list(feature_columns)
        self.activation_fn = activation_fn
        self.dropout = dropout
        self.label_dimension = label_dimension
