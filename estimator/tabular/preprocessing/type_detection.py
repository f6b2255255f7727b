"""Finds out what a feature holds, whichever container it came in: numbers, vectors, categories, dates or free text."""

import numbers
import re
from collections import Counter

import numpy as np

from estimator.data import dates
from estimator.data.batches import SparseTensor, row_lengths
from estimator.data.cells import MOST_WORDS, is_word, merge_spellings, truth_value
from estimator.data.containers import as_objects, has_hint, is_missing
from estimator.errors import DataError
from estimator.tabular.columns.values import NUMERIC, Values, flat_values, is_text
from estimator.tabular.preprocessing.profiles import NumberProfile, TokenProfile

Profile = NumberProfile | TokenProfile

_STRAY_FRACTION = 0.05  # Of a column of dates, so much may be other text.
_GIVE_UP_STRAYS = 50
_GLANCE_DATES = 2000
_MOST_LEVELS = 10  # Among words, so few different numbers are categories, as in 1, 2 and "more".
_QUANTITY = re.compile(r"[-+]?(?:(?:0|[1-9]\d{0,14})(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d\d?)?", re.ASCII)  # Not 007.


class DateProfile:
    """The span and calendar parts of a feature's dates, in both orders of day and month, until it proves to hold none.

    Attributes:
        misfits: For each order, some text that is a date only in the other one.
        ambiguous: Some text that is a different date in each order.
        offsets: How many minutes the times that have a zone are ahead of UTC.
    """

    def __init__(self, *, thorough: bool, in_utc: bool) -> None:
        """Unless it is `thorough`, it looks only at as much of the data as shows the order."""
        self._in_utc = in_utc
        self._zones: set[str] = set()
        self.offsets: set[int] = set()
        self._thorough = thorough
        self._dates = 0
        self._strays = 0
        self.misfits: dict[dates.Order, str] = {}
        self.ambiguous: str | None = None
        self.spans = dict.fromkeys(dates.ORDERS, (np.inf, -np.inf))
        self.parts: dict[dates.Order, dict[str, set[int]]] = {order: {} for order in dates.ORDERS}

    @property
    def holds_dates(self) -> bool:
        return self._dates > 0 and self._strays <= _STRAY_FRACTION * (self._dates + self._strays)

    @property
    def zone(self) -> str | None:
        """The name of the one zone that its times are in, if they show it."""
        if self._in_utc or (self.offsets == {0} and not self._zones):
            return "UTC"
        return next(iter(self._zones)) if len(self._zones) == 1 else None

    def observe(self, column: np.ndarray) -> None:
        has_seen_enough = not self._thorough and self._dates > _GLANCE_DATES and (self.misfits or not self.ambiguous)
        if has_seen_enough or self._strays > self._dates + _GIVE_UP_STRAYS:
            return
        found = []
        self._zones |= dates.zone_names(column)
        for text, count in Counter(dates.as_text(column)).items():
            meanings = dates.read(text)
            if not any(meanings):
                if text not in ("", "nan"):
                    self._strays += count
                continue
            self._dates += count
            found.append([dates.on_clock(each, "UTC" if self._in_utc else None) for each in meanings])
            self.offsets.update(dates.minutes_ahead(each) for each in meanings if each and each.tzinfo)
            if None in meanings:
                self.misfits.setdefault(dates.ORDERS[meanings.index(None)], text)
            elif meanings[0] != meanings[1]:
                self.ambiguous = self.ambiguous or text
        for order, moments in zip(dates.ORDERS, np.array(found, "M8[us]").reshape(-1, 2).T, strict=True):
            moments = moments[~np.isnat(moments)]
            days = dates.days_since_1970(moments)
            first, last = self.spans[order]
            self.spans[order] = float(days.min(initial=first)), float(days.max(initial=last))
            for part, values in dates.calendar_parts(moments).items():
                self.parts[order].setdefault(part, set()).update(values.tolist())


class NumbersAsText:
    """The statistics of a feature whose cells are text or objects, for as long as they are numbers and a few words."""

    def __init__(self, key: str, shape: tuple[int, ...]) -> None:
        self.profile = NumberProfile(key, shape)
        self._words: set[str] = set()

    def observe(self, values: Values) -> bool:
        """Returns False once the feature has proved to hold something else."""
        key = self.profile.key
        for cell in set(values.tokens(key, text=True).values.tolist()):
            if is_word(cell):
                self._words.add(cell)
            elif not _QUANTITY.fullmatch(cell.strip()):
                return False
        if len(self._words) > MOST_WORDS:
            return False
        try:
            self.profile.observe(Values(values.features, values.size, gap_keys=[key]))
        except DataError:
            return False
        return True

    def are_quantities(self, tokens: TokenProfile) -> bool:
        """With no word among them, numbers were made text on purpose, unless they are fractions that hardly recur."""
        self.profile.finish()
        if tokens.distinct - len(self._words) <= _MOST_LEVELS or not self.profile.moments.count.all():
            return False
        has_fractions = bool((self.profile.sample % 1 > 0).any())
        return bool(self._words) or (has_fractions and 2 * tokens.distinct > tokens.total)


class TypeDetector:
    """Collects a feature's statistics. The first batch in which it has a value decides what kind they are.

    Attributes:
        profile: None if no column could read the feature.
        is_scalar: Whether each example has one value.
        is_category: Whether the container declares numbers to be categories.
        has_date_type: Whether the container holds dates, and not text that spells them.
        has_duration_type: Whether it holds durations, whose statistics are those of their seconds.
        truths: The feature's statistics as numbers, if it is text that says only TRUE and FALSE.
    """

    def __init__(self, key: str, *, infer_dates: bool, reconcile: bool) -> None:
        """`reconcile` is as `Defaults.reconcile_cells`."""
        self.key = key
        self._reconcile = reconcile
        self._numbers: NumbersAsText | None = None
        self._until_text: NumberProfile | None = None  # For objects that are numbers so far, as text may follow.
        self._infer_dates = infer_dates
        self.profile: Profile | None = TokenProfile(key, text=True)
        self.truths: NumberProfile | None = None
        self.dates: DateProfile | None = None
        self.is_scalar = False
        self.is_category = False
        self.has_date_type = False
        self.has_duration_type = False
        self._is_decided = False
        self._blank_rows = 0

    @property
    def has_short_codes(self) -> bool:
        """Whether its categories are whole numbers that float64 holds exactly."""
        if not (self.is_category and isinstance(self.profile, TokenProfile)):
            return False
        return all(re.fullmatch(r"-?\d{1,15}", str(token)) for token in self.profile.counts)

    def observe(self, values: Values) -> None:
        value = values[self.key]
        if not self._is_decided and not self._decide(value):
            self._blank_rows += len(value)
            return
        if isinstance(value, SparseTensor):
            self.is_scalar = False
            self.truths = None
            self.dates = None
            self._numbers = None
            if isinstance(self.profile, NumberProfile) and not set(row_lengths(value)) <= {0, self.profile.width}:
                self.profile = None
        elif self.has_date_type:
            values = Values({self.key: as_objects(dates.as_text(value.ravel()))}, values.size)
        elif self.has_duration_type:
            values = Values({self.key: dates.as_seconds(value)}, values.size)
        elif has_hint(value, "nan_text"):
            values = Values({self.key: np.where(value == "nan", "", value)}, values.size)
        if self._until_text and is_text(value):
            self._until_text = None
        if self._until_text:
            self._until_text.observe(values)
        if self._numbers and not self._numbers.observe(values):
            self._numbers = None
        if self.profile:
            self.profile.observe(values)
        if self.dates:
            self.dates.observe(flat_values(value if self.has_date_type else values[self.key]))
        if self.truths and isinstance(self.profile, TokenProfile):
            if any(truth_value(token) is None for token in self.profile.counts):
                self.truths = None
            else:
                self.truths.observe(values)

    def finish(self) -> None:
        """Settles what the text is, now that all of it has been seen."""
        if self._until_text:
            self.profile = self._until_text
            self.truths = None
        if not (self._reconcile and isinstance(self.profile, TokenProfile)):
            return
        if self._numbers and self._numbers.are_quantities(self.profile):
            self.profile = self._numbers.profile
        else:
            self.profile.counts = merge_spellings(self.profile.counts)

    def _decide(self, value: np.ndarray | SparseTensor) -> bool:
        flat = flat_values(value)
        cells = [cell for cell in flat.tolist() if not is_missing(cell)] if flat.dtype == object else flat
        if not len(cells):
            return False
        self._is_decided = True
        self.is_scalar = isinstance(value, np.ndarray) and value.size == len(value)
        self.is_category = has_hint(flat, "category")
        self.has_date_type = self.is_scalar and all(map(dates.is_date, cells))
        self.has_duration_type = self.is_scalar and not self.is_category and all(map(dates.is_duration, cells))
        self.profile = self._profile_for(value, as_objects(cells) if isinstance(cells, list) else flat)
        if isinstance(self.profile, NumberProfile) and flat.dtype == object and not self.has_duration_type:
            self._until_text = self.profile
            self.profile = TokenProfile(self.key, text=True)
        is_tokens = isinstance(self.profile, TokenProfile)
        if self.is_scalar and is_tokens:
            self.truths = NumberProfile(self.key, value.shape[1:])  # type: ignore[union-attr]
        if is_tokens and isinstance(value, np.ndarray) and not self.is_category:
            self._numbers = NumbersAsText(self.key, value.shape[1:])
        may_be_dates = self._infer_dates and self.profile and not self.has_duration_type  # 20201231 is a number.
        if self.is_scalar and (is_tokens or may_be_dates):
            self.dates = DateProfile(thorough=self._infer_dates, in_utc=not self._reconcile)
        for profile in (self.profile, self.truths, self._until_text, self._numbers and self._numbers.profile):
            if isinstance(profile, NumberProfile):
                profile.rows = self._blank_rows
        return True

    def _profile_for(self, value: np.ndarray | SparseTensor, present: np.ndarray) -> Profile | None:
        kind = present.dtype.kind
        if self.has_duration_type:
            return NumberProfile(self.key, ())
        if is_text(present) or self.has_date_type or self.is_category:
            return TokenProfile(self.key, text=True)
        if isinstance(value, SparseTensor):
            if kind == "f" or (kind in NUMERIC and has_hint(value.values, "vector")):  # Unless lengths differ later.
                return NumberProfile(self.key, (int(row_lengths(value).max()),))
            if kind != "O":
                return TokenProfile(self.key, text=False)
        elif kind in NUMERIC or (kind == "O" and all(isinstance(cell, numbers.Number | np.bool_) for cell in present)):
            return NumberProfile(self.key, value.shape[1:])
        # Such as intervals and UUIDs, but not dicts.
        has_spelling = kind == "O" and (isinstance(present[0], int) or type(present[0]).__str__ is not object.__str__)
        return TokenProfile(self.key, text=True) if has_spelling else None
