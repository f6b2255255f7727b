"""Between the JSON of a request or a response, and arrays. Whatever is wrong with a request is a DataError."""

import base64
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from estimator.data import FixedLenFeature, SparseTensor, VarLenFeature
from estimator.data.batches import ragged_indices
from estimator.data.cells import WordsAreMissing
from estimator.errors import DataError

MAX_BYTES = 16 << 20
MAX_DEPTH = 32
MAX_EXAMPLES = 100_000

_TOO_DEEP = f"The request nests lists and objects more than {MAX_DEPTH} deep."


class _NotBase64(str):
    """Stands for a bad `b64` value until it is known which input holds it."""


_KINDS = {
    _NotBase64: "invalid base64",
    str: "text",
    bytes: "binary data",
    dict: "an object",
    list: "a list",
    float: "a fraction",
    type(None): "null",
}


def parse(body: bytes | bytearray) -> dict[str, Any]:
    """Returns a request's object, with bytes in place of each `{"b64": ...}`. NaN and Infinity are numbers."""
    try:
        request = json.loads(body, object_hook=_decoded)
    except RecursionError:
        raise DataError(_TOO_DEEP) from None
    except ValueError as error:
        raise DataError(f"The request is not valid JSON: {error}.") from None
    if not isinstance(request, dict):
        raise DataError('The request must be a JSON object, such as {"instances": [...]}.')
    if body.count(b"[") + body.count(b"{") > MAX_DEPTH:
        level: list[Any] = [request]
        for _ in range(MAX_DEPTH):
            inside = itertools.chain.from_iterable(each.values() if type(each) is dict else each for each in level)
            level = [each for each in inside if type(each) in (dict, list)]
        if level:
            raise DataError(_TOO_DEEP)
    return request


def checked_rows(rows: Any, what: str) -> list[Any]:
    if not isinstance(rows, list) or not rows:
        raise DataError(f"{what} must be a list with a value for each example, and at least one.")
    if len(rows) > MAX_EXAMPLES:
        raise DataError(f"{what} has {len(rows):,} examples, and the limit is {MAX_EXAMPLES:,}. Send several requests.")
    return rows


def to_array(name: str, rows: Sequence[Any], dtype: str | None) -> np.ndarray | SparseTensor:
    """Returns a SparseTensor if the rows are lists of unequal length. Null is a missing number or text."""
    shape = [len(rows)]
    values = list(rows)
    while list in (kinds := set(map(type, values))):
        if len(shape) == 1 and (kinds != {list} or len(set(map(len, values))) > 1):
            return to_sparse(name, rows, dtype)
        if kinds != {list} or len(set(map(len, values))) > 1:
            raise DataError(f"The lists of input {name!r} are of unequal length or depth.")
        shape.append(len(values[0]))
        values = list(itertools.chain.from_iterable(values))
    return _typed(name, values, kinds, dtype).reshape(shape)


def to_cell(value: Any, dtype: str | None) -> float | str | None:
    """Returns the one item of `to_array(name, [value], dtype)`, or None if it takes `to_array` to tell."""
    kind = type(value)
    if dtype == "float64":
        if kind is float or (kind in (int, bool) and abs(value) < 2**63):
            return float(value)
        return math.nan if value is None else None
    if dtype == "string" and kind in (str, int, float, bool, type(None)):
        return value if kind is str else _text(value)
    return None


def to_sparse(name: str, rows: Sequence[Any], dtype: str | None) -> SparseTensor:
    lists = [row if type(row) is list else [] if row is None else [row] for row in rows]
    values = list(itertools.chain.from_iterable(lists))
    lengths = np.array(list(map(len, lists)))
    typed = _typed(name, values, set(map(type, values)), dtype)
    return SparseTensor(ragged_indices(lengths), typed, [len(rows), lengths.max()])


def to_feature(name: str, rows: Sequence[Any], spec: FixedLenFeature | VarLenFeature) -> np.ndarray | SparseTensor:
    """Returns what parsing Examples that hold these values would. None stands where an example lacks the feature."""
    if isinstance(spec, VarLenFeature):
        return to_sparse(name, rows, spec.dtype)
    if any(row is None for row in rows):
        if spec.default_value is None:
            raise DataError(f"An example lacks the feature {name!r}, which has no default.")
        rows = [np.ravel(spec.default_value).tolist() if row is None else row for row in rows]
    found = to_array(name, [row if type(row) is list else [row] for row in rows], spec.dtype)
    size = math.prod(spec.shape)
    if isinstance(found, SparseTensor) or found.size != len(rows) * size:
        raise DataError(f"The feature {name!r} must have {size} value(s) in each example.")
    return found.reshape(-1, *spec.shape)


def to_lists(key: str, array: np.ndarray) -> list[Any]:
    """Text is base64 if the output's name ends in `_bytes`, or if it is not UTF-8."""
    if array.dtype.kind not in "OSUT":
        return array.tolist()

    def spelled(value: Any) -> Any:
        if isinstance(value, str) and key.endswith("_bytes"):
            value = value.encode()
        if isinstance(value, bytes) and (key.endswith("_bytes") or isinstance(value := _text(value), bytes)):
            return {"b64": base64.b64encode(value).decode()}
        return value

    return np.asarray(np.frompyfunc(spelled, 1, 1)(array), object).tolist()


def _decoded(fields: Mapping[str, Any]) -> Any:
    if len(fields) != 1 or not isinstance(text := fields.get("b64"), str):
        return fields
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        return _NotBase64(text)


def _typed(name: str, values: list[Any], kinds: set[type], dtype: str | None) -> np.ndarray:
    if kinds & {str, bytes} and (dtype is None or isinstance(dtype, WordsAreMissing)):
        dtype = "string"
    elif dtype is None and kinds == {bool}:
        dtype = "bool"
    elif dtype is None:
        dtype = "int64" if kinds == {int} else "float64"
    if dtype == "string":
        allowed = {str, bytes, int, float, bool, type(None)}
        wanted = "text"
    elif dtype.startswith("float"):
        allowed = {int, float, bool, type(None)}
        wanted = "numbers"
    else:
        allowed = {int, bool}
        wanted = "whole numbers"
        values = [int(each) if type(each) is float and each.is_integer() else each for each in values]
        kinds = set(map(type, values))
    if wrong := kinds - allowed:
        example = next(each for each in values if type(each) in wrong)
        raise DataError(f"The input {name!r} takes {wanted}, but holds {_KINDS[type(example)]}: {example!r:.40}.")
    if dtype == "string":
        return np.array(values if kinds == {str} else list(map(_text, values)), object)
    try:
        with np.errstate(over="raise"):
            return np.array(values, dtype)
    except (OverflowError, FloatingPointError):
        raise DataError(f"The input {name!r} holds a number that is too large for {dtype}.") from None


def _text(value: Any) -> Any:
    """Spells a code as a table would. Bytes that are not UTF-8 stay bytes."""
    if isinstance(value, bytes):
        text = value.decode(errors="ignore")
        return text if text.encode() == value else value
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
