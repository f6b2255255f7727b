"""The elements of a tf.data pipeline, as references that are resolved only when a batch is needed.

Shuffling, repeating and skipping move references about, so a resumed run finds its place without reading any data.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import estimator
from estimator.compat.tensors import as_arrays
from estimator.data import SparseTensor
from estimator.data.batches import leaves, map_leaves, select
from estimator.errors import DataError

_MEMO_BYTES, _LEAF_BYTES = 256 << 20, 150


class Block:
    """Holds elements. In this base class, a row is a tuple of the element itself."""

    def take(self, rows: list[Any]) -> list[Any]:
        return [value for (value,) in rows]

    def stacked(self, rows: list[Any]) -> Any:
        return stack(self.take(rows))


Reference = tuple[Block, Any]
VALUES = Block()


class Slices(Block):
    """The rows of arrays."""

    def __init__(self, tensors: Any) -> None:
        self._arrays = as_arrays(tensors)
        lengths = {len(leaf) if getattr(leaf, "ndim", 1) else None for leaf in leaves(self._arrays)}
        if len(lengths) != 1 or None in lengths:
            raise DataError(f"Every feature and label needs one row per example, but their lengths are {lengths}.")
        self.length: int = lengths.pop() or 0

    def take(self, rows: list[int]) -> list[Any]:
        return [row_of(self._arrays, row) for row in rows]

    def stacked(self, rows: list[int]) -> Any:
        return select(self._arrays, np.array(rows))


class Records(Block):
    """The records or lines of one file."""

    def __init__(self, path: str, reader: Any) -> None:
        self._source = estimator.read_batch_examples(path, 1, reader, randomize_input=False).spec.source
        self.length = len(self._source)

    def take(self, rows: list[int]) -> list[Any]:
        return list(self.stacked(rows))

    def stacked(self, rows: list[int]) -> Any:
        return self._source.read(np.array(rows))[0]["x"]


class Batches(Block):
    """A row is a list of references."""

    def __init__(self, join: Callable[[list[Any]], Any] | None = None) -> None:
        self._join = join

    def take(self, rows: list[list[Reference]]) -> list[Any]:
        return [self._batch(references) for references in rows]

    def _batch(self, references: list[Reference]) -> Any:
        blocks, rows = zip(*references, strict=True)
        if self._join is None and len(set(blocks)) == 1:
            return blocks[0].stacked(list(rows))
        return (self._join or stack)(resolve(references))


class Mapped(Block):
    """Another block's elements after a function.

    TensorFlow traced that function once, so it is pure, and results are kept for later epochs as far as room allows.
    """

    _room = _MEMO_BYTES  # Shared by all.

    def __init__(self, block: Block, function: Callable[..., Any]) -> None:
        self._block, self._function, self._bytes = block, function, 0
        self._memo: dict[int, Any] = {}

    def __del__(self) -> None:
        type(self)._room += self._bytes  # noqa: SLF001

    def take(self, rows: list[Any]) -> list[Any]:
        if not isinstance(rows[0], int):
            return [self._mapped(element) for element in self._block.take(rows)]
        new = [row for row in rows if row not in self._memo]
        made = dict(zip(new, map(self._mapped, self._block.take(new)), strict=True)) if new else {}
        if made and Mapped._room > 0:
            size = sum(_LEAF_BYTES + getattr(leaf, "values", leaf).nbytes for leaf in leaves(made))
            self._memo |= made
            self._bytes, Mapped._room = self._bytes + size, Mapped._room - size
        return [made[row] if row in made else self._memo[row] for row in rows]

    def _mapped(self, element: Any) -> Any:
        result = call(self._function, element)
        return as_arrays(tuple(result) if isinstance(result, list) else result)


def resolve(references: Sequence[Reference]) -> list[Any]:
    """Returns the elements, with one read from each block."""
    rows = collections.defaultdict(list)
    for block, row in references:
        rows[block].append(row)
    elements = {block: iter(block.take(each)) for block, each in rows.items()}
    return [next(elements[block]) for block, _ in references]


def copied(element: Any) -> Any:
    """Returns an element that a script may change in place, as `features.pop(...)` and `x /= 255` do."""
    return map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, element)


def call(function: Callable[..., Any], element: Any) -> Any:
    return function(*copied(element)) if type(element) is tuple else function(copied(element))


def row_of(batch: Any, row: int) -> Any:
    def one(leaf: Any) -> Any:
        if not isinstance(leaf, SparseTensor):
            return None if leaf is None else leaf[row, ...]
        leaf = leaf[row : row + 1]
        return SparseTensor(leaf.indices[:, 1:], leaf.values, leaf.dense_shape[1:])

    return map_leaves(one, batch)


def stack(elements: Sequence[Any], *, pad: bool = False) -> Any:
    """Joins elements along a new first axis. With `pad`, shorter ones are filled up with zeros or empty text."""
    first = elements[0]
    if isinstance(first, Mapping):
        return {name: stack([each[name] for each in elements], pad=pad) for name in first}
    if isinstance(first, tuple):
        return tuple(stack(parts, pad=pad) for parts in zip(*elements, strict=True))
    if isinstance(first, SparseTensor):
        rows = np.repeat(np.arange(len(elements)), [len(each.values) for each in elements])
        indices = np.column_stack([rows, np.concatenate([each.indices for each in elements])])
        shape = np.max([each.dense_shape for each in elements], axis=0)
        return SparseTensor(indices, np.concatenate([each.values for each in elements]), [len(elements), *shape])
    if first is None:
        return None
    shapes, dtype = {getattr(each, "shape", ()) for each in elements}, getattr(first, "dtype", np.dtype(object))
    if len(shapes) > 1 and not pad:
        raise DataError(f"Cannot batch elements of the shapes {sorted(shapes)}. Use padded_batch, or a VarLenFeature.")
    if shapes == {()}:
        return np.array([each[()] if isinstance(each, np.ndarray) else each for each in elements], dtype)
    batch = np.full((len(elements), *np.max(list(shapes), axis=0)), b"" if dtype.kind == "O" else 0, dtype)
    for row, each in enumerate(elements):
        batch[row][tuple(slice(size) for size in each.shape)] = each
    return batch
