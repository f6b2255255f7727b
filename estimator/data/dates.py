"""Parses dates in their usual spellings. `read` keeps a time's zone, and `parse` converts it to UTC."""

import contextlib
import datetime
import functools
import re
import zoneinfo
from typing import Any, Literal

import numpy as np

from estimator.data.containers import as_objects, is_missing, zone_of

Order = Literal["day first", "month first"]
ORDERS: tuple[Order, Order] = ("day first", "month first")

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 4, 9)}
_MONTHS |= {"q1": 1, "q2": 4, "q3": 7, "q4": 10}
_ZONE_HOURS = {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}  # RFC 2822's.
_ZONE_HOURS |= {"z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2}
_MAX_CHARACTERS = 80
_CENTURY_PIVOT = 69  # As in POSIX, 68 is 2068 and 69 is 1969.

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_NAME = r"(?P<month>[a-z]{3,9})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_FULL_YEAR = r"(?P<year>1\d{3}|20\d\d)"
_TIME = (
    r"(?:(?:t|,? | at )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    rf" ?(?P<half>[ap]m)? ?(?P<zone>{'|'.join(_ZONE_HOURS)})?(?:(?P<offset>[-+]\d\d(?::?\d\d)?)(?::\d\d)?)?)?"
)
_TIME_OF_DAY = re.compile(r"((?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d)(?:\.(\d+))?", re.ASCII)
_SPELLINGS = [
    re.compile(_WEEKDAY + date + _TIME)
    for date in (
        rf"(?P<year>\d{{4}})(?P<mark>[-/. ])(?P<month>\d\d?|[a-z]{{3,9}})(?P=mark){_DAY}",
        rf"(?P<either>\d\d?)(?P<mark>[-/]|\.(?=\d\d|\d\.\d{{4}}))(?P<other>\d\d?)(?P=mark){_YEAR}",  # Not 1.2.10.
        rf"{_DAY}\.?[-/ ]?{_NAME},?[-/ ]?{_YEAR}",
        rf"{_NAME}[-/ ]{_DAY}(?:, ?|[-/ ]){_YEAR}",
        rf"{_FULL_YEAR}(?P<month>\d\d)(?P<day>\d\d)",
        rf"{_FULL_YEAR}[-/](?P<month>\d\d)",
        rf"(?P<month>\d\d?|[a-z]{{3,9}})[-/ ]{_FULL_YEAR}",
        rf"{_FULL_YEAR}[-/ ]?(?P<month>q[1-4])",
        rf"(?P<month>q[1-4])[-/ ]{_FULL_YEAR}",
    )
]


def is_date(cell: Any) -> bool:
    """Tells whether a cell is a date by its type, as opposed to text that spells one."""
    return isinstance(cell, datetime.date | np.datetime64)


def is_duration(cell: Any) -> bool:
    return isinstance(cell, datetime.timedelta | np.timedelta64)


def as_seconds(column: np.ndarray) -> np.ndarray:
    """Returns durations as seconds, and any other value as it is."""
    if column.dtype.kind == "m":
        return column / np.timedelta64(1, "s")
    if column.dtype != object:
        return column
    cells = [np.timedelta64(cell) / np.timedelta64(1, "s") if is_duration(cell) else cell for cell in column.flat]
    return as_objects(cells).reshape(column.shape)


def time_of_day(text: str) -> datetime.time | None:
    """Parses 18:30:00, which Parquet spells with a fraction of three to nine digits even if that is zero."""
    if not (match := _TIME_OF_DAY.fullmatch(text)):
        return None
    return datetime.time.fromisoformat(f"{match[1]}.{(match[2] or '').ljust(6, '0')[:6]}")


def as_text(column: np.ndarray) -> list[str]:
    """Returns text as it is, dates in ISO 8601, and "" for a missing value."""
    cells = _cells(column)
    return [cell if type(cell) is str else _spell(cell) for cell in cells]


def zone_names(column: np.ndarray) -> set[str]:
    """Returns the names, such as Europe/Berlin, of the zones that a column's times carry."""
    zones = {cell.tzinfo for cell in _cells(column) if isinstance(cell, datetime.datetime)}
    return {name for zone in zones if (name := getattr(zone, "key", None) or getattr(zone, "zone", None))}


def minutes_ahead(moment: datetime.datetime) -> int:
    return (moment.utcoffset() or datetime.timedelta()) // datetime.timedelta(minutes=1)


def on_clock(moment: datetime.datetime | None, zone: str | None) -> datetime.datetime | None:
    """Returns what a clock shows in `zone`, or else in the time's own. A time without a zone stays as it is."""
    if moment is None or moment.tzinfo is None:
        return moment
    if zone:
        with contextlib.suppress(OverflowError):  # The years 1 and 9999 stand for "never".
            moment = moment.astimezone(datetime.timezone.utc if zone == "UTC" else zoneinfo.ZoneInfo(zone))
    return moment.replace(tzinfo=None)


def parse(text: str) -> list[datetime.datetime | None]:
    """As `read`, but in UTC, by which times of all zones can be put in order."""
    return [on_clock(moment, "UTC") for moment in read(text)]


def read(text: str) -> tuple[datetime.datetime | None, datetime.datetime | None]:
    """Returns what `text` means in each of `ORDERS`, or None where it is no date. Most spellings give two alike."""
    return _parse(text) if len(text) <= _MAX_CHARACTERS else (None, None)


def calendar_parts(moments: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the month, day of the month, ISO weekday and hour of each datetime64, and -1 for those of NaT."""
    days = moments.astype("M8[D]")
    months = moments.astype("M8[M]")
    parts = {
        "month": months.astype(np.int64) % 12 + 1,
        "day": (days - months).astype(np.int64) + 1,
        "weekday": (days.astype(np.int64) + 3) % 7 + 1,  # 1970 began on a Thursday.
        "hour": moments.astype("M8[h]").astype(np.int64) % 24,
    }
    return {name: np.where(np.isnat(moments), -1, values) for name, values in parts.items()}


def days_since_1970(moments: np.ndarray) -> np.ndarray:
    return (moments - np.datetime64(0, "D")) / np.timedelta64(1, "D")


def _cells(column: np.ndarray) -> list[Any]:
    if column.dtype.kind != "M":
        return column.tolist()
    moments = column.astype("M8[us]")
    if not (zone := zone_of(column)):
        return moments.tolist()
    import pyarrow as pa

    return pa.array(moments).cast(pa.timestamp("us", zone)).to_pylist()


def _spell(cell: Any) -> str:
    if is_missing(cell):
        return ""
    if isinstance(cell, np.datetime64):
        cell = cell.astype("M8[us]").item()
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


@functools.lru_cache(maxsize=1 << 14)
def _parse(text: str) -> tuple[datetime.datetime | None, datetime.datetime | None]:
    text = " ".join(text.lower().split())
    if not (match := next(filter(None, (spelling.fullmatch(text) for spelling in _SPELLINGS)), None)):
        return None, None
    fields = match.groupdict()
    if "either" in fields:
        return _moment(fields, fields["either"], fields["other"]), _moment(fields, fields["other"], fields["either"])
    moment = _moment(fields, fields.get("day", "1"), fields["month"])
    return moment, moment


def _moment(fields: dict[str, Any], day: str, month: str) -> datetime.datetime | None:
    year = int(fields["year"])
    if len(fields["year"]) == 2:
        year += 1900 if year >= _CENTURY_PIVOT else 2000
    hour, minute, second = (int(fields[name] or 0) for name in ("hour", "minute", "second"))
    if fields["half"]:
        hour = hour % 12 + (12 if fields["half"] == "pm" else 0)
    ahead = 60 * _ZONE_HOURS.get(fields["zone"], 0)
    if offset := fields["offset"]:
        ahead += int(offset[:3]) * 60 + int(offset[0] + (offset[3:].lstrip(":") or "0"))
    microsecond = int((fields["fraction"] or "").ljust(6, "0")[:6])
    try:
        local = datetime.datetime(year, _MONTHS.get(month) or int(month), int(day), hour, minute, second, microsecond)
        has_zone = fields["zone"] or offset
        return local.replace(tzinfo=datetime.timezone(datetime.timedelta(minutes=ahead))) if has_zone else local
    except ValueError:
        return None
