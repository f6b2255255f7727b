"""Chooses columns for features that the user has not described, from statistics of the training data."""

import itertools
import logging
import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from estimator.data import dates
from estimator.errors import DataError, listed
from estimator.tabular.columns.base import BucketizedColumn, Column, EmbeddingColumn, IndicatorColumn, NumericColumn
from estimator.tabular.columns.categorical import HashedColumn, VocabularyColumn
from estimator.tabular.preprocessing import derived_features
from estimator.tabular.preprocessing.defaults import Defaults
from estimator.tabular.preprocessing.derived_features import (
    CalendarParts,
    DateCategories,
    Derivation,
    Durations,
    TruthValues,
    Words,
)
from estimator.tabular.preprocessing.profiles import NumberProfile, TokenProfile
from estimator.tabular.preprocessing.type_detection import DateProfile, Profile, TypeDetector
from monitors.announcing import announce

_MAX_BUCKETS = 32
_ROWS_PER_BUCKET = 50
_LONG_TAIL = 6  # Standard deviations from the mean.
_MAX_VOCABULARY = 50_000
_MAX_ONE_HOT = 64
_ID_MIN_ROWS = 30
_ID_DISTINCT_FRACTION = 0.95
_ID_NAME = re.compile(r"(^|[\W_])(?i:id|index|key)$|[a-z](Id|ID)$|^Unnamed: 0$")
_LEFT_OUT = "Feature %r looks like an id, with %s, so the model leaves it out. To use it, name it in feature_columns."
_WORD_BUCKETS = 1 << 16
_FEWEST_WORD_BUCKETS = 1024
_BUCKETS_PER_TEXT = 3
_WORD_DIMENSION = 16
_MAX_COUNTED = 1024  # Trees read a dense matrix, with a column for each word or value of a list.
_PROSE_SAMPLE = 1000
_SENTENCE_WORDS = 3
_PHRASE_WORDS = 1.5
_ROWS_PER_CATEGORY = 5  # Text that recurs so often is worth a vocabulary.

_log = logging.getLogger(__name__)


class InferredColumns(NamedTuple):
    """The columns for one feature, for each tower, and the derivation that prepares it for them, if it needs one."""

    linear: list[Column]
    dnn: list[Column]
    derivation: Derivation | None = None


def choose(
    detector: TypeDetector, options: Collection[str], *, named: bool, defaults: Defaults
) -> InferredColumns | None:
    """Returns None, with a warning, for an unusable feature. One that the user `named` is never taken for an id.

    `options` holds "infer_dates" and "infer_text", if they are on.
    """
    key = detector.key
    profile = detector.profile
    calendar = detector.dates if detector.dates and detector.dates.holds_dates else None
    if calendar and "infer_dates" in options and (columns := _for_dates(key, calendar, may_guess=defaults.guess_dates)):
        return columns
    if isinstance(profile, NumberProfile) and profile.moments.count.any():
        if detector.has_duration_type:
            return _for_numbers(profile)._replace(derivation=Durations(key))
        if not named and is_running_number(key, profile.sample, profile.rows):
            if defaults.leave_out_ids and _ID_NAME.search(key):
                _log.warning(_LEFT_OUT, key, "a different whole number in every row")
                return None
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
    if detector.truths:
        return _for_numbers(detector.truths)._replace(derivation=TruthValues(key))

    if "infer_text" in options and not calendar and _is_prose(profile):
        return _for_prose(profile, defaults)
    if not named and profile.distinct >= _ID_DISTINCT_FRACTION * max(profile.total, _ID_MIN_ROWS):
        _log.warning(_LEFT_OUT, key, f"{profile.distinct} different values among {profile.total}")
        return None
    derivation = None
    if calendar:
        derivation = DateCategories(key, _certain_order(calendar), not detector.has_date_type, calendar.zone)
    if detector.is_scalar and all(dates.time_of_day(str(token)) for token in profile.counts):
        derivation = DateCategories(key, None, from_text=True)
    return _for_categories(profile)._replace(derivation=derivation)


def for_trees(choice: InferredColumns, detector: TypeDetector) -> list[Column]:
    """Trees need neither scaling nor buckets. They read one category as an id, and a list or words as counts."""
    profile = detector.truths or detector.profile
    columns: list[Column] = []
    for column in choice.linear:
        key = column.features[0]
        if isinstance(choice.derivation, CalendarParts):
            columns.append(NumericColumn(key, standardize=False))
        elif isinstance(column, NumericColumn):
            # Trees learn where a missing value goes. If training shows them none, LightGBM would take it for zero.
            has_gaps = isinstance(profile, NumberProfile) and profile.missing
            columns.append(NumericColumn(key, column.shape, None if has_gaps else "mean", standardize=False))
        elif isinstance(column, HashedColumn):
            columns.append(IndicatorColumn(HashedColumn(key, _MAX_COUNTED)))
        elif isinstance(column, VocabularyColumn) and isinstance(profile, TokenProfile):
            commonest = sorted(token for token, _ in profile.counts.most_common(_MAX_COUNTED))
            columns.append(column if detector.is_scalar else IndicatorColumn(VocabularyColumn(key, commonest)))
    return columns


def report(columns: list[Column], detectors: Mapping[str, TypeDetector], chosen: derived_features.Derivations) -> None:
    """Announces the inferred columns, with one line for the features that share an encoding."""
    encodings: dict[str, list[str]] = {}
    for column in columns:
        name = column.features[0]
        key = derived_features.source_of(name, chosen)
        if name == key:
            phrase = _describe(column, detectors[key].truths or detectors[key].profile)
            phrase = f"truth values as {phrase}" if isinstance(chosen.get(key), TruthValues) else phrase
            phrase = f"seconds as {phrase}" if isinstance(chosen.get(key), Durations) else phrase
        else:
            phrase = "hashed words" if isinstance(chosen[key], Words) else f"the date's {name.rpartition(':')[2]}"
        encodings.setdefault(key, []).append(phrase)
    groups: dict[str, list[str]] = {}
    for key, phrases in sorted(encodings.items()):
        groups.setdefault("; ".join(dict.fromkeys(phrases)), []).append(key)
    lines = [f"  {listed(keys)}: {encoding}" for encoding, keys in groups.items()]
    announce(_log, "\n".join(["Columns inferred from the training data:", *lines]))


def _for_categories(profile: TokenProfile) -> InferredColumns:
    words = VocabularyColumn(profile.key, sorted(token for token, _ in profile.counts.most_common(_MAX_VOCABULARY)))
    dimension = math.ceil(2 * words.size**0.25)
    dense = IndicatorColumn(words) if words.size <= _MAX_ONE_HOT else EmbeddingColumn(words, dimension)
    return InferredColumns([words], [dense])


def _for_prose(profile: TokenProfile, defaults: Defaults) -> InferredColumns:
    derivation = Words(profile.key)
    words = HashedColumn(derivation.name("words"), _WORD_BUCKETS)
    recurs = profile.distinct * _ROWS_PER_CATEGORY <= profile.total
    whole = _for_categories(profile) if recurs else InferredColumns([], [])
    buckets = _WORD_BUCKETS
    if defaults.scale_words:  # The whole table takes 4 MB, three times over in each checkpoint.
        buckets = min(max(_FEWEST_WORD_BUCKETS, _BUCKETS_PER_TEXT * profile.total), buckets)
    embedded = EmbeddingColumn(HashedColumn(words.key, buckets), _WORD_DIMENSION, "sqrtn")
    return InferredColumns([*whole.linear, words], [*whole.dnn, embedded], derivation)


def _is_prose(profile: TokenProfile) -> bool:
    """Sentences are free text. Shorter phrases are too, if there are many and most are rare, as titles are."""
    texts = [str(token) for token in itertools.islice(profile.counts, _PROSE_SAMPLE)]
    length = sum(map(derived_features.count_words, texts)) / len(texts)
    are_rare = profile.distinct > max(_ID_MIN_ROWS, profile.total / _ROWS_PER_CATEGORY)
    return length >= (_PHRASE_WORDS if are_rare else _SENTENCE_WORDS)


def _for_dates(key: str, calendar: DateProfile, *, may_guess: bool) -> InferredColumns | None:
    if len(calendar.misfits) == len(dates.ORDERS):
        _log.warning(
            "Feature %r has dates with the day first and with the month first, such as %s, so the rest are ambiguous "
            "and the model cannot read it as dates. Write dates as 2020-12-31.",
            key,
            listed(calendar.misfits.values()),
        )
        return None
    if (order := _certain_order(calendar)) is None and (example := calendar.ambiguous):
        # Monthly data has one day throughout, and those who write full stops put the day first.
        is_monthly = {each: len(parts["day"]) == 1 < len(parts["month"]) for each, parts in calendar.parts.items()}
        has_stops = "." in example[:3] and not is_monthly["month first"]
        if not (may_guess or has_stops or any(parts["day"] == {1} for parts in calendar.parts.values())):
            raise DataError(
                f"In feature {key!r}, no date shows whether the day or the month comes first, as in {example!r}. "
                "Write dates as 2020-12-31, or convert the column to dates. With infer_dates=False they are categories."
            )
        order = "day first" if is_monthly["day first"] or has_stops else "month first"
        _log.warning(
            "In feature %r, day and month are ambiguous, as in %r. The model reads the %s. "
            "To be sure, write dates as 2020-12-31, or convert the column to dates.",
            key,
            example,
            order,
        )
    span = calendar.spans[order or "day first"]
    is_guess = order != _certain_order(calendar)
    derivation = CalendarParts(key, order, *span, is_guess, calendar.zone, sorted(calendar.offsets))
    time = NumericColumn(derivation.name("time"), default_value="mean", standardize=True)
    seen = calendar.parts[order or "day first"].items()
    parts = [VocabularyColumn(derivation.name(part), sorted(values)) for part, values in seen if len(values) > 1]
    return InferredColumns([time, *parts], [time, *map(IndicatorColumn, parts)], derivation)


def _certain_order(calendar: DateProfile) -> dates.Order | None:
    possible = [order for order in dates.ORDERS if order not in calendar.misfits]
    return possible[0] if len(possible) == 1 else None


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


def is_running_number(key: str, sample: np.ndarray, rows: int) -> bool:
    """Tells whether whole numbers all differ, and are named like an id or lie too close to differ by chance."""
    values = np.unique(sample)
    if len(values) < max(len(sample), _ID_MIN_ROWS) or not np.isfinite(values).all() or (values % 1).any():
        return False
    steps = np.ptp(values) / np.diff(values).min()
    return bool(steps < max(2 * rows, len(values) ** 2 / 15) or _ID_NAME.search(key))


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
    if isinstance(column, NumericColumn) and not column.standardize:
        return "numbers" + (f", {missing} missing" if missing else "")
    return "numbers, standardised" + (f", with the mean for {missing} missing" if missing else "")
