"""Finds the user's modules that a function imports when it runs, without running any of them."""

import contextlib
import functools
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

from estimator.run.setup.bytecode import Summary, summarize
from estimator.run.setup.origins import USER, origin_of_file


def modules_named(summary: Summary, package: str | None) -> list[str]:
    """Returns those that its imports may mean, as a name may be relative or that of a submodule."""
    relative = [f"{package}.{name}".rstrip(".") for name in summary.imports if package]
    found = []
    for name in filter(_is_users, [*summary.imports, *relative]):
        found += [name, *filter(_is_users, (f"{name}.{each}" for each in sorted(summary.names) if each.isidentifier()))]
    return found


@functools.cache
def was_imported(name: str) -> bool:
    """Keeps its first answer, so that a module is known in one way before and after the first `build`."""
    return name in sys.modules


def add_files(name: str, found: dict[str, Summary]) -> None:
    """Adds the whole code of a module, and that of the user's modules that it imports."""
    spec = _find(name)
    if name not in found and spec and isinstance(spec.loader, SourceFileLoader):
        with contextlib.suppress(SyntaxError):
            found[name] = summarize(spec.loader.source_to_code(spec.loader.get_data(spec.loader.path), name))
            for inner in modules_named(
                found[name], name if spec.submodule_search_locations else name.rpartition(".")[0]
            ):
                add_files(inner, found)


def _is_users(name: str) -> bool:
    spec = _find(name)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return any(origin_of_file(place) == USER for place in places)


def _find(name: str) -> ModuleSpec | None:
    package, _, last = name.rpartition(".")
    if not package:
        return PathFinder.find_spec(name) if name else None
    parent = _find(package)
    return parent and PathFinder.find_spec(last, list(parent.submodule_search_locations or ()))
