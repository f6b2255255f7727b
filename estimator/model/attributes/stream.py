"""Writes values as a flat stream of atoms, and reads them back. It stands in for pickle, and runs no code of a file's.

An atom is a number, text, None, an array, or a tag, which is a tuple. A value that is not an atom is a tag with its
class, then its content, and then its attributes. One that was there before training is a tag with its path, and one
that has been written already is a tag with its place in the stream, so what was shared stays shared.

In a checkpoint, like atoms stand together in columns: a replay buffer of 100,000 transitions makes a few arrays.
"""

import collections
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.model.attributes import kinds

Path = tuple[Any, ...]  # A root's name, and the attribute, key or index at each level below it.

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_FACTORIES = {each.__name__: each for each in (bool, int, float, str, list, dict, set, tuple, collections.deque)}
_FEWEST_STACKED = 16


class Unstorable(TypeError):
    def __init__(self, value: Any) -> None:
        super().__init__(type(value).__name__)
        self.is_harmless = kinds.is_harmless(type(value))


class Writer:
    """`paths` has the path of each value that was there before training, by `id`."""

    def __init__(self, paths: Mapping[int, Path]) -> None:
        self.atoms: list[Any] = []
        self._paths = paths
        self._written: dict[int, tuple[int, Any]] = {}  # It keeps each value alive, and so its id taken.

    def write_all(self, values: Sequence[Any]) -> None:
        self.atoms.append(len(values))
        if SCALARS.issuperset(map(type, values)):
            self.atoms += values
        else:
            for value in values:
                self._write(value)

    def truncate(self, length: int) -> None:
        del self.atoms[length:]
        while self._written and next(reversed(self._written.values()))[0] >= length:
            self._written.popitem()

    def _write(self, value: Any) -> None:
        atoms = self.atoms
        cls = type(value)
        if cls in SCALARS or (isinstance(value, np.generic) and kinds.is_numeric(value)):
            atoms.append(value)
        elif path := self._paths.get(id(value)):
            atoms.append(("path", *path))
        elif written := self._written.get(id(value)):
            atoms += ("again",), written[0]
        elif cls is type and value in _FACTORIES.values():
            atoms.append(("factory", value.__name__))
        else:
            self._written[id(value)] = len(atoms), value
            if cls is np.ndarray and kinds.is_numeric(value):
                return atoms.append(value)
            if (kind := kinds.of_new(cls)) is None:
                raise Unstorable(value)
            atoms.append(("new", cls.__module__, cls.__qualname__))
            if kind.read:
                self.write_all(kind.read(value))
            if kind.is_open and cls.__module__ != "builtins":
                self._write_attributes(value)

    def _write_attributes(self, value: Any) -> None:
        """A transient one comes back as the class's own, or else as None."""
        attributes = dict(kinds.attributes_of(value))
        for name in attributes.keys() & kinds.transient_in(type(value)):
            attributes[name] = None
            if hasattr(type(value), name):
                del attributes[name]
        self.write_all(list(attributes))
        self.write_all(list(attributes.values()))


class Reader:
    """`values` has what was there before training, by path. What it lacks, or a missing class, raises LookupError."""

    def __init__(self, values: Mapping[Path, Any]) -> None:
        self._values = values
        self._read: dict[int, Any] = {}
        self._find_class = functools.cache(_find_class)

    def read(self, atoms: Iterable[Any], start: int) -> list[Any]:
        """Undoes one `write_all`, which began at `start`."""
        return self._read_all(enumerate(atoms, start))

    def _read_all(self, atoms: Iterator[tuple[int, Any]]) -> list[Any]:
        return [self._read_one(atoms) for _ in range(next(atoms)[1])]

    def _read_one(self, atoms: Iterator[tuple[int, Any]]) -> Any:
        place, atom = next(atoms)
        if type(atom) is np.ndarray:
            atom = self._read[place] = atom.copy()
        if type(atom) is not tuple:
            return atom
        match atom[0]:
            case "path":
                return self._values[atom[1:]]
            case "again":
                return self._read[next(atoms)[1]]
            case "factory":
                return _FACTORIES[atom[1]]
        cls = self._find_class(*atom[1:])
        if (kind := kinds.of_new(cls)) is None:
            raise LookupError(cls)
        if kind.make:
            value = self._read[place] = kind.make(cls, self._read_all(atoms))
        else:
            value = self._read[place] = cls.__new__(cls)  # Before its content, which may refer back to it.
            if kind.fill:
                kind.fill(value, self._read_all(atoms))
        if kind.is_open and cls.__module__ != "builtins":
            for name, each in zip(self._read_all(atoms), self._read_all(atoms), strict=True):
                kinds.put_attribute(value, name, each)
        return value


def _find_class(module: str, name: str) -> Any:
    """Imports nothing. A class may be local, or in a script that is now imported: the latest of that name serves."""
    if isinstance(found := getattr(sys.modules.get(module), name, None), type):
        return found
    named = [cls for cls in subclasses_of(object) if cls.__qualname__ == name]
    return ([cls for cls in named if cls.__module__ == module] or [cls for cls in named if kinds.is_users(cls)])[-1]


def subclasses_of(base: type) -> list[type]:
    """Returns all that exist now, the later ones after the earlier ones of the same parent."""
    found = [base]
    seen = {id(base)}
    for cls in found:
        children: list[type] = type.__subclasses__(cls)
        found += (each for each in children if id(each) not in seen)
        seen.update(map(id, children))
    return found


def to_columns(atoms: Sequence[Any]) -> dict[str, Any]:
    """Returns the atoms as a checkpoint holds them. Large arrays are not copied."""
    groups: dict[Any, tuple[int, list[Any]]] = {}
    order = []
    for atom in atoms:
        cls = type(atom)
        if cls is float or (cls is int and abs(atom) < 2**63):
            key: Any = "numbers", cls
        elif cls is np.ndarray:
            key = "arrays", atom.dtype, atom.shape
        elif cls in SCALARS or cls is tuple:
            key = "constant", cls, atom
        else:
            key = "scalars", cls
        index, group = groups.get(key) or groups.setdefault(key, (len(groups), []))
        group.append(atom)
        order.append(index)
    columns = [[key[0], _column(key[0], group)] for key, (_, group) in groups.items()]
    return {"order": np.array(order, np.min_scalar_type(len(groups))), "columns": columns}


def _column(form: str, group: list[Any]) -> Any:
    if form == "constant":
        return group[0]
    return group if form == "arrays" and len(group) < _FEWEST_STACKED else np.array(group)


def from_columns(stored: Mapping[str, Any]) -> list[Any]:
    def atoms_in(form: str, column: Any) -> Iterator[Any]:
        while form == "constant":
            yield column
        if form == "arrays":
            column = map(np.asarray, column)
        yield from column.tolist() if form == "numbers" else column

    columns = [atoms_in(*each) for each in stored["columns"]]
    return [next(columns[index]) for index in stored["order"].tolist()]
