import logging
import re
from collections.abc import Mapping
from typing import Any

from monitors.announcing import announce
from monitors.errors import SettingError
from monitors.every_n import EveryN

_log = logging.getLogger(__name__)


class LoggingTrainable(EveryN):
    """Logs the trainable variables whose names start with a match of the regular expression `scope`."""

    def __init__(self, scope: str | None = None, every_n: int = 100, first_n: int = 1) -> None:
        super().__init__(every_n, first_n)
        try:
            self._pattern = re.compile(scope or "")
        except re.error as error:
            raise SettingError(
                f"LoggingTrainable: scope {scope!r} is not a regular expression: {error}.", argument="scope"
            ) from None
        self.scope = scope
        self._names: list[str] = []

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        trainable = self.session.variable_names(trainable_only=True)
        self._names = [name for name in trainable if self._pattern.match(name)]
        if self.scope and not self._names:
            raise SettingError(f"LoggingTrainable: scope {self.scope!r} matches none of: {', '.join(trainable)}.")

    def every_n_step_begin(self, step: int) -> list[str]:
        return self._names

    def every_n_step_end(self, step: int, output: Mapping[str, Any]) -> None:
        announce(_log, f"Step {step}: " + ", ".join(f"{name} = {output[name]}" for name in self._names))
