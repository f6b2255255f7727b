"""Looking inside checkpoints, ours or others', without a model."""

from pathlib import Path
from typing import Any

import numpy as np

from estimator import storage
from estimator.errors import NotFittedError
from estimator.run import curves
from estimator.run.checkpoints import directory, format, frozen
from estimator.run.folder import Record, Run
from estimator.run.readers import open_reader, own_folder, tensorflow, variables_of
from estimator.run.setup.changes import Effect
from estimator.storage import PathArg, size_of


def latest_checkpoint(model_dir: PathArg) -> Path | None:
    """Returns the complete checkpoint with the highest step, or None if there is none.

    A save that is under way or was cut short is never returned, so this is safe to call during training. For a folder
    of TensorFlow's it returns the latest prefix, as None would turn a warm start into a cold one.
    """
    return directory.latest_checkpoint(model_dir) or tensorflow.latest_in(storage.resolve(model_dir))


def list_variables(path: PathArg) -> list[tuple[str, tuple[int, ...]]]:
    """Returns sorted (name, shape) pairs.

    `path` is a checkpoint or an export, or a folder of them, ours or TensorFlow's; or a .safetensors file.
    """
    return sorted((name, tensor.shape) for name, tensor in open_reader(path).tensors.items())


def load_variable(path: PathArg, name: str) -> np.ndarray:
    """Returns one of the variables that `list_variables` names."""
    source = open_reader(path)
    return np.require(source.read(source.require(name)), requirements="W")


def describe(model_dir: PathArg, verify: bool = False) -> dict[str, Any]:
    """Returns a JSON-ready account of a run, or of one checkpoint. With `verify`, every byte is checked."""
    root = storage.resolve(model_dir)
    record = Record() if storage.is_file(root) else Run(root).record()
    if record == Record() and not (own_folder(root) or Run(root).previous_runs()):
        return _describe_foreign(root, verify)
    entries = []
    newest = None
    for folder in filter(directory.is_committed, directory.folders(root) or [own_folder(root) or root]):
        entry: dict[str, Any] = {"name": folder.name, "step": format.step_of(folder.name), "problem": None}
        try:
            newest = format.read(folder, verify=verify)
            entry["step"] = newest.manifest.step
        except format.Damaged as problem:
            entry["problem"] = str(problem)
        entry["bytes"] = size_of(folder)
        if directory.is_committed(folder):  # A live run may have rotated it away meanwhile.
            entries.append(entry)
    return {
        "model_dir": str(root),
        "seed": record.seed,
        "ended": record.ended and {"step": record.ended["step"], "reason": record.ended["reason"]},
        "pins": Run(root).pinned_steps(newest.manifest) if newest else {},
        "checkpoints": entries,
        "set_aside": [name for name in storage.names_in(root) if name.startswith(directory.SET_ASIDE_PREFIX)],
        "variables": [
            {"name": name, "shape": list(each.shape), "dtype": str(each.dtype)}
            for name, each in sorted((variables_of(newest) | frozen.omitted(newest.manifest)).items() if newest else [])
        ],
    }


def summary(run: Run) -> dict[str, Any]:
    """Returns how a run ended and what it scored, as JSON data. Its `bytes` leave out its earlier runs."""
    outcome = run.outcome()
    return {
        "model_dir": str(run.path),
        "step": run.saved_step(),
        "ended": outcome and outcome.reason,
        "evaluations": curves.scores(run),
        "bytes": size_of(run.path) - sum(size_of(each.path) for each in run.previous_runs()),
    }


def earlier_runs(run: Run) -> list[dict[str, Any]]:
    """Returns a `summary` of what each restart has moved away, oldest first, with the `changes` that followed."""
    found = []
    setup = run.setup()
    for earlier in reversed(run.previous_runs()):
        own = earlier.setup()
        changes = (
            [str(change) for change in own.diff(setup) if change.effect is Effect.WEIGHTS] if own and setup else []
        )
        found.append(summary(earlier) | {"is_sweep": earlier.child("sweep").path.exists(), "changes": changes})
        setup = own or setup
    return found[::-1]


def _describe_foreign(root: Path, verify: bool) -> dict[str, Any]:
    try:
        source = open_reader(root)
    except NotFittedError:
        raise NotFittedError(f"There is no run and no checkpoint at {root}.") from None
    entry: dict[str, Any] = {"name": source.path.name, "step": None, "problem": None, "bytes": 0}
    try:
        if isinstance(source, tensorflow.TensorFlowCheckpoint):
            entry["bytes"] = source.size()
            if verify:
                source.verify()
        else:
            entry["bytes"] = source.path.stat().st_size
        if (step := source.find("global_step")) and source.tensors[step] in (((), "int64"), ((), "int32")):
            entry["step"] = int(source.read(step))
    except format.Damaged as problem:
        entry["problem"] = str(problem)
    variables = [
        {"name": name, "shape": list(shape), "dtype": dtype} for name, (shape, dtype) in sorted(source.tensors.items())
    ]
    run: dict[str, Any] = {"model_dir": str(root), "seed": None, "ended": None, "pins": {}, "set_aside": []}
    return run | {"checkpoints": [entry], "variables": variables}
