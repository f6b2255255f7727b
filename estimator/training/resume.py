"""What a rerun continues, resets or skips. docs/checkpoints.md gives these rules as a table."""

import dataclasses
import logging
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from estimator.checkpoints import directory, format, retention
from estimator.checkpoints.format import Checkpoint
from estimator.core.model_graph import ModelGraph
from estimator.data import Cursor
from estimator.data.batches import fingerprint
from estimator.distribute import Distribution
from estimator.errors import ConfigError, EndOfInput
from estimator.training import settings
from monitors.announcing import announce

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class History:
    """What a checkpoint's manifest says of the run so far, in its section "run"."""

    seed: int
    input: str | None = None  # The input's identity, if it has one.
    features: dict[str, Sequence[int]] = dataclasses.field(default_factory=dict)  # Their shapes for one example.
    workers: int = 1
    passes: int = 0  # How often a used-up input was started again. Each pass shuffles differently.
    settings: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # By owner.
    stopped_by: dict[str, str] = dataclasses.field(default_factory=dict)  # The reason, by the monitor's key.
    seconds: float = 0.0  # Spent training, over all restarts.
    milestone_seconds: float = 0.0  # When the last milestone was due.

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "History":
        return cls(**format.known_fields(cls, checkpoint.manifest.sections["run"]))

    @property
    def input_seed(self) -> int:
        return self.seed + (self.passes << 32)


def find_checkpoint(model_dir: Path, unsaved: Checkpoint | None) -> Checkpoint | None:
    """Returns the checkpoint to continue from, and sets aside the damaged ones after it."""
    checkpoint, damaged = directory.read_newest(model_dir)
    for folder in damaged:
        retention.set_aside(folder)
    return newer(checkpoint, unsaved)


def rank_part(rank: int) -> str:
    return f"rank-{rank}"


def own_state(checkpoint: Checkpoint | None, distribution: Distribution) -> dict[str, Any]:
    """Returns this worker's place in the input and its monitors' state. In a cluster of a new size, the chief's."""
    if checkpoint is None:
        return {"input": None, "monitors": {}}
    same_size = History.of(checkpoint).workers == distribution.num_replicas
    return checkpoint.parts[rank_part(distribution.rank if same_size else 0)].state()


def newer(saved: Checkpoint | None, unsaved: Checkpoint | None) -> Checkpoint | None:
    return unsaved if unsaved and (not saved or unsaved.manifest.step > saved.manifest.step) else saved


def choose_seed(*candidates: int | None) -> int:
    """Returns the first seed that is given, or draws one."""
    return next((seed for seed in candidates if seed is not None), secrets.randbits(31))


def restore_variables(graph: ModelGraph, checkpoint: Checkpoint) -> None:
    """Loads a checkpoint into a built graph, unless the model no longer fits it."""
    saved, built = checkpoint.parts[format.VARIABLES].arrays, graph.arrays()
    problems = [f"{name!r} is no longer built" for name in saved if name not in built]
    for name, array in built.items():
        if name not in saved:
            problems.append(f"{name!r} is not in the checkpoint")
        elif saved[name].shape != np.shape(array):
            problems.append(f"{name!r} was saved with shape {saved[name].shape}, but is built as {np.shape(array)}")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ConfigError(
            f"The model, as built for this input, does not fit {checkpoint.path or 'its last weights'}: "
            f"{'; '.join(problems[:3])}{more}. If the input is right, train the changed model in a new model_dir."
        )
    graph.assign(saved)
    assert graph.global_step is not None
    graph.global_step[()] = checkpoint.manifest.step


def note_settings(history: History, today: dict[str, dict[str, str]]) -> None:
    """Says which settings differ from the checkpoint's. Today's are the ones in force."""
    for owner, values in today.items():
        if changed := settings.changes(history.settings.get(owner, {}), values):
            announce(_log, f"Changed in {owner} since the checkpoint, and now in force: {', '.join(changed)}.")
    history.settings = today


def starts_alike(cursor: Cursor, position: Mapping[str, Any] | None) -> bool:
    """Tells a foreign iterable from the one before it by its first batch.

    Only `partial_fit` and its like ask: they are usually given new data, of which a replay would skip the start.
    """
    try:
        return not position or position["epoch"] > 0 or position["first_batch"] == fingerprint(cursor.peek())
    except EndOfInput:
        return True


def has_input(cursor: Cursor) -> bool:
    try:
        cursor.peek()
    except EndOfInput:
        return False
    return True
