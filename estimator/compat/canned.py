"""tf.estimator's canned models. Partitioners only placed variables, so they are accepted."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from estimator.compat.engine import Reduction
from estimator.compat.heads import Classes, Scores
from estimator.compat.model import ModeKeys, Model
from estimator.compat.ops import ACTIVATIONS
from estimator.compat.unsupported import OWN_MODEL, refuse, refuse_given
from estimator.errors import ConfigError, listed

Self = TypeVar("Self", bound="_Canned")

RELU = ACTIVATIONS["relu"]


class Estimator(Model):
    """The base of the canned models, for `isinstance` and annotations. It cannot be given a `model_fn`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if not issubclass(cls, _Canned):
            refuse("an Estimator with a model_fn", OWN_MODEL)
        return super().__new__(cls)


class _Canned(Estimator):
    def train(
        self: Self,
        input_fn: Any,
        hooks: Any = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Any = None,
    ) -> Self:
        """Trains for `steps` more steps, or up to `max_steps`, or to the end of the input.

        A call that was cut short is finished by making it again, and then gives the weights of an unbroken one.
        """
        self._train(input_fn, hooks, steps, max_steps, saving_listeners or ())
        return self

    def evaluate(
        self, input_fn: Any, steps: int | None = None, hooks: Any = None, checkpoint_path: Any = None, name: Any = None
    ) -> dict[str, Any]:
        """Returns the metrics, in which `loss` is the mean of the batches' losses, and `global_step`."""
        return self._evaluate(self._evaluation_input(input_fn, steps, hooks), checkpoint_path, name)

    def predict(
        self,
        input_fn: Any,
        predict_keys: Any = None,
        hooks: Any = None,
        checkpoint_path: Any = None,
        yield_single_examples: bool = True,
    ) -> Iterator[dict[str, Any]]:
        """Yields a dict for each example, or for each batch."""
        known = self._head.outputs()
        if not (keys := [key for key in known if predict_keys is None or key in predict_keys]):
            raise ConfigError(f"predict_keys is {predict_keys!r}, but the model predicts {listed(known)}.")
        for batch in map(self._head.predictions, self._predict(input_fn, hooks, checkpoint_path)):
            if yield_single_examples:
                yield from (
                    dict(zip(keys, row, strict=True)) for row in zip(*map(batch.__getitem__, keys), strict=True)
                )
            else:
                yield {key: batch[key] for key in keys}

    def export_saved_model(
        self,
        export_dir_base: Any,
        serving_input_receiver_fn: Any,
        assets_extra: Any = None,
        as_text: bool = False,
        checkpoint_path: Any = None,
        experimental_mode: str = ModeKeys.PREDICT,
    ) -> bytes:
        """Writes one of our exports, with TensorFlow's signatures, and returns its folder."""
        refuse_given("an export", "Exports only predict", experimental_mode=experimental_mode != ModeKeys.PREDICT)
        return self._export(export_dir_base, serving_input_receiver_fn, assets_extra, checkpoint_path)

    def export_savedmodel(
        self,
        export_dir_base: Any,
        serving_input_receiver_fn: Any,
        assets_extra: Any = None,
        as_text: bool = False,
        checkpoint_path: Any = None,
        strip_default_attrs: bool = False,
    ) -> bytes:
        """The older name of `export_saved_model`."""
        return self._export(export_dir_base, serving_input_receiver_fn, assets_extra, checkpoint_path)


class LinearClassifier(_Canned):
    """Logistic regression."""

    def __init__(
        self,
        feature_columns: Iterable[Any],
        model_dir: Any = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Any = None,
        optimizer: Any = "Ftrl",
        config: Any = None,
        partitioner: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str = Reduction.SUM,
        sparse_combiner: str = "sum",
    ) -> None:
        super().__init__(Classes(n_classes, label_vocabulary), "linear", locals())


class LinearRegressor(_Canned):
    """Linear regression."""

    def __init__(
        self,
        feature_columns: Iterable[Any],
        model_dir: Any = None,
        label_dimension: int = 1,
        weight_column: Any = None,
        optimizer: Any = "Ftrl",
        config: Any = None,
        partitioner: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str = Reduction.SUM,
        sparse_combiner: str = "sum",
    ) -> None:
        super().__init__(Scores(label_dimension), "linear", locals())


class DNNClassifier(_Canned):
    """A fully connected network that predicts a class."""

    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Any],
        model_dir: Any = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Any = None,
        optimizer: Any = "Adagrad",
        activation_fn: Any = RELU,
        dropout: float | None = None,
        input_layer_partitioner: Any = None,
        config: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str = Reduction.SUM,
        batch_norm: bool = False,
    ) -> None:
        super().__init__(Classes(n_classes, label_vocabulary), "dnn", locals())


class DNNRegressor(_Canned):
    """A fully connected network that predicts numbers."""

    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Any],
        model_dir: Any = None,
        label_dimension: int = 1,
        weight_column: Any = None,
        optimizer: Any = "Adagrad",
        activation_fn: Any = RELU,
        dropout: float | None = None,
        input_layer_partitioner: Any = None,
        config: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str = Reduction.SUM,
        batch_norm: bool = False,
    ) -> None:
        super().__init__(Scores(label_dimension), "dnn", locals())


class DNNLinearCombinedClassifier(_Canned):
    """A wide and deep model that predicts a class."""

    def __init__(
        self,
        model_dir: Any = None,
        linear_feature_columns: Any = None,
        linear_optimizer: Any = "Ftrl",
        dnn_feature_columns: Any = None,
        dnn_optimizer: Any = "Adagrad",
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Any = RELU,
        dnn_dropout: float | None = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Any = None,
        input_layer_partitioner: Any = None,
        config: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str = Reduction.SUM,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
    ) -> None:
        super().__init__(Classes(n_classes, label_vocabulary), None, locals())


class DNNLinearCombinedRegressor(_Canned):
    """A wide and deep model that predicts numbers."""

    def __init__(
        self,
        model_dir: Any = None,
        linear_feature_columns: Any = None,
        linear_optimizer: Any = "Ftrl",
        dnn_feature_columns: Any = None,
        dnn_optimizer: Any = "Adagrad",
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Any = RELU,
        dnn_dropout: float | None = None,
        label_dimension: int = 1,
        weight_column: Any = None,
        input_layer_partitioner: Any = None,
        config: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str = Reduction.SUM,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
    ) -> None:
        super().__init__(Scores(label_dimension), None, locals())
