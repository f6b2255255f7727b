"""Warm-starts one canned model from another whose vocabularies, classes or scaling may differ."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from estimator.model.warm_start import Places, Translation
from estimator.model.warm_start.remapping import places_in
from estimator.run.readers.base import CheckpointReader
from estimator.tabular.columns.base import CategoricalColumn, Column, NumericColumn, categorical_of, to_plain
from estimator.tabular.columns.categorical import CrossedColumn
from estimator.tabular.layers.network import Network
from estimator.tabular.layers.numeric_embeddings import deep_tower
from estimator.tabular.layers.towers import LINEAR_BIAS, Axes, LinearTower
from estimator.tabular.preprocessing.numeric import scaling_terms
from estimator.tabular.warm_start.state import CannedState

TABLE = re.compile(r"(linear|dnn)/(?:input_from_feature_columns/)?(.+)/weights?")


class FromCanned(Translation):
    """Remaps each variable by the label of each index along its axes, as `axes_of` gives them."""

    _source_has_our_names = True

    def __init__(self, new: CannedState, network: Network | None, source: CheckpointReader, old: CannedState) -> None:
        super().__init__(source)
        depth = len({match[0] for name in source.tensors if (match := re.match(r"dnn/hiddenlayer_\d+", name))})
        old_network = Network([1] * depth, "relu", None)
        self._old = old
        self._new = new
        self._axes = axes_of(new, network)
        self._old_axes = axes_of(old, old_network)
        self._rescaled: dict[str, tuple[str, np.ndarray, np.ndarray]] = {}  # weights -> (bias, gain, offset)
        if columns := old.columns.get("dnn"):
            self._plan_rescaling("dnn", columns, *old_network.layers[0])
        for column in old.columns.get("linear", ()):
            if isinstance(column, NumericColumn):
                self._plan_rescaling("linear", [column], f"linear/{column.name}/weight", LINEAR_BIAS)
        self._last_bias = "dnn/logits/biases" if network and old.columns.get("dnn") else LINEAR_BIAS
        self._rehashed = {
            (tower, column.name)
            for tower, columns in old.columns.items()
            for column in columns
            if (now := self._new.column(tower, column.name)) and _is_rehashed(column, now)
        }
        self.notes += [f"  The ids of {name!r} have a new meaning." for name in sorted({n for _, n in self._rehashed})]

    def carry(self, name: str, old_name: str) -> tuple[np.ndarray, Places]:
        canonical = old_name if self._source_has_our_names else name
        values = self._in_new_units(name, self._rescale(canonical, self.read(old_name)))
        places = {}
        new_axes = self._axes.get(name, ())
        old_axes = self._old_axes.get(canonical, ())
        if not len(new_axes) == len(old_axes) == values.ndim:
            return values, {}
        for axis, (new, old) in enumerate(zip(new_axes, old_axes, strict=True)):
            if new is None or old is None or len(old) != values.shape[axis]:
                continue
            if axis == values.ndim - 1:
                values, old = self._as_new_logits(values, old)
            elif self._is_first_layer(name):
                old = [None if ("dnn", label[0]) in self._rehashed else label for label in old]  # type: ignore[index]
            if list(new) != list(old):
                places[axis] = places_in(old, new)
        if (table := TABLE.fullmatch(name)) and table.groups() in self._rehashed:
            places[0] = np.full(len(values), -1)  # If the size differs too, that is an error like any other shape.
        return values, places

    def _is_first_layer(self, name: str) -> bool:
        return name.startswith(("dnn/hiddenlayer_", "dnn/logits/")) and self._axes[name][0] is not None

    def _as_new_logits(self, values: np.ndarray, labels: Sequence[Hashable]) -> tuple[np.ndarray, Sequence[Hashable]]:
        """Converts to or from a binary head, whose one logit is that of class 1 minus that of class 0."""
        old = self._old.classes
        new = self._new.classes
        if old == new:
            return values, labels
        if len(old) == 2:
            values = np.concatenate([np.zeros_like(values), values], axis=-1)
        if len(new) != 2:
            return values, old
        if new[0] not in old or new[1] not in old:
            return values, [None] * len(old)
        return values[..., [old.index(new[1])]] - values[..., [old.index(new[0])]], new[1:]

    def _in_new_units(self, name: str, values: np.ndarray) -> np.ndarray:
        """Converts a regressor's output weights, so that `offset + scale * output` stays the same."""
        old = self._old.target
        new = self._new.target
        if old == new or not ("scale" in old and "scale" in new and name.startswith(("dnn/logits/", "linear/"))):
            return values
        if not {np.size(old["scale"]), np.size(new["scale"])} <= {1, values.shape[-1]}:  # The shape is refused later.
            return values
        shift = np.subtract(old["offset"], new["offset"]) if name == self._last_bias else 0
        return (values * np.array(old["scale"]) + shift) / np.array(new["scale"])

    def _plan_rescaling(self, tower: str, columns: Sequence[Any], weights: str, bias: str) -> None:
        """Finds how each old input follows from the new one: `old = gain * new + offset`."""
        gains = []
        offsets = []
        for column in columns:
            gain = np.ones(column.width)
            offset = np.zeros(column.width)
            now = self._new.column(tower, column.name)
            if isinstance(column, NumericColumn) and isinstance(now, NumericColumn) and now.width == column.width:
                old_shift, old_factor, _ = scaling_terms(column, self._old.scaling)
                shift, factor, _ = scaling_terms(now, self._new.scaling)
                gain = old_factor / factor
                offset = (shift - old_shift) * old_factor
            gains.append(gain)
            offsets.append(offset)
        gain = np.concatenate(gains)
        offset = np.concatenate(offsets)
        if (gain != 1).any() or offset.any():
            if inputs := self._old_axes[weights][0]:  # Numeric embeddings add inputs after those of the columns.
                added = (0, len(inputs) - len(gain))
                gain = np.pad(gain, added, constant_values=1)
                offset = np.pad(offset, added)
            self._rescaled[weights] = bias, gain, offset
            self.notes.append(f"  {weights} and {bias} are converted to this model's scaling of numbers.")

    def _rescale(self, name: str, values: np.ndarray) -> np.ndarray:
        for weights, (bias, gain, offset) in self._rescaled.items():
            if name == weights and values.shape[:-1] == gain.shape:
                values = values * gain[:, None]
            elif name == bias and (old_name := self.old_name(weights)):
                matrix = self.source.read(old_name)
                if matrix.shape == offset.shape + values.shape:
                    values = values + offset @ matrix
        return values


def axes_of(state: CannedState, network: Network | None) -> Axes:
    """Returns, for each axis of each variable, what each index stands for, or None if it has no meaning of its own.

    An index may stand for a token, `("oov", bucket, buckets)`, a class, or a network's input `(column name, label)`.
    """
    outputs = state.classes[1:] if len(state.classes) == 2 else state.classes or None
    axes = Axes()
    if network and (columns := state.columns.get("dnn")):
        axes |= deep_tower(columns, state.scaling, network, state.robust).axes(outputs)
    if columns := state.columns.get("linear"):
        axes |= LinearTower(columns, state.scaling).axes(outputs)
    return axes


def _is_rehashed(old: Column, new: Column) -> bool:
    """Tells whether a hashed or crossed column now maps values to other ids, so its old rows are useless."""
    before = categorical_of(old)
    now = categorical_of(new)
    if before is None or now is None or None not in (before.labels(), now.labels()):
        return False
    return not _keeps_ids(before, now)


def _keeps_ids(old: str | CategoricalColumn, new: str | CategoricalColumn) -> bool:
    if isinstance(old, CrossedColumn) and isinstance(new, CrossedColumn):
        alike = (old.size, old.hash_key, len(old.keys)) == (new.size, new.hash_key, len(new.keys))
        return alike and all(map(_keeps_ids, old.keys, new.keys))
    if isinstance(old, str) or isinstance(new, str) or (before := old.labels()) is None or not (now := new.labels()):
        return bool(to_plain(old) == to_plain(new))
    return old.name == new.name and all(one == other for one, other in zip(before, now, strict=False))
