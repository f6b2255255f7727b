"""The errors that this package raises on purpose, and the argument checks and phrases that their messages share."""

import contextlib
import difflib
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from numbers import Real
from typing import Any, TypeGuard

from monitors.errors import is_count as is_count
from monitors.notebook import brief_traceback
from monitors.terminal import printable

__all__ = [
    "CheckpointError",
    "ClusterError",
    "ConfigError",
    "DataError",
    "EndOfInput",
    "EstimatorError",
    "Interrupted",
    "NotFittedError",
    "SetupChanged",
]

TO_RESTART = (
    'To train from the start, give RunConfig(on_change="restart"), or --on-change restart to the command. '
    "The old run then moves to the subfolder `previous`."
)


class EstimatorError(Exception):
    """A failure that its message explains in full, so the command line shows no traceback for it."""

    _render_traceback_ = brief_traceback

    def __str__(self) -> str:
        return printable(Exception.__str__(self))  # Not super(): a KeyError would add quotes.


class ConfigError(EstimatorError, ValueError):
    """A setting, in Python or in YAML, is wrong or does not fit the run that is on disk.

    Args:
        argument: The name of the argument at fault, if it is one. For a config, the error then shows that key's line.
    """

    def __init__(self, *args: object, argument: str | None = None) -> None:
        super().__init__(*args)
        self.argument = argument


class SetupChanged(ConfigError):
    """The model, its seed or its training input is not that of the run in the folder. No file has been touched."""

    @classmethod
    def listing(cls, opening: str, changes: Iterable[object], ways_out: Iterable[str]) -> "SetupChanged":
        return cls("\n".join([opening, *(f"  {change}" for change in changes), *ways_out]))


class VariablesChanged(SetupChanged):
    """The variables that `build` gives are not those in the checkpoint."""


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
        return f"{printable(self.cause).rstrip('.')}. Restart all the tasks to resume from the last checkpoint."


class MissingExtra(EstimatorError, ImportError):
    """A feature needs a library that is not installed."""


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


def how_to_install(extra: str) -> str:
    """Returns a sentence that ends in a command to paste, however this package was installed.

    The command lists what the extra requires. The package is on no index, where its own name could be a stranger's.
    """
    from importlib import metadata  # It is slow to import.

    try:
        requirements = metadata.requires("estimator-kit") or []
    except metadata.PackageNotFoundError:
        requirements = []
    marker = f'; extra == "{extra}"'
    wanted = [f'"{each.removesuffix(marker)}"' for each in requirements if each.endswith(marker)]
    if not wanted:
        return f"Install the extra `{extra}`, in estimator's checkout, with: pip install '.[{extra}]'"
    return f"Install the extra `{extra}` with: pip install {' '.join(wanted)}"


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional library, so that a missing one comes with its install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(f"This needs {error.name}. {how_to_install(extra)}") from error


def check_count(name: str, value: Any, least: int = 1, *, of: object = None) -> int:
    """Returns `value` as an int, or raises ConfigError. `of` is the object that was given the argument."""
    if not is_count(value, least):
        raise _wrong_value(name, of, f"a whole number, {least} or more", value)
    return int(value)


def check_optional_counts(least: int, **counts: Any) -> None:
    for name, value in counts.items():
        if value is not None:
            check_count(name, value, least)


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, Real) and not isinstance(value, bool)


def check_number(
    name: str, value: object, *, positive: bool = False, below: float = math.inf, of: object = None
) -> None:
    """Raises ConfigError unless `value` is a number from 0 (excluded if `positive`) up to, but not at, `below`."""
    number = float(value) if is_number(value) else math.nan
    if not 0 <= number < below or (positive and number == 0):
        bounds = ("above 0" if positive else "0 or more") + (f" and below {below}" if below < math.inf else "")
        raise _wrong_value(name, of, f"a finite number, {bounds}", value)


def _wrong_value(name: str, owner: object, expected: str, value: object) -> ConfigError:
    whose = "" if owner is None else f"{type(owner).__name__}'s "
    return ConfigError(f"{whose}{name} must be {expected}, not {value!r}.", argument=name)


def counted(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def listed(values: Collection[object], most: int = 12) -> str:
    """Returns the first `most` values in quotes, for a message, and how many more there are."""
    shown = ", ".join(map(repr, itertools.islice(values, most)))
    return shown if len(values) <= most else f"{shown} and {len(values) - most} more"


def nearest(name: str, choices: Iterable[str], count: int, cutoff: float = 0) -> list[str]:
    """Returns up to `count` choices, those spelled most like `name` first. Case is ignored."""
    by_lower = {choice.lower(): choice for choice in choices}
    return [by_lower[match] for match in difflib.get_close_matches(name.lower(), by_lower, count, cutoff)]


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Returns "Did you mean 'x'? ", or nothing if no choice is close to `name`."""
    return "".join(f"Did you mean {choice!r}? " for choice in nearest(name, choices, 1, cutoff=0.6))


def suggest(name: str, choices: Collection[str]) -> str:
    return f"{did_you_mean(name, choices)}The choices are: {', '.join(choices) or 'none'}."


def out_of_memory(error: MemoryError) -> str:
    detail = f" ({str(error).rstrip('.')})" if str(error) else ""  # NumPy's names the size and the shape.
    return f"There is not enough memory{detail}. Use a smaller model or batch_size, or a machine with more memory."


def unknown_variable(name: str, names: Iterable[str], where: object) -> ConfigError:
    similar = ", ".join(nearest(name, names, 10))
    return ConfigError(f"There is no variable {name!r} in {where}. The nearest names are: {similar}.")
