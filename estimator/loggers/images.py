"""Images as loggers get them: checked, as 8-bit pixels, and encoded as PNG."""

import io

import numpy as np
from numpy.typing import ArrayLike


def as_pixels(tag: str, image: ArrayLike) -> np.ndarray:
    """Returns uint8 of shape [height, width, channels], or raises if `image` could only be shown wrongly."""
    array = np.asarray(image)
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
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
    from PIL import Image

    is_grey = pixels.shape[2] == 1
    png = io.BytesIO()
    Image.fromarray(pixels[..., 0] if is_grey else pixels).save(png, "PNG")
    return png.getvalue()
