"""What two runs of one command must have in common, read from their model_dirs."""

import hashlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from estimator import storage
from estimator.loggers.tensorboard import read_curves
from estimator.run import Run
from estimator.run.checkpoints import directory
from estimator.run.checkpoints.format import Checkpoint


def runs_in(model_dir: Path) -> list[Path]:
    """Returns `model_dir`, and then the model_dirs inside it, such as the folds of an Ensemble."""
    return list(dict.fromkeys([model_dir, *(path.parent for path in storage.matching(model_dir / "**" / "run.json"))]))


def result_of(model_dir: Path, timed_tags: Collection[str]) -> dict[str, Any]:
    """Returns what to compare of a finished run, keyed by phrases that complete "... differs in"."""
    facts = _saved_by(model_dir)
    for run in filter(directory.latest_checkpoint, runs_in(model_dir)[1:]):
        inner = str(run).removeprefix(f"{model_dir}/")
        facts |= {f"{name} of {inner}": fact for name, fact in _saved_by(run).items()}
    for folder in {path.parent for path in storage.matching(model_dir / "**" / "events.out.tfevents.*")}:
        for tag, points in read_curves(folder).items():
            name = f"the curve {f'{folder}/{tag}'.removeprefix(f'{model_dir}/')}"
            if points[-1][1].metadata.plugin_data.plugin_name == "text":
                facts[name] = None  # Each restart logs its texts, such as the config, again.
            else:
                facts[name] = [(step, None if tag in timed_tags else p.SerializeToString()) for step, p in points]
    return facts


def differences(expected: dict[str, Any], found: dict[str, Any]) -> list[str]:
    return sorted(name for name in expected | found if expected.get(name, ...) != found.get(name, ...))


def _saved_by(model_dir: Path) -> dict[str, Any]:
    latest = directory.read_path(model_dir)
    pins = Run(model_dir).pinned_steps(latest.manifest)
    facts = {
        "the last step": latest.manifest.step,
        "the ending": Run(model_dir).record().ended,
        "the best step": pins,
        **dict(_contents("latest", latest)),
    }
    for pin in pins:
        facts.update(_contents(pin, cast(Checkpoint, Run(model_dir).read(pin))))
    return facts


def _contents(label: str, checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    for name, part in checkpoint.parts.items():
        if name.startswith("rank-"):  # A monitor's state may hold times. What it decided shows in the other facts.
            continue
        yield f"{name} in the {label} checkpoint", repr(part.skeleton)
        for key, array in part.arrays.items():
            digest = hashlib.sha256(np.asarray(array).tobytes()).digest()
            yield f"{name}/{key} in the {label} checkpoint", (array.dtype.name, array.shape, digest)
