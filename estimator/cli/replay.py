"""Take one step of a run again, and show its examples by loss, its gradient norms and its first NaN."""

import argparse
import os
import shlex

from estimator.cli import common
from estimator.distribute import launcher
from estimator.errors import check_count
from estimator.redaction import redact_override
from estimator.run import Run
from estimator.training.replay.replayer import recorded_setup
from monitors.terminal import printable

_IN_JSON = ["step", "faithful", "loss", "examples", "gradient_norms", "first_non_finite"]
_IN_JSON += ["rebuilt_from", "first_difference", "changes", "notes"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_arguments(parser)
    parser.add_argument("--step", type=int, required=True, metavar="N", help="the step to take again")
    parser.add_argument("--json", action="store_true", help="print the findings as one JSON object")
    parser.add_argument("--save-as", metavar="NEW_DIR", help="also make a model_dir that stands just before the step")


def run(arguments: argparse.Namespace) -> int:
    from estimator.config.replay import replay  # See `common.load_config`.

    step = check_count("--step", arguments.step)
    path = arguments.config
    overrides = arguments.overrides
    launcher.end_with_launcher()
    if os.path.isdir(path) and (kept := Run(path).config_file).is_file():  # A model_dir stands for its own config.
        path = os.path.join(path, kept.name)
    source = Run(common.load_config(path, overrides).model_dir)
    cluster = common.cluster()
    if not cluster.jobs and (then := recorded_setup(source, step)).workers > 1 and not then.virtual_workers:
        options = [f"--step={step}", "--json"] if arguments.json else [f"--step={step}"]
        options += [f"--save-as={arguments.save_as}"] if arguments.save_as else []
        return common.run_workers(["replay", *options, "--", path, *overrides], then.workers)

    target = Run(arguments.save_as) if arguments.save_as else None
    result = replay(path, overrides, step, target)
    if not cluster.is_chief:
        return common.OK
    if arguments.json:
        print(common.to_json({name: getattr(result, name) for name in _IN_JSON}))
        return common.OK
    print(result.report())
    if target and target.saved_step() >= step:
        print(f"\n{common.shown(target.path)} was made before, and has been trained on to step {target.saved_step()}.")
    elif target:
        then = recorded_setup(source, step)
        skips = ",".join(map(str, sorted({*then.skip_steps, step})))
        kept_overrides = [each for each in overrides if each.partition("=")[0] not in ("model_dir", "train.skip_steps")]
        words = [
            path,
            *map(redact_override, kept_overrides),
            f"model_dir={common.shown(target.path)}",
            f"train.skip_steps=[{skips}]",
        ]
        if then.workers > 1:
            words.append(f"--workers={then.workers}")
        print(f"\n{common.shown(target.path)} stands just before step {step}. To go on without that step:")
        print(printable(f"  estimator train {shlex.join(words)}"))
    return common.OK
