"""The `estimator` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> status`."""

import argparse
import contextlib
import errno
import gc
import importlib
import logging
import os
import signal
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn, TextIO, cast

from estimator import __version__
from estimator.cli import compare, evaluate, export, init, inspect, predict, replay, serve, sweep, train
from estimator.cli.common import BAD_INPUT, DIVERGED, FAILED
from estimator.errors import (
    ClusterError,
    ConfigError,
    DataError,
    EstimatorError,
    Interrupted,
    MissingExtra,
    NotFittedError,
    out_of_memory,
)
from estimator.storage import scratch
from estimator.storage.store import Outage
from monitors import NanLossDuringTrainingError
from monitors.errors import SettingError
from monitors.terminal import Expendable, printable

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (init, train, sweep, evaluate, predict, export, serve, inspect, replay, compare)
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status. Results go to stdout; logs, progress and errors to stderr."""
    stdout, stderr = (cast(TextIO, Expendable(each)) for each in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        return _run(_parse(argv))


def run_process() -> NoReturn:
    """The `estimator` command. Our modules live as long as it does, so the garbage collector is told to pass them over.

    Going through them, while they are imported and again at the exit, is a quarter of a rerun that has nothing to do.
    """
    gc.disable()
    if sys.argv[1:2] == ["train"]:
        importlib.import_module("estimator.config")
    gc.freeze()
    gc.enable()
    sys.exit(main())


def _run(arguments: argparse.Namespace) -> int:
    scratch.clear_abandoned()
    try:
        with _logging_to_stderr():
            status = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
        return status
    except (KeyboardInterrupt, Interrupted) as error:
        resume = " Run the same command again to continue." if arguments.command in ("train", "sweep") else ""
        if not _later_worker():
            _say(f"Interrupted.{resume}")
        return 128 + getattr(error, "signum", signal.SIGINT)
    except Exception as error:
        if (status := _status_of(error)) is None and isinstance(error, MemoryError):
            _say(f"error: {out_of_memory(error)}")
        elif status is None and getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            _say(f"error: A disk is full ({error}). Free some space, and run the same command again.")
        elif status is None:  # A fault in someone's code, for which the traceback is the explanation.
            text = traceback.format_exc().rstrip()
            if not _later_worker() and printable(text) == text:
                raise
            _say(text)
        elif not (_later_worker() and isinstance(error, ClusterError)):
            _say(f"error: {error}")
        return status or FAILED


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="estimator",
        description="Train, evaluate and use models described in YAML.",
        epilog="To begin, run: estimator init my-experiment",
    )
    parser.add_argument("--version", action="version", version=f"estimator {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    # argparse leaves over the overrides that follow an option, as in `evaluate CONFIG --json eval.steps=5`.
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command is None:
        parser.exit(BAD_INPUT, parser.format_help())
    if rest:
        if "overrides" not in arguments or any(word.startswith("-") for word in rest):
            hint = ". A change to the config is written like train.max_steps=500." if "overrides" in arguments else ""
            commands.choices[arguments.command].error(f"unrecognized arguments: {' '.join(rest)}{hint}")
        arguments.overrides = [*arguments.overrides, *rest]
    return arguments


def _status_of(error: Exception) -> int | None:
    if isinstance(error, NanLossDuringTrainingError):
        return DIVERGED
    if isinstance(error, ConfigError | DataError | MissingExtra | NotFittedError | SettingError):
        return FAILED if _comes_of_outage(error) else BAD_INPUT
    return FAILED if isinstance(error, EstimatorError) else None


def _comes_of_outage(error: BaseException | None) -> bool:
    """An input is not bad because its store is down, and a scheduler should try the job again."""
    return error is not None and (isinstance(error, Outage) or _comes_of_outage(error.__context__))


def _later_worker() -> str:
    """Returns this worker's name, unless it is the first on its machine. Only the first prints shared messages."""
    return f"worker {os.environ.get('RANK')}" if os.environ.get("LOCAL_RANK", "0") != "0" else ""


def _say(text: str) -> None:
    prefix = f"[{name}] " if (name := _later_worker()) else ""
    lines = textwrap.indent(f"{printable(text)}\n", prefix)
    print(lines, end="", file=sys.stderr, flush=True)  # One write keeps lines whole.


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, because a live progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        _say(prefix + self.format(record))


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler = _StderrHandler()
    format_warning = warnings.formatwarning
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, warnings, "formatwarning", format_warning)
        warnings.formatwarning = lambda *details, **options: printable(format_warning(*details, **options))
        for logger in map(logging.getLogger, ("estimator", "monitors")):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.setLevel(logging.WARNING if _later_worker() else logging.INFO)
            logger.addHandler(handler)
        yield
