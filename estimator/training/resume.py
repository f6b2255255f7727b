"""What a rerun continues, resets or skips. docs/checkpoints.md gives these rules as a table."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from estimator.data import Cursor
from estimator.data.batches import fingerprint
from estimator.data.cursor import peek_or_none
from estimator.distribute import Distribution
from estimator.model.feed import Feed
from estimator.model.step import Step, cursor_of
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.outcome import Ending, Outcome
from estimator.training import old_settings
from estimator.training.run_info import RunInfo, rank_part
from monitors import BaseMonitor


class ResumePoint:
    """Where a `fit` starts: at a checkpoint, or at step 0.

    Args:
        previous: How the last `fit` of this very Estimator object ended. With one, the caller is a program that calls
            `fit` in a loop; without, it is a new process that repeats a command.

    Attributes:
        info: What the next checkpoint will say about the run.
        saved: This worker's input position and monitor state. After a change in the number of workers, the chief's.
    """

    def __init__(
        self, checkpoint: Checkpoint | None, seed: int, distribution: Distribution, previous: Outcome | None
    ) -> None:
        self.checkpoint = checkpoint
        self._distribution = distribution
        self.previous = previous
        self.step = 0
        self.info = RunInfo(seed, sets_epoch=True)
        self.saved: dict[str, Any] = {"input": None, "monitors": {}}
        if checkpoint:
            self.step = checkpoint.manifest.step
            self.info = dataclasses.replace(RunInfo.of(checkpoint), seed=seed)
            rank = distribution.rank if self.info.workers == distribution.num_replicas else 0
            self.saved = checkpoint.parts[rank_part(rank)].state()
        # Replaying an iterable that we saw run out would only confirm that, and might use up a one-shot one.
        ran_out = previous is not None and (previous.step, previous.ending) == (self.step, Ending.END_OF_INPUT)
        self._starts_again = ran_out and self.info.input is None
        if self._starts_again and self.saved["input"]:
            self._count_epochs_on(self.saved["input"])

    @property
    def first_epoch(self) -> int:
        """The number by which the input's first pass is shuffled. The first release began each restart at 0."""
        return self.info.first_epoch if self.info.sets_epoch else 0

    def stop_still_in_force(self, monitors: Mapping[str, BaseMonitor]) -> Outcome | None:
        """Returns the early stop that ended the last run, if today's monitors would have made it too."""

        def would_stop(key: str) -> bool:
            if (verdict := monitors[key].would_stop(self.step)) is not None:
                return verdict
            return not old_settings.changes(self.info.settings.get(key, {}), old_settings.settings_of(monitors[key]))

        stoppers = (key for key in self.info.stopped_by if key in monitors and would_stop(key))
        key = self._distribution.broadcast(next(stoppers, None))
        return Outcome.stopped(self.step, 0, {key: self.info.stopped_by[key]}, monitors) if key else None

    def is_same_input(self, cursor: Cursor, *, adds_steps: bool) -> bool:
        """Tells whether the saved position belongs to this input."""
        if self.checkpoint is None or cursor.identity != self.info.input:
            return False
        if cursor.identity and self.has_other_content(cursor):
            return False
        if cursor.identity is None and adds_steps and self.previous:
            # `partial_fit` usually gets new data, and seeking to the old position would skip its start.
            if self._starts_again and cursor.checksum and cursor.checksum == self.info.input_checksum:
                return True  # Its first batch may differ, as this is another epoch.
            position = self.saved["input"]
            first = peek_or_none(cursor) if position and position["epoch"] == 0 else None
            return not self._distribution.any(first is not None and position["first_batch"] != fingerprint(first))
        return True

    def has_other_content(self, cursor: Cursor) -> bool:
        """The first release recorded no checksum, and some inputs have none."""
        return None not in (cursor.checksum, self.info.input_checksum) and cursor.checksum != self.info.input_checksum

    def continue_input(self, step: Step, feed: Feed) -> bool:
        """Moves the input to its saved position, and returns False if nothing is left of it.

        A used-up input starts again instead, if this object has been fitted before.
        """
        if (cursor := cursor_of(step)) is None or self.saved["input"] is None:
            return True
        if not self._starts_again:
            cursor.load_state_dict(self.saved["input"])
            if self._distribution.any(peek_or_none(cursor) is not None, "find its place in the input"):
                return True
            if not self.previous:
                return False
            self.start_input_again(step, feed, self.saved["input"])
        return True

    def start_input_again(self, step: Step, feed: Feed, position: Mapping[str, Any]) -> None:
        """Starts another pass, shuffled differently, over an input that is used up at `position`."""
        self.info.passes += 1
        self._count_epochs_on(position)
        feed.seed = self.info.input_seed
        feed.first_epoch = self.first_epoch
        step.initialize()

    def _count_epochs_on(self, position: Mapping[str, Any]) -> None:
        """Numbers the passes over an input that starts again after those that it has had."""
        passes = position["epoch"] + bool(position.get("index") or position.get("offset"))
        self.info.first_epoch += max(self._distribution.gather(passes, "start"))
