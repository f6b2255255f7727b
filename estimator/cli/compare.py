"""Show runs side by side, and find the first step at which they part."""

import argparse
import collections
import itertools
from typing import Any

from estimator.cli import common
from estimator.cli.common import print_table
from estimator.errors import ConfigError
from estimator.run import Run
from estimator.run.comparison import compare

_VERDICTS = {True: "verified", False: "with other losses", None: "unchecked"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model_dirs",
        nargs="+",
        metavar="MODEL_DIR|CONFIG",
        help="two or more runs, or one to compare with its earlier runs",
    )
    parser.add_argument("--json", action="store_true", help="print the comparison as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    chosen = [Run(common.model_dir_of(word)) for word in arguments.model_dirs]
    if len(chosen) == 1:
        chosen[:0] = [earlier for earlier in chosen[0].previous_runs() if earlier.setup()]
    if len(chosen) == 1:
        raise ConfigError(
            "compare needs two or more runs, or one that has been restarted. To look at one, use `estimator inspect`."
        )
    result = compare(chosen)
    if arguments.json:
        print(common.to_json(result))
        return common.OK

    runs = result["runs"]
    rows = [["", *(common.shown(run["model_dir"]) for run in runs)]]
    rows += [[key, *(str(run[key] if run[key] is not None else "-") for run in runs)] for key in ("step", "ended")]
    rows.append(["on disk", *(common.size_text(run["bytes"]) for run in runs)])
    if any(run["restarts"] for run in runs):
        rows.append(["resumes", *(_count_resumes(run["restarts"]) for run in runs)])
    if len({run["data"] for run in runs}) > 1:
        rows.append(["data", *(run["data"] or "-" for run in runs)])
    for columns in ([run["settings"] for run in runs], [common.score_rows(run["evaluations"]) for run in runs]):
        rows += [
            [key, *(column.get(key) or "-" for column in columns)] for key in dict.fromkeys(itertools.chain(*columns))
        ]
    print_table(rows)
    if (first := result["first_difference"]) is None:
        print("\nThe losses agree at every step that the runs share.")
        return common.OK
    names = " and ".join(map(common.shown, first["between"]))
    print(f"\nThe losses of {names} first differ at step {first['step']}. Likely causes:")
    unknown = "none on record: look for a generator without a seed, or for kernels that are not deterministic"
    print_table([[cause] for cause in first["causes"] or [unknown]], indent="  ")
    return common.OK


def _count_resumes(restarts: list[dict[str, Any]]) -> str:
    counts = collections.Counter(_VERDICTS[each["verified"]] for each in restarts)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "-"
