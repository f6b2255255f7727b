"""Warm-starts from TensorFlow's canned models: maps variable names and input order, and folds in batch norm."""

import dataclasses
import re

import numpy as np

from estimator.errors import ConfigError
from estimator.model.warm_start import Places
from estimator.run.readers.base import CheckpointReader
from estimator.tabular.columns import base as fc
from estimator.tabular.columns.base import BucketizedColumn, Column, EmbeddingColumn, IndicatorColumn, NumericColumn
from estimator.tabular.columns.categorical import CrossedColumn, HashedColumn, IdentityColumn, VocabularyFileColumn
from estimator.tabular.layers.network import Network
from estimator.tabular.layers.towers import LINEAR_BIAS
from estimator.tabular.preprocessing.targets import UNSCALED
from estimator.tabular.warm_start.from_canned import TABLE, FromCanned
from estimator.tabular.warm_start.state import CannedState

_BATCH_NORM_EPSILON = 1e-3


class FromTensorFlow(FromCanned):
    """A TensorFlow checkpoint holds no columns or classes, so they are assumed to be those of the new model."""

    _source_has_our_names = False

    def __init__(
        self, new: CannedState, network: Network | None, source: CheckpointReader, declared: list[Column]
    ) -> None:
        # tf.contrib.learn also took the columns of tf.feature_column, which then chose the names and the order.
        # An input layer without embeddings has no variables, so only the graph shows which it was.
        names = "\n".join(source.tensors)
        self._is_contrib = {
            "dnn": not (re.search("/kernel|/input_layer/", names) or source.sorts_inputs_by_name()),
            "linear": "/linear_model/" not in names,
        }
        self._inferred = {c.name for columns in new.inferred.values() for c in columns}
        columns = {tower: [_unscaled(c) for c in new.columns.get(tower, ())] for tower in ("dnn", "linear")}
        if self._is_contrib["dnn"]:
            from_files = {c.name for c in declared if isinstance(fc.categorical_of(c), VocabularyFileColumn)}
            columns["dnn"].sort(key=lambda column: _contrib_order(column, column.name in from_files))
        target = {"keys": new.target["order"]} if new.classes else UNSCALED
        old = dataclasses.replace(new, given=columns, inferred={}, target=target, robust=None)
        super().__init__(new, network, source, old)
        if network:
            for index, layer in enumerate(network.layers[1:]):
                self._fold_batch_norm(f"dnn/hiddenlayer_{index}/batchnorm_{index}", *layer)

    def old_name(self, name: str) -> str | None:
        spellings = [name]
        if layer := re.fullmatch(r"(dnn/(?:hiddenlayer_\d+|logits))/(weights|biases)", name):
            spellings.append(f"{layer[1]}/{'kernel' if layer[2] == 'weights' else 'bias'}")
        elif name == LINEAR_BIAS:
            spellings.append("linear/linear_model/bias_weights")
        elif name == "linear/x/weight":  # A bare array is the feature "x" here, and had an empty name there.
            spellings += ["linear/linear_model/x/weights", "linear//weight"]
        elif table := TABLE.fullmatch(name):
            for column in (table[2], re.sub(r"[^\w.\-]", "_", table[2], flags=re.ASCII)):
                deep = f"dnn/input_from_feature_columns/input_layer/{column}/embedding_weights"
                spellings.append(deep if table[1] == "dnn" else f"linear/linear_model/{column}/weights")
        return next(filter(None, map(self.source.find, spellings)), None)

    def carry(self, name: str, old_name: str) -> tuple[np.ndarray, Places]:
        if name in self._axes:
            self._check_columns(name)
        return super().carry(name, old_name)

    def _rescale(self, name: str, values: np.ndarray) -> np.ndarray:
        values = super()._rescale(name, values)
        if name == self._last_bias:
            for centered in self.source.tensors:
                if centered.endswith("centered_bias_weight") and self.source.tensors[centered].shape == values.shape:
                    values = values + self.read(centered)
                    self.notes.append(f"  {centered} is added to {name}.")
        return values

    def _fold_batch_norm(self, scope: str, weights: str, bias: str) -> None:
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
            inputs = self._old.columns["dnn"]
            columns = [c for c in inputs if c.name in self._inferred or isinstance(c, IndicatorColumn)]
        else:
            table = TABLE.fullmatch(name)
            found = table and self._old.column(table[1], table[2])
            columns = [found] if found else []
        for column in columns:
            if column.name in self._inferred:
                raise ConfigError(
                    f"The column {column.name!r} was inferred, and {self.source.path} does not say how TensorFlow read "
                    f"that feature. Declare the columns as they were there, or leave {name!r} out of the warm start."
                )
            ids = fc.categorical_of(column)
            if self._is_contrib[name.partition("/")[0]] and isinstance(ids, CrossedColumn):
                _check_contrib_cross(ids, name)


def _check_contrib_cross(cross: CrossedColumn, variable: str) -> None:
    if cross.hash_key is None:
        raise ConfigError(
            f"tf.contrib.layers crossed {cross.name!r} with an older hash, unless it was given a hash_key. Give the "
            f"column that hash_key, or hash_key='legacy' if it had none; or leave {variable!r} out of the warm start."
        )
    leaves = list(cross.leaves())
    names = [leaf if isinstance(leaf, str) else leaf.name for leaf in leaves]
    is_out_of_order = len(leaves) == len(cross.keys) and names != sorted(names)
    if is_out_of_order or not all(isinstance(leaf, str | BucketizedColumn) for leaf in leaves):
        raise ConfigError(
            f"tf.contrib.layers crossed the values of sparse columns, not their ids. For {cross.name!r}, list the "
            "features' names and any bucketized columns as keys, in the order of their names."
        )


def _unscaled(column: Column) -> Column:
    return dataclasses.replace(column, standardize=False) if isinstance(column, NumericColumn) else column


def _contrib_order(column: Column, from_file: bool) -> tuple[int, int, str]:
    """A sort key that mimics tf.contrib.layers: by a column's class name there, its ids' class name, then its key."""
    kinds = (BucketizedColumn, EmbeddingColumn, IndicatorColumn, NumericColumn)
    id_kinds = (CrossedColumn, HashedColumn, IdentityColumn, object)
    ids = fc.categorical_of(column)
    return (
        next(rank for rank, kind in enumerate(kinds) if isinstance(column, kind)),
        next(rank for rank, kind in enumerate(id_kinds) if isinstance(ids, kind)) + (1 if from_file else 0),
        ids.name if isinstance(ids, CrossedColumn) else column.features[0],
    )
