"""Chooses columns for features that the user has not described, from statistics of the training data."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from estimator.canned.preprocessing.profiles import NumberProfile, TokenProfile
from estimator.data import SparseTensor
from estimator.errors import listed
from estimator.feature_column.categorical import VocabularyColumn
from estimator.feature_column.columns import BucketizedColumn, Column, EmbeddingColumn, IndicatorColumn, NumericColumn
from estimator.feature_column.values import NUMERIC, flat_values, is_text
from monitors.announcing import announce

Profile = NumberProfile | TokenProfile

_MAX_BUCKETS, _ROWS_PER_BUCKET = 32, 50
_LONG_TAIL = 6  # Standard deviations from the mean.
_MAX_VOCABULARY, _MAX_ONE_HOT = 50_000, 64
_ID_MIN_ROWS, _ID_DISTINCT_FRACTION = 30, 0.95
_ID_NAME = re.compile(r"(^|[\W_])(?i:id|index|key)$|[a-z](Id|ID)$")

_log = logging.getLogger(__name__)


class InferredColumns(NamedTuple):
    """The columns for one feature, for each tower."""

    linear: list[Column]
    dnn: list[Column]


def profile_for(key: str, value: Any) -> Profile | None:
    """Returns an empty profile that suits a feature's first batch, or None if no column could read it."""
    kind = flat_values(value).dtype.kind
    if is_text(value):
        return TokenProfile(key, text=True)
    if isinstance(value, SparseTensor):
        return None if kind == "f" else TokenProfile(key, text=kind == "O")
    return NumberProfile(key, value.shape[1:]) if kind in NUMERIC + "O" else None


def choose(profile: Profile | None, key: str, *, named: bool) -> InferredColumns | None:
    """Returns None, with a warning, for an unusable feature. One that the user `named` is never taken for an id."""
    if isinstance(profile, NumberProfile) and profile.moments.count.any():
        if not named and _looks_like_id(profile):
            _log.warning(
                "Feature %r looks like an id: a different whole number in every row. "
                "If it is one, leave it out of the input, or name the other features in feature_columns.",
                key,
            )
        return _for_numbers(profile)
    if not isinstance(profile, TokenProfile) or not profile.total:
        problem = "has no values" if profile else "holds neither text nor a fixed count of numbers"
        _log.warning("Feature %r %s, so the model leaves it out.", key, problem)
        return None
    if not named and profile.distinct >= _ID_DISTINCT_FRACTION * max(profile.total, _ID_MIN_ROWS):
        _log.warning(
            "Feature %r looks like an id, with %d different values among %d, so the model leaves it out. "
            "To use it, name it in feature_columns.",
            *(key, profile.distinct, profile.total),
        )
        return None
    words = VocabularyColumn(key, sorted(token for token, _ in profile.counts.most_common(_MAX_VOCABULARY)))
    dimension = math.ceil(2 * words.size**0.25)
    dense = IndicatorColumn(words) if words.size <= _MAX_ONE_HOT else EmbeddingColumn(words, dimension)
    return InferredColumns([words], [dense])


def report(columns: list[Column], profiles: Mapping[str, Profile | None]) -> None:
    """Announces the inferred columns, with one line for the features that share an encoding."""
    encodings: dict[str, list[str]] = {}
    for column in columns:
        encodings.setdefault(column.features[0], []).append(_describe(column, profiles[column.features[0]]))
    groups: dict[str, list[str]] = {}
    for key, phrases in sorted(encodings.items()):
        groups.setdefault("; ".join(dict.fromkeys(phrases)), []).append(key)
    lines = [f"  {listed(keys)}: {encoding}" for encoding, keys in groups.items()]
    announce(_log, "\n".join(["Columns inferred from the training data:", *lines]))


def _for_numbers(profile: NumberProfile) -> InferredColumns:
    scaled = NumericColumn(profile.key, profile.shape, "mean", standardize=True)
    values, counts = np.unique(profile.sample[~np.isnan(profile.sample)], return_counts=True)
    buckets = min(_MAX_BUCKETS, counts.sum() // _ROWS_PER_BUCKET)
    if buckets < 2 or len(values) < 3:
        return InferredColumns([scaled], [scaled])
    # Quantiles, but a value that fills many buckets alone, such as the zero of an amount, counts as one.
    cumulative = np.minimum(counts, counts.sum() / buckets).cumsum()
    quantiles = cumulative.searchsorted(cumulative[-1] * np.arange(1, buckets) / buckets).clip(max=len(values) - 2)
    ranges = BucketizedColumn(profile.key, values[np.unique(quantiles + 1)].tolist())
    # A network finds ranges by itself, unless scaling squeezes them together or the mean hides a missing value.
    tail = np.abs(values - profile.moments.mean).max() / profile.moments.deviation[0]
    helps_network = profile.missing > profile.rows / 20 or (tail > _LONG_TAIL and len(values) > _MAX_BUCKETS)
    return InferredColumns([scaled, ranges], [scaled, ranges] if helps_network else [scaled])


def _looks_like_id(profile: NumberProfile) -> bool:
    sample = profile.sample
    if len(np.unique(sample)) < max(len(sample), _ID_MIN_ROWS) or (sample != sample.round()).any():
        return False
    return bool(np.ptp(sample) < 2 * profile.rows or _ID_NAME.search(profile.key))


def _describe(column: Column, profile: Profile | None) -> str:
    match column:
        case IndicatorColumn() | EmbeddingColumn():
            words = _describe(column.categorical_column, profile)
            return words if isinstance(column, IndicatorColumn) else f"{words}; embedded in {column.width} numbers"
        case VocabularyColumn():
            return f"{column.size} categories ({listed(column.vocabulary_list, 4)})"
        case BucketizedColumn():
            return f"{column.size} buckets"
    missing = profile.missing if isinstance(profile, NumberProfile) else 0
    return "numbers, standardised" + (f", with the mean for {missing} missing" if missing else "")
