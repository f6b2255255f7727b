"""Warns, once for each feature, when the rows to predict are unlike those that the model was trained on.

Rows are seldom a fair sample: the start of a sorted file is all alike, and may be all that has come so far. So a whole
input of some size is judged at its end, by its shares. Other rows, such as a server's requests, are judged in blocks,
and a feature has drifted only when a streak of them has more odd values than all of the training data had.
"""

import logging
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator.data.cells import plain_code
from estimator.data.containers import as_objects, is_missing
from estimator.data.records import NUMBER_TYPES, Record
from estimator.errors import DataError, listed
from estimator.tabular.columns.values import feature
from estimator.tabular.preprocessing import training_data
from estimator.tabular.preprocessing.features import FeatureSelection, by_column
from estimator.tabular.preprocessing.training_data import LEVELS, Feature, Part, RowSample, magnitudes_of, quantiles

_BLOCK_ROWS = 30  # Fewer are never judged.
_FAIR_ROWS = 200  # So many, or a tenth as many as in training, make a whole input a fair sample.
_SHAPE_ROWS = 100  # So many show the shape of a distribution.
_STREAK_PARTS = 16
_MAX_TRAINING_ROWS = 100_000  # A larger training set does not make a streak wait longer.
_MARGIN = 2  # On the training data's count of odd values.
_SURPRISE = 16  # Chance gives such a share less than once in e ** 16 times.
# Of the median: within the training data's range, and far outside it.
_FACTOR = 3
_FACTOR_OUTSIDE = 1.5
_TAIL = 0.1

_log = logging.getLogger(__name__)


class _Finding(NamedTuple):
    text: str
    is_certain: bool


class Column:
    """One feature, its description from training, and the streak of rows in which it has looked odd."""

    def __init__(self, reader: Feature, trained: Mapping[str, Any], training_rows: int) -> None:
        self._reader = reader
        self.trained = trained
        self.training_rows = training_rows
        self._hashes = frozenset(trained.get("hashes", ()))
        self._streak: list[Part] = []
        self._streak_rows = 0
        self.has_drifted = False

    def judge(self, parts: list[Part], rows: int, *, is_fair: bool) -> None:
        """`parts` are a sample of `rows` rows."""
        if not is_fair:
            parts = [*self._streak, *parts]
            rows = self._streak_rows + rows
        findings = self._findings(training_data.joined(parts), rows, is_fair)
        self._streak, self._streak_rows = (parts[-_STREAK_PARTS:], rows) if findings and not is_fair else ([], 0)
        if text := next((each.text for each in findings if each.is_certain), None):
            self.has_drifted = True
            _log.warning("Feature %r has drifted: %s. The predictions may be wrong.", self._reader.key, text)

    def _findings(self, parts: list[Part], rows: int, is_fair: bool) -> list[_Finding]:
        reader = self._reader
        trained = self.trained
        found: list[_Finding | None] = []
        if reader.type == "number":
            matrix = reader.numbers(parts)
            missing = int(np.count_nonzero(np.isnan(matrix))) / matrix.size
            places = trained["magnitudes"]
            for place, (numbers, usual) in enumerate(zip(matrix.T, places, strict=True)):
                found.append(self._other_scale(numbers, usual, rows, f" at index {place}" * (len(places) > 1)))
        else:
            tokens, missing = reader.tokens(parts)
            if reader.type == "category" and (unseen := self._unseen(tokens)):
                share = len(unseen) / len(tokens)
                examples = listed(list(dict.fromkeys(t[:40] for t in unseen))[:3])
                text = f"{share:.0%} of its values are unseen categories, such as {examples}"
                found.append(self._mostly(share, trained["unseen"], rows * (1 - missing), is_fair, text))
        if not (missing or any(found)):
            return []
        text = f"it is missing in {missing:.0%} of the rows, against {trained['missing']:.0%} in training"
        is_fair &= trained["missing"] < 0.5  # Otherwise a stretch without any value is no surprise.
        return list(filter(None, [self._mostly(missing, trained["missing"], rows, is_fair, text), *found]))

    def _unseen(self, tokens: list[str]) -> list[str]:
        known = self._reader.vocabulary or frozenset()
        new = {token for token in set(tokens) - known if plain_code(token) not in known}
        if self._hashes:
            new = {token for token in new if training_data.hash_of(token) not in self._hashes}
        return [token for token in tokens if token in new] if new else []

    def _mostly(self, share: float, usual: float, rows: float, is_fair: bool, text: str) -> _Finding | None:
        if share <= (1 + usual) / 2:
            return None
        usual = max(usual, 1 / min(self.training_rows, training_data.SAMPLE_ROWS))
        pairs = (share, usual), (1 - share, 1 - usual)
        surprise = rows * sum(p * math.log(p / q) for p, q in pairs if p > 0 and q > 0)  # Chernoff's bound.
        is_enough = rows >= _BLOCK_ROWS and surprise > _SURPRISE
        return _Finding(text, is_enough and (is_fair or self._outnumbers_training(rows * share, usual)))

    def _other_scale(self, numbers: np.ndarray, usual: Mapping[str, Any], rows: int, where: str) -> _Finding | None:
        sizes = magnitudes_of(numbers)
        before = usual["quantiles"]
        if not (len(sizes) and before):
            return None
        (median,) = quantiles(sizes, [0.5])
        usual_median = before[LEVELS.index(0.5)]
        factor = max(median / usual_median, usual_median / median)
        is_outside = max(median - before[-1], before[0] - median) > (before[-1] - before[0]) / 2
        if factor < (_FACTOR_OUTSIDE if is_outside else _FACTOR):
            return None
        if median > usual_median:
            tail = 1 - max(level for level, value in zip(LEVELS, before, strict=True) if value < median)
        else:
            tail = min((level for level, value in zip(LEVELS, before, strict=True) if value > median), default=1)
        if tail > _TAIL:
            return None
        count = rows * len(sizes) / len(numbers)
        tail = max(tail * usual["nonzero"], 1 / min(self.training_rows, training_data.SAMPLE_ROWS))
        # A change of unit moves all values alike, whereas a stretch of a sorted file is narrow, or rises steadily.
        low, high = quantiles(sizes, (0.1, 0.9))
        usual_low, usual_high = (before[LEVELS.index(level)] for level in (0.1, 0.9))
        shifts = low / usual_low, median / usual_median, high / usual_high
        moves_alike = count >= _SHAPE_ROWS and max(shifts) < 2 * min(shifts)
        is_rescaled = factor > _FACTOR**2 and moves_alike and not _has_trend(sizes)
        is_certain = count >= _BLOCK_ROWS and (is_rescaled or self._outnumbers_training(count / 2, tail))
        text = (
            f"it is on another scale{where}, with a typical size of {median:.4g} against {usual_median:.4g} in training"
        )
        return _Finding(text, is_certain)

    def _outnumbers_training(self, count: float, usual_share: float) -> bool:
        return count > _MARGIN * usual_share * min(self.training_rows, _MAX_TRAINING_ROWS)


class Drift:
    """What a model remembers from one call of `predict` to the next."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self.columns = columns
        self._block = RowSample()
        self._records: list[Mapping[str, Any]] = []  # Further rows of the block, which become arrays together.

    @classmethod
    def of(cls, selection: FeatureSelection, described: Mapping[str, Any]) -> "Drift":
        """A warm start may bring a description of other features, or of the same ones read in another way."""
        trained = described["columns"]
        readers = training_data.features_of(selection)
        keys = [key for key, reader in readers.items() if trained.get(key, {}).get("type") == reader.type]
        return cls({key: Column(readers[key], trained[key], described["rows"]) for key in keys})

    @classmethod
    def merged(cls, drifts: Sequence["Drift"]) -> "Drift":
        """Each feature is judged by the model that was trained on the most rows of it."""
        pairs = [pair for drift in drifts for pair in drift.columns.items()]
        return cls(dict(sorted(pairs, key=lambda pair: (pair[0], pair[1].training_rows))))

    @property
    def training_rows(self) -> int:
        return max((column.training_rows for column in self.columns.values()), default=0)

    def watch(self, batches: int | None) -> "Watch":
        """Returns what looks for drift in an input of so many batches. None is an unknown number."""
        return Watch(self, batches)

    def add_record(self, cells: Mapping[str, Any]) -> None:
        self._records.append(cells)
        if self._block.rows + len(self._records) >= _BLOCK_ROWS:
            self._add_records()
            self._judge_full_block()

    def add_to_block(self, columns: Mapping[str, Part]) -> None:
        self._add_records()
        self._block.add(columns)
        self._judge_full_block()

    def _add_records(self) -> None:
        records = self._records
        self._records = []
        if records:
            self._block.add({key: _as_part(list(map(operator.itemgetter(key), records))) for key in self.columns})

    def _judge_full_block(self) -> None:
        if self._block.rows >= _BLOCK_ROWS:
            block = self._block
            self._block = RowSample()
            self.judge(block, is_whole=False)

    def judge(self, sample: RowSample, *, is_whole: bool) -> None:
        is_fair = is_whole and sample.rows >= min(_FAIR_ROWS, self.training_rows / 10)
        for key, column in self.columns.items():
            if not column.has_drifted:
                try:
                    column.judge(sample.parts(key), sample.rows, is_fair=is_fair)
                except DataError:  # A subclass's `transform` may read what the columns cannot.
                    continue


class Watch:
    """Sees the features of one input that is being predicted, batch by batch."""

    def __init__(self, drift: Drift, batches: int | None) -> None:
        self._drift = drift
        self._batches_left = batches
        self._sample = RowSample()

    def add(self, features: Any) -> None:
        if not self._drift.columns:
            return
        features = by_column(features)
        is_alone = self._batches_left == 1 and not self._sample.rows
        if is_alone and type(features) is Record and features.cells.keys() >= self._drift.columns.keys():
            self._drift.add_record(features.cells)
            return
        if not self._drift.columns.keys() <= features.keys():  # A subclass's `transform` supplies the others.
            return
        columns = {key: feature(features, key) for key in self._drift.columns}
        is_small = is_alone and len(next(iter(columns.values()))) < _BLOCK_ROWS
        if self._batches_left is None or is_small:
            self._drift.add_to_block(columns)
            return
        self._sample.add(columns)
        self._batches_left -= 1
        if not self._batches_left:
            self.close()

    def close(self) -> None:
        sample = self._sample
        self._sample = RowSample()
        if sample.rows:
            self._drift.judge(sample, is_whole=not self._batches_left)


def _as_part(cells: list[Any]) -> np.ndarray:
    """Each cell keeps its type, as True and 1 are different categories."""
    types = set(map(type, cells))
    if len(types) == 1 and types <= NUMBER_TYPES:
        return np.array(cells)
    return as_objects(cells if types == {str} else ["" if is_missing(cell) else cell for cell in cells])


def _has_trend(values: np.ndarray) -> bool:
    """Tells whether neighbours are alike, as in a file that is sorted by these values or by related ones."""
    logs = np.log(values)
    return len(logs) < 2 or bool(np.square(np.diff(logs)).mean() <= logs.var())  # Without any order, twice that.
