"""Finds what would make a table's score dishonest: running numbers, restatements of the label, and a trend in time."""

import dataclasses
import math
import re
from collections.abc import Collection

import numpy as np

from estimator.data import Dataset, dates, splits
from estimator.data.dataset import one_pass
from estimator.errors import DataError
from estimator.tabular.preprocessing.column_inference import is_running_number

_SAMPLE_ROWS = 20_000
_FEWEST_ROWS = 5  # For each value of a code, on average. With fewer, it may match the label by chance.
_MOST_CODES = 20
_NEIGHBOURS = 5
_LEAST_CORRELATION = 0.1
_STANDARD_ERRORS = 3.5
_PERIODS = 6  # Five folds, and the period before them.
_IS_SOURCE = "gives the label by a threshold"
_TIME_NAME = re.compile(r"(\b|_|(?=[A-Z]))(?i:year|yr|quarter|month|week|day|date|hour|time(stamp)?|period)(?![a-z])")
_BIRTH_NAME = re.compile(r"(?i)birth|born|dob")  # Such a date is an age, and does not say when the row was made.


@dataclasses.dataclass(frozen=True)
class Findings:
    """What to do about a table.

    Attributes:
        exclude: The columns that are not to be features, each with the reason. Some column always remains.
        split_time: The column of dates that the label follows, if any.
        notes: The same in sentences, for the user to check.
    """

    exclude: dict[str, str]
    split_time: str | None
    notes: list[str]


def audit(
    dataset: Dataset, *, keep: Collection[str | None] = (), group: str | None = None, is_split: bool = False
) -> Findings:
    """Looks at the columns that hold one value a row. Of a large table it reads an even sample.

    The caller has a use for those in `keep`, and with `is_split` or a `group` has chosen the folds already.
    """
    rows = len(dataset.spec.source)
    batches = list(one_pass(dataset).shard(math.ceil(rows / _SAMPLE_ROWS) | 1, 0))
    names = list(batches[0][0])
    found = {name: _joined([features[name] for features, _ in batches]) for name in names}
    columns = {name: column for name, column in found.items() if column is not None}
    labels = _joined([labels for _, labels in batches])
    if labels is None or not columns:
        return Findings({}, None, [])

    # Copies of a row would hide a running number, and pass for neighbours in time.
    codes = np.column_stack([_codes(each) for each in (labels, *columns.values())])
    firsts = np.sort(np.unique(codes, axis=0, return_index=True)[1])
    distinct = {name: column[firsts] for name, column in columns.items()}
    groups = [each for each in codes[firsts, 1:].T if 0 < each.max() < len(each) / _FEWEST_ROWS]
    time = next((name for name in distinct if _follows_time(labels[firsts], name, distinct[name], groups)), None)
    suspects = [name for name in columns if name != time and name not in keep]
    time = None if is_split or group else time

    exclude = {group: "groups the folds, so that no score can show its worth"} if group in columns else {}
    for name in suspects:
        if _are_numbers(distinct[name]) and is_running_number(name, distinct[name][_present(distinct[name])], rows):
            exclude[name] = "is a running number or an id"
        elif _restates(columns[name], labels):
            exclude[name] = "restates the label"
    # The column that the classes were cut from gives them away, unless the table has nothing else to learn from.
    sources = [name for name in suspects if name not in exclude and _is_binning(labels, of=columns[name])]
    others = [distinct[name] for name in columns if name not in exclude and name not in sources]
    exclude |= {name: _IS_SOURCE for name in sources if any(_are_related(distinct[name], each) for each in others)}
    if len(exclude) == len(names):
        exclude.popitem()

    notes = [f"It leaves out {name!r}, which {reason}." for name, reason in exclude.items()]
    notes += [
        f"It keeps {name!r}, which {_IS_SOURCE}, as nothing else does." for name in sources if name not in exclude
    ]
    if time:
        notes.append(f"The label follows {time!r}, so with split_time each period is scored by the ones before it.")
    return Findings(exclude, time, notes)


def _joined(parts: list[np.ndarray]) -> np.ndarray | None:
    """Returns one number or text for each row, with NaN or "" for a missing one, or None if a row has several."""
    if not all(isinstance(part, np.ndarray) and part.size == len(part) for part in parts):
        return None
    column = np.concatenate(parts).ravel()
    return column.astype(float) if column.dtype.kind in "biuf" else np.array(dates.as_text(column), object)


def _are_numbers(column: np.ndarray) -> bool:
    return column.dtype != object


def _present(column: np.ndarray) -> np.ndarray:
    return np.isfinite(column) if _are_numbers(column) else column != ""


def _codes(column: np.ndarray) -> np.ndarray:
    """Numbers the different values in ascending order."""
    if _are_numbers(column):
        return np.unique(column, return_inverse=True)[1]
    places = {text: place for place, text in enumerate(sorted(set(column)))}  # NumPy would sort every cell.
    return np.fromiter(map(places.get, column), int)


def _count(*columns: np.ndarray) -> int:
    """Returns the number of different values, or of their combinations."""
    cells = [column.tolist() for column in columns]
    return len(set(zip(*cells, strict=True) if len(cells) > 1 else cells[0]))


def _restates(column: np.ndarray, labels: np.ndarray) -> bool:
    present = _present(column) & _present(labels)
    if _is_recoding(present, labels):  # As a date of cancellation is filled in only for those who cancelled.
        return True
    column = column[present]
    labels = labels[present]
    return _is_recoding(column, labels) or _is_rescaling(column, labels) or _is_binning(column, of=labels)


def _is_recoding(column: np.ndarray, labels: np.ndarray) -> bool:
    count = _count(column)
    if count > _MOST_CODES and _are_numbers(column) and _are_numbers(labels):  # Any two measures of a group pair up.
        return False
    return _is_code(column) and count == _count(labels) == _count(column, labels)


def _is_code(column: np.ndarray) -> bool:
    """Tells whether values recur, and vary, so often that they would not match another column's by chance."""
    sizes = np.bincount(_codes(column))
    return bool(len(column) - sizes.max(initial=0) >= _FEWEST_ROWS and sizes.mean() >= _FEWEST_ROWS)


def _is_rescaling(column: np.ndarray, labels: np.ndarray) -> bool:
    """Tells whether the column puts the rows in just the labels' order, as another unit or a logarithm does."""
    if not (_are_numbers(column) and _are_numbers(labels)) or min(_count(column), _count(labels)) <= _MOST_CODES:
        return False
    if not any(_is_sorted(each[np.lexsort([each, labels])]) for each in (column, -column)):
        return False
    if not _is_sorted(labels):
        return True
    # Any two series that only grow have one order, so in a sorted file the form must be a known one.
    with np.errstate(all="ignore"):
        pairs = (column, labels), (np.log(column), labels), (column, np.log(labels))
        return any(abs(np.corrcoef(pair)[0, 1]) > 0.99999 for pair in pairs)


def _is_sorted(numbers: np.ndarray) -> bool:
    return bool((numbers[:-1] <= numbers[1:]).all())


def _is_binning(bins: np.ndarray, *, of: np.ndarray) -> bool:
    """Tells whether each bin is one range of the numbers `of`. Clusters that lie well apart are no such thing."""
    if not _are_numbers(of):
        return False
    bins = bins[_present(of)]
    numbers = of[_present(of)]
    values, firsts = np.unique(numbers, return_index=True)
    cuts = np.flatnonzero(np.diff(_codes(bins)[firsts]))
    if not (_is_code(bins) and len(cuts) < _count(bins) < len(values) == _count(numbers, bins)):
        return False
    gaps = np.diff(values)
    inner = np.delete(gaps, cuts)
    # A cut that was made by a rule falls in a gap like those around it.
    nearby = [inner[max(0, place - 10) : place + 10].max(initial=0) for place in cuts - np.arange(len(cuts))]
    return bool(np.median(gaps[cuts] - 2 * np.array(nearby)) <= 0)


def _follows_time(labels: np.ndarray, name: str, column: np.ndarray, groups: Collection[np.ndarray]) -> bool:
    """A table may hold several series, such as one for each shop, which one of the `groups` then tells apart."""
    present = _present(column)
    if not _are_numbers(column) and any(any(dates.parse(text)) for text in column[present][:_FEWEST_ROWS]):
        present = np.array([any(dates.parse(text)) for text in column])
    times = _as_times(name, column[present]) if present.mean() > splits.LEAST_DATED else None
    if times is None or _count((splits.time_positions(times) * _PERIODS).astype(int)) < _PERIODS:
        return False
    series = (each[present] for each in groups if _count(each[present], times) > 0.9 * len(times))
    return _follows(labels[present], times) or any(_follows(labels[present], times, each) for each in series)


def _as_times(name: str, column: np.ndarray) -> np.ndarray | None:
    """Returns the dates that a column spells, or its numbers if they are named as times and have a row each."""
    if _BIRTH_NAME.search(name):
        return None
    if any(dates.parse(dates.as_text(column[:1])[0])):
        try:
            return splits.settle_times(splits.parse_times(column.astype(object), name), name)
        except DataError:
            return None
    if not (_are_numbers(column) and _TIME_NAME.search(name)):
        return None
    steps = np.diff(np.unique(column))
    are_years = 1800 <= column.min() <= column.max() <= 2100
    are_seconds = column.min() > 1e9  # Since 1970.
    is_regular = len(steps) + 1 == len(column) > 1 and steps.max() < 2 * steps.min()
    return column if is_regular or are_seconds or (are_years and _is_mostly_rising(column)) else None


def _is_mostly_rising(years: np.ndarray) -> bool:
    """The years of a record run through the file, or through each series in it. A house's year of building does not."""
    return bool(np.mean(np.diff(years) < 0) < 1 / _PERIODS)


def _are_related(numbers: np.ndarray, column: np.ndarray) -> bool:
    correlation = np.corrcoef(_codes(numbers), _codes(column))[0, 1] if _count(_codes(column)) > 1 else 0
    return abs(correlation) * math.sqrt(len(numbers)) > _STANDARD_ERRORS or _follows(numbers, column)


def _follows(labels: np.ndarray, column: np.ndarray, series: np.ndarray | None = None) -> bool:
    """Tells whether rows that are neighbours by `column`, within their series, have like labels."""
    series = np.zeros(len(labels), int) if series is None else _codes(series)
    ties = np.random.default_rng(0).permutation(len(labels))  # The file may be sorted by label.
    order = np.lexsort([ties, _codes(column), series])
    codes = _codes(labels)
    commonest = np.argsort(-np.bincount(codes))[:3]
    signals = [codes] if _are_numbers(labels) else [codes == each for each in commonest]
    lags = np.arange(1, _NEIGHBOURS + 1)
    least = np.maximum(_LEAST_CORRELATION, _STANDARD_ERRORS / np.sqrt(lags * len(labels)))
    ordered = series[order]
    for signal in signals:
        rest = (signal - (np.bincount(series, signal) / np.bincount(series))[series])[order]
        products = [(rest[lag:] * rest[:-lag])[ordered[lag:] == ordered[:-lag]].sum() for lag in lags]
        if (np.cumsum(products) / lags > least * (rest @ rest)).any():  # The mean autocorrelation up to each lag.
            return True
    return False
