import copy
from collections.abc import Mapping
from typing import Any

from monitors.every_n import EveryN


class CaptureVariable(EveryN):
    """Keeps a variable or an output in `values`, by step. They are saved with each checkpoint, so capture little."""

    def __init__(self, var_name: str, every_n: int = 100, first_n: int = 1) -> None:
        super().__init__(every_n, first_n)
        self.var_name = var_name
        self._unchecked = [var_name]
        self.values: dict[int, Any] = {}

    def every_n_step_begin(self, step: int) -> list[str]:
        return [self.var_name]

    def every_n_step_end(self, step: int, output: Mapping[str, Any]) -> None:
        self.values[step] = copy.copy(output[self.var_name])

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}({self.var_name})"

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"values": self.values}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.values = dict(state["values"])
