"""The errors that this package raises on purpose. Each message says what is wrong and the way out."""

import contextlib
from collections.abc import Iterator

__all__ = [
    "CheckpointError",
    "ClusterError",
    "ConfigError",
    "DataError",
    "EndOfInput",
    "EstimatorError",
    "Interrupted",
    "NotFittedError",
]


class EstimatorError(Exception):
    """A failure that its message explains in full, so the command line shows no traceback for it."""


class ConfigError(EstimatorError, ValueError):
    """A setting, in Python or in YAML, is wrong or does not fit the run that is on disk."""


class DataError(EstimatorError, ValueError):
    """The input is missing, damaged or not what the model was told to expect."""


class NotFittedError(EstimatorError, ValueError, AttributeError):
    """Weights were needed before any were trained."""


class CheckpointError(EstimatorError, RuntimeError):
    """A checkpoint cannot be written or read."""


class ClusterError(EstimatorError, RuntimeError):
    """Another task is late, dead or cut off, or has failed."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause.rstrip('.')}. Restart all the tasks to resume from the last checkpoint."


class EndOfInput(Exception):
    """A Step has no batch left. It is not StopIteration, which any generator on the way up would swallow."""


class Interrupted(SystemExit):
    """Training saved and stopped because of a signal. Uncaught, it exits with 128 plus the signal's number."""

    def __init__(self, signum: int) -> None:
        super().__init__(128 + signum)
        self.signum = signum


@contextlib.contextmanager
def failing_to(action: str) -> Iterator[None]:
    """Reports a fault of the disk or store under a model_dir. `action` completes "Cannot ..."."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {action}: {error}. Remove the cause and run the same command again.") from error
