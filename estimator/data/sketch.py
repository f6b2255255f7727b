"""A few numbers by which a batch is recognised. Unlike a checksum, they survive the rounding of another machine."""

import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from estimator.data.batches import SparseTensor
from estimator.data.checksum import plain

Sketch = Mapping[str, Any]

_MOST_COLUMNS = 32
_MOST_VALUES = 1 << 20  # Of one column.
_TOLERANCE = 1e-5
_PLACE = re.compile(r"[^\s/\\]*[/\\].*")


def of(batch: Any, context: str) -> Sketch:
    """Returns two weighted `sums` for each column, of its magnitudes and its values.

    `context` stands for all but the data that decides the batch. Only sketches that share it are compared.
    """
    sums = np.zeros((_MOST_COLUMNS, 2))
    count = 0
    for count, column in enumerate(_columns(batch), 1):
        values = column[np.isfinite(column)]
        weights = 2 + np.sin(np.arange(len(values)) + count)
        sums[(count - 1) % _MOST_COLUMNS] += (np.abs(values) * weights).sum(), (values * weights).sum()
    return {"context": context, "sums": sums[:count].ravel().tolist()}


def differ(one: Sketch | None, other: Sketch | None) -> bool:
    """Tells whether the batches are known to differ."""
    if not (one and other and one["context"] == other["context"]):
        return False
    if len(one["sums"]) != len(other["sums"]):
        return True
    margins = _TOLERANCE * np.repeat(one["sums"][::2], 2)
    return bool(np.any(np.abs(np.subtract(one["sums"], other["sums"])) > margins))


def _columns(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, Mapping):
        yield from _columns([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, int | float) or (type(value) is list and {int, float}.issuperset(map(type, value))):
        yield np.array(value, np.float64, ndmin=1)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _columns(item)
    elif isinstance(value, SparseTensor):
        yield from _columns((value.indices, value.values))
    elif isinstance(value, str | bytes):
        is_place = isinstance(value, str) and _PLACE.fullmatch(value)  # Folders move.
        yield np.array([0.0 if is_place else zlib.crc32(ascii(value).encode())])
    elif isinstance(value, np.ndarray | np.generic):
        array = np.ravel(value)[:_MOST_VALUES]
        if array.dtype.kind in "OSUT":
            yield from _columns(array.tolist())
        elif array.dtype.kind in "biuf":
            yield array.astype(np.float64)
    elif value is not None:
        yield from _columns(plain(value))
