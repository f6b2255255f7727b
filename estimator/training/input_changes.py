"""What a rerun does, and says, when its training or validation data is not that of the checkpoint."""

import logging
from collections.abc import Mapping

from estimator.data import Cursor
from estimator.distribute import Distribution
from estimator.errors import DataError
from estimator.model.feed import Feed
from estimator.model.step import Step
from estimator.model.update import update_of
from estimator.training import changes, held_out, monitor_state
from estimator.training.resume import ResumePoint
from monitors import BaseMonitor
from monitors.terminal import printable

_log = logging.getLogger(__name__)


class InputChanges:
    """Call `compare` or `compare_finished`, and then `adopt` if there are steps to take."""

    def __init__(self, resume: ResumePoint, monitors: Mapping[str, BaseMonitor], distribution: Distribution) -> None:
        self._resume = resume
        self._monitors = monitors
        self._distribution = distribution
        self._training: str | None = None  # Describes the training input, if that has changed.
        self._keeps_position = True
        self._validation: dict[str | None, str] = {}  # Likewise for the validators, by name.

    def compare(self, cursor: Cursor, *, adds_steps: bool) -> bool:
        """Returns whether the input continues from its saved position. Monitors forget scores from other data."""
        resume = self._resume
        distribution = self._distribution
        self._keeps_position = distribution.broadcast(resume.is_same_input(cursor, adds_steps=adds_steps))
        if resume.checkpoint and (not self._keeps_position or resume.has_other_content(cursor)):
            self._training = cursor.description
        changed = held_out.find_changed(resume.info, self._monitors.values()) if distribution.is_chief else {}
        self._validation = distribution.broadcast(changed)
        monitor_state.restore(monitor_state.listening_to(self._validation, self._monitors), {})
        return self._keeps_position

    def compare_finished(self, feed: Feed) -> Cursor | None:
        """Returns the input's cursor. A finished run needs no data, so input that is gone only earns a warning."""
        try:
            self.compare(feed.preview(), adds_steps=False)
        except (DataError, OSError) as error:
            if self._distribution.num_replicas > 1:
                raise
            _log.warning("Cannot tell whether the data has changed since this run finished: %s", error)
            return None
        return feed.preview()

    def unaffected_monitors(self) -> dict[str, BaseMonitor]:
        affected = monitor_state.listening_to(self._validation, self._monitors)
        return {key: monitor for key, monitor in self._monitors.items() if key not in affected}

    def adopt(self, cursor: Cursor, train_step: Step) -> None:
        """Says what follows from the changes, and records today's input for the next checkpoint."""
        info = self._resume.info
        step = self._resume.step
        info.input = cursor.identity
        info.input_checksum = cursor.checksum
        if self._training:
            effect = "Training goes on from the same position in it"
            if not self._keeps_position:
                effect = "Weights go on; input and monitors start afresh"
                monitor_state.restore(self._monitors, {})
                info.epoch_hooks = {}
                info.earlier_epochs = info.epoch + 1 - info.first_epoch
            changes.note(info, step, "data", f"The training input changed to {self._training}")
            self._say(
                f"The input differs from that of step {step} (now {self._training}). {effect}. "
                "To train on it from the start, use another model_dir.",
                is_expected=self._resume.previous is not None,
            )
        for name, description in self._validation.items():
            self._say(
                f"{_validation_differs(name, step, description)} Earlier scores cannot be compared with new ones, so "
                "the best checkpoint and early stopping start afresh. To keep them, restore the old data."
            )
        if None in self._validation and (update := update_of(train_step)):
            update.validation_changed()

    def announce_on_finished_run(self) -> None:
        step = self._resume.step
        if self._training:
            self._say(
                f"The input differs from that of step {step} (now {self._training}), and the weights have not seen it. "
                "To train them further on it, raise max_steps; to train on it from the start, use another model_dir."
            )
        for name, description in self._validation.items():
            self._say(
                f"{_validation_differs(name, step, description)} The best checkpoint was chosen on the old data. "
                "To choose on the new, train further or use another model_dir."
            )

    def _say(self, message: str, *, is_expected: bool = False) -> None:
        """A program that calls `fit` in a loop is expected to bring new data."""
        if is_expected:
            _log.info("%s", message)
        elif self._distribution.is_chief:
            _log.warning("%s", printable(message))


def _validation_differs(name: str | None, step: int, description: str) -> str:
    return f"The validation data{f' of {name!r}' if name else ''} differs from that of step {step} (now {description})."
