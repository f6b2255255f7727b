"""Label encoding for regression and classification.

A target is fitted to the training labels by `reset`, then `observe` for each batch, then `finish`.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from estimator.canned.preprocessing.profiles import Moments
from estimator.errors import ConfigError, DataError, check_count, check_optional_counts, listed
from monitors.announcing import announce

_log = logging.getLogger(__name__)


class Scores:
    """A fixed number of real numbers for each example. A model predicts `offset + scale * output`."""

    def __init__(self, label_dimension: int) -> None:
        self.units = check_count("label_dimension", label_dimension)
        self.load_state_dict({"offset": 0, "scale": 1})

    def encode(self, labels: Any) -> np.ndarray:
        array, units = _as_array(labels), self.units
        if array.size != len(array) * units:
            raise DataError(
                f"label_dimension is {units}, but a batch's labels have shape {array.shape}. "
                "Set label_dimension to the number of labels that an example has."
            )
        try:
            scores = array.astype(np.float32)
        except (TypeError, ValueError) as error:
            raise DataError(f"A regressor's labels must be numbers ({error}). For classes, use a classifier.") from None
        if not np.isfinite(scores).all():
            raise DataError("A label is missing or infinite. Fill it in, or drop its row.")
        return scores.reshape(-1) if units == 1 else scores.reshape(-1, units)

    def reset(self) -> None:
        self._moments = Moments()

    def observe(self, labels: Any) -> None:
        self._moments.add(self.encode(labels).reshape(-1, self.units))

    def finish(self, *, rescale: bool) -> None:
        # Weights move by about the learning rate each step, too slowly to reach labels in the thousands unscaled.
        # Small labels are not magnified, as that would shrink their gradients.
        terms = (self._moments.mean, np.maximum(self._moments.deviation, 1)) if rescale else (0, 1)
        self.offset, self.scale = (np.asarray(term, np.float32) for term in terms)
        if self._moments.deviation.max() > 1e9:
            _log.warning("The labels vary by billions, which can overflow float32 and stall training. Divide them.")

    def state_dict(self) -> dict[str, Any]:
        return {"offset": self.offset.tolist(), "scale": self.scale.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.offset, self.scale = (np.asarray(state[term], np.float32) for term in ("offset", "scale"))


class Classes:
    """One class for each example. A class's id is its index in `keys`."""

    def __init__(self, n_classes: int | None, label_keys: Sequence[str | int] | None) -> None:
        check_optional_counts(2, n_classes=n_classes)
        keys = None
        if label_keys is not None:
            keys = [key.item() if isinstance(key, np.generic) else key for key in label_keys]
            if isinstance(label_keys, str) or not 2 <= len(set(keys)) == len(keys) or len(set(map(type, keys))) > 1:
                raise ConfigError(f"label_keys must list two or more distinct classes of one type, not {label_keys!r}.")
            if n_classes not in (None, len(keys)):
                raise ConfigError(f"n_classes is {n_classes}, but label_keys lists {len(keys)}. Leave n_classes out.")
        self._n_classes, self._label_keys = n_classes, keys
        self.keys: list[Any] = []

    def encode(self, labels: Any) -> np.ndarray:
        values = _one_per_example(labels)
        try:
            return np.fromiter(map(self._ids.__getitem__, values), np.int64, len(values))
        except KeyError as error:
            raise DataError(
                f"The label {_as_key(error.args[0])!r} is not one of the model's classes, which are "
                f"{listed(self.keys)}. Correct it, or train in a new model_dir with every class listed in label_keys."
            ) from None

    def reset(self) -> None:
        self._seen: set[Any] = set()
        self._rows = 0

    def observe(self, labels: Any) -> None:
        values = _one_per_example(labels)
        self._seen.update(map(_as_key, set(values)))
        self._rows += len(values)

    def finish(self, *, rescale: bool) -> None:
        self._set_keys(self._label_keys or self._infer_keys())
        self.encode(np.array(sorted(self._seen, key=str), object))  # Raises if a label is not among the keys.
        if not self._label_keys:
            announce(_log, f"Classes: {listed(self.keys)}.")

    def assumed_keys(self, likely: Sequence[Any]) -> list[Any]:
        """Returns the classes of a model that has seen no labels: those declared, or else the `likely` ones."""
        fits = self._n_classes in (None, len(likely))
        return self._label_keys or list(likely if fits else range(self._n_classes or 0))

    def state_dict(self) -> dict[str, Any]:
        return {"keys": self.keys}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        keys = state["keys"]
        if self._label_keys not in (None, keys) or self._n_classes not in (None, len(keys)):
            setting = f"label_keys is {self._label_keys}" if self._label_keys else f"n_classes is {self._n_classes}"
            raise ConfigError(
                f"{setting}, but the saved model has the classes {listed(keys)}. To change them, use a new model_dir."
            )
        self._set_keys(keys)

    def _infer_keys(self) -> list[Any]:
        if len({type(key) for key in self._seen} - {bool}) > 1:
            raise DataError(f"The labels mix types: {listed(self._seen)}. Make them all text or all whole numbers.")
        keys, count = sorted(self._seen), self._n_classes
        if count and len(keys) < count and self._seen <= set(range(count)):
            return list(range(count))
        if count not in (None, len(keys)):
            raise DataError(
                f"n_classes is {count}, but the training labels have {len(keys)} classes: {listed(keys)}. "
                "Leave n_classes out, or list every class in label_keys."
            )
        if len(keys) < 2:
            raise DataError(
                f"Every training label is {listed(keys)}, and a classifier needs two classes. "
                "If others come later, give n_classes or label_keys."
            )
        if not count and isinstance(keys[0], int) and len(keys) > max(20, self._rows / 2):
            _log.warning(
                "The %d labels have %d different values, and each becomes a class. To predict a quantity, use a "
                "regressor, such as DNNRegressor.",
                *(self._rows, len(keys)),
            )
        return keys

    def _set_keys(self, keys: list[Any]) -> None:
        self.keys, self._ids = keys, {key: index for index, key in enumerate(keys)}


Target = Classes | Scores


def _as_array(labels: Any) -> np.ndarray:
    if labels is None:
        raise DataError("The input has no labels. Give y, or name the label column.")
    if isinstance(labels, Mapping):  # Several label columns of a table, in the order given.
        return np.column_stack(list(labels.values()))
    return np.atleast_1d(np.asarray(labels))


def _one_per_example(labels: Any) -> list[Any]:
    array = _as_array(labels)
    if array.size != len(array):
        raise DataError(
            f"A classifier takes one label for each example, but a batch's labels have shape {array.shape}. "
            "Give classes as ids or names, not one-hot."
        )
    return array.ravel().tolist()


def _as_key(label: Any) -> int | str | bytes:
    label = label.item() if isinstance(label, np.generic) else label
    if label is None or label != label or label in ("", b""):
        raise DataError("A label is missing. Fill it in, or drop its row.")
    if isinstance(label, float) and label.is_integer():
        return int(label)
    if not isinstance(label, int | str | bytes):
        raise DataError(f"A class is a whole number or text, not {label!r}. To predict a quantity, use a regressor.")
    return label
