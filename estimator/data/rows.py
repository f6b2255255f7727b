"""Counts the examples of a batch, in which not every array need have one row per example."""

from collections.abc import Callable
from typing import Any

from estimator.data.batches import Batch, is_dataclass, leaves, map_leaves
from estimator.errors import DataError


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
    return shape[0] if (shape := getattr(leaf, "shape", None)) else len(leaf)


def _collated_length(leaf: Any) -> int | None:
    """Returns the length that the arrays of a list share. A DataLoader makes such a list of each example's tuple."""
    if not isinstance(leaf, list):
        return None
    shapes = {tuple(getattr(item, "shape", ()))[:1] for item in leaf}
    return shape[0] if len(shapes) == 1 and (shape := shapes.pop()) else None
