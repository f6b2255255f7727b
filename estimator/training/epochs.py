"""Epochs: the passes over the training input, as the model and the monitors see them.

A step belongs to the epoch of its first batch. An epoch ends with the step that takes its last batch, before that step
is saved, so a checkpoint holds whatever `epoch_end` did. It also holds each monitor's place among the epochs, which is
how every hook is called once, however often the run is restarted.
"""

from estimator.training.session import TrainingSession


class EpochHooks:
    """Serves one run of the loop. Make it once the monitors have begun, and close it before they end.

    Attributes:
        entered: The cursor's epoch when `enter` was last called. The loop calls it again only when that differs.
        is_followed: Whether any worker has a monitor for `finish` to tell. If not, the input is never read ahead.
    """

    def __init__(self, session: TrainingSession) -> None:
        self._session = session
        self._state = state = session.state
        has_input = state.cursor is not None
        self._monitors = {key: each for key, each in state.monitors.items() if each.acts_on_epochs(has_input)}
        self.entered: int | None = None
        self.is_followed = state.workers.any(bool(self._monitors), "start")
        saved = state.progress.epoch_hooks
        self._places = state.progress.epoch_hooks = {key: saved[key] for key in saved if key in self._monitors}
        for key, place in self._places.items():
            self._monitors[key].epoch_under_way = place["epoch"] if place["begun"] else None

    def enter(self, cursor_epoch: int) -> None:
        """Called before a step, with the epoch of the batch that has been fetched for it."""
        self.entered = cursor_epoch
        self._state.enter_epoch(cursor_epoch)
        epoch = self._state.progress.epoch
        for key in self._monitors:
            # A monitor that joins in the middle of an epoch begins it now.
            if self._places.setdefault(key, {"epoch": epoch, "begun": False})["epoch"] <= epoch:
                self._begin(key)

    def finish(self) -> None:
        """Called after a step. Ends the epochs that it completed, which with gradient accumulation may be several."""
        assert self._state.cursor is not None
        done = self._state.progress.epoch_number(self._state.cursor.epochs_done())
        while self._places and (epoch := min(place["epoch"] for place in self._places.values())) < done:
            due = [key for key in self._monitors if self._places[key]["epoch"] == epoch]
            for key in due:
                self._begin(key)
            for key in due:
                self._end(key)
            self.entered = None

    def close(self) -> None:
        for monitor in self._monitors.values():
            monitor.epoch_under_way = None

    def _begin(self, key: str) -> None:
        monitor = self._monitors[key]
        place = self._places[key]
        if not place["begun"]:
            self._session.hook(key, monitor.epoch_begin)(place["epoch"])
            place["begun"] = True
            monitor.epoch_under_way = place["epoch"]  # In case its hook does not call super().

    def _end(self, key: str) -> None:
        monitor = self._monitors[key]
        place = self._places[key]
        if self._session.hook(key, monitor.epoch_end)(place["epoch"]):
            self._session.stop(key)
        place.update(epoch=place["epoch"] + 1, begun=False)
        monitor.epoch_under_way = None
