"""Traces the rows of a table back to the files that they were read from."""

import bisect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from estimator.data.files import short_names

# Takes a file's name as it is to be shown, and the number of one of its rows. Returns None if that cannot be traced.
RowLabel = Callable[[str, int], str | None]


class _Chunk(NamedTuple):
    path: Path
    label: RowLabel
    start: int  # The number in the file of its first row that was kept.
    kept: np.ndarray | None  # One bit for each row from there on, if any was left out.


class KeptRows:
    """Which rows of its files a table holds. A reader calls `add` for each chunk that it yields."""

    def __init__(self) -> None:
        self._chunks: list[_Chunk] = []
        self._bounds = [0]  # Where each chunk starts in the table.

    def add(self, path: Path, numbers: np.ndarray, label: RowLabel) -> None:
        """Notes that the table goes on with these rows of a file, in ascending order."""
        if not len(numbers):
            return
        start = int(numbers[0])
        span = int(numbers[-1] - numbers[0]) + 1
        kept = None
        if span > len(numbers):
            mask = np.zeros(span, bool)
            mask[numbers - start] = True
            kept = np.packbits(mask)
        self._chunks.append(_Chunk(path, label, start, kept))
        self._bounds.append(self._bounds[-1] + len(numbers))

    def origins(self, rows: np.ndarray, files: Sequence[Path]) -> list[str] | None:
        """Returns a label for each of these rows of the table that was read from `files`."""
        names = short_names(files)
        labels = []
        for row in rows.tolist():
            index = bisect.bisect_right(self._bounds, row) - 1
            chunk = self._chunks[index]
            offset = row - self._bounds[index]
            if chunk.kept is not None:
                offset = int(np.flatnonzero(np.unpackbits(chunk.kept))[offset])
            if (label := chunk.label(names[chunk.path], chunk.start + offset)) is None:
                return None
            labels.append(label)
        return labels
