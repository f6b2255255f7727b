"""Modules without a file, and `import` statements that reach them and TensorFlow's own through our names."""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from estimator.compat.unsupported import missing_from


def module(path: str, fallback: Callable[[str], Any] | None = None, /, **members: Any) -> Any:
    """Returns what stands for `path`, such as "tf.contrib.data". Other names go to `fallback`, or are refused."""
    made = ModuleType(path.replace("tf", __package__, 1))
    vars(made).update(members, __path__=[], __getattr__=fallback or missing_from(path))
    return made


def keras_module(real: Any) -> Any:
    """Returns `tf.keras`, whose own `estimator` would ask for the archived package."""
    return module("tf.keras", functools.partial(getattr, real), estimator=module("tf.keras.estimator"))


class AttributeImporter:
    """Makes `import estimator.compat.a.b` give the module that is the attribute `b` of `a`, and not a second copy."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        parent_name, _, child = name.rpartition(".")
        parent = sys.modules.get(parent_name)
        real_name = getattr(parent, "__name__", "")
        is_ours = parent_name.startswith(__package__) or real_name.startswith(__package__)
        if not is_ours or (real_name == parent_name and PathFinder.find_spec(name, path)):
            return None
        found = getattr(parent, child, None)
        return ModuleSpec(name, self, loader_state=found) if isinstance(found, ModuleType) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: Any) -> None:
        sys.modules[placeholder.__name__] = placeholder.__spec__.loader_state
