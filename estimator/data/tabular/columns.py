"""Which columns of a table are wanted, and where a file has them."""

import dataclasses
import functools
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


def numbered(header: Sequence[str]) -> list[str]:
    """Tells repeated headings apart as pandas does: "polls", "polls.1", "polls.2". Empty ones stay empty."""
    taken = set(header)
    names = []
    repeats: dict[str, int] = {}
    for heading in header:
        name = heading
        if heading and heading in repeats:
            while name in taken:
                repeats[heading] += 1
                name = f"{heading}.{repeats[heading]}"
            taken.add(name)
        repeats.setdefault(heading, 0)
        names.append(name)
    return names


class IfPresent(str):
    """A name in `exclude` that the file need not have, as one to predict on may lack what training left out."""


@dataclasses.dataclass(frozen=True)
class ColumnRequest:
    """The `label`, `columns`, `types` and `exclude` arguments of a table reader, and the column to split by."""

    label: str | list[str] | None
    features: list[str] | None
    types: Mapping[str, ColumnType]
    default_type: ColumnType | None
    exclude: Sequence[str] = ()
    split_by: str | None = None

    @staticmethod
    def of(
        label: str | list[str] | None,
        columns: list[str] | None,
        types: ColumnType | Mapping[str, ColumnType] | None,
        exclude: list[str] | None = None,
        split_by: str | None = None,
    ) -> "ColumnRequest":
        default = types if isinstance(types, str) else None
        by_name = {} if isinstance(types, str) else types or {}
        for name in by_name.values() if default is None else [default]:
            if name not in get_args(ColumnType):
                raise ConfigError(f"There is no column type {name!r}. Choose from {', '.join(get_args(ColumnType))}.")
        if isinstance(columns, str) or (columns is not None and not len(columns)):
            raise ConfigError(f"columns must be a list of at least one name, not {columns!r}.", argument="columns")
        if isinstance(exclude, str):
            raise ConfigError(
                f"exclude must be a list of names, such as [{exclude!r}], not {exclude!r}.", argument="exclude"
            )
        features = None if columns is None else list(columns)
        request = ColumnRequest(label or None, features, by_name, default, list(exclude or ()), split_by)
        if wrong := [name for name in request.names if not isinstance(name, str)]:
            raise ConfigError(f"Columns are chosen by name, but {wrong[0]!r} is not text.")
        if both := [name for name in request.labels if name in request.exclude]:
            raise ConfigError(f"{both[0]!r} is the label, which is never a feature. Take it out of exclude.")
        return request

    @property
    def labels(self) -> list[str]:
        if self.label is None:
            return []
        return list(self.label) if isinstance(self.label, list | tuple) else [self.label]

    @property
    def wanted(self) -> list[str]:
        """The columns to read."""
        split_by = () if self.split_by is None else (self.split_by,)
        return list(dict.fromkeys([*(self.features or ()), *self.labels, *split_by]))

    @property
    def names(self) -> list[str]:
        """The columns that a header must hold."""
        excluded = (name for name in self.exclude if not isinstance(name, IfPresent))
        return list(dict.fromkeys([*self.wanted, *self.types, *excluded]))

    def with_features_from(self, header: Sequence[str]) -> "ColumnRequest":
        """Settles the features. A column named in `label`, `columns` or `types` keeps the user's spelling."""
        if (features := self.features) is None:
            headings = set(header)
            spelling = {key(name): name for name in [*self.labels, *self.types] if name not in headings}
            features = [spelling.get(key(name), name) for name in header if name]
            labels = set(self.labels)
            features = [name for name in features if name not in labels]
        exact = set(self.exclude)
        alike = set(map(key, exact.difference(features)))
        kept = [name for name in features if name not in exact and key(name) not in alike]
        if features and not kept:
            raise ConfigError(f"exclude leaves no feature, as it names all of {listed(features)}.", argument="exclude")
        return dataclasses.replace(self, features=kept)

    def type_of(self, name: str) -> ColumnType | None:
        return self.types.get(name) or self._types_by_key.get(key(name), self.default_type)

    @functools.cached_property
    def _types_by_key(self) -> dict[str, ColumnType]:
        """The types that were given under another spelling than that of a wanted column."""
        wanted = set(self.wanted)
        return {key(name): kind for name, kind in reversed(list(self.types.items())) if name not in wanted}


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
