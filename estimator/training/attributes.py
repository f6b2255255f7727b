"""Follows the attributes of the model, its layers, its Step and its monitors through one `fit` or replay.

The baseline is taken once everything is built, and for a monitor once it has begun, since every process repeats that
much by itself. What reading the input changes is left out, as the input is read again when a run resumes.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from estimator.errors import ConfigError, listed
from estimator.model import loading, restoring
from estimator.model.attributes import history, inference, kinds
from estimator.model.attributes.history import History
from estimator.model.attributes.tracker import AS_MADE, BY_BEGIN, MODEL, Entry, Tracker
from estimator.model.protocol import Model
from estimator.model.restoring import OF_MODEL
from estimator.model.step import Step
from estimator.model.update import GradientStep
from estimator.run import Setup
from estimator.run.setup.changes import Effect

_STEP = "step"
_MOST_BYTES_AS_MADE = 16 * 2**20  # A larger network that is never trained has been loaded, and will be again.

_log = logging.getLogger(__name__)


class TrainedAttributes:
    """Making one takes the model and the monitors back to how they were before any earlier `fit`.

    Args:
        saved: The changes to restore, or None for a new run.
    """

    def __init__(self, model: Model, monitors: Mapping[str, Any], saved: list[Entry] | None) -> None:
        self._model = model
        self._monitors = {key: each for key, each in monitors.items() if not kinds.is_harmless(type(each))}
        self._saved = saved or []
        self._tracker: Tracker | None = None
        self._of_monitors: Tracker | None = None
        self._check_gradients = lambda: None
        self._unread = Tracker({})
        self._of_input: set[tuple[int, Any]] = set()
        self._rewind_monitors()
        too_large = History.of(model).rewind()
        if saved is None:
            History.of(model).put_edits_back()
            if too_large:
                raise ConfigError(
                    f"An earlier run has changed {listed(too_large)}, of which no copy was kept because of its size, "
                    "so this one cannot start afresh. Make a new Estimator."
                )

    def forget(self, monitors: Collection[str]) -> None:
        """Has these monitors start afresh."""
        self._rewind_monitors()
        self._saved = [entry for entry in self._saved if entry.path[0] not in monitors]

    def load(self, *, is_built: bool = False) -> None:
        """Restores what there is, for a run that may have nothing to train."""
        if not self._tracker:
            History.of(self._model).rewind()
            restoring.load(self._model, self._under(OF_MODEL), self._model.graph if is_built else None)
            self.load_monitors()

    # The stages of a run that trains, in their order.

    def before_input(self) -> None:
        self._unread = Tracker({MODEL: self._model, **self._monitors}).watch(lightly=True)

    def rewind(self) -> None:
        """Undoes `load`."""
        History.of(self._model).rewind()
        self._rewind_monitors()

    def after_input(self) -> None:
        self._of_input |= {(id(node.value), key) for node in self._unread.find_changes() for key in node.changed}

    def after_build(self, step: Step, setup: Setup) -> None:
        """Restores all, as the input may depend on it when it seeks."""
        model = self._model
        parts = model.graph.named_parts()
        History.of(model).rewind_layers(parts.values())
        tracker = self._tracker = Tracker({MODEL: model, _STEP: step}, parts, left_out=self._of_input).watch()
        is_own_step = not isinstance(step, GradientStep)
        self._check_gradients = model.graph.watch_gradients(tracker, self._unread, is_own_step=is_own_step)

        # No seed governs a layer that the model's constructor has made.
        earlier = {id(node.value) for node in self._unread.nodes.values()}
        made = [node for node in tracker.nodes.values() if node.is_weight and node.mark and node.path[0] == MODEL]
        made = [node for node in made if id(node.value) in earlier]
        if sum(getattr(node.value, "nbytes", 0) for node in made) <= _MOST_BYTES_AS_MADE:
            tracker.as_made = made
        self._unread = Tracker({})  # It may hold a module that `build` has replaced.
        if any(entry.action == AS_MADE for entry in self._saved) and self._is_edited(setup):
            self._saved = [entry for entry in self._saved if entry.action != AS_MADE]

        self._restore(tracker)
        History.of(model).put_edits_back(for_good=False)
        self.load_monitors()

    def before_begin(self) -> None:
        self._rewind_monitors()

    def after_begin(self) -> None:
        """Restores all once more, as `begin` may have made or reset something."""
        assert self._tracker
        if self._monitors:
            self._tracker.note_begun()
        self._of_monitors = Tracker(self._monitors, outer=self._tracker, left_out=self._of_input).watch()
        failed = self._restore(self._tracker) + self._of_monitors.restore(self._under(self._monitors))
        for owner in (self._model, *self._monitors.values()):
            History.of(owner).put_edits_back()
        if failed:
            _log.warning("The checkpoint has state for %s, which is gone or no longer fits.", listed(sorted({*failed})))
        self._saved = []

    @property
    def has_saved(self) -> bool:
        return any(entry.action not in (AS_MADE, BY_BEGIN) for entry in self._saved)

    def check_first_step(self) -> None:
        self._check_gradients()
        self._check_gradients = lambda: None

    def entries(self) -> tuple[list[Entry], list[Entry]]:
        """Returns the changes that may bear on predictions, and the others."""
        found = []
        for tracker in filter(None, (self._tracker, self._of_monitors)):
            found += tracker.entries()
            tracker.warn_of_unstorable()
        of_model = list(filter(_is_of_model, found))
        if self._tracker:
            of_model = inference.marked(of_model, self._tracker)
        return of_model, [entry for entry in found if not _is_of_model(entry)]

    def close(self) -> None:
        if self._tracker:
            self._tracker.find_changes()
            history.note(self._model, self._tracker, OF_MODEL)
        for key, monitor in self._monitors.items():
            if self._of_monitors:
                history.note(monitor, self._of_monitors, [key])
        History.of(self._model).put_edits_back(for_good=False)  # In case the run was refused.
        self._tracker = None
        self._of_monitors = None
        self._check_gradients = lambda: None

    def _under(self, roots: Collection[str]) -> list[Entry]:
        return [entry for entry in self._saved if entry.path[0] in roots]

    def _restore(self, tracker: Tracker) -> list[str]:
        entries = self._under((*OF_MODEL, _STEP))
        if self._monitors:  # A replay has none to begin.
            entries = [entry for entry in entries if entry.action != BY_BEGIN]
        if any(type(each.atoms[-1]) is str and each.atoms[1] == kinds.IN_EVAL_MODE for each in entries):
            with self._model.graph.own_generators():
                self._model.graph.context(training=True)  # Or the first step would put all parts in train mode.
        return tracker.restore(entries)

    def load_monitors(self) -> None:
        self._rewind_monitors()
        if entries := self._under(self._monitors):
            outer = self._tracker or Tracker({MODEL: self._model})
            tracker = Tracker(self._monitors, outer=outer)
            tracker.restore(entries)
            for key, monitor in self._monitors.items():
                history.note(monitor, tracker, [key])
                History.of(monitor).put_edits_back()

    def _rewind_monitors(self) -> None:
        """One that is new to this run keeps what it has seen in others."""
        known = {entry.path[0] for entry in self._saved}
        for key, monitor in self._monitors.items():
            if key in known:
                History.of(monitor).rewind()
            else:
                History.of(monitor).put_edits_back()
                vars(monitor).pop(kinds.HISTORY, None)

    def _is_edited(self, saved: Setup) -> bool:
        changes = saved.diff(loading.setup_of(self._model, saved.seed))
        return any(change.effect is Effect.WEIGHTS for change in changes)


def _is_of_model(entry: Entry) -> bool:
    is_gradient = entry.action == "set" and entry.atoms[1] == kinds.GRADIENT
    return entry.path[0] in OF_MODEL and not is_gradient
