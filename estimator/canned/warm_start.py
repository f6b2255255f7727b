"""What a canned model knows for a warm start: which rows are which tokens, and TensorFlow's names and order."""

import dataclasses
import re
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from estimator.canned import inheritance
from estimator.canned.categorical import CrossedColumn, HashedColumn, IdentityColumn, VocabularyFileColumn
from estimator.canned.columns import (
    BucketizedColumn,
    CategoricalColumn,
    Column,
    EmbeddingColumn,
    IndicatorColumn,
    NumericColumn,
    categorical_of,
    to_plain,
)
from estimator.canned.inheritance import Layout
from estimator.canned.network import Network
from estimator.canned.numeric import terms
from estimator.canned.parts import LINEAR_BIAS, Axes, Deep, Wide
from estimator.checkpoints.remapping import places_in
from estimator.checkpoints.source import Source
from estimator.checkpoints.tensorflow import TensorFlowCheckpoint
from estimator.checkpoints.warm_start import Places, Translation
from estimator.errors import ConfigError

if TYPE_CHECKING:
    from estimator.canned.model import CannedModel

_BATCH_NORM_EPSILON = 1e-3
_TABLE = re.compile(r"(linear|dnn)/(?:input_from_feature_columns/)?(.+)/weights?")


def translation(model: "CannedModel", source: Source) -> Translation:
    if old := inheritance.layout_of(source):
        return _Between(model, source, old)
    return _FromTensorFlow(model, source) if isinstance(source, TensorFlowCheckpoint) else Translation(source)


class _Between(Translation):
    """From one canned model to another, by what each place along each axis stands for."""

    def __init__(self, model: "CannedModel", source: Source, old: Layout) -> None:
        super().__init__(source)
        self._old, self._new = old, Layout.of(model.state_dict())
        self._axes, self._old_axes = model._axes(), Axes()
        self._rescaled: dict[str, tuple[str, np.ndarray, np.ndarray]] = {}  # By weights: their bias, gains and drifts.
        outputs = old.classes[1:] if len(old.classes) == 2 else old.classes or None
        if columns := old.columns.get("dnn"):
            depth = len({match[0] for name in source.tensors if (match := re.match(r"dnn/hiddenlayer_\d+", name))})
            network = Network([1] * depth, "relu", None)
            self._old_axes |= Deep(columns, old.scaling, network).axes(outputs)
            self._note_scaling("dnn", columns, *network.layers[0])
        if columns := old.columns.get("linear"):
            self._old_axes |= Wide(columns, old.scaling).axes(outputs)
            for column in columns:
                if isinstance(column, NumericColumn):
                    self._note_scaling("linear", [column], f"linear/{column.name}/weight", LINEAR_BIAS)
        self._rehashed = {
            (part, column.name)
            for part, columns in old.columns.items()
            for column in columns
            if (now := self._new.column(part, column.name)) and _is_rehashed(column, now)
        }
        self.notes += [f"  The ids of {name!r} have a new meaning." for name in sorted({n for _, n in self._rehashed})]

    def carry(self, name: str, old_name: str) -> tuple[np.ndarray, Places]:
        known_as = self._known_as(name, old_name)
        values, places = self._rescale(known_as, self.read(old_name)), {}
        new_axes, old_axes = self._axes.get(name, ()), self._old_axes.get(known_as, ())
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
        if (table := _TABLE.fullmatch(name)) and table.groups() in self._rehashed:
            places[0] = np.full(len(values), -1)  # If the size differs too, that is an error like any other shape.
        return values, places

    def _known_as(self, name: str, old_name: str) -> str:
        """Returns our name for the variable that the source's model had in this role."""
        return old_name

    def _is_first_layer(self, name: str) -> bool:
        return name.startswith(("dnn/hiddenlayer_", "dnn/logits/")) and self._axes[name][0] is not None

    def _as_new_logits(self, values: np.ndarray, labels: Sequence[Hashable]) -> tuple[np.ndarray, Sequence[Hashable]]:
        """Two classes share one logit: that of the second, less that of the first."""
        old, new = self._old.classes, self._new.classes
        if old == new:
            return values, labels
        if len(old) == 2:
            values = np.concatenate([np.zeros_like(values), values], axis=-1)
        if len(new) != 2:
            return values, old
        if new[0] not in old or new[1] not in old:
            return values, [None] * len(old)
        return values[..., [old.index(new[1])]] - values[..., [old.index(new[0])]], new[1:]

    def _note_scaling(self, part: str, columns: Sequence[Any], weights: str, bias: str) -> None:
        """Finds how each old input follows from the new one: `old = gain * new + drift`."""
        gains, drifts = [], []
        for column in columns:
            gain, drift = np.ones(column.width), np.zeros(column.width)
            now = self._new.column(part, column.name)
            if isinstance(column, NumericColumn) and isinstance(now, NumericColumn) and now.width == column.width:
                old_shift, old_factor, _ = terms(column, self._old.scaling)
                shift, factor, _ = terms(now, self._new.scaling)
                gain, drift = old_factor / factor, (shift - old_shift) * old_factor
            gains.append(gain)
            drifts.append(drift)
        gain, drift = np.concatenate(gains), np.concatenate(drifts)
        if (gain != 1).any() or drift.any():
            self._rescaled[weights] = bias, gain, drift
            self.notes.append(f"  {weights} and {bias} are converted to this model's scaling of numbers.")

    def _rescale(self, name: str, values: np.ndarray) -> np.ndarray:
        for weights, (bias, gain, drift) in self._rescaled.items():
            if name == weights and values.shape[:-1] == gain.shape:
                values = values * gain[:, None]
            elif name == bias and (old_name := self.old_name(weights)):
                matrix = self.source.read(old_name)
                if matrix.shape == drift.shape + values.shape:
                    values = values + drift @ matrix
        return values


class _FromTensorFlow(_Between):
    """Its checkpoints hold no columns and no classes, so they are taken to be those of the new model."""

    def __init__(self, model: "CannedModel", source: TensorFlowCheckpoint) -> None:
        # tf.contrib.learn also took the columns of tf.feature_column, which then chose the names and the order.
        # An input layer without embeddings has no variables, so only the graph shows which it was.
        names = "\n".join(source.tensors)
        self._is_contrib = {
            "dnn": not (re.search("/kernel|/input_layer/", names) or source.graph_mentions("_columns/input_layer/")),
            "linear": "/linear_model/" not in names,
        }
        self._inferred = {c.name for columns in Layout.of(model.state_dict()).inferred.values() for c in columns}
        columns = {part: [_unscaled(c) for c in model._selection.columns(part)] for part in ("dnn", "linear")}
        if self._is_contrib["dnn"]:
            from_files = {c.name for c in model._selection.declared("dnn") if _is_from_file(c)}
            columns["dnn"].sort(key=lambda column: _contrib_order(column, column.name in from_files))
        old = dataclasses.replace(Layout.of(model.state_dict()), given=columns, inferred={})
        super().__init__(model, source, old)
        self._last_bias = "dnn/logits/biases" if columns["dnn"] else LINEAR_BIAS
        if model._network:
            for index, layer in enumerate(model._network.layers[1:]):
                self._note_batch_norm(f"dnn/hiddenlayer_{index}/batchnorm_{index}", *layer)

    def old_name(self, name: str) -> str | None:
        spellings = [name]
        if layer := re.fullmatch(r"(dnn/(?:hiddenlayer_\d+|logits))/(weights|biases)", name):
            spellings.append(f"{layer[1]}/{'kernel' if layer[2] == 'weights' else 'bias'}")
        elif name == LINEAR_BIAS:
            spellings.append("linear/linear_model/bias_weights")
        elif name == "linear/x/weight":  # A bare array is the feature "x" here, and had an empty name there.
            spellings += ["linear/linear_model/x/weights", "linear//weight"]
        elif table := _TABLE.fullmatch(name):
            for column in (table[2], re.sub(r"[^\w.\-]", "_", table[2], flags=re.ASCII)):
                deep = f"dnn/input_from_feature_columns/input_layer/{column}/embedding_weights"
                spellings.append(deep if table[1] == "dnn" else f"linear/linear_model/{column}/weights")
        return next(filter(None, map(self.source.find, spellings)), None)

    def carry(self, name: str, old_name: str) -> tuple[np.ndarray, Places]:
        if name in self._axes:
            self._check_columns(name)
        values, places = super().carry(name, old_name)
        if name == self._last_bias:
            for centered in self.source.tensors:
                if centered.endswith("centered_bias_weight") and self.source.tensors[centered].shape == values.shape:
                    values = values + self.read(centered)
                    self.notes.append(f"  {centered} is added to {name}.")
        return values, places

    def _known_as(self, name: str, old_name: str) -> str:
        return name

    def _note_batch_norm(self, scope: str, weights: str, bias: str) -> None:
        """tf.estimator normalised after the activation. Outside training that only rescales the next layer's input."""
        if f"{scope}/gamma" in self.source.tensors:
            names = (f"{scope}/{term}" for term in ("gamma", "beta", "moving_mean", "moving_variance"))
            gamma, beta, mean, variance = (self.read(self.source.require(name)) for name in names)
            if not gamma.shape == beta.shape == mean.shape == variance.shape:
                raise ConfigError(f"The tensors of {scope} in {self.source.path} differ in shape.")
            gain = gamma / np.sqrt(variance + _BATCH_NORM_EPSILON)
            self._rescaled[weights] = bias, gain, beta - gain * mean
            self.notes.append(f"  {scope} is folded into {weights} and {bias}, and takes no further part in training.")

    def _check_columns(self, name: str) -> None:
        if name.endswith("/weights") and self._is_first_layer(name):
            columns = [
                c for c in self._old.columns["dnn"] if c.name in self._inferred or isinstance(c, IndicatorColumn)
            ]
        else:
            table = _TABLE.fullmatch(name)
            columns = [column] if table and (column := self._old.column(table[1], table[2])) else []
        for column in columns:
            if column.name in self._inferred:
                raise ConfigError(
                    f"The column {column.name!r} was inferred, and {self.source.path} does not say how TensorFlow read "
                    f"that feature. Declare the columns as they were there, or leave {name!r} out of the warm start."
                )
            if self._is_contrib[name.partition("/")[0]] and isinstance(ids := categorical_of(column), CrossedColumn):
                _check_contrib_cross(ids, name)


def _check_contrib_cross(cross: CrossedColumn, variable: str) -> None:
    if cross.hash_key is None:
        raise ConfigError(
            f"tf.contrib.layers crossed {cross.name!r} with an older hash, unless it was given a hash_key. Give the "
            f"column that hash_key, or hash_key='legacy' if it had none; or leave {variable!r} out of the warm start."
        )
    leaves = list(cross._leaves())
    names = [leaf if isinstance(leaf, str) else leaf.name for leaf in leaves]
    if not all(isinstance(leaf, str | BucketizedColumn) for leaf in leaves) or (
        len(leaves) == len(cross.keys) and names != sorted(names)
    ):
        raise ConfigError(
            f"tf.contrib.layers crossed the values of sparse columns, not their ids. For {cross.name!r}, list the "
            "features' names and any bucketized columns as keys, in the order of their names."
        )


def _unscaled(column: Column) -> Column:
    return dataclasses.replace(column, standardize=False) if isinstance(column, NumericColumn) else column


def _is_from_file(column: Column) -> bool:
    return isinstance(categorical_of(column), VocabularyFileColumn)


def _contrib_order(column: Column, from_file: bool) -> tuple[int, int, str]:
    """tf.contrib.layers sorts columns as it prints them: its name for their class, then for that of their ids."""
    kinds = (BucketizedColumn, EmbeddingColumn, IndicatorColumn, NumericColumn)
    id_kinds = (CrossedColumn, HashedColumn, IdentityColumn, object)
    ids = categorical_of(column)
    return (
        next(rank for rank, kind in enumerate(kinds) if isinstance(column, kind)),
        next(rank for rank, kind in enumerate(id_kinds) if isinstance(ids, kind)) + from_file,
        ids.name if isinstance(ids, CrossedColumn) else column.features[0],
    )


def _is_rehashed(old: Column, new: Column) -> bool:
    """Tells whether ids that have no labels to be matched by now stand for other values."""
    before, now = categorical_of(old), categorical_of(new)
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
