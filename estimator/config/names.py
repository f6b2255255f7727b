"""What a `type:` stands for: a built-in name, `file.py:Name` or `package.module:Name`."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

import monitors
from estimator import feature_column, loggers, metrics, optimizers, schedules
from estimator.config.document import Node
from estimator.data.formats import FORMATS
from estimator.errors import MissingExtra, how_to_install, suggest
from estimator.model.registry import READY_MADE, ready_made

_REFERENCE = re.compile(r"(?P<source>.+\.py|(.*/)?[\w.]+):(?P<name>[^\W\d]\w*)")
_EXTRA_OF_MODULE = {
    "torch": "torch",
    "jax": "jax",
    "optax": "jax",
    "keras": "keras",
    "lightning": "lightning",
    "tensorflow": "tensorflow",
    "transformers": "transformers",
}


def _classes(*modules: ModuleType) -> dict[str, Any]:
    members = {name: getattr(module, name) for module in modules for name in module.__all__}
    return {name: cls for name, cls in members.items() if inspect.isclass(cls) and not inspect.isabstract(cls)}


INPUTS: dict[str, Any] = {name: each.read for name, each in FORMATS.items() if each.read}
OBJECTS: dict[str, Any] = {name: ready_made(name) for name in READY_MADE}
OBJECTS |= _classes(feature_column, optimizers, schedules, metrics, monitors)
OBJECTS["MLflow"] = loggers.MLflow


def is_reference(text: str) -> bool:
    return bool(_REFERENCE.fullmatch(text))


def look_up(node: Node, table: dict[str, Any]) -> Any:
    """Returns the class or function that `node` names, importing the user's code if it must."""
    text = str(node.value)
    if text in table:
        return table[text]
    if not (match := _REFERENCE.fullmatch(text)):
        own = "Your own is written file.py:Name or package.module:Name."
        raise node.error(f"Unknown type {text!r}. {suggest(text, table)} {own}")
    source = match["source"]
    name = match["name"]
    file = source_file(node)
    if file and not file.is_file():
        raise node.error(f"There is no file {file}.")
    try:
        # Last on the path, so that a user's monitors.py or random.py hides nothing that is installed.
        if (folder := str(_source_path(node).parent)) not in sys.path:
            sys.path.append(folder)
        module = _import_file(file) if file else importlib.import_module(_source_path(node).name)
    except MissingExtra as error:
        raise node.error(str(error)) from error
    except Exception as error:
        raise node.error(f"Importing {source} failed: {describe_failure(error)}{_install_hint(error)}") from error
    found = getattr(module, name, None)
    if not callable(found):
        defined = [key for key, value in vars(module).items() if inspect.getmodule(value) is module]
        raise node.error(f"{source} has no class or function {name!r}. {suggest(name, defined or dir(module))}")
    return found


def source_file(node: Node) -> Path | None:
    """Returns the file in a `file.py:Name`, or None for any other name."""
    if not is_reference(str(node.value)):
        return None
    path = _source_path(node)
    return path if path.suffix == ".py" else None


def local_source(node: Node) -> Path | None:
    """Returns the path of a name's file or module if it is found relative to the config, and None if installed."""
    if not is_reference(str(node.value)):
        return None
    path = _source_path(node)
    top = path.parent / path.name.partition(".")[0]
    return path if source_file(node) or top.is_dir() or top.with_suffix(".py").is_file() else None


def _source_path(node: Node) -> Path:
    return Path(os.path.normpath(node.folder / Path(str(node.value).rpartition(":")[0]).expanduser()))


def describe_failure(error: Exception) -> str:
    """Puts an exception from the user's code on one line, with the file and line where it was raised."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    has_location = isinstance(error, SyntaxError) or frame.filename.startswith("<")
    return f"{type(error).__name__}: {error}" + ("" if has_location else f" ({frame.filename}, line {frame.lineno})")


def _install_hint(error: Exception) -> str:
    """A user's file imports its framework before our back end does, so the back end's own hint comes too late."""
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing in _EXTRA_OF_MODULE:
        return f". {how_to_install(_EXTRA_OF_MODULE[missing])}"
    return ". Install it with: pip install flax" if missing == "flax" else ""


def _import_file(file: Path) -> ModuleType:
    """Imports a file once. It keeps its plain name if that is free, so that files beside it import the same module."""
    name = file.stem
    importable = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    if importable is None or importable.origin != str(file):
        name = f"{name.replace('.', '_')}_{zlib.crc32(bytes(file)):08x}"
        _FILES.paths[name] = file
        if _FILES not in sys.meta_path:
            sys.meta_path.append(_FILES)
    return importlib.import_module(name)


class _FileFinder:
    """Lets Python import a user's file under a name of our choice."""

    def __init__(self) -> None:
        self.paths: dict[str, Path] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return importlib.util.spec_from_file_location(name, self.paths[name]) if name in self.paths else None


_FILES = _FileFinder()
