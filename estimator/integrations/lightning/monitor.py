"""The monitor through which a LightningModule hears of validations, and of the end of an epoch and of training."""

from collections.abc import Mapping, Sequence
from typing import Any

from estimator.errors import ConfigError, listed
from monitors import BaseMonitor, EarlyStopping, ValidationMonitor
from monitors.session import BOOKKEEPING


class LightningHooks(BaseMonitor):
    """It comes after the validators. All its state is the Step's.

    Args:
        given: The user's own monitors.
    """

    run_on_all_workers = True
    is_passive = True

    def __init__(self, given: Sequence[BaseMonitor]) -> None:
        super().__init__()
        self._update: Any = None
        self._watchers_of_loss = {each.name: each for each in given if _watches_loss(each)}  # type: ignore[attr-defined]

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._update = self.estimator.live_update

    def step_end(self, step: int, output: Mapping[str, Any]) -> bool:
        super().step_end(step, output)
        return self._is_asked_to_stop()

    def evaluation_end(self, step: int, name: str | None, metrics: Mapping[str, Any]) -> bool:
        if name in self._watchers_of_loss and getattr(metrics, "lacks_loss", False):
            logged = [each for each in metrics if each not in ("loss", *BOOKKEEPING)]
            raise ConfigError(
                f"{type(self._watchers_of_loss[name]).__name__} watches the loss, but validation_step neither returns "
                f"one nor logs one such as 'val_loss'. Have it watch what is logged: {listed(logged) or 'nothing'}."
            )
        if name is None:
            self._update.note_validation(metrics)
        return False

    def epoch_end(self, epoch: int) -> bool:
        super().epoch_end(epoch)
        if results := self._update.end_epoch():
            self.session.write_scalars(self.session.global_step, results)
        return self._is_asked_to_stop()

    def after_training(self, estimator: Any) -> None:
        if self._update:  # Otherwise this process has not started training either.
            self._update.finish()

    def _is_asked_to_stop(self) -> bool:
        self.stop_reason = "the module set trainer.should_stop" if self._update.driver.should_stop else None
        return self._update.driver.should_stop


def _watches_loss(monitor: BaseMonitor) -> bool:
    """Only to stop by it. Without a loss to choose the best weights by, the latest serve."""
    if isinstance(monitor, ValidationMonitor):
        return monitor.early_stopping_metric == "loss" and monitor.early_stopping_rounds is not None
    return isinstance(monitor, EarlyStopping) and monitor.metric == "loss"
