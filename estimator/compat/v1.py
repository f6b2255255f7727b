"""For `import estimator.compat.v1 as tf`, in place of `import tensorflow.compat.v1 as tf`."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name == "__path__":  # This is no package.
        raise AttributeError(name)
    return getattr(importlib.import_module("estimator.compat"), name)
