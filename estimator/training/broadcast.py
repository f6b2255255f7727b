"""What the chief sends the other workers when a run starts, so that they need neither its disk nor its data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from estimator.distribute import Distribution
from estimator.model.model_graph import ModelGraph
from estimator.run import Run
from estimator.run.checkpoints import format, large_arrays
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile, Manifest
from estimator.run.checkpoints.shard_writer import ShardWriter
from estimator.run.checkpoints.slices import Slice
from estimator.run.checkpoints.writer import Writer
from estimator.run_config import RunConfig


def share_checkpoint(
    checkpoint: Checkpoint | None, distribution: Distribution, graph: ModelGraph, run: Run
) -> Checkpoint | None:
    """Gives every worker the chief's checkpoint. Those of a sharded model open it on shared storage, if it is there."""
    if not graph.is_sharded:
        return _send_checkpoint(checkpoint, distribution, graph.is_replicated)
    step = distribution.broadcast(checkpoint.manifest.step if checkpoint and checkpoint.path else None)
    if step is None:
        return _send_checkpoint(checkpoint, distribution, graph.is_replicated)
    return checkpoint if distribution.is_chief else format.read(run.checkpoint_folder(step))


def shard_writer(run: Run, config: RunConfig) -> Writer:
    """Returns a Writer with which each worker saves its own slices."""
    from estimator.distribute.group import Group  # It brings torch.

    group = Group.of(config.cluster)
    return ShardWriter(run.path, config.keep_checkpoint_max, group.rank, group.background_gather())


def _send_checkpoint(
    checkpoint: Checkpoint | None, distribution: Distribution, is_replicated: Callable[[str], bool]
) -> Checkpoint | None:
    """Sends the chief's checkpoint to the other workers, so that they need not see its disk.

    Of the variables that parameter servers hold, and of their optimizer slots, they get only the shapes.
    """
    message: Any = checkpoint and (vars(checkpoint.manifest), _without_tables(checkpoint, is_replicated))
    message = distribution.broadcast(message, "load the checkpoint")
    if distribution.is_chief or message is None:
        return checkpoint
    parts = {
        name: CheckpointFile(arrays | {key: np.broadcast_to(0, shape) for key, shape in shapes.items()}, skeleton)
        for name, (arrays, shapes, skeleton) in message[1].items()
    }
    return Checkpoint(Manifest(**message[0]), parts)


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
    value = distribution.broadcast(read() if distribution.is_chief else None, "build the model")
    if value and not distribution.is_chief:
        write(value)


def replicated_arrays(graph: ModelGraph) -> dict[str, np.ndarray]:
    arrays = graph.arrays().items()
    return {name: array for name, array in arrays if graph.is_replicated(name) and not isinstance(array, Slice)}


def all_see_checkpoint(run: Run, step: int, distribution: Distribution) -> bool:
    """Tells whether every worker finds a checkpoint of `step` in its model_dir, which need not be the chief's disk."""
    distribution.any(False, "commit the last checkpoint")
    latest = run.latest()
    return not distribution.any(latest is None or format.step_of(latest.name) != step)
