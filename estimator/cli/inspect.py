"""Show a run (its ending, checkpoints, metrics, loss spikes and variables) or an export (its columns and classes)."""

import argparse
import os
from pathlib import Path
from typing import Any

from estimator.cli import common
from estimator.cli.common import print_table
from estimator.errors import EstimatorError, listed
from estimator.run import Run, curves, resumes
from estimator.run.checkpoints import exports
from estimator.run.inspection import describe, earlier_runs
from estimator.training.replay.result import command
from monitors.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model_dir",
        metavar="MODEL_DIR|CONFIG",
        help="a run or a checkpoint, ours or TensorFlow's, a run's config, or an export",
    )
    parser.add_argument("--verify", action="store_true", help="check every byte against its checksum")
    parser.add_argument("--json", action="store_true", help="print the run as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    model_dir = common.model_dir_of(arguments.model_dir)
    account = describe(model_dir, verify=arguments.verify)
    account |= {"evaluations": {}, "spikes": [], "restarts": [], "previous": earlier_runs(Run(model_dir))}
    if account["seed"] is not None:
        account["evaluations"] = curves.scores(Run(model_dir))
        account["spikes"] = _spikes(Run(model_dir))
        account["restarts"] = resumes.verdicts(Run(model_dir))
    elif export := _export(model_dir):
        account["export"] = export
    if arguments.json:
        print(common.to_json(account))
    else:
        _print(account, verified=arguments.verify)
    return common.FAILED if any(entry["problem"] for entry in account["checkpoints"]) else common.OK


def _export(path: Path) -> dict[str, Any] | None:
    """Returns None for anything but a sound export. Damage is reported with the checkpoints."""
    try:
        exports.read(path)
    except (EstimatorError, OSError):
        return None
    from estimator.serving.export import describe  # It brings the canned models, which a run does not need.

    return describe(path)


def _print_export(export: dict[str, Any]) -> None:
    if export["columns"]:
        print("\nColumns" + (f" (from {export['rows']:,} training rows)" if export["rows"] else ""))
    rows = []
    for name, each in export["columns"].items():
        values = "{low:.6g} to {high:.6g}, median {median:.6g}".format(**each) if "low" in each else ""
        if "categories" in each:
            values = f"{each['categories']:,} values, such as {listed(each['commonest'][:3])}"
        rows.append(
            (name, each.get("type", ""), values, f"{each['missing']:.1%} missing" if each.get("missing") else "")
        )
    print_table(rows, indent="  ")
    if classes := export["classes"]:
        print("\nClasses")
        above = 0.5 if export["threshold"] is None else export["threshold"]
        note = f"positive, predicted above the threshold {above:.4g}"
        print_table([(name, note if name == export["positive_class"] else "") for name in classes], indent="  ")


def _print_earlier(runs: list[dict[str, Any]]) -> None:
    print(f"\nEarlier runs ({common.size_text(sum(run['bytes'] for run in runs))} on disk)")
    rows = []
    for run in runs:
        scores = common.score_rows(run["evaluations"])
        loss = next((f"{name} {text}" for name, text in scores.items() if name.endswith("/loss")), "")
        what = "a sweep" if run["is_sweep"] else f"step {run['step']}"
        first, *others = run["changes"] or [""]
        rows.append(
            (common.shown(run["model_dir"]), what, loss, common.size_text(run["bytes"]), first and f"Then: {first}")
        )
        rows += [("", "", "", "", f"      {change}") for change in others]
    print_table(rows, indent="  ")


def _spikes(run: Run) -> list[dict[str, Any]]:
    found = curves.spikes(curves.all_losses(run))
    return [spike | {"replay": command(run, spike["step"])} for spike in found]


def _print(account: dict[str, Any], *, verified: bool) -> None:
    ended = account["ended"]
    rows = [("Run", common.shown(account["model_dir"]))]
    if "export" in account:
        rows = [("Export", rows[0][1]), ("Model", account["export"]["model"])]
    if account["seed"] is not None:
        rows.append(("Seed", str(account["seed"])))
        rows.append(("Ended", f"at step {ended['step']} ({ended['reason']})" if ended else "not yet, or it was killed"))
        rows += [("Resumed", str(each)) for each in resumes.of(Run(account["model_dir"]))]
    if account["set_aside"]:
        rows.append(("Set aside", ", ".join(account["set_aside"])))
    print_table(rows)
    if "export" in account:
        _print_export(account["export"])

    sound = [entry for entry in account["checkpoints"] if not entry["problem"]]
    given_alone = os.path.basename(account["model_dir"]) in (entry["name"] for entry in sound)
    rows_of_checkpoints: list[tuple[str, ...]] = []
    for entry in account["checkpoints"]:
        notes = [name for name, step in account["pins"].items() if step == entry["step"]]
        notes += ["latest"] if entry in sound[-1:] and not given_alone else []
        notes += [f"DAMAGED: {entry['problem']}"] if entry["problem"] else ["verified"] if verified else []
        at = "" if entry["step"] is None else f"step {entry['step']}"
        rows_of_checkpoints.append((entry["name"], at, common.size_text(entry["bytes"]), ", ".join(notes)))
    print("\nCheckpoints")
    print_table(rows_of_checkpoints or [("none",)], indent="  ")

    for name, points in account["evaluations"].items():
        print(f"\nMetrics ({printable(name)})")
        columns = {f"{kind}, step {at['step']}": dict(common.metric_rows(at["metrics"])) for kind, at in points.items()}
        metrics = dict.fromkeys(metric for column in columns.values() for metric in column)
        table = [[metric, *(column.get(metric, "-") for column in columns.values())] for metric in metrics]
        print_table([["", *columns], *table], indent="  ")

    if account["previous"]:
        _print_earlier(account["previous"])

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
