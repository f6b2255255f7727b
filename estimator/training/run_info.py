"""What a checkpoint says about its run, beside the weights."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.record import RunRecord

_SET_UP = (  # The fields that stay the same throughout a `fit`.
    *("seed", "input", "input_checksum", "workers", "virtual_workers", "sets_epoch", "skip_steps", "guards"),
    *("settings", "setup", "code", "versions", "threads", "history"),
)


@dataclasses.dataclass
class RunInfo:
    """The section "run" of a checkpoint's manifest."""

    seed: int
    input: str | None = None  # The input's identity, if it has one.
    input_checksum: str | None = None  # Of all its content, or of as much as can be known cheaply.
    validation: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # See held_out.py.
    features: dict[str, Sequence[int]] = dataclasses.field(default_factory=dict)  # Their shapes for one example.
    feature_types: dict[str, str] = dataclasses.field(default_factory=dict)  # See dummy_batch.py.
    workers: int = 1  # Processes.
    virtual_workers: int | None = None
    passes: int = 0  # How often a used-up input was started again. Each pass shuffles differently.
    settings: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # By owner.
    stopped_by: dict[str, str] = dataclasses.field(default_factory=dict)  # The reason, by the monitor's key.
    seconds: float = 0.0  # Spent training, over all restarts.
    milestone_seconds: float = 0.0  # When the last milestone was due.
    # `settings` keeps the first release's spelling, which that release compares. Its checkpoints lack the rest.
    setup: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # All settings, by owner.
    code: dict[str, str] = dataclasses.field(default_factory=dict)  # Fingerprints, by function or constant.
    versions: dict[str, str] = dataclasses.field(default_factory=dict)  # By library.
    threads: int | None = None
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Changes, each {step, kind, text}.
    epoch: int = 0  # That of the last step.
    first_epoch: int = 0  # The number of the input's first pass. It grows when a used-up input is started again.
    earlier_epochs: int = 0  # Added to the numbers of the input's passes, once it has replaced another input.
    epoch_hooks: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # {epoch, begun}, by monitor.
    sets_epoch: bool = False  # Whether samplers are told the epoch. In runs of the first release they are not.
    skip_steps: list[int] = dataclasses.field(default_factory=list)  # Those that were skipped, or are still to be.
    guards: bool = False  # Whether a NanLoss has ever had updates withheld if they were not finite.

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "RunInfo":
        return cls.from_sections(checkpoint.manifest.sections)

    @classmethod
    def from_sections(cls, sections: dict[str, Any]) -> "RunInfo":
        return cls(**format.known_fields(cls, sections["run"]))

    def sections(self) -> dict[str, Any]:
        return {"run": dataclasses.asdict(self)}

    def to_record(self) -> dict[str, Any]:
        """Returns fields for run.json, so that a run that dies before its next checkpoint can still be explained."""
        return {"run": json.loads(json.dumps({name: getattr(self, name) for name in _SET_UP}))}

    @classmethod
    def recorded(cls, model_dir: Path, step: float = math.inf) -> "RunInfo | None":
        """Returns the first account of the run that covers `step`, or else the last. None if there is no run."""
        record = RunRecord(model_dir).read()
        manifests = [each for _, each in directory.manifests(model_dir)]
        covering = [each for each in manifests if each.step >= step]
        if "run" in record and not covering:
            return cls.from_sections(record)
        if manifests:
            return cls.from_sections((covering or manifests[:1])[-1].sections)
        return cls(record["seed"]) if "seed" in record else None

    @property
    def input_seed(self) -> int:
        return self.seed + (self.passes << 32)


def rank_part(rank: int) -> str:
    """Names the part of a checkpoint that holds a worker's input position and monitor state."""
    return f"rank-{rank}"
