"""Show a run: why it ended, its checkpoints, its metrics, the spikes of its loss, and its variables."""

import argparse
import os
from pathlib import Path
from typing import Any

from estimator.checkpoints import describe
from estimator.cli import common
from estimator.cli.common import print_table
from estimator.loggers import history
from estimator.training.replay.result import command
from monitors.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model_dir", metavar="MODEL_DIR|CONFIG", help="a run or a checkpoint, ours or TensorFlow's, or a run's config"
    )
    parser.add_argument("--verify", action="store_true", help="check every byte against its checksum")
    parser.add_argument("--json", action="store_true", help="print the run as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    model_dir = common.model_dir_of(arguments.model_dir)
    account = describe(model_dir, verify=arguments.verify)
    account["evaluations"] = history.scores(model_dir, account["pins"]) if account["seed"] is not None else {}
    account["spikes"] = _spikes(model_dir) if account["seed"] is not None else []
    if arguments.json:
        print(common.to_json(account))
    else:
        _print(account, verified=arguments.verify)
    return common.FAILED if any(entry["problem"] for entry in account["checkpoints"]) else common.OK


def _spikes(model_dir: Path) -> list[dict[str, Any]]:
    found = history.spikes(history.all_losses(model_dir, history.scalars(model_dir).get("loss", {})))
    return [spike | {"replay": command(model_dir, spike["step"])} for spike in found]


def _print(account: dict[str, Any], *, verified: bool) -> None:
    from rich.filesize import decimal

    ended = account["ended"]
    rows = [("Run", common.shown(account["model_dir"]))]
    if account["seed"] is not None:
        rows.append(("Seed", str(account["seed"])))
        rows.append(("Ended", f"at step {ended['step']} ({ended['reason']})" if ended else "not yet, or it was killed"))
    if account["set_aside"]:
        rows.append(("Set aside", ", ".join(account["set_aside"])))
    print_table(rows)

    sound = [entry for entry in account["checkpoints"] if not entry["problem"]]
    given_alone = os.path.basename(account["model_dir"]) in (entry["name"] for entry in sound)
    rows_of_checkpoints: list[tuple[str, ...]] = []
    for entry in account["checkpoints"]:
        notes = [name for name, step in account["pins"].items() if step == entry["step"]]
        notes += ["latest"] if entry in sound[-1:] and not given_alone else []
        notes += [f"DAMAGED: {entry['problem']}"] if entry["problem"] else ["verified"] if verified else []
        at = "" if entry["step"] is None else f"step {entry['step']}"
        rows_of_checkpoints.append((entry["name"], at, decimal(entry["bytes"]), ", ".join(notes)))
    print("\nCheckpoints")
    print_table(rows_of_checkpoints or [("none",)], indent="  ")

    for name, points in account["evaluations"].items():
        print(f"\nMetrics ({printable(name)})")
        columns = {f"{kind}, step {at['step']}": dict(common.metric_rows(at["metrics"])) for kind, at in points.items()}
        metrics = dict.fromkeys(metric for column in columns.values() for metric in column)
        table = [[metric, *(column.get(metric, "-") for column in columns.values())] for metric in metrics]
        print_table([["", *columns], *table], indent="  ")

    if account["spikes"]:
        print("\nSpikes of the loss")
        table = [
            [f"step {s['step']}", f"{s['loss']:.4g}", f"(usually {s['usual']:.4g})", s["replay"]]
            for s in account["spikes"]
        ]
        print_table(table, indent="  ")

    if account["variables"]:
        print("\nVariables")
        print_table([(v["name"], str(v["shape"]), v["dtype"]) for v in account["variables"]], indent="  ")
