"""What every reader of files shares: finding them, and deciding what becomes of a bad record."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from estimator import storage
from estimator.errors import DataError, counted
from estimator.storage import PathArg

Patterns = PathArg | Sequence[PathArg]
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".lz4": "lz4", ".zst": "zstd"}  # pyarrow's name for each suffix.

_log = logging.getLogger(__name__)


def pattern_list(path: Patterns) -> Sequence[PathArg]:
    patterns = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not patterns:
        raise DataError("The list of input files is empty.")
    return patterns


def find_files(path: Patterns) -> list[Path]:
    """Returns the files in the order given, and those of one pattern in the order of their names."""
    files = []
    for pattern in map(storage.resolve, pattern_list(path)):
        if pattern.is_dir():
            raise DataError(f"{pattern} is a folder. Name a file, or a pattern such as {pattern / '*'}.")
        if not (matches := storage.matching(pattern)):
            raise DataError(f"No file matches {pattern}.")
        files += matches
    return files


def name_of(files: Sequence[Path]) -> str:
    """Names files for a message, without their folders."""
    others = f" and {counted(len(files) - 1, 'other file', 'other files')}" if len(files) > 1 else ""
    return files[0].name + others


def short_names(files: Sequence[Path]) -> dict[Path, str]:
    """Returns each file's name, with as many of its folders as it takes to tell it from the others."""
    parts = {file: str(file).replace(os.sep, "/").split("/") for file in files}
    endings = {file: ["/".join(each[-count:]) for count in range(1, len(each) + 1)] for file, each in parts.items()}
    uses = Counter(ending for each in endings.values() for ending in each)
    return {file: next((name for name in each if uses[name] == 1), str(file)) for file, each in endings.items()}


def are_common(words: int, values: int) -> bool:
    """Tells whether the words among a column's numbers are too many to be mistakes: over one, and over 1%."""
    return words > max(1, 0.01 * values)


class BadRowError(DataError):
    """A row that `skip_bad_rows` would leave out. Its argument says what is wrong, and its text adds that way out."""

    def __str__(self) -> str:
        return f"{super().__str__()} To leave out such rows, set skip_bad_rows."


class BadRows:
    """Raises at the first bad row or, if skipping was asked for, counts them all."""

    def __init__(self, skip: bool) -> None:
        self.skip = skip
        self._count = 0
        self._first = ""

    def found(self, count: int, describe_first: Callable[[], str]) -> None:
        if not self.skip:
            raise BadRowError(describe_first())
        self._first = self._first or describe_first()
        self._count += count

    def report(self) -> None:
        if self._count:
            _log.warning("Skipped %s, such as %s", counted(self._count, "bad row", "bad rows"), self._first)
