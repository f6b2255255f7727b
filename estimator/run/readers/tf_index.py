"""TensorFlow's `.index` file: a sorted table of blocks, whose values are protobuf messages.

Whatever is malformed raises ValueError, for the caller to say which file it was.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from estimator.storage import framing, protos

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")

_FOOTER_BYTES = 48
_SNAPPY = 1
_SNAPPY_RATIO = 22  # At best three bytes stand for 64, so a block that claims more is not given the memory.
_LONGEST_KEY = 1 << 16  # Keys share prefixes, so a small table of longer ones could unfold without bound.

# The fields that we read of TensorFlow's tensor_bundle.proto and checkpoint_state.proto.
_SCHEMA = """
Header { int32 shards = 1; bool big_endian = 2; Version version = 3 }
Version { int32 min_consumer = 2 }
Entry {
  int32 dtype = 1; Shape shape = 2; int32 shard = 3; uint64 offset = 4; uint64 size = 5; fixed32 crc = 6;
  repeated Slice slices = 7
}
Shape { repeated Axis axes = 2 }
Axis { uint64 size = 1 }
Slice { repeated Extent extents = 1 }
Extent { uint64 start = 1; oneof uint64 length = 2 }
State { string model_checkpoint_path = 1 }
"""
_message_class = functools.partial(protos.message_class, _SCHEMA)


def entries(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields a table's keys and values."""
    if len(content) < _FOOTER_BYTES or not content.endswith(MAGIC):
        raise ValueError("it is cut short, or is not an index")
    (_, _, offset, size), _ = varints(content, len(content) - _FOOTER_BYTES, 4)
    reached = 0
    for _, handle in _block(content, offset, size):
        (offset, size), _ = varints(handle, 0, 2)
        if offset < reached:
            raise ValueError("its blocks overlap")
        reached = offset + size
        yield from _block(content, offset, size)


def parse(message: str, content: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _message_class(message).FromString(content)
    except DecodeError:
        raise ValueError("an entry is malformed") from None


def latest_prefix(state: bytes) -> str:
    """Returns the prefix that the text of a `checkpoint` file names."""
    from google.protobuf import text_format

    try:
        parsed = text_format.Merge(state.decode("utf-8-sig"), _message_class("State")(), allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        raise ValueError(str(error)) from None
    return parsed.model_checkpoint_path


def slice_key(name: bytes, extents: Sequence[Any]) -> bytes:
    """Returns the key under which one slice of a partitioned variable has its bytes."""
    numbers = [n for extent in extents for n in (extent.start, extent.length if extent.HasField("length") else -1)]
    return b"\0" + name + b"\0\1\1" + bytes([len(extents)]) + b"".join(map(_ordered, numbers))


def varints(content: bytes, position: int, count: int) -> tuple[list[int], int]:
    """Returns `count` numbers, and the position after them."""
    numbers: list[int] = []
    number = shift = 0
    while len(numbers) < count:
        if position >= len(content) or shift > 63:
            raise ValueError("a number is malformed")
        byte = content[position]
        number = number | (byte & 0x7F) << shift
        shift = shift + 7
        position = position + 1
        if byte < 0x80:
            numbers.append(number)
            number = shift = 0
    return numbers, position


def _block(content: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    block = content[offset : offset + size + 1]
    crc = content[offset + size + 1 : offset + size + 5]
    if not block or framing.FOOTER.pack(framing.masked_crc(block)) != crc:
        raise ValueError("a block does not match its checksum")
    block = _decompressed(block[:-1], block[-1])
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")  # Restart points follow, which only seeking needs.
    key = b""
    position = 0
    while position < end:
        (shared, added, value_bytes), position = varints(block, position, 3)
        middle = position + added
        if shared > len(key) or shared + added > _LONGEST_KEY or middle + value_bytes > end:
            raise ValueError("an entry does not fit its block")
        key = key[:shared] + block[position:middle]
        position = middle + value_bytes
        yield key, block[middle:position]


def _decompressed(block: bytes, compression: int) -> bytes:
    if not compression:
        return block
    if compression != _SNAPPY:
        raise ValueError(f"a block has the unknown compression {compression}")
    import pyarrow as pa

    (size,), _ = varints(block, 0, 1)
    if size <= _SNAPPY_RATIO * len(block):
        with contextlib.suppress(OSError, pa.ArrowException):
            return pa.decompress(block, size, "snappy", asbytes=True)
    raise ValueError("a block is not valid Snappy")


def _ordered(number: int) -> bytes:
    """Encodes a number from -1 up in TensorFlow's OrderedCode, in which the leading one bits count the bytes."""
    if number < 0:
        return b"\x7f"
    count = number.bit_length() // 7 + 1
    return (number | (2**count - 1) << 7 * count).to_bytes(count, "big")
