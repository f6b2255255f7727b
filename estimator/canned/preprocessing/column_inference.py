"""Chooses columns for features that the user has not described, from their profiles."""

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

_MOST_BUCKETS, _ROWS_PER_BUCKET = 32, 50
_LONG_TAIL = 6  # Deviations from the mean.
_MOST_WORDS, _MOST_ONE_HOT = 50_000, 64
_ROWS_TO_TELL_AN_ID, _DISTINCT_SHARE_OF_AN_ID = 30, 0.95
_ID_NAME = re.compile(r"(^|[\W_])(?i:id|index|key)$|[a-z](Id|ID)$")

_log = logging.getLogger(__name__)


class Choice(NamedTuple):
    """The columns for one feature, in each part that a model may have."""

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


def choose(profile: Profile | None, key: str, *, named: bool) -> Choice | None:
    """Returns None, with a warning, for a feature that is of no use. One that the user `named` gets more trust."""
    if isinstance(profile, NumberProfile) and profile.moments.count.any():
        if not named and _numbers_rows(profile):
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
    if not named and profile.distinct >= _DISTINCT_SHARE_OF_AN_ID * max(profile.total, _ROWS_TO_TELL_AN_ID):
        _log.warning(
            "Feature %r looks like an id, with %d different values among %d, so the model leaves it out. "
            "To use it, name it in feature_columns.",
            *(key, profile.distinct, profile.total),
        )
        return None
    words = VocabularyColumn(key, sorted(token for token, _ in profile.counts.most_common(_MOST_WORDS)))
    dimension = math.ceil(2 * words.size**0.25)
    return Choice(
        [words], [IndicatorColumn(words) if words.size <= _MOST_ONE_HOT else EmbeddingColumn(words, dimension)]
    )


def report(columns: list[Column], profiles: Mapping[str, Profile | None]) -> None:
    """Prints a line for each way of reading, with the features that are read so."""
    ways: dict[str, list[str]] = {}
    for column in columns:
        ways.setdefault(column.features[0], []).append(_describe(column, profiles[column.features[0]]))
    groups: dict[str, list[str]] = {}
    for key, phrases in sorted(ways.items()):
        groups.setdefault("; ".join(dict.fromkeys(phrases)), []).append(key)
    lines = [f"  {listed(keys)}: {way}" for way, keys in groups.items()]
    announce(_log, "\n".join(["Columns inferred from the training data:", *lines]))


def _for_numbers(profile: NumberProfile) -> Choice:
    scaled = NumericColumn(profile.key, profile.shape, "mean", standardize=True)
    values, counts = np.unique(profile.sample[~np.isnan(profile.sample)], return_counts=True)
    buckets = min(_MOST_BUCKETS, counts.sum() // _ROWS_PER_BUCKET)
    if buckets < 2 or len(values) < 3:
        return Choice([scaled], [scaled])
    # Quantiles, but a value that fills many buckets alone, such as the zero of an amount, counts as one.
    reached = np.minimum(counts, counts.sum() / buckets).cumsum()
    firsts = np.unique(
        reached.searchsorted(reached[-1] * np.arange(1, buckets) / buckets).clip(max=len(values) - 2) + 1
    )
    ranges = BucketizedColumn(profile.key, values[firsts].tolist())
    # A network finds ranges by itself, unless scaling squeezes them together or the mean hides a missing value.
    tail = np.abs(values - profile.moments.mean).max() / profile.moments.deviation[0]
    helps_network = profile.missing > profile.rows / 20 or (tail > _LONG_TAIL and len(values) > _MOST_BUCKETS)
    return Choice([scaled, ranges], [scaled, ranges] if helps_network else [scaled])


def _numbers_rows(profile: NumberProfile) -> bool:
    sample = profile.sample
    if len(np.unique(sample)) < max(len(sample), _ROWS_TO_TELL_AN_ID) or (sample != sample.round()).any():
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
