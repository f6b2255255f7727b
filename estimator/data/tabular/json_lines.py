"""JSON Lines: an object on each line, whose keys are the columns.

The file is read once to settle each column's type, and again for the values. pyarrow parses a block of lines at a
time. A block that it refuses goes to the standard library, which is slower but can tell which line is at fault.
"""

import collections
import contextlib
import io
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from estimator.data.cells import WordsAreMissing, is_word
from estimator.data.files import COMPRESSIONS, BadRows, are_common
from estimator.data.tabular import limits
from estimator.data.tabular.columns import ColumnRequest, key, locate
from estimator.errors import DataError, listed

_BLOCK_CHARACTERS = 4 << 20
_BLOCK_CELLS = 1 << 24  # A key takes memory on every line of a block, also on those that lack it.
_MAX_KEYS_PER_VALUE = 1000
_MAX_BRACKETS = 500
_KEY = re.compile(r'"([^"]*)"\s*:')
_SCALARS = {type(None): pa.null(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_LONG_INTEGER = pa.uint64()  # Marks whole numbers that int64 cannot hold. They are identifiers, and are read as text.
_WORD = pa.large_string()  # Marks text with no digit, such as "unknown".
_NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$"
_NESTED = pa.struct([])

_log = logging.getLogger(__name__)


class JsonLinesFile:
    """One file. A column has the kind of value that most lines give it, and a line with another kind is bad.

    Numbers among which words recur are text, out of which a canned model reads the numbers.
    """

    def __init__(self, path: Path, request: ColumnRequest) -> None:
        self.path = path
        counts: dict[str, collections.Counter[pa.DataType]] = collections.defaultdict(collections.Counter)
        rows = 0
        for _, lines in self._blocks():
            rows += len(lines)
            for name, kind, count in _types_in(lines):
                counts[name][kind] += count
                limits.check_columns(len(counts), path)
        values = sum(each.total() for each in counts.values())
        if not request.features and len(counts) * rows > max(_BLOCK_CELLS, _MAX_KEYS_PER_VALUE * values):
            raise DataError(
                f"{path} has {len(counts):,} different keys, such as {list(counts)[-1]!r}, and a line has fewer than "
                f"the limit of one in {_MAX_KEYS_PER_VALUE:,} of them. Each key is a column, so write ids and words "
                "as values, or choose keys with columns."
            )
        if not counts:  # If a line is at fault, say which.
            for numbers, lines in self._blocks():
                self._one_by_one(numbers, lines, pa.schema([]), BadRows(skip=False))
        forced = {key(name): request.type_of(name) for name in request.names}
        unused = set(map(key, request.exclude))
        types = {}
        text = []
        for name, each in counts.items():
            given = forced.get(key(name), request.default_type)
            types[name] = _settled(each, given)
            is_used = key(name) in forced if request.features else key(name) not in unused
            if is_used and not given and types[name] == pa.string() and _LONG_INTEGER not in each:
                text.append(name)
        self.schema = pa.schema(types.items())
        if text:
            self._report_numbers_among(text)

    def chunks(self, names: list[str], bad_rows: BadRows) -> Iterator[tuple[np.ndarray, pa.Table]]:
        places = locate(names, self.schema.names, self.path)
        schema = pa.schema(self.schema.field(place) for place in set(places.values()))
        for numbers, lines in self._blocks(len(schema)):
            if (table := _parsed(lines, schema)) is None:
                numbers, table = self._one_by_one(numbers, lines, schema, bad_rows)
            yield (
                np.array(numbers, np.int64),
                pa.table({name: table[self.schema.field(places[name]).name] for name in names}),
            )

    def location_of(self, number: int) -> str:
        return f"{self.path}, line {number + 1}"

    def origin_of(self, name: str, number: int) -> str:
        return f"{name}:{number + 1}"

    def _report_numbers_among(self, text: list[str]) -> None:
        """Names the text columns that hold mostly numbers, going by the first block."""
        for _, table in itertools.islice(self.chunks(text, BadRows(skip=True)), 1):
            if names := [
                name for name in text if (pc.mean(pc.match_substring_regex(table[name], _NUMBER)).as_py() or 0) > 0.5
            ]:
                message = (
                    "%s: the numbers in %s are in quotes or among words, so they are text. For numbers, set types."
                )
                _log.warning(message, self.path, listed(names))

    def _one_by_one(
        self, numbers: list[int], lines: list[str], schema: pa.Schema, bad_rows: BadRows
    ) -> tuple[list[int], pa.Table]:
        kept = []
        rows = []
        types = dict(zip(schema.names, schema.types, strict=True))
        for number, line in zip(numbers, lines, strict=True):
            try:
                record = _record(line)
                rows.append({name: _as_type(record.get(name), kind, name) for name, kind in types.items()})
                kept.append(number)
            except ValueError as error:
                bad_rows.found(1, f"{self.location_of(number)}: {error}".__str__)
        return kept, pa.Table.from_pylist(rows, schema)

    def _blocks(self, columns: int = 0) -> Iterator[tuple[list[int], list[str]]]:
        """Yields the lines that are not blank, with their numbers from 0."""
        try:
            with (
                self.path.open("rb") as file,
                io.TextIOWrapper(pa.input_stream(file, COMPRESSIONS.get(self.path.suffix)), "utf-8-sig") as text,
            ):
                numbers: list[int] = []
                lines: list[str] = []
                size = 0
                for number, line in enumerate(iter(lambda: text.readline(limits.MAX_RECORD_BYTES + 1), "")):
                    if len(line) > limits.MAX_RECORD_BYTES:
                        raise DataError(
                            f"{self.location_of(number)} is longer than the limit of "
                            f"{limits.MAX_RECORD_BYTES >> 20} MiB. JSON Lines has one object on each line."
                        )
                    if not line.isspace():
                        numbers.append(number)
                        lines.append(line)
                    size += len(line)
                    if size > _BLOCK_CHARACTERS or len(lines) * columns > _BLOCK_CELLS:
                        if lines:
                            yield numbers, lines
                        numbers = []
                        lines = []
                        size = 0
                if lines:
                    yield numbers, lines
        except UnicodeError as error:
            raise DataError(
                f"{self.path} is not UTF-8 text, as JSON must be. Save it in that encoding. "
                "A compressed file needs a name that ends in .gz, .bz2 or .zst."
            ) from error
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"Cannot read {self.path}: {error}") from error


def open_all(paths: Sequence[Path], request: ColumnRequest) -> list[JsonLinesFile]:
    """A writer may leave out the keys of missing values, so a column that only other files have is missing here."""
    files = [JsonLinesFile(path, request) for path in paths]
    if not (names := dict.fromkeys(name for file in files for name in file.schema.names)):
        raise DataError(f"{paths[0]} is empty.")
    for file in files:
        present = set(map(key, file.schema.names))
        file.schema = pa.schema([*file.schema, *((name, pa.null()) for name in names if key(name) not in present)])
    return files


def _parsed(lines: list[str], schema: pa.Schema | None = None) -> pa.Table | None:
    """Returns a row for each line, or None. Without a schema, it infers one."""
    if not all(line.lstrip().startswith("{") for line in lines):  # To pyarrow, `null` is a row.
        return None
    content = "".join(lines).encode()
    read = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    parse = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="infer" if schema is None else "ignore")
    with contextlib.suppress(pa.ArrowException):
        table = pyarrow.json.read_json(pa.BufferReader(content), read, parse)
        table.validate(full=True)
        return table if len(table) == len(lines) else None
    return None


def _record(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (json.JSONDecodeError, RecursionError) as error:
        cause = f"{error.msg}, at character {error.pos + 1}" if isinstance(error, ValueError) else "nested too deeply"
        raise ValueError(f"this is not valid JSON ({cause}). JSON Lines has one whole object on each line.") from None
    if not isinstance(record, dict):
        raise ValueError(f"{line.strip()[:40]!r} is not an object. JSON Lines has one whole object on each line.")
    return record


def _types_in(lines: list[str]) -> Iterator[tuple[str, pa.DataType, int]]:
    """Yields each key, a type of value that it has, and on how many lines."""
    table = _parsed(lines) if _is_safe_to_infer(lines) else None
    if table is not None and not any(map(_may_have_lost_digits, table.columns)):
        for name, column in zip(table.column_names, table.columns, strict=True):
            yield name, _simplified(column.type), len(column) - column.null_count
        return
    for line in lines:
        with contextlib.suppress(ValueError):
            yield from ((name, _type_of(value), 1) for name, value in _record(line).items())


def _is_safe_to_infer(lines: list[str]) -> bool:
    """pyarrow makes a column for every key at any depth, and recurses into nested values without a limit."""
    keys = len(set(_KEY.findall("".join(lines))))
    brackets = max(line.count("[") + line.count("{") for line in lines)
    return keys <= limits.MAX_COLUMNS and keys * len(lines) <= _BLOCK_CELLS and brackets <= _MAX_BRACKETS


def _may_have_lost_digits(column: pa.ChunkedArray) -> bool:
    values = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    return values.type == pa.float64() and (pc.max(pc.abs(values)).as_py() or 0) >= 2**63


def _simplified(kind: pa.DataType) -> pa.DataType:
    """Turns a type that pyarrow has inferred into what `_type_of` gives. Text that looks like a date stays text."""
    if pa.types.is_list(kind) and not pa.types.is_nested(kind.value_type):
        return pa.list_(_simplified(kind.value_type))
    if pa.types.is_nested(kind):
        return _NESTED
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _type_of(value: Any) -> pa.DataType:
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return pa.list_(_settled(collections.Counter(map(_type_of, value)), None))
    if type(value) is int and not -(2**63) <= value < 2**63:
        return _LONG_INTEGER
    if value == "":
        return pa.null()
    return _WORD if is_word(value) else _SCALARS.get(type(value), _NESTED)


def _settled(counts: "collections.Counter[pa.DataType]", forced: str | None) -> pa.DataType:
    """Returns the type of a column whose values have these types."""
    kinds: collections.Counter[str] = collections.Counter()
    for kind, count in counts.items():
        kinds[_kind(kind)] += 0 if kind == pa.null() else count
    usual = max(kinds, key=kinds.__getitem__, default="null")
    if usual == "lists":
        items = {kind.value_type: count for kind, count in counts.items() if pa.types.is_list(kind)}
        return pa.list_(_settled(collections.Counter(items), forced))
    if usual == "objects":
        return _NESTED
    is_text = usual == "text" or are_common(kinds["text"], kinds.total()) or counts[_WORD] > 1
    has_gaps = isinstance(forced, WordsAreMissing) and kinds["text"]
    if forced in ("string", "verbatim") or (is_text and not forced) or has_gaps:
        return pa.string()
    if usual in ("numbers", "text") and pa.float64() not in counts and forced in (None, "int64"):
        return pa.string() if _LONG_INTEGER in counts and not forced else pa.int64()
    return {"true or false": pa.bool_(), "null": pa.null()}.get(usual, pa.float64())


def _kind(kind: pa.DataType) -> str:
    names = {pa.null(): "null", pa.bool_(): "true or false", pa.string(): "text", _WORD: "text", _NESTED: "objects"}
    return "lists" if pa.types.is_list(kind) else names.get(kind, "numbers")


def _as_type(value: Any, kind: pa.DataType, name: str) -> Any:
    """Any single value can be text, and a number may be in quotes. Raises ValueError for what does not fit."""
    if value is None or (value == "" and kind != pa.string()):
        return None
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, list | dict):
            if isinstance(value, list) and pa.types.is_list(kind):
                return [_as_type(item, kind.value_type, name) for item in value]
        elif kind == pa.string():
            return value.encode() if isinstance(value, str) else json.dumps(value)
        elif isinstance(value, bool) or kind == pa.bool_():
            if isinstance(value, bool) and kind == pa.bool_():
                return value
        elif kind == pa.float64():
            return float(value)
        elif kind == pa.int64() and _type_of(number := json.loads(str(value))) == kind:
            return number
    raise ValueError(
        f"column {name!r} holds {json.dumps(value)[:60]} among {_kind(kind)}. Correct it, write null if it means "
        f"missing, or read single values as text with types: {{{name}: string}}."
    )
