"""Knows a TFRecord file by its Examples and not by its bytes.

Each process writes an Example's features in another order, and scripts such as BERT's write their file at each start.
"""

import contextlib
import functools
import mmap
import re
from collections.abc import Iterator
from pathlib import Path

from fastcrc import crc32
from google.protobuf.message import DecodeError

from estimator.backends.tensorflow import tf
from estimator.run.setup import files
from estimator.storage.framing import FOOTER, HEADER, masked_crc

_MOST_BYTES = 64 << 20
_WINDOWS = 64
_MAYBE_HEADER = re.compile(rb"(?s)(?=(?!\0{4}).{4}\0{4}.{4})")  # The length of a record that is not empty.


def content_of(path: Path, among: int) -> str | None:
    """As `files.content_of`. Parsing is slow, so the `among` files of an input share one allowance of bytes."""
    plain = files.content_of(path)
    return plain and _content(path, plain, max(1, _MOST_BYTES // _WINDOWS // among))


@functools.lru_cache(maxsize=2048)
def _content(path: Path, plain: str, window: int) -> str:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if len(data) < HEADER.size or not _is_header(data, 0):
            return plain
        crc = 0
        for record in _records(data, window):
            crc = crc32.iscsi(_in_order(record), crc)
        return f"records of {len(data):,} bytes (#{crc:08x})"


def _records(data: mmap.mmap, window: int) -> Iterator[bytes]:
    """Yields all the records of a small file, and of a large one those in evenly spaced windows."""
    place = 0
    for start in range(0, len(data), max(window, len(data) // _WINDOWS)):
        place = max(place, start)
        while place < start + window:
            candidates = (each.start() for each in _MAYBE_HEADER.finditer(data, place))
            header = next((each for each in candidates if _is_header(data, each)), None)
            if header is None:
                return
            first = header + HEADER.size
            end = first + HEADER.unpack_from(data, header)[0]
            yield data[first:end]
            place = end + FOOTER.size


def _is_header(data: mmap.mmap, place: int) -> bool:
    return HEADER.unpack_from(data, place)[1] == masked_crc(data[place : place + 8])


def _in_order(record: bytes) -> bytes:
    with contextlib.suppress(DecodeError):  # An Example reads as a SequenceExample too.
        return tf.train.SequenceExample.FromString(record).SerializeToString(deterministic=True)
    return record
