import logging
from collections.abc import Mapping, Sequence
from typing import Any

from monitors.announcing import announce
from monitors.every_n import EveryN

_log = logging.getLogger(__name__)


class PrintTensor(EveryN):
    """Logs outputs or variables, given as names or as a dict from the label to show to the name."""

    def __init__(
        self, tensor_names: str | Sequence[str] | Mapping[str, str], every_n: int = 100, first_n: int = 1
    ) -> None:
        super().__init__(every_n, first_n)
        names = [tensor_names] if isinstance(tensor_names, str) else tensor_names
        self.tensor_names = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
        self._unchecked = list(self.tensor_names.values())

    def every_n_step_begin(self, step: int) -> list[str]:
        return list(self.tensor_names.values())

    def every_n_step_end(self, step: int, output: Mapping[str, Any]) -> None:
        values = ", ".join(f"{label} = {output[name]}" for label, name in self.tensor_names.items())
        announce(_log, f"Step {step}: {values}")

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}({', '.join(self.tensor_names)})"
