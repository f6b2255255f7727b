"""Tells whether a file is one that a command or a config reads, so that no output replaces it."""

import contextlib
import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from estimator import storage


def is_among(file: Path, source: Path) -> bool:
    """`source` is a file, a pattern or a folder of Parquet files. `file` need not exist yet."""
    if storage.is_url(file) or storage.is_url(source):
        return fnmatch.fnmatchcase(str(file), str(source))
    file, source = (Path(os.path.realpath(each)) for each in (file, source))
    if source.is_dir():
        return file.suffix == ".parquet" and file.is_relative_to(source)
    return file.match(str(source)) or any(storage.is_same(file, each) for each in storage.matching(source))


def is_named_in(file: Path, resolved: str, model_dir: Path) -> bool:
    """`resolved` is a config as its run keeps it. What an input of the user's takes as text is relative to here."""
    for text in _texts(yaml.safe_load(resolved)):
        with contextlib.suppress(OSError, ValueError):  # It is no path.
            sources = [storage.resolve(text)]
            if not (storage.is_url(text) or storage.is_url(model_dir)):
                sources.append(model_dir / text)
            if any(is_among(file, source) for source in sources):
                return True
    return False


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, dict):
        yield from _texts([value[key] for key in value if key not in ("model_dir", "export_dir")])
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
