"""Divides a Dataset into folds. They depend on its rows alone, and on no seed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from estimator.data import Batch, Dataset, splits
from estimator.data.batches import fingerprint
from estimator.data.checksum import derive
from estimator.data.sources import RowSource
from estimator.data.spec import DatasetSpec
from estimator.errors import DataError, listed


class Fold(NamedTuple):
    train: Dataset
    held_out: Dataset
    positions: np.ndarray  # Of the held-out rows, in the input.


def make_folds(dataset: Dataset, count: int, group: str | None, time: str | None, classes: Any) -> list[Fold]:
    """`classes` has each row's class, for the folds to share them out evenly, or is None."""
    spec = dataset.spec
    shards, index = spec.shard or (1, 0)
    rows = np.arange(index, len(spec.source), shards)
    if time is not None:  # The first period is only trained on.
        numbers = (splits.time_positions(_times(_column(spec, rows, time), time)) * (count + 1)).astype(int) - 1
    elif group is not None:
        numbers = _by_group(splits.group_positions(_column(spec, rows, group)), count)
    else:
        order = np.lexsort([splits.even_positions(len(rows)), np.zeros(len(rows)) if classes is None else classes])
        numbers = np.argsort(order) * count // len(rows) if classes is None else np.argsort(order) % count
    if not set(range(count)) <= set(numbers.tolist()):
        what = f"different values of {group or time!r}" if group or time else "rows"
        raise DataError(f"The input has too few {what} to fill {count} folds. Lower `folds`.")

    checksum = functools.cache(spec.checksum)
    split = getattr(spec.source, "split", None)  # A named validator must avoid all of it, as the blend has seen all.

    def part(chosen: np.ndarray, split: Any = None, **changes: Any) -> Dataset:
        return dataset.with_spec(source=_Part(spec.source, rows[chosen], checksum, split), shard=None, **changes)

    once: Any = {"shuffle": False, "epochs": 1, "drop_remainder": False, "span_epochs": False}
    return [
        Fold(
            part(numbers != fold if time is None else numbers < fold, split),
            part(numbers == fold, **once),
            np.flatnonzero(numbers == fold),
        )
        for fold in range(count)
    ]


class _Part:
    """Some of a source's rows."""

    def __init__(self, source: RowSource, rows: np.ndarray, whole_checksum: Callable[[], str], split: Any) -> None:
        self.split = split
        self.parsing = getattr(source, "parsing", {})
        self._source = source
        self._rows = rows
        self._whole_checksum = whole_checksum
        self.name = f"a fold of {getattr(source, 'name', 'a Dataset')}"
        share = len(rows) / len(source)
        self.window_rows = max(1, int(source.window_rows * share))
        self.block_rows = source.block_rows and max(1, int(source.block_rows * share))

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, rows: np.ndarray) -> Batch:
        return self._source.read(self._rows[rows])

    def checksum(self, rows: slice) -> str:
        return derive(lambda whole: fingerprint((whole, self._rows[rows])), [self._whole_checksum()])

    def origins(self, rows: np.ndarray) -> list[str] | None:
        return getattr(self._source, "origins", lambda rows: None)(self._rows[rows])


def _column(spec: DatasetSpec, rows: np.ndarray, name: str) -> np.ndarray:
    parts = []
    for start in range(0, len(rows), spec.source.window_rows):
        features, _ = spec.source.read(rows[start : start + spec.source.window_rows])
        if name not in features:
            raise DataError(f"The folds are to follow {name!r}, but the input has only {listed(features)}.")
        if getattr(features[name], "ndim", None) != 1:
            raise DataError(f"The folds are to follow {name!r}, so it must hold one value in each row.")
        parts.append(features[name])
    return np.concatenate(parts)


def _times(column: np.ndarray, name: str) -> np.ndarray:
    return splits.settle_times(splits.parse_times(column, name), name)


def _by_group(groups: np.ndarray, count: int) -> np.ndarray:
    """Gives each group, the largest first, to the fold that has the fewest rows so far."""
    _, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    fold_of_group = np.zeros(len(sizes), int)
    totals = [0] * count
    for group in np.argsort(-sizes, kind="stable").tolist():
        fold_of_group[group] = lightest = totals.index(min(totals))
        totals[lightest] += int(sizes[group])
    return fold_of_group[group_of_row]
