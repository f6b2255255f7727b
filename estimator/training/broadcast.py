"""What the chief sends the other workers when a run starts, so that they need neither its disk nor its data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from estimator.checkpoints import format, mapped
from estimator.checkpoints.format import Checkpoint, Manifest, Part
from estimator.distribute import Distribution


def hand_over(
    checkpoint: Checkpoint | None, distribution: Distribution, holds: Callable[[str], bool]
) -> Checkpoint | None:
    """Sends the chief's checkpoint to the other workers, so that they need not see its disk.

    Of the variables that no worker `holds`, and of their optimizer slots, they get only the shapes.
    """
    if distribution.num_replicas == 1:
        return checkpoint
    message = (dataclasses.asdict(checkpoint.manifest), _outlined(checkpoint, holds)) if checkpoint else None
    message = distribution.broadcast(message, "load the checkpoint")
    if distribution.is_chief or message is None:
        return checkpoint
    parts = {
        name: Part(arrays | {key: np.broadcast_to(0, shape) for key, shape in shapes.items()}, skeleton)
        for name, (arrays, shapes, skeleton) in message[1].items()
    }
    return Checkpoint(Manifest(**message[0]), parts)


def with_all_variables(checkpoint: Checkpoint, distribution: Distribution, holds: Callable[[str], bool]) -> Checkpoint:
    """Sends what `hand_over` left out of the variables. It comes in blocks, and is kept in files."""
    arrays = dict(checkpoint.parts[format.VARIABLES].arrays)
    for name in sorted(name for name in arrays if not holds(name)):
        blocks = mapped.blocks(arrays[name]) if distribution.is_chief else iter(())
        spool = mapped.Spool(arrays[name].shape, distribution.broadcast(arrays[name].dtype.name))
        while (block := distribution.broadcast(next(blocks, None), "send a table")) is not None:
            spool.append(block)
        arrays[name] = spool.array()
    return dataclasses.replace(checkpoint, parts={**checkpoint.parts, format.VARIABLES: Part(arrays)})


def _outlined(checkpoint: Checkpoint, holds: Callable[[str], bool]) -> dict[str, Any]:
    """Returns for each part the arrays to send, the shapes of the others, and the skeleton."""
    absent = [name for name in checkpoint.parts[format.VARIABLES].arrays if not holds(name)]
    slots, outlines = tuple(f"slots/{name}/" for name in absent), {}
    for name, part in checkpoint.parts.items():
        shapes = {key: array.shape for key, array in part.arrays.items() if key in absent or key.startswith(slots)}
        outlines[name] = {key: array for key, array in part.arrays.items() if key not in shapes}, shapes, part.skeleton
    return outlines


def follow_chief(distribution: Distribution, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
    """Gives all workers what the chief made on a fresh start, since their data or generators may differ."""
    if distribution.num_replicas > 1:
        value = distribution.broadcast(read() if distribution.is_chief else None, "build the model")
        if value and not distribution.is_chief:
            write(value)
