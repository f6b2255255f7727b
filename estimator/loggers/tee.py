"""Sends a run's curves to TensorBoard and to the user's loggers."""

from collections.abc import Callable, Sequence
from typing import Any

from estimator.loggers.background import Background
from estimator.loggers.base import Logger, Run, Status


class Tee:
    """Stands for a Logger. `record` is called directly, and its errors are raised; `others` run in the background.

    `ending` is asked on `close` how training has ended, if it has.
    """

    def __init__(
        self, record: Logger, others: Sequence[Logger], run: Run, ending: Callable[[], tuple[int, Status] | None]
    ) -> None:
        self._record = record
        self._ending = ending
        self._others = [Background(logger, run) for logger in others]

    def close(self) -> None:
        try:
            self._record.close()  # First, as the others may read its files.
        finally:
            ending = self._ending()
            for other in self._others:
                if ending:
                    other.send("end", *ending)
                other.close()
            for other in self._others:
                other.wait()

    def __getattr__(self, method: str) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            for other in self._others:
                other.send(method, *arguments)
            getattr(self._record, method)(*arguments)

        return call
