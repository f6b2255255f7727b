"""Records that share one buffer, which avoids a Python object for each."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from estimator.errors import DataError

PADDING = 128  # Spare bytes at the end of a buffer, so that this many can be read at any place in it.
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_SHORT_STRING = 48
_SAMPLE_SIZE = 256
_SLOT_BITS = 11  # Of the hash table that holds a sample of the strings.
_SLOTS = 1 << _SLOT_BITS


class BadRecords(DataError):
    """The records at `rows` cannot be used. The caller that knows their file adds it to the message."""

    def __init__(self, rows: Sequence[int] | np.ndarray, problem: str) -> None:
        super().__init__(problem)
        self.rows = np.asarray(rows)  # The problem described is that of the first.


@dataclasses.dataclass(frozen=True)
class Records:
    """Record `i` is `data[starts[i] : ends[i]]`."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @staticmethod
    def of(records: Sequence[bytes]) -> "Records":
        if wrong := [row for row, record in enumerate(records) if not isinstance(record, bytes | bytearray)]:
            raise BadRecords(wrong, f"a serialized Example is bytes, not {type(records[wrong[0]]).__name__}.")
        lengths = np.fromiter(map(len, records), np.int64, len(records))
        ends = np.cumsum(lengths)
        return Records(np.frombuffer(b"".join([*records, bytes(PADDING)]), np.uint8), ends - lengths, ends)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray) -> "Records":
        return Records(self.data, self.starts[rows], self.ends[rows])

    def views(self) -> Iterator[memoryview]:
        return map(self.data.data.__getitem__, map(slice, self.starts.tolist(), self.ends.tolist()))

    def words(self, count: int) -> np.ndarray:
        """Returns the first `count` 64-bit words of each record as a row, with zeros beyond its end."""
        words = at_any_byte(self.data, f"V{8 * count}")[self.starts].view("<u8").reshape(len(self), count)
        words &= _masks(count).take(self.ends - self.starts, axis=0, mode="clip")
        return words

    def to_array(self) -> np.ndarray:
        """Returns the records as an array of bytes objects."""
        lengths = self.ends - self.starts
        # NumPy makes objects of its own strings several times faster than slicing does, but drops trailing zeros.
        sliced = (lengths > _SHORT_STRING) | ((self.data.take(self.ends - 1) == 0) & (lengths > 0))
        count = (int(np.max(lengths * ~sliced, initial=1)) + 7) // 8
        array = _as_objects(self.words(count))
        if sliced.any():
            array[sliced] = np.fromiter(map(bytes, self[sliced].views()), object)
        return array


def at_any_byte(data: np.ndarray, dtype: str) -> np.ndarray:
    """Returns a view whose item `i` is the `dtype` that starts at byte `i`."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data.data, strides=(1,))


def hash_rows(words: np.ndarray) -> np.ndarray:
    """Returns a hash of each row of 64-bit words. Its top bits are the best mixed."""
    hashes = words[:, 0] * _MIXER
    for column in words.T[1:]:
        hashes += column
        hashes *= _MIXER
    return hashes


def _as_objects(words: np.ndarray) -> np.ndarray:
    """Returns each row as bytes. Those that are common share an object, which is far quicker to find than to make."""
    strings = words.view(f"S{8 * words.shape[1]}").ravel()
    if len(strings) < _SLOTS:
        return strings.astype(object)
    sample = slice(None, None, len(strings) // _SAMPLE_SIZE)
    common = np.zeros(_SLOTS, strings.dtype)
    common[_slots(words[sample])] = strings[sample]
    if np.count_nonzero(common != b"") > _SAMPLE_SIZE // 2:  # Too few repeats to gain by.
        return strings.astype(object)

    slots = _slots(words)
    array = common.astype(object).take(slots)
    differs = common.take(slots).view("<u8").reshape(words.shape) != words
    rare = np.flatnonzero(functools.reduce(np.logical_or, differs.T))
    array[rare] = strings[rare]
    return array


def _slots(words: np.ndarray) -> np.ndarray:
    return (hash_rows(words) >> np.uint64(64 - _SLOT_BITS)).view(np.int64)


@functools.cache
def _masks(count: int) -> np.ndarray:
    """Returns rows of `count` words, of which row `i` keeps the first `i` bytes."""
    return (np.tri(8 * count + 1, 8 * count, -1, np.uint8) * 0xFF).view("<u8")


def map_in_threads(threads: int, fn: Callable[..., Any], *iterables: Iterable[Any]) -> list[Any]:
    if threads == 1:
        return list(map(fn, *iterables))
    with ThreadPoolExecutor(threads, thread_name_prefix="estimator-records") as pool:
        return list(pool.map(fn, *iterables))
