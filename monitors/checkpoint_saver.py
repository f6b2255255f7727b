import time

from monitors.base import BaseMonitor
from monitors.errors import SettingError, check_count
from monitors.session import Session


class CheckpointSaver(BaseMonitor):
    """Asks for a checkpoint on multiples of `save_steps`, or every `save_secs`. It replaces RunConfig's interval."""

    def __init__(self, save_secs: float | None = None, save_steps: int | None = None) -> None:
        super().__init__()
        if (save_secs is None) == (save_steps is None):
            raise SettingError("CheckpointSaver needs exactly one of save_secs and save_steps.")
        if save_secs is None:
            check_count("save_steps", save_steps, of=self)
        elif not isinstance(save_secs, int | float) or not save_secs > 0:
            raise SettingError(
                f"CheckpointSaver: save_secs must be a number above 0, but is {save_secs!r}.", argument="save_secs"
            )
        self.save_secs = save_secs
        self.save_steps = save_steps
        self._saved_at = 0.0

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._saved_at = time.monotonic()

    def post_step(self, step: int, session: Session) -> None:
        if self.save_secs is not None:
            if (now := time.monotonic()) - self._saved_at >= self.save_secs:
                self._saved_at = now
                session.request_checkpoint()
        elif self.save_steps and step % self.save_steps == 0:
            session.request_checkpoint()
