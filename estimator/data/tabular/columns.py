"""Which columns of a table are wanted, and where a file has them."""

import dataclasses
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, get_args

from estimator.errors import ConfigError, DataError, did_you_mean, listed

ColumnType = Literal["int64", "float32", "float64", "string", "verbatim"]


def key(name: str) -> str:
    """Normalizes a column's name for matching: case is ignored, and spaces, hyphens and underscores are alike."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ").split()
    return " ".join(words) or name.strip()


@dataclasses.dataclass(frozen=True)
class ColumnRequest:
    """The `label`, `columns` and `types` arguments of a table reader."""

    label: str | list[str] | None
    features: list[str] | None
    types: Mapping[str, ColumnType]
    default_type: ColumnType | None

    @staticmethod
    def of(
        label: str | list[str] | None, columns: list[str] | None, types: ColumnType | Mapping[str, ColumnType] | None
    ) -> "ColumnRequest":
        for name in [types] if isinstance(types, str) else (types or {}).values():
            if name not in get_args(ColumnType):
                raise ConfigError(f"There is no column type {name!r}. Choose from {', '.join(get_args(ColumnType))}.")
        if isinstance(columns, str) or (columns is not None and not len(columns)):
            raise ConfigError(f"columns must be a list of at least one name, not {columns!r}.")
        features = None if columns is None else list(columns)
        by_name, default = ({}, types) if isinstance(types, str) else (types or {}, None)
        request = ColumnRequest(label or None, features, by_name, default)
        if wrong := [name for name in request.names if not isinstance(name, str)]:
            raise ConfigError(f"Columns are chosen by name, but {wrong[0]!r} is not text.")
        return request

    @property
    def labels(self) -> list[str]:
        if self.label is None:
            return []
        return list(self.label) if isinstance(self.label, list | tuple) else [self.label]

    @property
    def wanted(self) -> list[str]:
        """The columns to read."""
        return list(dict.fromkeys([*(self.features or ()), *self.labels]))

    @property
    def names(self) -> list[str]:
        """The columns that a header must hold."""
        return list(dict.fromkeys([*self.wanted, *self.types]))

    def with_features_from(self, header: Sequence[str]) -> "ColumnRequest":
        """Fills in the default features. A column that the user has named keeps the user's spelling."""
        if self.features is not None:
            return self
        spelling = {key(name): name for name in self.names if name not in header}
        features = [spelling.get(key(name), name) for name in header if name]
        return dataclasses.replace(self, features=[name for name in features if name not in self.labels])

    def type_of(self, name: str) -> ColumnType | None:
        alike = (kind for other, kind in self.types.items() if other not in self.wanted and key(other) == key(name))
        return self.types.get(name) or next(alike, self.default_type)


def locate(names: Sequence[str], header: Sequence[str], path: Path) -> dict[str, int]:
    """Returns the index of each name in the header. An exact match goes before one in another case."""
    by_key: dict[str, list[int]] = {}
    for index, cell in enumerate(header):
        by_key.setdefault(key(cell), []).append(index)
    indices = {}
    for name in names:
        alike = by_key.get(key(name), [])
        found = [index for index in alike if header[index] == name] or alike
        if not found:
            raise DataError(no_such_column(name, header, path))
        if len(found) > 1:
            raise DataError(f"{path} has {len(found)} columns named {name!r}. Rename all but one.")
        indices[name] = found[0]
    return indices


def no_such_column(name: str, header: Sequence[str], path: Path) -> str:
    shown = listed([cell[:40] for cell in header], 20)
    return f"{path} has no column {name!r}. {did_you_mean(name, header)}Its columns are {shown}."
