"""What the chief sends the other workers when a run starts, so that they need neither its disk nor its data."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from estimator.distribute import Distribution
from estimator.model.model_graph import ModelGraph
from estimator.run.checkpoints import directory, format, large_arrays
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile, Manifest
from estimator.run.checkpoints.slices import Slice


def send_checkpoint(
    checkpoint: Checkpoint | None, distribution: Distribution, is_replicated: Callable[[str], bool]
) -> Checkpoint | None:
    """Sends the chief's checkpoint to the other workers, so that they need not see its disk.

    Of the variables that parameter servers hold, and of their optimizer slots, they get only the shapes.
    """
    if distribution.num_replicas == 1:
        return checkpoint
    message = (
        (dataclasses.asdict(checkpoint.manifest), _without_tables(checkpoint, is_replicated)) if checkpoint else None
    )
    message = distribution.broadcast(message, "load the checkpoint")
    if distribution.is_chief or message is None:
        return checkpoint
    parts = {
        name: CheckpointFile(arrays | {key: np.broadcast_to(0, shape) for key, shape in shapes.items()}, skeleton)
        for name, (arrays, shapes, skeleton) in message[1].items()
    }
    return Checkpoint(Manifest(**message[0]), parts)


def share_checkpoint(checkpoint: Checkpoint | None, distribution: Distribution, model_dir: Path) -> Checkpoint | None:
    """Has the other workers open the chief's checkpoint on shared storage, so that none need hold all of it."""
    if not (name := distribution.broadcast(checkpoint and checkpoint.path and checkpoint.path.name)):
        return send_checkpoint(checkpoint, distribution, lambda name: True)  # There is none, or it is in memory.
    return checkpoint if distribution.is_chief else format.read(model_dir / name)


def send_tables(checkpoint: Checkpoint, distribution: Distribution, is_replicated: Callable[[str], bool]) -> Checkpoint:
    """Sends the parameter servers' tables, which `send_checkpoint` leaves out. They are spooled to temporary files."""
    arrays = dict(checkpoint.parts[format.VARIABLES].arrays)
    for name in sorted(name for name in arrays if not is_replicated(name)):
        blocks = large_arrays.blocks(arrays[name]) if distribution.is_chief else iter(())
        spool = large_arrays.Spool(arrays[name].shape, distribution.broadcast(arrays[name].dtype.name))
        while (block := distribution.broadcast(next(blocks, None), "send a table")) is not None:
            spool.append(block)
        arrays[name] = spool.array()
    return dataclasses.replace(checkpoint, parts={**checkpoint.parts, format.VARIABLES: CheckpointFile(arrays)})


def _without_tables(checkpoint: Checkpoint, is_replicated: Callable[[str], bool]) -> dict[str, Any]:
    """Returns for each part the arrays to send, the shapes of the others, and the skeleton."""
    absent = [name for name in checkpoint.parts[format.VARIABLES].arrays if not is_replicated(name)]
    slots = tuple(f"slots/{name}/" for name in absent)
    outlines = {}
    for name, part in checkpoint.parts.items():
        shapes = {key: array.shape for key, array in part.arrays.items() if key in absent or key.startswith(slots)}
        outlines[name] = {key: array for key, array in part.arrays.items() if key not in shapes}, shapes, part.skeleton
    return outlines


def copy_from_chief(distribution: Distribution, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
    """Gives all workers what the chief made on a fresh start, since their data or generators may differ."""
    if distribution.num_replicas > 1:
        value = distribution.broadcast(read() if distribution.is_chief else None, "build the model")
        if value and not distribution.is_chief:
            write(value)


def replicated_arrays(graph: ModelGraph) -> dict[str, np.ndarray]:
    arrays = graph.arrays().items()
    return {name: array for name, array in arrays if graph.is_replicated(name) and not isinstance(array, Slice)}


def all_see_checkpoint(model_dir: Path, step: int, distribution: Distribution) -> bool:
    """Tells whether every worker finds a checkpoint of `step` in its model_dir, which need not be the chief's disk."""
    distribution.any(False, "commit the last checkpoint")
    latest = directory.latest_checkpoint(model_dir)
    return not distribution.any(latest is None or format.step_of(latest.name) != step)
