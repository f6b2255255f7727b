"""What a batch is made of (arrays and SparseTensors, in dicts, tuples and dataclasses), and operations on it."""

import copy
import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.data.containers import frame_columns, is_data_frame, to_array
from estimator.errors import DataError

Batch = tuple[dict[str, Any], Any]

_PLAIN_LABELS = (np.ndarray, type(None))
_BATCH_FORMS = (
    "a batch is (features, labels), or (features, labels, index) with a whole number or a name for each example. "
    "Put several features, or example weights, into a dict."
)


@dataclasses.dataclass(frozen=True, eq=False)
class SparseTensor:
    """Rows of unequal length: `values[i]` stands at `indices[i]` in an array of shape `dense_shape`.

    Entries are in the order of their rows. Indexing by a slice or by an array of row numbers selects rows.
    """

    indices: np.ndarray
    values: np.ndarray
    dense_shape: np.ndarray

    def __init__(self, indices: Any, values: Any, dense_shape: Any) -> None:
        dense_shape = np.asarray(dense_shape, np.int64)
        values = np.asarray(values)
        indices = np.asarray(indices, np.int64)
        if indices.size != len(values) * len(dense_shape):
            raise DataError(
                f"A SparseTensor of {len(values)} values in {len(dense_shape)} dimensions needs indices of shape "
                f"{(len(values), len(dense_shape))}, not {indices.shape}."
            )
        indices = indices.reshape(len(values), len(dense_shape))
        if (indices[1:, 0] < indices[:-1, 0]).any():
            order = np.argsort(indices[:, 0], kind="stable")
            indices = indices[order]
            values = values[order]
        self.set_fields(indices, values, dense_shape)

    def set_fields(self, indices: np.ndarray, values: np.ndarray, dense_shape: np.ndarray) -> None:
        """Only for a tensor that is being made. Afterwards it is frozen."""
        object.__setattr__(self, "indices", indices)
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "dense_shape", dense_shape)

    def __len__(self) -> int:
        return int(self.dense_shape[0])

    def __getitem__(self, rows: slice | np.ndarray) -> "SparseTensor":
        if isinstance(rows, slice) and rows.step in (None, 1):
            return self._run(range(len(self))[rows])
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        starts = np.searchsorted(self.indices[:, 0], numbers, "left")
        lengths = np.searchsorted(self.indices[:, 0], numbers, "right") - starts
        new_rows, places = ragged_indices(lengths).T
        entries = starts[new_rows] + places
        indices = self.indices[entries]
        indices[:, 0] = new_rows
        return SparseTensor(indices, self.values[entries], [len(numbers), *self.dense_shape[1:]])

    def _run(self, rows: range) -> "SparseTensor":
        """Selects neighbouring rows, whose entries are neighbours too."""
        entries = slice(*self.indices[:, 0].searchsorted((rows.start, rows.stop)))
        indices = self.indices[entries].copy()
        indices[:, 0] -= rows.start
        return ordered_sparse(indices, self.values[entries], [len(rows), *self.dense_shape[1:]])


def ordered_sparse(indices: np.ndarray, values: np.ndarray, dense_shape: Sequence[Any]) -> SparseTensor:
    """Skips the constructor's checks, for int64 indices that are known to be in the order of their rows."""
    tensor = object.__new__(SparseTensor)
    tensor.set_fields(indices, values, np.array(dense_shape, np.int64))
    return tensor


def row_lengths(tensor: SparseTensor) -> np.ndarray:
    return np.bincount(tensor.indices[:, 0], minlength=len(tensor))


def ragged_indices(lengths: np.ndarray) -> np.ndarray:
    """Returns the (row, column) of every entry of rows that have these lengths."""
    indices = np.repeat(np.stack([np.arange(len(lengths)), lengths - np.cumsum(lengths)], axis=1), lengths, axis=0)
    indices[:, 1] += np.arange(len(indices))
    return indices


def is_dataclass(value: Any) -> bool:
    """Tells whether `value` is a user's dataclass, whose fields are parts of a batch."""
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(value, SparseTensor)


def fields_of(value: Any) -> dict[str, Any]:
    """Returns a dataclass's fields by name, without copying them."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if hasattr(value, field.name)}


def map_leaves(
    function: Callable[[Any], Any], tree: Any, *, into_lists: bool = True, leaf_types: tuple[type, ...] = ()
) -> Any:
    """Applies `function` inside mappings, which become dicts, and lists, tuples and dataclasses, which keep their type.

    A dataclass is copied and not constructed anew, so its `__post_init__` does not run twice.
    """
    if isinstance(tree, leaf_types):
        return function(tree)

    def inside(item: Any) -> Any:
        return map_leaves(function, item, into_lists=into_lists, leaf_types=leaf_types)

    if isinstance(tree, Mapping):
        return {key: inside(item) for key, item in tree.items()}
    if type(tree) is tuple or (into_lists and type(tree) is list):
        return type(tree)(map(inside, tree))
    if _is_namedtuple(tree):
        return tree._make(map(inside, tree))
    if not is_dataclass(tree):
        return function(tree)
    changed = copy.copy(tree)
    for name, item in fields_of(tree).items():
        object.__setattr__(changed, name, inside(item))  # It may be frozen.
    return changed


def _is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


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
    first = next((example for example in examples if example is not None), None)  # None may be a missing cell.
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {name: stack([example[name] for example in examples]) for name in first}
    if isinstance(first, tuple):
        return tuple(stack(items) for items in zip(*examples, strict=True))
    if isinstance(first, SparseTensor):
        indices = np.concatenate([example.indices for example in examples])
        indices[:, 0] = np.repeat(np.arange(len(examples)), [len(example.values) for example in examples])
        shape = np.max([example.dense_shape for example in examples], axis=0)
        return SparseTensor(indices, np.concatenate([each.values for each in examples]), [len(examples), *shape[1:]])
    has_text = any(isinstance(example, str | bytes) for example in examples)
    return np.array(examples, object if has_text else None)


def leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Yields what is inside mappings, tuples and dataclasses. A list is a leaf, as it may hold an item per example."""
    if is_leaf and is_leaf(tree):
        yield tree
    elif isinstance(tree, dict | Mapping):
        for item in tree.values():
            yield from leaves(item, is_leaf)
    elif isinstance(tree, tuple):
        for item in tree:
            yield from leaves(item, is_leaf)
    elif is_dataclass(tree):
        yield from leaves(fields_of(tree), is_leaf)
    elif tree is not None:
        yield tree


def normalise(batch: Any, /) -> Batch:
    """Returns whatever an input yielded as (dict of features, labels)."""
    if type(batch) is tuple and len(batch) == 2 and type(batch[0]) is dict and type(batch[1]) in _PLAIN_LABELS:
        return batch
    if not isinstance(batch, (tuple, list)):
        features = batch
        labels = None
    elif len(batch) == 2:
        features, labels = batch
    elif len(batch) == 1:
        features = batch[0]
        labels = None
    elif has_index(batch):
        features, labels, _ = batch
    elif _is_namedtuple(batch):
        features = batch._asdict()  # type: ignore[union-attr]
        labels = None
    else:
        raise DataError(f"The input gave a {type(batch).__name__} of {len(batch)} items, but {_BATCH_FORMS}")
    if type(features) is not dict:
        if is_data_frame(features):
            features = frame_columns(features)
        else:
            features = dict(features) if isinstance(features, Mapping) else {"x": features}
    if labels is None:
        return features, None
    if hasattr(labels, "iloc"):
        labels = np.asarray(labels.to_numpy())
    elif hasattr(labels, "to_numpy") or isinstance(labels, np.ma.MaskedArray):
        labels = to_array(labels)
    return features, labels


def has_index(batch: Any) -> bool:
    """Tells whether a batch is `(features, labels, index)`, where the last has an integer or a name for each row."""
    if not isinstance(batch, tuple | list) or len(batch) != 3:
        return False
    if getattr(batch, "_fields", "...")[2] in ("labels", "label", "y", "target", "targets"):
        return False
    index = batch[2]
    if isinstance(index, tuple | list | range):
        return all(isinstance(item, int | np.integer | str | os.PathLike) for item in index)
    if getattr(index, "ndim", None) != 1 or not hasattr(index, "dtype"):
        return False
    return "int" in str(index.dtype) or getattr(index.dtype, "kind", "f") in "OSUT"


def check_index(batch: Any) -> None:
    """Refuses a third item that is no index, such as the classes in `(tokens, mask, classes)`.

    Sampling with replacement may repeat an index, but then it repeats the label too. Augmentation may change the
    features, so those count only if the second item is the same matrix row throughout, as a mask without padding is.
    """
    features, labels, index = batch
    names = index.tolist() if hasattr(index, "tolist") else list(index)
    first_rows: dict[Any, int] = {}
    repeats = [(first, row) for row, name in enumerate(names) if (first := first_rows.setdefault(name, row)) != row]
    if not repeats:
        return

    def by_row(tree: Any) -> list[str]:
        columns = [leaf for leaf in leaves(tree) if getattr(leaf, "shape", ())[:1] == (len(names),)]
        return [fingerprint([column[row] for column in columns]) for row in range(len(names))]

    rows = by_row(labels)
    if len(set(rows)) == 1 and getattr(labels, "ndim", 0) == 2:
        rows = by_row(features)
    if clashes := [names[row] for first, row in repeats if rows[first] != rows[row]]:
        raise DataError(
            f"The input gave 3 items, of which the last is no index: it has {clashes[0]!r} for different examples. "
            f"Here {_BATCH_FORMS}"
        )


def own_labels(features: Any) -> Any:
    """Returns the numbers that a dict holds under "labels", as Hugging Face's collators make them, or None.

    A dataclass that is the whole batch may hold them too.
    """
    if type(features) is not dict and not isinstance(features, Mapping):
        return None
    labels: Any = features.get("labels")
    if labels is None:
        whole = features.get("x")
        labels = getattr(whole, "labels", None)
        if labels is None or not is_dataclass(whole):
            return None
    return labels if hasattr(labels, "dtype") and getattr(labels.dtype, "kind", "f") not in "OSUT" else None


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
        elif is_dataclass(value):
            add(fields_of(value))

    add(tree)
    return digest.hexdigest()


def count_rows(features: Any, labels: Any = None, outputs: Any = None) -> int:
    """Returns the number of examples in a batch.

    That is the length of the first feature, unless the labels, or failing them the model's `outputs`, show it to be
    something else: the tokens of all the examples, the nodes of their graphs, or time steps.
    """
    evidence = outputs if labels is None else labels
    shape = getattr(next(iter(features.values()), None), "shape", None) if isinstance(features, dict) else None
    if shape and (evidence is None or getattr(evidence, "shape", ())[:1] == shape[:1]):
        return shape[0]  # The usual case, which every step meets.
    sized = list(filter(_has_rows, _measured(features)))
    known = list(filter(_has_rows, _measured(evidence)))
    if not sized:
        if known:
            return _length(known[0])
        raise DataError("A batch has no feature with one row per example, so its examples cannot be counted.")
    lengths = [_length(leaf) for leaf in sized]
    candidates = [*lengths, *map(_collated_length, sized)]
    for length in (*map(_length, known), *map(_collated_length, known)):
        if length is not None and length in candidates:
            return length
    if labels is not None and known and (len(set(lengths)) > 1 or _is_time_major(sized[0], known[0])):
        return _length(known[0])
    return lengths[0]


def part_of(batch: Batch, row_slice: Callable[[int], slice]) -> tuple[int, Batch]:
    """Returns a batch's size, and its rows `row_slice(size)`. Scalars go into every part."""
    size = count_rows(*batch)
    rows = row_slice(size)

    def cut(leaf: Any) -> Any:
        if not _has_rows(leaf):
            return leaf
        if _length(leaf) == size:
            return leaf[rows]
        if _collated_length(leaf) == size:
            return [item[rows] for item in leaf]
        raise DataError(
            f"A batch of {size} examples holds an array of {_length(leaf)} rows, so it cannot be divided among "
            "workers. Give each worker batches of its own, as a DistributedSampler does, or one row per example "
            "that the model's `transform` then flattens."
        )

    return size, map_leaves(cut, batch, into_lists=False)


def _is_time_major(feature: Any, labels: Any) -> bool:
    """The three boxes that label a batch of RGB images must not pass for three sequences."""
    shape: tuple[int, ...] = getattr(feature, "shape", ())
    is_column = getattr(labels, "shape", ())[1:] in ((), (1,))
    return shape[1:2] == (_length(labels),) and shape[0] > 1 and (is_column or len(shape) == 3)


def _measured(tree: Any) -> list[Any]:
    """A dataclass that has a length of its own is taken at its word."""
    return list(leaves(tree, is_leaf=lambda node: is_dataclass(node) and hasattr(node, "__len__")))


def _has_rows(leaf: Any) -> bool:
    return bool(getattr(leaf, "ndim", 1)) and hasattr(leaf, "__len__") and not isinstance(leaf, str | bytes)


def _length(leaf: Any) -> int:
    shape = getattr(leaf, "shape", None)
    return shape[0] if shape else len(leaf)


def _collated_length(leaf: Any) -> int | None:
    """Returns the length that the arrays of a list share. A DataLoader makes such a list of each example's tuple."""
    if not isinstance(leaf, list):
        return None
    shapes = {tuple(getattr(item, "shape", ()))[:1] for item in leaf}
    shape = shapes.pop() if len(shapes) == 1 else ()
    return shape[0] if shape else None
