"""A derivation turns a feature that no column could use as it stands into features that ordinary columns can.

Column inference chooses derivations, and checkpoints store them.
"""

import dataclasses
import datetime
import functools
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from estimator.data import dates
from estimator.data.batches import SparseTensor, ragged_indices
from estimator.data.cells import plain_code
from estimator.data.containers import as_objects
from estimator.errors import DataError
from estimator.tabular.columns.values import Values

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese put no spaces between words.
_MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # Vowel signs, at which \w would split.
_EMOJI = "\u2600-\u27bf\U0001f300-\U0001faff"
_WORD = re.compile(rf"(?:[^\W{_UNSPACED}]|[{_MARKS}])+|[{_UNSPACED}{_EMOJI}]")
_UNSPACED_PAIR = re.compile(rf"(?=([{_UNSPACED}]{{2}}))")

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Derivation:
    """How to read the feature `key`. What it derives is named "key:part", or takes the feature's own place."""

    kind: ClassVar[str]  # Its name in checkpoints.
    parts: ClassVar[tuple[str, ...]] = ()

    key: str

    def name(self, part: str) -> str:
        return f"{self.key}:{part}"

    def derive(self, values: Values) -> dict[str, Any]:
        return {}

    def scaling(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Returns what to subtract from each derived number, and what to divide it by."""
        return {}


@dataclasses.dataclass
class TruthValues(Derivation):
    """The text TRUE and FALSE. A numeric column reads that as 1 and 0, so there is nothing to derive."""

    kind = "truth"


@dataclasses.dataclass
class Durations(Derivation):
    """Durations in any unit, as seconds. Numbers are taken for seconds already."""

    kind = "durations"

    def derive(self, values: Values) -> dict[str, Any]:
        return {self.key: dates.as_seconds(_one_each(values, self.key))}


@dataclasses.dataclass
class Codes(Derivation):
    """Codes that are hashed. With no vocabulary to look them up in, they get the leading zeros that training had."""

    kind = "codes"

    width: int

    @classmethod
    def fitting(cls, key: str, tokens: Iterable[Any]) -> "Codes | None":
        """Returns None unless there are codes of digits, and one width leaves all the tokens as they are."""
        texts = list(map(str, tokens))
        numeric = list(filter(str.isdigit, texts))
        codes = cls(key, max((len(text) for text in numeric if text[0] == "0"), default=0))
        return codes if numeric and all(codes._spelled(text) == text for text in texts) else None

    def derive(self, values: Values) -> dict[str, Any]:
        column = values[self.key]
        if isinstance(column, SparseTensor) or column.ndim != 1:
            return {}
        return {self.key: as_objects(list(map(self._spelled, dates.as_text(column))))}

    def _spelled(self, text: str) -> str:
        code = plain_code(text)
        return code.zfill(self.width) if code.isdigit() else code


@dataclasses.dataclass
class Words(Derivation):
    """Free text, as the distinct words of each example in lower case."""

    kind = "words"
    parts = ("words",)

    def derive(self, values: Values) -> dict[str, Any]:
        rows, texts = values.tokens(self.key, text=True)
        found = [words_of(text) for text in texts.tolist()]
        lengths = np.bincount(rows, list(map(len, found)), values.size).astype(np.int64)
        words = as_objects([word for each in found for word in each])
        return {self.name("words"): SparseTensor(ragged_indices(lengths), words, [values.size, lengths.max(initial=0)])}


@dataclasses.dataclass
class CalendarParts(Derivation):
    """Dates, as the parts of the calendar that recur, and as a time that is clipped to the span of the training data.

    Attributes:
        order: How the training data wrote dates such as 01/02/2020, or None if it had none.
        first, last: The span, in days since 1970.
        is_guess: Whether the other order would have fitted the training data too.
        zone: The zone to which times with a zone are converted. With None, each is read on its own clock.
        offsets: How many minutes the training data's times were ahead of UTC, if they had a zone.
    """

    kind = "calendar"
    parts = ("time", "month", "day", "weekday", "hour")

    order: dates.Order | None
    first: float
    last: float
    is_guess: bool = False
    zone: str | None = "UTC"
    offsets: list[int] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.warned: set[str] = set()  # The keys of features. See `warn_as_one`.

    def derive(self, values: Values) -> dict[str, Any]:
        texts = dates.as_text(_one_each(values, self.key))
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        moments = np.array(list(map(self._moment, places)), "M8[us]")[[places[text] for text in texts]]
        parts = dates.calendar_parts(moments) | {"time": dates.days_since_1970(moments).clip(self.first, self.last)}
        return {self.name(part): column for part, column in parts.items()}

    def scaling(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        middle = (self.first + self.last) / 2
        reach = (self.last - self.first) / 2
        return {self.name("time"): (np.array([middle]), np.array([reach or 1.0]))}

    def _moment(self, text: str) -> datetime.datetime | None:
        meanings = dates.read(text)
        if (moment := _in_order(meanings, self.order)) is None and any(meanings):
            problem = f"is not {self.order}, as the training data was read" if self.order else "is ambiguous"
            raise DataError(
                f"Feature {self.key!r} holds {text!r}, whose order of day and month {problem}. "
                "Write dates as 2020-12-31, or convert the column to dates."
            )
        if moment is None and text not in ("", "nan") and self.key not in self.warned:
            self.warned.add(self.key)
            _log.warning("Feature %r holds %.60r, which is no date. Such values count as missing.", self.key, text)
        if moment and moment.tzinfo and not self.zone and self._is_foreign(dates.minutes_ahead(moment)):
            raise DataError(
                f"Feature {self.key!r} holds {text!r}, but the model learned the local times of another zone, "
                f"{self.offsets[0] / 60:+g} hours from UTC. Convert the times to that zone."
            )
        return dates.on_clock(moment, self.zone)

    def _is_foreign(self, offset: int) -> bool:
        """Training in one zone shows two offsets at most. An hour from those is summer time, unless it is UTC."""
        if len(self.offsets) not in (1, 2) or offset in self.offsets:
            return False
        return offset == 0 or min(abs(offset - each) for each in self.offsets) > 60


@dataclasses.dataclass
class DateCategories(Derivation):
    """Dates or times of day as categories. Whatever its type or spelling, each becomes the vocabulary's entry for it.

    Attributes:
        order: As for CalendarParts.
        from_text: Whether the training data had them as text.
        zone: As for CalendarParts.
    """

    kind = "date_categories"

    order: dates.Order | None
    from_text: bool
    zone: str | None = "UTC"

    def __post_init__(self) -> None:
        self._vocabulary: frozenset[Any] = frozenset()

    def use(self, vocabulary: Sequence[Any]) -> None:
        self._vocabulary = frozenset(vocabulary)

    def derive(self, values: Values) -> dict[str, Any]:
        column = values[self.key]
        if isinstance(column, SparseTensor) or column.ndim != 1:
            return {}
        texts = dates.as_text(column)
        if strangers := set(texts) - self._vocabulary - {""}:
            entries = {text: self._entry(text) for text in strangers}
            texts = [entries.get(text, text) for text in texts]
        return {self.key: as_objects(texts)}

    def _entry(self, text: str) -> str:
        return next((self._entries[each] for each in self._meanings(text) if each in self._entries), text)

    @functools.cached_property
    def _entries(self) -> dict[datetime.datetime | datetime.time | None, str]:
        return {moment: entry for entry in sorted(self._vocabulary) for moment in self._meanings(entry) if moment}

    def _meanings(self, text: str) -> list[datetime.datetime | datetime.time | None]:
        """Returns the instant, if the text has a zone, and then what the clock shows."""
        moment = _in_order(dates.read(text), self.order)
        return [moment, dates.on_clock(moment, self.zone)] if moment else [dates.time_of_day(text)]


Derivations = Mapping[str, Derivation]

_BY_KIND = {each.kind: each for each in (TruthValues, Durations, Codes, Words, CalendarParts, DateCategories)}


def words_of(text: str) -> list[str]:
    """Returns the distinct words. In scripts without spaces, those are characters and pairs of characters."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return list(dict.fromkeys(_WORD.findall(text) + ([] if text.isascii() else _UNSPACED_PAIR.findall(text))))


def count_words(text: str) -> float:
    """Counts the words between spaces, so that a code or an address such as a-12/b is one."""
    return len(text.split()) + (0 if text.isascii() else len(_UNSPACED_PAIR.findall(text)) / 2)


def warn_as_one(models: Iterable[Derivations]) -> None:
    """Has models that read the same input, as an Ensemble's do, warn once between them of what is no date."""
    warned: set[str] = set()
    for derivations in models:
        for derivation in derivations.values():
            if isinstance(derivation, CalendarParts):
                derivation.warned = warned


def source_of(name: str, derivations: Derivations) -> str:
    """Returns the input's feature behind a name that a column reads."""
    key, _, part = name.rpartition(":")
    return key if key in derivations and part in derivations[key].parts else name


def to_plain(derivations: Derivations) -> list[dict[str, Any]]:
    return [{"reading": each.kind, **dataclasses.asdict(each)} for each in derivations.values()]


def from_plain(plain: Sequence[Mapping[str, Any]]) -> dict[str, Derivation]:
    fields = [dict(each) for each in plain]
    return {each["key"]: _BY_KIND[each.pop("reading")](**each) for each in fields}


def _in_order(meanings: tuple[Any, Any], order: dates.Order | None) -> datetime.datetime | None:
    """With no order to go by, only a date that has one meaning has any."""
    if order:
        return meanings[dates.ORDERS.index(order)]
    possible = set(meanings) - {None}
    return possible.pop() if len(possible) == 1 else None


def _one_each(values: Values, key: str) -> np.ndarray:
    column = values[key]
    if isinstance(column, SparseTensor) or column.size != values.size:
        raise DataError(f"Feature {key!r} must hold one date for each example, but it holds lists.")
    return column.ravel()
