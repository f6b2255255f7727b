"""Kills a training run at random moments, restarts it, and compares its result with an unbroken run's."""

import argparse
import logging
import shutil
import sys
import tempfile
from collections.abc import Sequence

from estimator.crashtest.killing import PLACEHOLDER, crash_test
from estimator.errors import ConfigError, EstimatorError
from monitors.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kills", type=int, default=20, help="how many must land (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="draws the moments (default: %(default)s)")
    parser.add_argument("--folder", help="a folder or URL for the runs (default: a temporary one, kept on failure)")
    parser.add_argument("--timed-tag", action="append", default=[], help="a curve whose values depend on the clock")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        help=f"a YAML config with any overrides, or a command with {PLACEHOLDER} in it (default: the built-in case)",
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m estimator.crashtest", description=__doc__)
    add_arguments(parser)
    arguments = parser.parse_args(argv)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if command and command[0].endswith((".yaml", ".yml")):
        command = [sys.executable, "-m", "estimator", "train", *command, f"model_dir={PLACEHOLDER}"]
    folder = arguments.folder or tempfile.mkdtemp(prefix="estimator-crashtest-")
    try:
        report = crash_test(folder, command, kills=arguments.kills, seed=arguments.seed, timed_tags=arguments.timed_tag)
    except (EstimatorError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    print(printable(str(report)))
    if report.differences:
        print(printable(f"The runs are in {folder}."))
    elif not arguments.folder:
        shutil.rmtree(folder)
    return 1 if report.differences else 0


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    sys.exit(main())
