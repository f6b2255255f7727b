"""How far a run has come, beside its step. It is the section "progress" of a checkpoint's manifest."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from estimator.run.checkpoints.format import Checkpoint, known_fields


@dataclasses.dataclass
class Progress:
    """Only training changes it.

    Attributes:
        feature_shapes: The shape of each feature for one example, in the run's first batch.
        feature_types: NumPy's name for the type of each that holds integers, booleans or text.
        epoch: That of the last step.
        passes: How often a used-up input was started again. Each pass is shuffled differently.
        call: How many calls of `fit` its program had completed before the last one that trained. See `Calls`.
        done_calls: Those completed calls, as `Calls.done` has them.
        first_epoch: The number of the input's first pass. It grows when a used-up input is started again.
        earlier_epochs: Added to the numbers of the input's passes, once it has replaced another input.
        epoch_hooks: For each monitor that acts on epochs, the `epoch` that it is in, and whether that has `begun`.
        validation: What is known of each validator's data, by its name.
        unwatched_pins: Those of validators that have not scored the latest training, as one that was removed.
        stopped_by: Why each monitor stopped the run at this step, by its state key.
        phases: The earlier setups that the run has gone on from, each as `Setup.as_phase` gives it.
        input_columns: The names of the features in the run's first batch, as the input gave them.
        seconds: The time spent training, over all restarts.
        milestone_seconds: When the last checkpoint that is kept for good was due.
    """

    feature_shapes: dict[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    feature_types: dict[str, str] = dataclasses.field(default_factory=dict)
    epoch: int = 0
    passes: int = 0
    call: int = 0
    done_calls: dict[str, int] = dataclasses.field(default_factory=dict)
    first_epoch: int = 0
    earlier_epochs: int = 0
    epoch_hooks: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    validation: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    unwatched_pins: list[str] = dataclasses.field(default_factory=list)
    stopped_by: dict[str, str] = dataclasses.field(default_factory=dict)
    phases: list[str] = dataclasses.field(default_factory=list)
    input_columns: list[str] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    milestone_seconds: float = 0.0

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Progress":
        return cls(**known_fields(cls, checkpoint.manifest.sections.get("progress", {})))

    def epoch_number(self, cursor_epoch: int) -> int:
        """Returns the run's number for an epoch as the input's cursor counts it."""
        return self.earlier_epochs + self.first_epoch + cursor_epoch

    def trained_shapes(self) -> frozenset[tuple[str, tuple[int, ...]]]:
        return frozenset((name, tuple(shape)) for name, shape in self.feature_shapes.items())

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
