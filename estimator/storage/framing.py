"""TFRecord framing, which event files share: a length, its checksum, the data, its checksum."""

import struct

import numpy as np
from fastcrc import crc32

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
_MASK_OFFSET = 0xA282EAD8


def masked_crc(data: bytes) -> int:
    """Returns CRC-32C as TensorFlow stores it: rotated and offset, so that data holding checksums hashes well."""
    return mask(crc32.iscsi(data))


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _MASK_OFFSET) & 0xFFFFFFFF


def unmask(stored: np.ndarray) -> np.ndarray:
    """Returns the plain CRCs for an array of uint32 as `masked_crc` gives them."""
    rotated = stored - np.uint32(_MASK_OFFSET)
    return rotated << 15 | rotated >> 17


def frame(data: bytes) -> bytes:
    """Returns `data` as one record."""
    return HEADER.pack(len(data), masked_crc(len(data).to_bytes(8, "little"))) + data + FOOTER.pack(masked_crc(data))
