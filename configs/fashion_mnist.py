"""An input function for Fashion-MNIST (H. Xiao, K. Rasul and R. Vollgraf, 2017; MIT licence)."""

import gzip
from pathlib import Path
from typing import Literal

import numpy as np

from estimator import Dataset
from estimator.errors import DataError

FOLDER = Path("/usr/share/datasets/fashion-mnist")

Part = Literal["train", "validation", "test"]
_PARTS = {
    "train": ("train", slice(55_000)),
    "validation": ("train", slice(55_000, None)),
    "test": ("t10k", slice(None)),
}


def load(part: Part, folder: Path = FOLDER) -> tuple[np.ndarray, np.ndarray]:
    """Returns uint8 images of 28x28 pixels, and their classes. Validation is the last 5,000 of the training file."""
    prefix, rows = _PARTS[part]
    images = _read(folder / f"{prefix}-images-idx3-ubyte.gz", header=16).reshape(-1, 28, 28)
    labels = _read(folder / f"{prefix}-labels-idx1-ubyte.gz", header=8).astype(np.int64)
    return images[rows], labels[rows]


def batches(part: Part, batch_size: int = 128, folder: Path = FOLDER) -> Dataset:
    """Gives the feature "pixels", from 0 to 1. The training part is shuffled and repeats without end."""
    images, labels = load(part, folder)
    data = Dataset.from_arrays({"pixels": images}, labels)
    data = data.shuffle().repeat() if part == "train" else data
    return data.batch(batch_size).map(lambda x, y: ({"pixels": x["pixels"] / np.float32(255)}, y))


def _read(path: Path, header: int) -> np.ndarray:
    if not path.is_file():
        raise DataError(
            f"Fashion-MNIST is not installed: there is no {path}. On Debian or Ubuntu, run `apt install "
            "dataset-fashion-mnist`. Elsewhere, download the four files from "
            "https://github.com/zalandoresearch/fashion-mnist and give each input their `folder`."
        )
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)
