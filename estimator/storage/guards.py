"""Lets the holder of a lease stop its own process from changing a folder once the lease is lost."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

by_folder: dict[Any, Callable[[Any], None]] = {}  # Each is given the Path or Url that is about to change.


def check(path: Any) -> None:
    """Raises an OSError if this process may no longer change `path`."""
    for folder, guard in list(by_folder.items()):
        if isinstance(path, Path) == isinstance(folder, Path) and path.is_relative_to(folder):
            guard(path)
