"""Write an experiment for your table, or a starter with its own data, into a folder."""

import argparse
import shlex
from importlib import resources

import numpy as np

from estimator import storage
from estimator.cli import common
from estimator.errors import ConfigError
from monitors.terminal import printable

_CONFIG = "experiment.yaml"
_ROWS = {"train.csv": 900, "validation.csv": 300, "test.csv": 300}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="made if it does not exist; nothing in it is overwritten")
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="option=value",
        help="how to read the table, such as encoding=cp1252",
    )
    parser.add_argument("--data", metavar="FILE", help="a CSV, Parquet, JSON Lines or Excel table to learn from")
    parser.add_argument("--label", metavar="COLUMN", help="the column to predict")
    parser.add_argument("--task", choices=["classification", "regression"], help="by default, told from the labels")


def run(arguments: argparse.Namespace) -> int:
    folder = storage.resolve(arguments.folder)
    notes = list[str]()
    table = [arguments.data, arguments.label]
    if None in table and any([*table, arguments.task, *arguments.overrides]):
        raise ConfigError("To start from a table of your own, give both --data FILE and --label COLUMN.")
    if arguments.data is None:
        files = {_CONFIG: (resources.files("estimator.cli") / "starter.yaml").read_bytes()}
        files |= {name: _spirals(rows, seed) for seed, (name, rows) in enumerate(_ROWS.items())}
    else:
        from estimator.config.recipe import for_table  # See `common.load_config`.

        path = storage.resolve(arguments.data)
        recipe = for_table(path, arguments.label, arguments.task, folder.resolve(), arguments.overrides)
        files = {_CONFIG: recipe.text.encode()}
        notes = recipe.notes
    try:
        missing = {name: content for name, content in files.items() if not (folder / name).exists()}
        if taken := [name for name in files if name not in missing and (folder / name).read_bytes() != files[name]]:
            raise ConfigError(f"{folder} already has its own {', '.join(taken)}. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in missing.items():
            storage.write_atomically(folder / name, content)
    except OSError as error:
        raise ConfigError(f"Cannot write into {folder}: {error}") from error
    print(f"{common.shown(folder)} holds {', '.join(files)}.", *map(printable, notes), "Train it with:", sep="\n")
    print(f"  estimator train {shlex.quote(common.shown(folder / _CONFIG))}")
    return common.OK


def _spirals(rows: int, seed: int) -> bytes:
    """Returns a CSV file of noisy points on three spiral arms, which no linear model can tell apart."""
    rng = np.random.default_rng(seed)
    arms = rng.integers(3, size=rows)
    radii = rng.uniform(0.1, 2, rows)
    angles = 2 * np.pi * arms / 3 + 2.5 * radii + rng.normal(0, 0.4, rows)
    lines = map("{:.4f},{:.4f},{}\n".format, radii * np.cos(angles), radii * np.sin(angles), arms)
    return ("x,y,arm\n" + "".join(lines)).encode()
