"""Divides a Dataset into folds. They depend on its rows alone, and on no seed."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from estimator.data import Batch, Dataset, copies, dates, splits
from estimator.data.batches import fingerprint
from estimator.data.checksum import derive
from estimator.data.sources import RowSource, Split
from estimator.errors import DataError, listed

BORROWS_STEPS = "folds.borrow_steps"  # Among a run's defaults: see `Fold.has_one_class`.
_HAS_FINAL_RUNS = "folds.final_runs"  # Likewise: see `make_folds`.
_FINAL_RUNS = 2  # Each trains on the rows that stop the other.
_FINAL_PARTS = 5


class Fold(NamedTuple):
    """The rows of one run.

    Attributes:
        positions: Those of the held-out rows in the input.
        has_one_class: Whether the held-out rows have, so that their loss is lowest for a model that ignores the others.
        is_scored: Whether the run's predictions for the held-out rows are out-of-fold scores.
        predicts: Whether the run is a part of the trained Ensemble.
    """

    train: Dataset
    held_out: Dataset
    positions: np.ndarray
    has_one_class: bool
    is_scored: bool = True
    predicts: bool = True


def make_folds(
    dataset: Dataset, count: int, group: str | None, time: str | None, classes: Any, defaults: Mapping[str, Any]
) -> list[Fold]:
    """`classes` has each row's class, for the folds to share them out evenly, or is None.

    No fold by time trains on the last period, so those only score. Two final runs over all periods follow, to predict.
    """
    spec = dataset.spec
    rows = _rows_of(dataset)
    positions = np.flatnonzero(used_rows(dataset))
    checksum = functools.cache(spec.checksum)
    split = getattr(spec.source, "split", None)  # A named validator must avoid all of it, as the blend has seen all.

    def part(chosen: np.ndarray, split: Any = None, **changes: Any) -> Dataset:
        return dataset.with_spec(source=_Part(spec.source, rows[chosen], checksum, split), shard=None, **changes)

    def fold(is_trained: np.ndarray, is_held_out: np.ndarray, **roles: bool) -> Fold:
        if not is_held_out.any():
            what = f"different values of {group or time!r}" if group or time else "different rows"
            raise DataError(f"The input has too few {what} to fill {count} folds. Lower `folds`.")
        held_out = part(is_held_out, shuffle=False, epochs=1, drop_remainder=False, span_epochs=False)
        has_one_class = classes is not None and not np.ptp(classes[is_held_out])
        return Fold(part(is_trained, split), held_out, positions[is_held_out], has_one_class, **roles)

    keeps_copies = defaults.get(copies.KEEPS_COPIES, True)
    if group is not None:
        groups = splits.group_positions(_column(spec.source, rows, group), merge_spellings=keeps_copies)
        numbers = _by_group(groups, count)
        return [fold(numbers != number, numbers == number) for number in range(count)]
    originals = copies.originals(spec.source, rows) if keeps_copies else np.arange(len(rows))
    if time is None:
        numbers = _evenly(originals, classes, count)
        return [fold(numbers != number, numbers == number) for number in range(count)]

    times = splits.settle_times(splits.parse_times(_without_strays(_column(spec.source, rows, time)), time), time)
    periods = np.zeros(len(rows), int)  # A row with no time is only trained on.
    is_dated = times == times
    periods[is_dated] = splits.time_positions(times[is_dated]) * (count + 1)
    final_runs = _FINAL_RUNS if defaults.get(_HAS_FINAL_RUNS, True) else 0
    folds = [fold(periods < period, periods == period, predicts=not final_runs) for period in range(1, count + 1)]
    numbers = _evenly(originals, classes, min(_FINAL_PARTS, len(np.unique(originals))))
    return folds + [fold(numbers != number, numbers == number, is_scored=False) for number in range(final_runs)]


def only(dataset: Dataset, is_used: np.ndarray) -> Dataset:
    """Leaves rows out of every fold. The others keep their `positions` in the input."""
    if is_used.all():
        return dataset
    source = _Part(dataset.spec.source, _rows_of(dataset)[is_used], functools.cache(dataset.spec.checksum), None)
    source.is_used = is_used
    return dataset.with_spec(source=source, shard=None)


def used_rows(dataset: Dataset) -> np.ndarray:
    """Tells of each row of the input whether `only` has kept it."""
    return getattr(dataset.spec.source, "is_used", np.ones(dataset.spec.length, bool))


def _rows_of(dataset: Dataset) -> np.ndarray:
    shards, index = dataset.spec.shard or (1, 0)
    return np.arange(index, len(dataset.spec.source), shards)


class _Part:
    """Some of a source's rows."""

    is_used: np.ndarray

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


def _column(source: RowSource, rows: np.ndarray, name: str) -> np.ndarray:
    source = getattr(source, "with_all_columns", source)
    features, _ = source.read(rows[:1])
    if name not in features and hasattr(source, "read_again"):
        source = _with_column(source, [*features, name])
    elif name not in features:
        raise DataError(f"The folds are to follow {name!r}, but the input has only {listed(features)}.")
    parts = [
        source.read(rows[start : start + source.window_rows])[0][name]
        for start in range(0, len(rows), source.window_rows)
    ]
    if getattr(parts[0], "ndim", None) != 1:
        raise DataError(f"The folds are to follow {name!r}, so it must hold one value in each row.")
    return np.concatenate(parts)


def _without_strays(column: np.ndarray) -> np.ndarray:
    """A little other text among dates, such as "unknown", stands for no time."""
    if column.dtype.kind not in "OSU":
        return column
    texts = np.array(dates.as_text(column), object)
    is_date = np.array([any(dates.parse(text)) for text in texts])
    return np.where(is_date, texts, "") if is_date.sum() > splits.LEAST_DATED * np.sum(texts != "") else column


def _with_column(source: Any, columns: list[str]) -> Any:
    """Returns the same rows, with the last of these columns, which the reader has left out."""
    again = source.read_again(columns=columns, exclude=None).spec.source
    before, now = (each.split.table if each.split else each for each in (source, again))
    if len(now) != len(before):
        raise DataError(
            f"The folds are to follow {columns[-1]!r}, but with that column {source.name} has {len(now):,} usable "
            f"rows, and not {len(before):,}. Correct its cells, or give it the type string."
        )
    return Split(now, source.split.rows, 1) if source.split else now


def _evenly(originals: np.ndarray, classes: Any, count: int) -> np.ndarray:
    """Returns each row's fold, which for a copy is that of its original."""
    firsts, kind = np.unique(originals, return_inverse=True)
    positions = splits.even_positions(len(firsts))
    if classes is None:
        return (np.argsort(np.argsort(positions)) * count // len(firsts))[kind]
    return (np.argsort(np.lexsort([positions, classes[firsts]])) % count)[kind]


def _by_group(groups: np.ndarray, count: int) -> np.ndarray:
    """Gives each group, the largest first, to the fold that has the fewest rows so far."""
    _, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    fold_of_group = np.zeros(len(sizes), int)
    totals = [0] * count
    for group in np.argsort(-sizes, kind="stable").tolist():
        fold_of_group[group] = lightest = totals.index(min(totals))
        totals[lightest] += int(sizes[group])
    return fold_of_group[group_of_row]
