"""Preprocessing, independent of any model: which features to read, how to scale them, and how to encode labels."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from estimator.canned.preprocessing import robust_scaling
from estimator.canned.preprocessing.features import FeatureSelection
from estimator.canned.preprocessing.numeric import Scaling
from estimator.canned.preprocessing.targets import Classes, Target
from estimator.checkpoints.format import READINGS
from estimator.core.feed import Feed, Rewindable
from estimator.core.model import Schema
from estimator.data import Dataset, InputFn, count_rows
from estimator.data.batches import Batch, leaves
from estimator.data.dataset import one_pass
from estimator.errors import ConfigError, DataError, listed
from estimator.feature_column.columns import NumericColumn

_MAX_SCAN_EXAMPLES, _MAX_SCAN_BYTES = 50_000, 256 << 20  # How much `fit` reads of an input that may never end.

_log = logging.getLogger(__name__)


class Preprocessor(Schema):
    """Gets its columns, scaling and classes from the training data in `fit`, or from `load_state_dict`."""

    always_scales_labels = False  # Otherwise a model with declared columns leaves them as they are, as TensorFlow did.

    def __init__(self, features: FeatureSelection, target: Target, *, numeric_embeddings: bool = False) -> None:
        self.features, self.target = features, target
        self.robust: Scaling | None = {} if numeric_embeddings else None  # Each number's centre and spread.
        self.batch_size = 0  # That of the largest batch that `fit` has seen.

    def fit(self, input_fn: InputFn) -> None:
        self.features.reset()
        self.target.reset()
        self.batch_size = 0
        for features, labels in _scan(input_fn):
            self.features.observe(features)
            self.target.observe(labels)
            self.batch_size = max(self.batch_size, count_rows(features))
        if not self.batch_size:
            raise DataError("The training input has no examples.")
        self.features.finish()
        self.target.finish(rescale=self.features.is_inferred or self.always_scales_labels)
        if self.robust is not None:  # In a second pass, as only now is it known which features are numbers.
            numeric = [column for column in self.features.columns("dnn") if isinstance(column, NumericColumn)]
            self.robust = robust_scaling.fit(numeric, (self.features.values(batch[0]) for batch in _scan(input_fn)))

    def encode_labels(self, labels: Any, rows: int) -> np.ndarray:
        if len(encoded := self.target.encode(labels)) != rows:
            raise DataError(f"A batch has {rows} rows of features, but {len(encoded)} labels.")
        return encoded

    def input_types(self) -> dict[str, Any]:
        return self.features.types()

    def requires(self) -> tuple[str, ...]:
        return (READINGS,) if any(each.is_essential for each in self.features.readings.values()) else ()

    def input_widths(self) -> dict[str, int]:
        columns = [*self.features.columns("linear"), *self.features.columns("dnn")]
        return {each.key: each.width for each in columns if isinstance(each, NumericColumn) and each.width > 1}

    def classes(self) -> list[Any]:
        return self.target.keys if isinstance(self.target, Classes) else []

    def decode(self, predictions: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.classes() and "classes" in predictions:
            return {**predictions, "classes": np.array(self.classes())[predictions["classes"]]}
        return predictions

    def state_dict(self) -> dict[str, Any]:
        state = {"columns": self.features.state_dict(), "target": self.target.state_dict()}
        return state | robust_scaling.to_state(self.robust)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        robust = robust_scaling.from_state(state)
        if (robust is None) != (self.robust is None):
            raise ConfigError(
                f"numeric_embeddings is {self.robust is not None}, but the saved model was trained with "
                f"{robust is not None}. To train the changed model, use a new model_dir."
            )
        self.robust = robust
        self.features.load_state_dict(state["columns"])
        self.target.load_state_dict(state["target"])


def checked_weights(features: Mapping[str, Any], name: str, rows: int) -> np.ndarray:
    if name not in features:
        raise DataError(f"weight_column_name is {name!r}, but the input has only {listed(features)}.")
    weights = np.asarray(features[name]).reshape(-1)
    if weights.dtype.kind not in "biuf" or len(weights) != rows or not (np.isfinite(weights) & (weights >= 0)).all():
        raise DataError(f"The weight column {name!r} must hold one finite number, 0 or more, for each example.")
    return weights.astype(np.float32, copy=False)


def _scan(input_fn: InputFn) -> Iterator[Batch]:
    """Yields one epoch of a Dataset, all of an input that has a length, and the start of any other.

    Batches taken from a one-shot iterator are put back, so that training still sees them.
    """
    source = input_fn()
    if isinstance(source, Dataset):
        yield from one_pass(source)
        return
    taken: list[Batch] = []
    examples = size = 0
    for batch in Feed(lambda: source, seed=0)():
        if isinstance(source, Iterator):
            taken.append(copy.deepcopy(batch))  # A generator may refill the same arrays.
        yield batch
        if isinstance(source, Iterator) or not isinstance(source, Sized):
            examples += max(1, count_rows(batch[0]))
            size += sum(getattr(leaf, "nbytes", 0) for leaf in leaves(batch))
            if examples >= _MAX_SCAN_EXAMPLES or size >= _MAX_SCAN_BYTES:
                _log.info("The input has no known end, so scaling and classes come from its first %d rows.", examples)
                break
    if isinstance(source, Iterator) and isinstance(input_fn, Rewindable):
        input_fn.rewind(taken, source)
