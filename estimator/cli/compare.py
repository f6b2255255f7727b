"""Show runs side by side, and find the first step at which they part."""

import argparse
import itertools
from typing import Any

from estimator.cli import common
from estimator.cli.common import print_table
from estimator.errors import ConfigError
from estimator.run import Run
from estimator.run.comparison import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_dirs", nargs="+", metavar="MODEL_DIR|CONFIG", help="two or more runs")
    parser.add_argument("--json", action="store_true", help="print the comparison as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    if len(arguments.model_dirs) < 2:
        raise ConfigError("compare needs two or more runs. To look at one, use `estimator inspect`.")
    result = compare([Run(common.model_dir_of(word)) for word in arguments.model_dirs])
    if arguments.json:
        print(common.to_json(result))
        return common.OK

    runs = result["runs"]
    rows = [["", *(common.shown(run["model_dir"]) for run in runs)]]
    rows += [[key, *(str(run[key] if run[key] is not None else "-") for run in runs)] for key in ("step", "ended")]
    for columns in ([run["settings"] for run in runs], list(map(_scores, runs))):
        rows += [
            [key, *(column.get(key) or "-" for column in columns)] for key in dict.fromkeys(itertools.chain(*columns))
        ]
    print_table(rows)
    if (first := result["first_difference"]) is None:
        print("\nThe losses agree at every step that the runs share.")
        return common.OK
    print(f"\nThe losses first differ at step {first['step']}. Likely causes:")
    unknown = "none on record: look for randomness outside context.rng, or for kernels that are not deterministic"
    print_table([[cause] for cause in first["causes"] or [unknown]], indent="  ")
    return common.OK


def _scores(run: dict[str, Any]) -> dict[str, str]:
    """Returns each evaluation's metrics at its best step, or else at its last."""
    rows = {}
    for name, points in run["evaluations"].items():
        kind = "best" if "best" in points else "last"
        rows[f"{name} step"] = f"{points[kind]['step']} ({kind})"
        rows |= {f"{name}/{metric}": text for metric, text in common.metric_rows(points[kind]["metrics"])}
    return rows
