"""Looking inside checkpoints without a model."""

import difflib
from pathlib import Path
from typing import Any

import numpy as np

from estimator import storage
from estimator.checkpoints import directory, format
from estimator.checkpoints.record import RunRecord
from estimator.errors import ConfigError, NotFittedError
from estimator.storage import PathArg


def variables_of(checkpoint: format.Checkpoint) -> dict[str, np.ndarray]:
    """Returns a checkpoint's variables, with the global step, which the manifest holds, among them."""
    return checkpoint.parts[format.VARIABLES].arrays | {"global_step": np.array(checkpoint.manifest.step, np.int64)}


def unknown_variable(name: str, names: list[str], where: object) -> ConfigError:
    nearest = difflib.get_close_matches(name, names, n=10, cutoff=0)
    return ConfigError(f"There is no variable {name!r} in {where}. The nearest names are: {', '.join(nearest)}.")


def list_variables(path: PathArg) -> list[tuple[str, tuple[int, ...]]]:
    """Returns sorted (name, shape) pairs for a checkpoint, or for the latest one in a model_dir."""
    variables = variables_of(directory.read_path(path, (format.VARIABLES,)))
    return sorted((name, array.shape) for name, array in variables.items())


def load_variable(path: PathArg, name: str) -> np.ndarray:
    """Returns one variable of a checkpoint, or of the latest one in a model_dir."""
    variables = variables_of(directory.read_path(path, (format.VARIABLES,)))
    if name not in variables:
        raise unknown_variable(name, list(variables), path)
    return variables[name].copy()


def describe(model_dir: PathArg, verify: bool = False) -> dict[str, Any]:
    """Returns a JSON-ready account of a run, or of one checkpoint. With `verify`, every byte is checked."""
    root = storage.resolve(model_dir)
    record = RunRecord(root).read()
    entries, newest = [], None
    for folder in filter(directory.is_committed, directory.folders(root) or [root]):
        entry: dict[str, Any] = {"name": folder.name, "step": format.step_of(folder.name), "problem": None}
        try:
            newest = format.read(folder, verify=verify)
            entry["step"] = newest.manifest.step
        except format.Damaged as problem:
            entry["problem"] = str(problem)
        entry["bytes"] = _size(folder)
        if directory.is_committed(folder):  # A live run may have rotated it away meanwhile.
            entries.append(entry)
    if not entries and not record:
        raise NotFittedError(f"There is no run and no checkpoint at {root}.")
    return {
        "model_dir": str(root),
        "seed": record.get("seed"),
        "ended": record.get("ended"),
        "pins": newest.manifest.pins if newest else {},
        "checkpoints": entries,
        "set_aside": [name for name in storage.names_in(root) if name.startswith(directory.SET_ASIDE_PREFIX)],
        "variables": [
            {"name": name, "shape": list(array.shape), "dtype": array.dtype.name}
            for name, array in sorted(variables_of(newest).items() if newest else [])
        ],
    }


def _size(folder: Path) -> int:
    try:
        return sum((folder / name).stat().st_size for name in storage.names_in(folder))
    except FileNotFoundError:
        return 0
