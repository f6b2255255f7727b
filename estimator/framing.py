"""TFRecord framing, which event files share: a length, its checksum, the data, its checksum."""

import struct
from typing import Any

from fastcrc import crc32

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")


def masked_crc(data: bytes) -> int:
    return mask(crc32.iscsi(data))


def mask(crc: Any) -> Any:
    """Returns a CRC-32C, or an array of them, as TensorFlow stores it: rotated and offset, to hash well in its turn."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame(data: bytes) -> bytes:
    """Returns `data` as one record."""
    return HEADER.pack(len(data), masked_crc(len(data).to_bytes(8, "little"))) + data + FOOTER.pack(masked_crc(data))
