"""What a batch is made of (arrays, SparseTensors and dicts of those) and the few operations on its rows."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.errors import DataError

Batch = tuple[dict[str, Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class SparseTensor:
    """Rows of unequal length: `values[i]` stands at `indices[i]` in an array of shape `dense_shape`.

    Entries are in the order of their rows. Indexing by a slice or by an array of row numbers selects rows.
    """

    indices: np.ndarray
    values: np.ndarray
    dense_shape: np.ndarray

    def __init__(self, indices: Any, values: Any, dense_shape: Any) -> None:
        dense_shape, values = np.asarray(dense_shape, np.int64), np.asarray(values)
        indices = np.asarray(indices, np.int64)
        if indices.size != len(values) * len(dense_shape):
            raise DataError(
                f"A SparseTensor of {len(values)} values in {len(dense_shape)} dimensions needs indices of shape "
                f"{(len(values), len(dense_shape))}, not {indices.shape}."
            )
        indices = indices.reshape(len(values), len(dense_shape))
        if (indices[1:, 0] < indices[:-1, 0]).any():
            order = np.argsort(indices[:, 0], kind="stable")
            indices, values = indices[order], values[order]
        vars(self).update(indices=indices, values=values, dense_shape=dense_shape)

    def __len__(self) -> int:
        return int(self.dense_shape[0])

    def __getitem__(self, rows: slice | np.ndarray) -> "SparseTensor":
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        starts = np.searchsorted(self.indices[:, 0], numbers, "left")
        lengths = np.searchsorted(self.indices[:, 0], numbers, "right") - starts
        new_rows, places = ragged_indices(lengths).T
        entries = starts[new_rows] + places
        indices = self.indices[entries]
        indices[:, 0] = new_rows
        return SparseTensor(indices, self.values[entries], [len(numbers), *self.dense_shape[1:]])


def ragged_indices(lengths: np.ndarray) -> np.ndarray:
    """Returns the (row, column) of every entry of rows that have these lengths."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return np.stack([rows, np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows]], axis=1)


def count_rows(features: Any) -> int:
    """Returns the number of examples in a batch's features: the length of the first one that has a length."""
    if isinstance(features, dict) and (shape := getattr(next(iter(features.values()), None), "shape", None)):
        return shape[0]  # The usual case, which every step meets.
    for leaf in leaves(features):
        if getattr(leaf, "ndim", 1) and hasattr(leaf, "__len__") and not isinstance(leaf, str | bytes):
            return len(leaf)
    raise DataError("A batch has no feature with one row per example, so its examples cannot be counted.")


def part_of(batch: Batch, row_slice: Callable[[int], slice]) -> tuple[int, Batch]:
    """Returns a batch's size, and its rows `row_slice(size)`."""
    size = count_rows(batch[0])
    return size, select(batch, row_slice(size))


def select(tree: Any, rows: int | slice | np.ndarray) -> Any:
    """Indexes the rows of every array in nested dicts and tuples."""
    if type(tree) is np.ndarray:
        return tree[rows]
    if isinstance(tree, dict | Mapping):
        return {name: leaf[rows] if type(leaf) is np.ndarray else select(leaf, rows) for name, leaf in tree.items()}
    if isinstance(tree, tuple):
        return tuple(select(item, rows) for item in tree)
    if isinstance(tree, SparseTensor) and isinstance(rows, int):
        return tree[rows : rows + 1]
    return None if tree is None else tree[rows]


def stack(examples: Sequence[Any]) -> Any:
    """Joins single examples, as `select` gives them, into a batch."""
    first = examples[0]
    if isinstance(first, Mapping):
        return {name: stack([example[name] for example in examples]) for name in first}
    if isinstance(first, tuple):
        return tuple(stack(items) for items in zip(*examples, strict=True))
    if isinstance(first, SparseTensor):
        indices = np.concatenate([example.indices for example in examples])
        indices[:, 0] = np.repeat(np.arange(len(examples)), [len(example.values) for example in examples])
        shape = np.max([example.dense_shape for example in examples], axis=0)
        return SparseTensor(indices, np.concatenate([each.values for each in examples]), [len(examples), *shape[1:]])
    return None if first is None else np.array(examples, object if isinstance(first, str | bytes) else None)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | Mapping):
        for item in tree.values():
            yield from leaves(item)
    elif isinstance(tree, tuple):
        for item in tree:
            yield from leaves(item)
    elif tree is not None:
        yield tree


def is_data_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


def frame_columns(frame: Any) -> dict[str, np.ndarray]:
    names = [str(name) for name in frame.columns]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise DataError(f"The DataFrame has more than one column named {repeated[0]!r}. Rename or drop one.")
    return {str(name): series_values(frame[name]) for name in frame.columns}


def series_values(series: Any) -> np.ndarray:
    """Returns a pandas column as the table readers would: missing numbers are NaN and missing text is empty."""
    values = np.asarray(series.to_numpy())
    if values.dtype == object and hasattr(series, "isna") and (missing := np.asarray(series.isna())).any():
        if all(isinstance(value, int | float | np.number | np.bool_) for value in values[~missing]):
            return np.where(missing, np.nan, values).astype(np.float64)
        return np.where(missing, "", values)
    return values


def normalise(batch: Any) -> Batch:
    """Returns whatever an input yielded as (dict of features, labels)."""
    if not isinstance(batch, (tuple, list)):
        features, labels = batch, None
    elif len(batch) == 2:
        features, labels = batch
    elif len(batch) == 1:
        features, labels = batch[0], None
    else:
        raise DataError(
            f"The input gave a {type(batch).__name__} of {len(batch)} items, but a batch is (features, labels). "
            "Put several features, or example weights, into a dict."
        )
    if type(features) is not dict:
        if is_data_frame(features):
            features = frame_columns(features)
        else:
            features = dict(features) if isinstance(features, Mapping) else {"x": features}
    if labels is not None and hasattr(labels, "to_numpy"):
        labels = np.asarray(labels.to_numpy())
    return features, labels


def fingerprint(tree: Any) -> str:
    """Returns a hash of the contents that is the same in every process. Objects of unknown kinds add nothing."""
    digest = hashlib.blake2b(digest_size=8)

    def add(value: Any) -> None:
        if isinstance(value, Mapping):
            add(sorted(((str(name), item) for name, item in value.items()), key=lambda pair: pair[0]))
        elif isinstance(value, tuple | list):
            for item in value:
                add(item)
        elif isinstance(value, SparseTensor):
            add((value.indices, value.values))
        elif isinstance(value, str | bytes | int | float):
            digest.update(repr(value).encode())
        elif hasattr(value, "detach"):  # A torch tensor, which may be of a type or on a device that NumPy lacks.
            add(value.detach().cpu().to_dense().double().numpy())
        elif hasattr(value, "__array__"):
            array = np.asarray(value)
            if array.dtype.kind in "OSUT":
                add(array.tolist())
            else:
                digest.update(array.tobytes())

    add(tree)
    return digest.hexdigest()
