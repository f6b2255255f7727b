"""The two kinds of record file, TFRecord and lines of text: where their records end, and how to write the first."""

import codecs
import contextlib
import dataclasses
import functools
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from fastcrc import crc32

from estimator import storage
from estimator.data.tfrecord.example_proto import encode_example
from estimator.data.tfrecord.records import PADDING, BadRecords, Records, at_any_byte
from estimator.errors import ConfigError, DataError, check_count
from estimator.storage import PathArg, framing, scratch

MAX_RECORD_BYTES = 1 << 30
_MAX_LINE_BYTES = 64 << 20  # Lower, as a line's length is known only once it has been read.
_CHUNK_BYTES = 1 << 20
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}
_MAGIC = {"gzip": (b"\x1f\x8b",), "zlib": (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")}
_HEADER = framing.HEADER.size
_FOOTER = framing.FOOTER.size
_RESIDUE = 0x48674BC7
_RESET = bytes(8) + bytes.fromhex("f62e80b0")  # crc32.iscsi(_RESET, _RESIDUE) == 0
_TOO_LONG = f"a record is at most {MAX_RECORD_BYTES >> 30} GiB long, and this one is longer."


class Unreadable(Exception):
    """No further record can be found in a file."""


@dataclasses.dataclass(frozen=True)
class TFRecordReader:
    """Tells the `read_batch` functions that the files are TFRecords. `compression` is "gzip", "zlib" or None."""

    compression: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "compression", _compression(self.compression))

    def bounds(self, chunks: Iterator[bytes], path: Path) -> Iterator[np.ndarray]:
        """Yields where the first record starts and then where each one ends, from the headers alone."""
        yield np.zeros(1, np.int64)
        length_at = struct.Struct("<Q").unpack_from
        framing_size = _HEADER + _FOOTER
        # The chunk starts at `offset` in the file; the next header, at `at` in the chunk.
        offset = 0
        at = 0
        rest = b""
        unfinished = np.empty(0, np.int64)
        for chunk in chunks:
            chunk = rest + chunk
            starts = []
            last = len(chunk) - _HEADER
            while at <= last:
                starts.append(at)
                at += length_at(chunk, at)[0] + framing_size
            headers = np.array(starts, np.int64)
            lengths, problem = _valid_lengths(chunk, headers)
            ends = np.concatenate([unfinished, offset + headers[: len(lengths)] + lengths + framing_size])
            finished = ends <= offset + len(chunk)
            yield ends[finished]
            if problem:
                if offset == len(lengths) == 0:
                    _refuse_compressed(chunk, path, "gzip", "zlib")
                raise Unreadable(problem)
            rest = chunk[at:]
            unfinished = ends[~finished]
            offset = offset + len(chunk) - len(rest)
            at = at - len(chunk) + len(rest)
        if rest or at:
            raise Unreadable("the file ends in the middle of this record.")

    def unwrap(self, framed: Records) -> Records:
        """Checks records that fill their buffer, and returns their data. The framing is overwritten.

        Any data followed by its plain CRC has the same CRC, the residue, and _RESET takes that back to the start. So
        with the footers unmasked and _RESET for each header, one call checks every record.
        """
        data = framed.data
        records = Records(framed.data, framed.starts + _HEADER, framed.ends - _FOOTER)
        expected = framing.unmask(at_any_byte(data, "<u4")[records.ends])
        at_any_byte(data, "<u4")[records.ends] = expected
        at_any_byte(data, f"V{_HEADER}")[framed.starts] = np.void(_RESET)
        if crc32.iscsi(data[:-PADDING].data, _RESIDUE) != _RESIDUE:
            checksums = np.fromiter(map(crc32.iscsi, records.views()), np.uint32)
            raise BadRecords(np.flatnonzero(checksums != expected), "the data does not match its checksum.")
        return records

    def crcs(self, framed: Records) -> np.ndarray:
        return at_any_byte(framed.data, "<u4")[framed.ends - _FOOTER]

    def location(self, number: int, offset: int) -> str:
        return f"record {number + 1} at byte {offset}"

    def origin(self, name: str, number: int) -> str:
        return f"{name} record {number}"

    def keys(self, numbers: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return offsets


@dataclasses.dataclass(frozen=True)
class TextLineReader:
    """Tells the `read_batch` functions that each line is a record, blank ones too. It comes without its ending."""

    skip_header_lines: int = 0
    compression: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_count("skip_header_lines", self.skip_header_lines, 0)
        object.__setattr__(self, "compression", _compression(self.compression))

    def bounds(self, chunks: Iterator[bytes], path: Path) -> Iterator[np.ndarray]:
        skip = self.skip_header_lines
        for bounds in _line_bounds(chunks, path):
            yield bounds[skip:]
            skip = max(0, skip - len(bounds))

    def unwrap(self, lines: Records) -> Records:
        for ending in b"\n\r":
            has_ending = (lines.data[lines.ends - 1] == ending) & (lines.ends > lines.starts)
            lines = Records(lines.data, lines.starts, lines.ends - has_ending)
        return lines

    def crcs(self, lines: Records) -> np.ndarray:
        return np.fromiter(map(crc32.iscsi, self.unwrap(lines).views()), np.uint32, len(lines))

    def location(self, number: int, offset: int) -> str:
        return f"line {number + self.skip_header_lines + 1}"

    def origin(self, name: str, number: int) -> str:
        return f"{name}:{number + self.skip_header_lines + 1}"

    def keys(self, numbers: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return numbers + self.skip_header_lines + 1


Reader = TFRecordReader | TextLineReader


class TFRecordWriter:
    """Writes a TFRecord file, which replaces `path` on `close`: an interrupted job leaves no short file."""

    def __init__(self, path: PathArg, compression: str | None = None) -> None:
        compression = _compression(compression)
        self._path = storage.resolve(path)
        self._compressor = zlib.compressobj(wbits=_WINDOW_BITS[compression]) if compression else None
        self._cleanup = contextlib.ExitStack()
        if storage.is_url(self._path):
            self._temporary = self._cleanup.enter_context(scratch.folder("upload")) / self._path.name
        else:
            self._temporary = storage.draft_of(self._path)
        self._file = self._temporary.open("wb")

    def write(self, record: bytes | Mapping[str, Any]) -> None:
        """Appends bytes as they are, or a dict of features as an Example."""
        if isinstance(record, Mapping):
            record = encode_example(record)
        if not isinstance(record, bytes):
            raise DataError(f"A record is bytes or a dict of features, not {type(record).__name__}.")
        if len(record) > MAX_RECORD_BYTES:
            raise DataError(f"Cannot write to {self._path}: {_TOO_LONG}")
        framed = framing.frame(record)
        self._file.write(self._compressor.compress(framed) if self._compressor else framed)

    def close(self) -> None:
        """Finishes the file, which only now appears under its name."""
        if self._file.closed:
            return
        with self._file:
            self._file.write(self._compressor.flush() if self._compressor else b"")
        with self._cleanup:
            storage.publish(self._temporary, self._path)

    def __enter__(self) -> "TFRecordWriter":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        try:
            (self.close if error is None else self._file.close)()
        finally:
            self._temporary.unlink(missing_ok=True)
            self._cleanup.close()


def read_chunks(path: Path, compression: str | None) -> Iterator[bytes]:
    """Yields a file's content, decompressed, in chunks of bounded size."""
    with path.open("rb") as file:
        if not compression:
            yield from iter(functools.partial(file.read, _CHUNK_BYTES), b"")
            return
        decompressor = zlib.decompressobj(_WINDOW_BITS[compression])
        try:
            decompressor.copy().decompress(file.peek()[:2])
        except zlib.error:
            raise DataError(f"{path} is not compressed with {compression}. Correct or remove `compression`.") from None
        try:
            while data := decompressor.unused_data or decompressor.unconsumed_tail or file.read(_CHUNK_BYTES >> 4):
                if decompressor.eof:  # Compressed files may be joined end to end.
                    decompressor = zlib.decompressobj(_WINDOW_BITS[compression])
                yield decompressor.decompress(data, _CHUNK_BYTES)
            yield decompressor.flush()
        except zlib.error as error:
            raise Unreadable(f"the compressed data is damaged here or soon after ({error}).") from None
        if not decompressor.eof:
            raise Unreadable("the compressed data is cut short.")


def _valid_lengths(chunk: bytes, headers: np.ndarray) -> tuple[np.ndarray, str | None]:
    """Returns the lengths in the headers up to the first bad one, and what is wrong with that."""
    if not len(headers):
        return headers, None
    data = np.frombuffer(chunk, np.uint8)
    lengths = at_any_byte(data, "<u8")[headers]
    damaged = _crcs_of(lengths) != framing.unmask(at_any_byte(data, "<u4")[headers + 8])
    bad = damaged | (lengths > MAX_RECORD_BYTES)
    if not bad.any():
        return lengths.astype(np.int64), None
    first = bad.argmax()
    problem = "the length does not match its checksum, so the file is damaged or is no TFRecord."
    return lengths[:first].astype(np.int64), problem if damaged[first] else _TOO_LONG


def _crcs_of(lengths: np.ndarray) -> np.ndarray:
    """Returns the CRC-32C of each number's eight bytes. Each byte flips bits of it, whatever the others are."""
    crcs = np.full(len(lengths), crc32.iscsi(bytes(8)), np.uint32)
    for place in range((int(lengths.max()).bit_length() + 7) // 8):
        crcs ^= _crc_flips(place).take(lengths.view(np.uint8)[place::8])
    return crcs


@functools.cache
def _crc_flips(place: int) -> np.ndarray:
    crcs = np.array([crc32.iscsi((byte << 8 * place).to_bytes(8, "little")) for byte in range(256)], np.uint32)
    return crcs ^ crcs[0]


def _line_bounds(chunks: Iterator[bytes], path: Path) -> Iterator[np.ndarray]:
    offset = 0
    line_start = 0
    for chunk in filter(None, chunks):
        if offset == 0:
            _refuse_compressed(chunk, path, "gzip")  # What starts a zlib stream can also start a text.
            if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise DataError(f"{path} is in UTF-16, whose lines cannot be read as bytes. Save it as UTF-8.")
            line_start = len(codecs.BOM_UTF8) if chunk.startswith(codecs.BOM_UTF8) else 0
            yield np.array([line_start])
        ends = offset + 1 + np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n"))
        offset += len(chunk)
        if (ends[0] if len(ends) else offset) - line_start > _MAX_LINE_BYTES:
            raise Unreadable(f"a line is at most {_MAX_LINE_BYTES >> 20} MiB long, and this one is longer.")
        line_start = ends[-1] if len(ends) else line_start
        yield ends
    if offset > line_start:
        yield np.array([offset])


def _refuse_compressed(start: bytes, path: Path, *compressions: str) -> None:
    for name in compressions:
        if start.startswith(_MAGIC[name]):
            raise DataError(f"{path}, record 1 at byte 0: this looks like {name} data. Set `compression` to {name}.")


def _compression(name: str | None) -> str | None:
    if name and str(name).lower() not in _WINDOW_BITS:
        raise ConfigError(f'compression must be "gzip", "zlib" or None, not {name!r}.')
    return name.lower() if name else None
