"""Label encoding for regression and classification.

A target is fitted to the training labels by `reset`, then `observe` for each batch, then `finish`.
"""

import collections
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.data.cells import merge_spellings, plain_code, truth_value
from estimator.data.containers import is_missing
from estimator.errors import (
    TO_RESTART,
    ConfigError,
    DataError,
    SetupChanged,
    check_count,
    check_optional_counts,
    listed,
)
from estimator.tabular.preprocessing.defaults import Defaults
from estimator.tabular.preprocessing.positive_class import positive_last
from estimator.tabular.preprocessing.profiles import Moments
from monitors.announcing import announce

_MIN_PLAIN_SPREAD = 0.5  # Below it, a new network's random outputs drown the labels, and gradients fade.
_MAX_PLAIN_LABEL = 2**24  # Above it, float32 skips whole numbers, and squared gradients come close to overflowing.
_MAX_PLAIN_RATIO = 10  # Between two outputs' spreads. Above it, the larger one takes over the hidden layers.
# Whose squares float64 can hold.
_MIN_SPREAD = 1e-150
_MAX_SPREAD = 1e150
_MAX_CLASS_CHARACTERS = 1000  # Each predicted class takes the memory of the longest.

UNSCALED = {"offset": 0, "scale": 1}  # The state of Scores that are not standardised.

_log = logging.getLogger(__name__)


class Scores:
    """A fixed number of real numbers for each example. A model predicts `offset + scale * output`.

    Attributes:
        setting: The model's `standardize_labels`.
        standardized: Whether the labels are too small, large or far from zero for plain float32. If so, labels and
            scores are float64, and the model is trained on errors that are divided by `scale`.
    """

    def __init__(self, label_dimension: int, setting: bool | None = None) -> None:
        self.units = check_count("label_dimension", label_dimension)
        if setting not in (None, True, False):
            raise ConfigError(
                f"standardize_labels must be True or False, not {setting!r}.", argument="standardize_labels"
            )
        self.setting = setting
        self.load_state_dict(UNSCALED)

    def encode(self, labels: Any) -> np.ndarray:
        numbers = self._numbers(labels)
        scores = numbers.astype(np.float64) if self.standardized else _to_float32(numbers)
        if not np.isfinite(scores).all():
            raise DataError(f"The label {np.abs(numbers).max():g} is too large for float32. Correct it, or divide all.")
        return scores.reshape(-1) if self.units == 1 else scores

    def reset(self) -> None:
        self._exact = Moments()
        self._rounded = Moments()

    def observe(self, labels: Any, weights: np.ndarray | None = None) -> None:
        self._exact.add(numbers := self._numbers(labels))
        self._rounded.add(np.nan_to_num(_to_float32(numbers)))

    def finish(self, *, standardize: bool, scale_loss: bool) -> None:
        """`standardize` holds if the setting is None. With `scale_loss`, ordinary labels are `standardized` too."""
        exact = self._exact
        rounded = self._rounded
        is_small_constant = exact.is_flat & (exact.magnitude > 0) & (exact.magnitude < 1)
        spread = np.where(is_small_constant, exact.magnitude, exact.deviation)
        is_plain = (
            not scale_loss
            and spread.min() >= max(_MIN_PLAIN_SPREAD, spread.max() / _MAX_PLAIN_RATIO)
            and exact.magnitude.max() <= _MAX_PLAIN_LABEL
            and not exact.is_far_from_zero.any()
        )
        if not (standardize if self.setting is None else self.setting):
            self._set_scaling(0, 1, standardized=False)
            _warn_if_float32_rounds(exact)
        elif is_plain:  # Weights move by about the learning rate each step, too slowly to reach labels in thousands.
            self._set_scaling(rounded.mean, np.maximum(rounded.deviation, 1), standardized=False)
        elif (outside := (spread < _MIN_SPREAD) | (spread > _MAX_SPREAD)).any():
            raise DataError(
                f"The labels vary by {spread[outside][0]:.3g}, and not even float64 can hold the square of that, "
                "which is the loss. Give them in another unit."
            )
        else:
            self._set_scaling(exact.mean, spread, standardized=True)
            exact.warn_if_float64_rounds("The labels range")

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"offset": self.offset.tolist(), "scale": self.scale.tolist()}
        return state | {"standardized": True} if self.standardized else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._set_scaling(state["offset"], state["scale"], standardized="standardized" in state)

    def _set_scaling(self, offset: Any, scale: Any, *, standardized: bool) -> None:
        self.standardized = standardized
        dtype = np.float64 if standardized else np.float32
        self.offset: np.ndarray = np.asarray(offset, dtype)
        self.scale: np.ndarray = np.asarray(scale, dtype)

    def _numbers(self, labels: Any) -> np.ndarray:
        """Returns a row of finite numbers for each example, with all the digits that they came with."""
        array = _as_array(labels)
        units = self.units
        if array.size != len(array) * units:
            raise DataError(
                f"label_dimension is {units}, but a batch's labels have shape {array.shape}. "
                "Set label_dimension to the number of labels that an example has."
            )
        try:
            numbers = array if array.dtype.kind in "iuf" else array.astype(np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise DataError(f"A regressor's labels must be numbers ({error}). For classes, use a classifier.") from None
        if not np.isfinite(array if array.dtype.kind in "mM" else numbers).all():  # NaT converts to a finite number.
            raise DataError("A label is missing or infinite. Fill it in, or drop its row.")
        return numbers.reshape(-1, units)


class Classes:
    """One class for each example.

    Attributes:
        keys: The classes by id. Of two, id 1 is the positive one, which is all that heads and metrics need to know.
        order: The classes as `predict` orders `probabilities`: as in `label_keys`, or else sorted.
        also_expected: All the labels of which the training rows are a fold. They decide the classes and their ids.
    """

    def __init__(self, n_classes: int | None, label_keys: Sequence[str | int] | None) -> None:
        check_optional_counts(2, n_classes=n_classes)
        keys = None
        if label_keys is not None:
            keys = [key.item() if isinstance(key, np.generic) else key for key in label_keys]
            if set(map(type, keys)) == {str, int}:  # Beside words, as in YAML's [1, 2, 2A], a number is a word too.
                keys = list(map(str, keys))
            if isinstance(label_keys, str) or not 2 <= len(set(keys)) == len(keys) or len(set(map(type, keys))) > 1:
                raise ConfigError(
                    f"label_keys must list two or more distinct classes of one type, not {label_keys!r}.",
                    argument="label_keys",
                )
            if n_classes not in (None, len(keys)):
                raise ConfigError(f"n_classes is {n_classes}, but label_keys lists {len(keys)}. Leave n_classes out.")
        self._n_classes = n_classes
        self.label_keys = keys
        self.keys: list[Any] = []
        self.order: list[Any] = []
        self.also_expected: Any = None

    @property
    def count(self) -> int:
        """The number of classes, as far as it is known yet."""
        return self._n_classes or len(self.label_keys or self.keys) or 2

    def encode(self, labels: Any) -> np.ndarray:
        values = _one_per_example(labels)
        try:
            return np.fromiter(map(self._ids.__getitem__, values), np.int64, len(values))
        except KeyError:
            return np.fromiter(map(self._id_of, values), np.int64, len(values))

    def reset(self) -> None:
        self._seen = collections.Counter[Any]()
        self._totals = collections.defaultdict[Any, float](float)
        if self.also_expected is not None:
            self._seen.update(_counted(_one_per_example(self.also_expected)))

    def observe(self, labels: Any, weights: np.ndarray | None = None) -> None:
        values = _one_per_example(labels)
        if self.also_expected is None:
            self._seen.update(_counted(values))
        pairs = collections.Counter(values).items() if weights is None else zip(values, weights.tolist(), strict=False)
        for label, weight in pairs:
            self._totals[label] += weight

    def totals(self) -> list[float]:
        """Returns the summed weight of each class's observed examples. Call it after `finish`."""
        ids = list(map(self._id_of, self._totals))
        return np.bincount(ids, list(self._totals.values()), len(self.keys)).tolist()

    def finish(self, defaults: Defaults) -> None:
        if defaults.reconcile_cells and not self.label_keys:
            self._seen = merge_spellings(self._seen)
        order = self._as_spelled(self.label_keys) if self.label_keys else self._infer_keys()
        chooses = defaults.choose_positive and not self.label_keys
        self._set_keys(positive_last({key: self._seen[key] for key in order}) if chooses else order, order)
        self.encode(np.array(sorted(self._seen, key=str), object))  # Raises if a label is not among the keys.
        if not self.label_keys:
            positive = f" The positive one is {self.keys[1]!r}." if len(order) == 2 else ""
            announce(_log, f"Classes: {listed(order)}.{positive}")

    def assumed_keys(self, likely: Sequence[Any]) -> list[Any]:
        """Returns the classes of a model that has seen no labels: those declared, or else the `likely` ones."""
        fits = self._n_classes in (None, len(likely))
        return self.label_keys or list(likely if fits else range(self._n_classes or 0))

    def state_dict(self) -> dict[str, Any]:
        return {"keys": self.keys, "order": self.order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        keys = state["keys"]
        order = state.get("order", keys)
        is_as_declared = keys == order and list(map(_spelling, self.label_keys or ())) == list(map(_spelling, keys))
        if (self.label_keys and not is_as_declared) or self._n_classes not in (None, len(keys)):
            setting = f"label_keys is {self.label_keys}" if self.label_keys else f"n_classes is {self._n_classes}"
            positive = "" if keys == order else f", of which {keys[1]!r} is positive"
            raise SetupChanged(
                f"{setting}, but the saved model has the classes {listed(order)}{positive}. {TO_RESTART}"
            )
        self._set_keys(keys, order)

    def _id_of(self, label: Any) -> int:
        """Finds a class that another container spells differently: TRUE for True, or "012" for 12."""
        if (key := _as_key(label)) in self._ids:
            return self._ids[key]
        if len(alike := [index for each, index in self._ids.items() if _spelling(each) == _spelling(key)]) != 1:
            raise DataError(
                f"The label {key!r} is not one of the model's classes, which are {listed(self.keys)}. "
                "Correct it, or train in a new model_dir with every class listed in label_keys."
            )
        return alike[0]

    def _as_spelled(self, keys: list[Any]) -> list[Any]:
        """Gives classes back the leading zeros that the labels have, and that YAML takes off."""
        padded = {_spelling(each): each for each in self._seen if isinstance(each, str) and re.match(r"0\d", each)}
        if self._seen.keys() <= set(keys) or not padded:
            return list(keys)
        return [padded.get(str(key), str(key)) for key in keys]

    def _infer_keys(self) -> list[Any]:
        if len({type(key) for key in self._seen} - {bool}) > 1:
            raise DataError(f"The labels mix types: {listed(self._seen)}. Make them all text or all whole numbers.")
        keys = sorted(self._seen)
        check_class_lengths(keys)
        count = self._n_classes
        if count and len(keys) < count and self._seen.keys() <= set(range(count)):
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
        if not count and isinstance(keys[0], int) and len(keys) > max(20, self._seen.total() / 2):
            raise DataError(
                f"The {self._seen.total()} labels have {len(keys)} different values. To predict a quantity, use a "
                f"regressor, such as DNNRegressor. If each is a class, give n_classes={len(keys)}."
            )
        return keys

    def _set_keys(self, keys: list[Any], order: list[Any]) -> None:
        self.keys = keys
        self.order = order
        self._ids = {key: index for index, key in enumerate(keys)}


Target = Classes | Scores


def check_class_lengths(labels: Iterable[Any]) -> None:
    for label in labels:
        if isinstance(label, str | bytes) and len(label) > _MAX_CLASS_CHARACTERS:
            raise DataError(
                f"The label that begins {label[:40]!r} is {len(label):,} characters long, and the limit for a class "
                f"is {_MAX_CLASS_CHARACTERS:,}. Correct it, or check that this column is the label."
            )


def _warn_if_float32_rounds(labels: Moments) -> None:
    spread = labels.spread
    step = labels.magnitude * float(np.finfo(np.float32).eps)
    if ((labels.low < labels.high) & (step > spread / 100)).any():
        problem = "rounds away much of what tells them apart"
    elif ((spread > 0) & (spread < 1e-18)).any():
        problem = "rounds their squared errors to zero"
    elif (spread > 1e9).any() or (np.abs(labels.mean) > 1e9).any():
        problem = "can overflow on their gradients, which stalls training"
    else:
        return
    _log.warning(
        "The labels range from %s to %s, and this model computes in float32, which %s. Its loss and scores may "
        "mislead. Shift and scale the labels, or give standardize_labels=True.",
        *(labels.low.min(), labels.high.max(), problem),
    )


def _counted(labels: list[Any]) -> dict[Any, int]:
    return {_as_key(label): count for label, count in collections.Counter(labels).items()}


def _to_float32(numbers: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)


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


def _spelling(key: int | str | bytes) -> str:
    truth = float(key) if isinstance(key, bool) else truth_value(key)
    return plain_code(str(key if truth is None else int(truth)))


def _as_key(label: Any) -> int | str | bytes:
    label = label.item() if isinstance(label, np.generic) else label
    if is_missing(label):
        raise DataError("A label is missing. Fill it in, or drop its row.")
    if isinstance(label, float) and label.is_integer():
        return int(label)
    if not isinstance(label, int | str | bytes):
        raise DataError(f"A class is a whole number or text, not {label!r}. To predict a quantity, use a regressor.")
    return label
