"""What the training data looked like: a few figures for each feature, taken from an even sample of its rows.

The description is JSON data: `rows`, and by feature in `columns` its `type` and the share of it that is `missing`.

- "number" adds its `low`, `median` and `high`, and in `magnitudes` an entry for each place of a short vector, or else
  one for all: the share of `nonzero` values, and the `quantiles` of their absolute values at `LEVELS`.
- "category" adds the share of values that new rows are expected to have `unseen`, the number of `categories` in
  its vocabulary, and the `commonest`. If it has no vocabulary, `hashes` stands in for one, and no value is stored.
- "date" and "text" add nothing.
"""

import collections
import itertools
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from estimator.data import SparseTensor, dates
from estimator.data.cells import plain_code
from estimator.data.containers import as_objects
from estimator.tabular.columns import base as fc
from estimator.tabular.columns.categorical import VocabularyColumn
from estimator.tabular.columns.values import Values
from estimator.tabular.preprocessing.derived_features import CalendarParts, Codes, DateCategories, Durations, Words
from estimator.tabular.preprocessing.features import FeatureSelection

LEVELS = (0, 0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 1)
SAMPLE_ROWS = 4096

_SAMPLE_VALUES = 1 << 21
_FEWEST_ROWS = 32
_MAX_PLACES = 100  # A longer vector, such as an image, is described as a whole.
_MAX_HASHES = 1000
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly, and fall in step with no period in the data.

Part = np.ndarray | SparseTensor


class RowSample:
    """Copies of a bounded number of rows, spread evenly over all that it has been shown."""

    def __init__(self) -> None:
        self.rows = 0
        self._share = 1.0
        self._batches: list[tuple[np.ndarray, dict[str, Part]]] = []

    def add(self, columns: Mapping[str, Part]) -> None:
        if not (size := len(next(iter(columns.values())))):
            return
        width = sum((each.values if isinstance(each, SparseTensor) else each).size for each in columns.values()) // size
        limit = max(_FEWEST_ROWS, min(SAMPLE_ROWS, _SAMPLE_VALUES // max(width, 1)))
        draws = np.arange(self.rows, self.rows + size) * _GOLDEN_RATIO % 1
        self.rows += size
        while self.rows * self._share > limit:
            self._share /= 2
            batches = self._batches
            self._batches = []
            for batch in batches:
                self._keep(*batch)
        self._keep(draws, columns)

    def parts(self, key: str) -> list[Part]:
        return joined(columns[key] for _, columns in self._batches)

    def _keep(self, draws: np.ndarray, columns: Mapping[str, Part]) -> None:
        rows = np.flatnonzero(draws < self._share)
        if len(rows):
            self._batches.append((draws[rows], {key: each[rows] for key, each in columns.items()}))


class Feature:
    """Reads some rows of one feature as a model's columns do. `type` is as in the description."""

    def __init__(self, key: str, selection: FeatureSelection, columns: Iterable[fc.Column]) -> None:
        """`columns` are those that read the feature directly."""
        self.key = key
        self.type = "category"
        self._width = 1
        self._derivation = selection.derivations.get(key)
        self.vocabulary: frozenset[str] | None = None
        for column in columns:
            source = column.source if isinstance(column, fc.BucketizedColumn) else column
            if isinstance(source, fc.NumericColumn):
                self.type = "number"
                self._width = source.width
            elif isinstance(column, VocabularyColumn):
                self.vocabulary = frozenset(plain_code(str(entry)) for entry in column.vocabulary_list)
        if isinstance(self._derivation, CalendarParts | Words):
            self.type = "date" if isinstance(self._derivation, CalendarParts) else "text"
        self._gap_keys = [key] if key in selection.gap_keys else []
        self._pads_with_minus_one = key not in selection.text_keys

    def numbers(self, parts: list[Part]) -> np.ndarray:
        """Returns a matrix with NaN for missing values, and a column for each entry of `magnitudes`."""
        if isinstance(self._derivation, Durations):
            parts = [dates.as_seconds(part) if isinstance(part, np.ndarray) else part for part in parts]
        blocks = [self._values(part).numbers(self.key, self._width) for part in parts]
        matrix = np.concatenate(blocks, dtype=float)
        return matrix if self._width <= _MAX_PLACES else matrix.reshape(-1, 1)

    def tokens(self, parts: list[Part]) -> tuple[list[str], float]:
        """Returns the values as text, and the share of the rows that have none."""
        tokens = []
        filled = 0
        for part in parts:
            values = self._values(as_objects(dates.as_text(part.ravel())) if self.type == "date" else part)  # type: ignore[union-attr]
            if isinstance(self._derivation, DateCategories | Codes):
                values = self._values(self._derivation.derive(values).get(self.key, part))
            found = values.tokens(self.key, text=True)
            found = found.where(found.values != "-1") if self._pads_with_minus_one else found
            tokens += found.values.tolist()
            filled += len(set(found.rows.tolist()))
        return tokens, 1 - filled / sum(map(len, parts))

    def describe(self, sample: RowSample) -> dict[str, Any]:
        parts = sample.parts(self.key)
        if self.type == "number":
            return {"type": self.type} | _describe_numbers(self.numbers(parts))
        tokens, missing = self.tokens(parts)
        described: dict[str, Any] = {"type": self.type, "missing": missing}
        if self.type != "category":
            return described
        counts = collections.Counter(tokens)
        total = max(len(tokens), 1)
        known = {token for token, _ in counts.most_common(_MAX_HASHES)}
        if self.vocabulary:
            known = {token for token in counts if plain_code(token) in self.vocabulary}
        # Good and Turing's estimate: new values turn up about as often as those that were seen just once.
        once = sum(counts[token] == 1 for token in counts.keys() & known) / total
        if self.vocabulary:
            described |= {
                "categories": len(self.vocabulary),
                "commonest": [t for t, _ in counts.most_common(5) if t in known],
            }
            once = min(once, len(self.vocabulary) / (total * sample.rows / sum(map(len, parts))))
        else:
            described["hashes"] = sorted(map(hash_of, known))
        return described | {"unseen": once + sum(counts[token] for token in counts.keys() - known) / total}

    def _values(self, part: Part) -> Values:
        return Values({self.key: part}, len(part), gap_keys=self._gap_keys)


def features_of(selection: FeatureSelection) -> dict[str, Feature]:
    """Returns the input's features that the model reads."""
    readers = collections.defaultdict(list)
    pending: list[Any] = selection.all_columns()
    while pending:
        column = pending.pop()
        if isinstance(column, fc.Column):
            column = fc.categorical_of(column) or column
            pending += getattr(column, "keys", ())  # Those of a cross.
            readers[column.features[0]].append(column)
    return {key: Feature(key, selection, readers[key]) for key in selection.types()}


def describe(selection: FeatureSelection, sample: RowSample) -> dict[str, Any]:
    return {
        "rows": sample.rows,
        "columns": {key: each.describe(sample) for key, each in features_of(selection).items()},
    }


def joined(parts: Iterable[Part]) -> list[Part]:
    """Concatenates neighbours that are alike, as reading a part costs much the same however few rows it has."""
    parts = list(parts)
    if len(parts) == 1:
        return parts
    result: list[Part] = []
    for form, alike in itertools.groupby(parts, lambda p: isinstance(p, np.ndarray) and (p.dtype.kind, p.shape[1:])):
        group: list[Any] = list(alike)
        result += [np.concatenate(group)] if form else group
    return result


def hash_of(token: str) -> int:
    return zlib.crc32(token.encode(errors="replace"))


def magnitudes_of(numbers: np.ndarray) -> np.ndarray:
    """Returns the absolute values that a change of unit would change."""
    return np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])


def quantiles(values: np.ndarray, levels: Any) -> list[float]:
    """Returns the values nearest to these levels, or nothing if there are none."""
    ordered = np.sort(values)
    return [ordered.item(round(level * (len(values) - 1))) for level in levels] if len(values) else []


def _describe_numbers(matrix: np.ndarray) -> dict[str, Any]:
    summary = dict(zip(("low", "median", "high"), quantiles(matrix[np.isfinite(matrix)], (0, 0.5, 1)), strict=False))
    magnitudes = [
        {"nonzero": len(sizes) / len(matrix), "quantiles": quantiles(sizes, LEVELS)}
        for sizes in map(magnitudes_of, matrix.T)
    ]
    return {"missing": float(np.isnan(matrix).mean()), **summary, "magnitudes": magnitudes}
