"""What the commands share: exit statuses, the config's arguments, and plain output."""

import argparse
import json
import math
import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from estimator.distribute import launcher
from estimator.distribute.cluster import Cluster, read_tf_config
from estimator.errors import counted, how_to_install
from estimator.run import Run
from estimator.run_config import ON_CHANGE
from estimator.storage import PathArg, is_url, resolve, size_of
from monitors.terminal import printable

if TYPE_CHECKING:
    from estimator.config import Config

OK, FAILED, BAD_INPUT, DIVERGED = range(4)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="the experiment's YAML file")
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="dotted.key=value",
        help="changes to the config, such as train.max_steps=500",
    )


def add_on_change_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on-change",
        choices=ON_CHANGE,
        help="what to do if the model, the seed or the training data has changed (default: run_config.on_change)",
    )


def overrides_of(arguments: argparse.Namespace) -> list[str]:
    """Returns the overrides, with --on-change as one of them."""
    return [*arguments.overrides, *([f"run_config.on_change={arguments.on_change}"] if arguments.on_change else [])]


def add_checkpoint_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint", help="best, latest, another pin or a folder (default: the best if there is one, or the latest)"
    )


def load_config(path: str, overrides: Sequence[str] = ()) -> "Config":
    from estimator.config import Config  # It brings pydantic, which --help and inspect do not need.

    return Config(path, overrides)


def model_dir_of(word: str) -> Path:
    """Returns the run that a word on the command line means: a folder, or the model_dir of a config."""
    if not is_config(word):
        return resolve(word)
    from estimator import config

    return resolve(config.model_dir_of(word))


def is_config(word: str) -> bool:
    return word.endswith((".yaml", ".yml")) and os.path.isfile(word)


def cluster() -> Cluster:
    return Cluster.from_tf_config(read_tf_config())


def run_workers(command: Sequence[str], count: int) -> int:
    """Runs an `estimator` command in several processes on this machine, and returns their exit status."""
    # With -m, a file such as monitors.py in the shell's folder would hide our package from the workers alone.
    program = f"import sys; sys.path[0] = {sys.path[0]!r}; from estimator.cli import main; sys.exit(main())"
    return launcher.launch(["-c", program, *command], count)


def shown(path: PathArg) -> str:
    """Returns a path relative to the shell if it lies below, in a form that no command mistakes for an option."""
    if is_url(path):
        return printable(str(path), one_line=True)
    path = Path(path).absolute()
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return printable(os.path.join(".", text) if text.startswith("-") else text, one_line=True)


def tensorboard_rows(title: str, folder: PathArg) -> list[tuple[str, str]]:
    rows = [(title, f"tensorboard --logdir {shlex.quote(shown(folder))}")]
    if not (find_spec("tensorboard") or shutil.which("tensorboard")):
        rows.append(("", how_to_install("tensorboard")))
    return rows


def earlier_rows(run: Run) -> list[tuple[str, str]]:
    """Says what restarts have put aside, since nothing deletes it."""
    if not (earlier := run.previous_runs()):
        return []
    folder = earlier[0].path.parent
    return [
        ("Earlier", f"{counted(len(earlier), 'run', 'runs')} in {shown(folder)}, {size_text(size_of(folder))} on disk")
    ]


def size_text(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)


def score_rows(evaluations: Mapping[str, Any]) -> dict[str, str]:
    """Returns each evaluation's metrics at its best step, or else at its last."""
    rows = {}
    for name, points in evaluations.items():
        kind = "best" if "best" in points else "last"
        rows[f"{name} step"] = f"{points[kind]['step']} ({kind})"
        rows |= {f"{name}/{metric}": text for metric, text in metric_rows(points[kind]["metrics"])}
    return rows


def metric_rows(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [
        (name, f"{value:.4g}" if isinstance(value, float) else str(value))
        for name, value in metrics.items()
        if name != "global_step"
    ]


def print_table(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    cells = [[printable(cell, one_line=True) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def to_json(value: Any) -> str:
    """Returns strict JSON, in which a number that is not finite is null."""
    return json.dumps(_finite(value), allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
