"""A tower maps feature columns to logits, linearly or through a network. A model sums its towers' logits."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.model.context import Context
from estimator.optimizers.gradients import SparseRows
from estimator.tabular.columns.base import Column, DenseColumn, EmbeddingColumn, NumericColumn, categorical_of
from estimator.tabular.columns.values import Values
from estimator.tabular.layers import embeddings, numpy_for
from estimator.tabular.layers.network import Network, Variables
from estimator.tabular.preprocessing.numeric import NumericBlock, Scaling

Labels = Sequence[Hashable] | None
Axes = dict[str, tuple[Labels, ...]]
Features = Mapping[str, Any]
InitialValues = dict[str, np.ndarray | embeddings.LazyTable]

INPUT_LAYER = "input_layer"
LINEAR_INPUT = "linear_input"
LINEAR_BIAS = "linear/bias_weight"

_SIMILAR_WIDTHS = 16  # Embeddings in one such range of widths share a TableGroup, which pads them to the widest.


class Tower(ABC):
    """The `features` of its methods are `encode`'s result: a dense matrix, and each table's ids under its name."""

    @abstractmethod
    def encode(self, values: Values) -> dict[str, Any]: ...

    @abstractmethod
    def build(self, units: int, rng: np.random.Generator) -> InitialValues: ...

    @abstractmethod
    def logits(self, variables: Variables, features: Features, context: Context) -> Any:
        """Returns the logits by operations that autograd can trace."""

    def forward(self, variables: Variables, features: Features, context: Context) -> np.ndarray:
        """Returns the logits in memory that the caller may overwrite, and keeps what `backward` needs."""
        return self.logits(variables, features, context)

    @abstractmethod
    def backward(self, variables: Variables, features: Features, delta: np.ndarray) -> dict[str, Any]:
        """Returns the variables' gradients, given `delta`, the gradient of the last `forward`'s logits."""

    @abstractmethod
    def axes(self, outputs: Labels) -> Axes:
        """Returns a label for each index of each variable's axes, for warm starts. `outputs` labels the logits."""


class LinearTower(Tower):
    """A linear model, with a weight for each numeric value and for each categorical id."""

    def __init__(self, columns: Sequence[Column], scaling: Scaling) -> None:
        numeric = [column for column in columns if isinstance(column, NumericColumn)]
        self._numbers = NumericBlock(numeric, scaling)
        self._spans = {f"linear/{name}/weight": span for name, span in _spans(numeric).items()}
        self._tables = {f"linear/{column.name}/weights": ids for column in columns if (ids := categorical_of(column))}
        self._group = embeddings.TableGroup({name: column.size for name, column in self._tables.items()})

    def encode(self, values: Values) -> dict[str, Any]:
        ids = {name: embeddings.known_ids(column, values) for name, column in self._tables.items()}
        return {LINEAR_INPUT: self._numbers(values), **ids}

    def build(self, units: int, rng: np.random.Generator) -> InitialValues:
        weights = {name: np.zeros((at.stop - at.start, units), np.float32) for name, at in self._spans.items()}
        tables = {name: embeddings.LazyTable((column.size, units)) for name, column in self._tables.items()}
        return {**weights, **tables, LINEAR_BIAS: np.zeros(units, np.float32)}

    def logits(self, variables: Variables, features: Features, context: Context) -> Any:
        x = features[LINEAR_INPUT]
        total = variables[LINEAR_BIAS]
        if self._spans:
            total = total + x @ numpy_for(total).concatenate([variables[name] for name in self._spans])
        return sum((embeddings.combine(variables, name, features[name], len(x)) for name in self._tables), total)

    def backward(self, variables: Variables, features: Features, delta: np.ndarray) -> dict[str, Any]:
        dense = features[LINEAR_INPUT].T @ delta
        gradients: dict[str, np.ndarray | SparseRows] = {name: dense[span] for name, span in self._spans.items()}
        if ids := [features[name] for name in self._tables]:
            gradients |= self._group.gradients(ids, [embeddings.spread(delta, each) for each in ids])
        return gradients | {LINEAR_BIAS: delta.sum(axis=0)}

    def axes(self, outputs: Labels) -> Axes:
        rows = dict.fromkeys(self._spans) | {name: column.labels() for name, column in self._tables.items()}
        return {name: (labels, outputs) for name, labels in rows.items()} | {LINEAR_BIAS: (outputs,)}


class DeepTower(Tower):
    """Concatenates the columns and feeds a network. `encode` leaves embeddings as ids, since they are variables."""

    def __init__(self, columns: Sequence[DenseColumn], scaling: Scaling, network: Network) -> None:
        self._network = network
        spans = _spans(columns)
        self._column_spans = [(column, spans[column.name]) for column in columns]  # Slices of the input layer.
        self._input_width = sum(column.width for column in columns)
        self._embeddings = {
            f"dnn/input_from_feature_columns/{column.name}/weights": (column, span)
            for column, span in self._column_spans
            if isinstance(column, EmbeddingColumn)
        }
        sizes: dict[int, dict[str, int]] = {}
        for name, (table, _) in self._embeddings.items():
            sizes.setdefault(table.dimension // _SIMILAR_WIDTHS, {})[name] = table.categorical_column.size
        self._groups = [embeddings.TableGroup(each) for each in sizes.values()]
        fixed = [column for column in columns if not isinstance(column, EmbeddingColumn)]
        numeric = [column for column in fixed if isinstance(column, NumericColumn)]
        slices = _spans(fixed)
        self._width = sum(column.width for column in fixed)
        self._numbers = NumericBlock(numeric, scaling)
        self._numeric_indices = np.array([i for c in numeric for i in range(self._width)[slices[c.name]]], np.intp)
        self._indicators = [(ids, slices[column.name].start) for column in fixed if (ids := categorical_of(column))]

    def encode(self, values: Values) -> dict[str, Any]:
        matrix = self._numbers(values)
        if self._indicators:
            numbers = matrix
            matrix = np.zeros((values.size, self._width), np.float32)
            matrix[:, self._numeric_indices] = numbers
            for column, start in self._indicators:
                if (only := column.id_of_cell(values.cells)) is not None:
                    matrix[0, start + only] = 1
                    continue
                rows, ids = embeddings.known_ids(column, values)
                np.add.at(matrix.ravel(), rows * self._width + (ids + start), np.float32(1))
        encoded: dict[str, Any] = {INPUT_LAYER: matrix}
        for name, (embedding, _) in self._embeddings.items():
            encoded[name] = embeddings.known_ids(embedding.categorical_column, values)
        return encoded

    def build(self, units: int, rng: np.random.Generator) -> InitialValues:
        variables: InitialValues = {**self._network.build(self._input_width, units, rng)}
        for name, (column, _) in self._embeddings.items():
            variables[name] = embeddings.LazyTable((column.categorical_column.size, column.dimension), rng)
        return variables

    def logits(self, variables: Variables, features: Features, context: Context) -> Any:
        return self._network.logits(variables, self._inputs(variables, features), context)

    def forward(self, variables: Variables, features: Features, context: Context) -> np.ndarray:
        self._last_inputs = self._inputs(variables, features)
        return self._network.forward(variables, self._last_inputs, context)

    def backward(self, variables: Variables, features: Features, delta: np.ndarray) -> dict[str, Any]:
        gradients, first_delta = self._network.backward(variables, self._last_inputs, delta)
        return gradients | self._input_gradients(variables, features, first_delta)

    def axes(self, outputs: Labels) -> Axes:
        axes: Axes = {name: (each.categorical_column.labels(), None) for name, (each, _) in self._embeddings.items()}
        units = itertools.pairwise([self._input_labels(), *[None] * (len(self._network.layers) - 1), outputs])
        for (weights, biases), (below, above) in zip(self._network.layers, units, strict=True):
            axes |= {weights: (below, above), biases: (above,)}
        return axes

    def _input_labels(self) -> list[Hashable]:
        inputs: list[Hashable] = []
        for column, _ in self._column_spans:
            ids = None if isinstance(column, EmbeddingColumn) else categorical_of(column)
            inputs += [(column.name, label) for label in (ids and ids.labels()) or range(column.width)]
        return inputs

    def _inputs(self, variables: Variables, features: Features) -> Any:
        blocks = self._blocks(variables, features)
        return blocks[0] if len(blocks) == 1 else numpy_for(blocks[1]).concatenate(blocks, axis=1)

    def _blocks(self, variables: Variables, features: Features) -> list[Any]:
        """Returns the input layer in pieces: fixed inputs and embeddings by turns."""
        fixed = features[INPUT_LAYER]
        blocks = []
        filled = 0
        for name, (column, span) in self._embeddings.items():
            before = fixed[:, : span.start - filled]
            fixed = fixed[:, span.start - filled :]
            blocks += [before, embeddings.combine(variables, name, features[name], len(fixed), column.combiner)]
            filled = span.stop
        return [*blocks, fixed]

    def _input_gradients(self, variables: Variables, features: Features, delta: np.ndarray) -> dict[str, Any]:
        """Returns the gradients of the variables before the network, given that of its first pre-activation."""
        weights = variables[self._network.layers[0][0]]
        gradients: dict[str, Any] = {}
        for name, (column, span) in self._embeddings.items():
            gradients[name] = embeddings.spread(delta @ weights[span].T, features[name], column.combiner)
        for group in self._groups:
            gradients |= group.gradients([features[name] for name in group.names], [gradients[n] for n in group.names])
        return gradients


def _spans(columns: Sequence[DenseColumn]) -> dict[str, slice]:
    stops = itertools.accumulate(column.width for column in columns)
    return {column.name: slice(stop - column.width, stop) for column, stop in zip(columns, stops, strict=True)}
