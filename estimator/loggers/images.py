"""Images as loggers get them: checked, as 8-bit pixels, and encoded as PNG."""

import struct
import zlib

import numpy as np
from numpy.typing import ArrayLike

_COLOR_TYPES = {1: 0, 3: 2, 4: 6}  # PNG's codes for grey, RGB and RGBA, by the number of channels.


def as_pixels(tag: str, image: ArrayLike) -> np.ndarray:
    """Returns uint8 of shape [height, width, channels], or raises if `image` could only be shown wrongly."""
    array = np.asarray(image)
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] not in _COLOR_TYPES or not pixels.size:
        raise ValueError(
            f"The image {tag!r} must have the shape [height, width, channels], with 1, 3 or 4 channels, but has "
            f"{list(array.shape)}. Write one image at a time, and if its channels come first, move them last."
        )
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "bf" and pixels.dtype.name != "bfloat16":
        raise ValueError(f"The image {tag!r} must hold uint8, or floats from 0 to 1, but its dtype is {pixels.dtype}.")
    levels = np.rint(pixels.astype(np.float64) * 255)
    if not 0 <= levels.min() <= levels.max() <= 255:
        raise ValueError(
            f"The image {tag!r} holds floats, which must lie from 0 to 1, but they range from "
            f"{float(pixels.min()):g} to {float(pixels.max()):g}. Scale or clip them, or give uint8."
        )
    return levels.astype(np.uint8)


def to_png(pixels: np.ndarray) -> bytes:
    """Encodes what `as_pixels` returns."""
    height, width, channels = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), [(0, 0), (1, 0)])  # Each starts with its filter, and 0 is none.
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOR_TYPES[channels], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
