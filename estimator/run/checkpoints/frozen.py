"""Checkpoints without their frozen weights. The manifest's section "frozen" has a fingerprint in place of each."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from estimator.errors import ConfigError, listed
from estimator.run.checkpoints import large_arrays
from estimator.run.checkpoints.format import VARIABLES, Checkpoint, CheckpointFile, Manifest

SECTION = "frozen"


class Fingerprint(NamedTuple):
    """Tells whether an array is the one that a checkpoint left out."""

    shape: tuple[int, ...]
    dtype: str
    crc32c: int

    @classmethod
    def of(cls, array: np.ndarray) -> "Fingerprint":
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return cls(array.shape, array.dtype.name, large_arrays.checksum(content.data))


def omitted(manifest: Manifest) -> dict[str, Fingerprint]:
    """Returns the variables that a checkpoint leaves out, by name."""
    entries = manifest.sections.get(SECTION, {}).items()
    return {name: Fingerprint(tuple(entry["shape"]), entry["dtype"], entry["crc32c"]) for name, entry in entries}


def recover(checkpoint: Checkpoint, sources: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Returns the variables that a checkpoint leaves out, each from the first source that has its very value."""
    wanted = omitted(checkpoint.manifest)
    found = {}
    misfits = {}
    for source in sources:
        for name in wanted.keys() & source.keys():
            misfits[name] = Fingerprint.of(source[name])
            if misfits[name] == wanted[name]:
                found[name] = source[name]
                del wanted[name]
        if not wanted:
            return found
    name, was = next(iter(wanted.items()))
    if (now := misfits.get(name)) is None:
        detail = f" ({name!r} is no longer built)"
    else:
        detail = (
            "" if now[:2] == was[:2] else f" ({name!r} was {was.dtype} {was.shape}, and is {now.dtype} {now.shape})"
        )
    raise ConfigError(
        f"{checkpoint.path} was saved with save_frozen=False, so its frozen weights must come from build and any warm "
        f"start again, but those now give other values for {listed(wanted)}{detail}. Go back to the pretrained "
        "weights, warm_start_from and seed that the run began with, or train the changed model in a new model_dir."
    )


def completed(checkpoint: Checkpoint, values: Mapping[str, np.ndarray]) -> Checkpoint:
    """Returns a whole checkpoint. `values` has the variables that were left out, and perhaps others."""
    old = checkpoint.manifest
    arrays = checkpoint.parts[VARIABLES].arrays | {name: values[name] for name in omitted(old) if name in values}
    sections = {name: section for name, section in old.sections.items() if name != SECTION}
    manifest = dataclasses.replace(old, sections=sections)
    return Checkpoint(manifest, {**checkpoint.parts, VARIABLES: CheckpointFile(arrays)}, checkpoint.path)
