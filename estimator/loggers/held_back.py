"""Keeps a run that may yet be refused from leaving anything in its loggers."""

import copy
from collections.abc import Callable
from typing import Any


class HeldBack:
    """Stands for a Logger. It opens the real one, and passes on what was logged meanwhile, only on `release`."""

    def __init__(self, open_logger: Callable[[], Any]) -> None:
        self._open_logger = open_logger
        self._logger: Any = None
        self._calls: list[tuple[str, tuple[Any, ...]]] = []

    def release(self) -> None:
        self._logger = self._open_logger()
        while self._calls:
            method, arguments = self._calls.pop(0)
            getattr(self._logger, method)(*arguments)

    def close(self) -> None:
        if self._logger:
            self._logger.close()

    def __getattr__(self, method: str) -> Callable[..., None]:
        if self._logger:
            return getattr(self._logger, method)
        return lambda *arguments: self._calls.append((method, copy.deepcopy(arguments)))
