"""tf.contrib.training."""

import types
from typing import Any

from estimator.compat.unsupported import missing_from


class HParams(types.SimpleNamespace):
    """Settings as attributes."""

    def values(self) -> dict[str, Any]:
        return dict(vars(self))

    def __getattr__(self, name: str) -> Any:
        return missing_from("tf.contrib.training.HParams")(name)


__getattr__ = missing_from("tf.contrib.training")
