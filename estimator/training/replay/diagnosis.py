"""What a run that has diverged says about it: the findings of a replay if one is quick, and else how to start one."""

import contextlib
import logging
import time
import warnings
from collections.abc import Callable, Iterator

from estimator.model.protocol import Model
from estimator.run.checkpoints import directory
from estimator.training.replay.observation import SPOILED_EARLIER
from estimator.training.replay.result import Replay, command

LIMIT_SECS = 60.0

_log = logging.getLogger(__name__)


def diagnose(model: Model, step: int, seconds: float, replay: Callable[[int, float], Replay] | None) -> str:
    """`seconds` is how long the `fit` took. `replay` takes a step and a deadline, and is None if there can be none."""
    saved = next((each.step for _, each in directory.manifests(model.model_dir) if each.step < step), 0)
    if replay and seconds / max(model.outcome.steps_run, 1) * (step - saved) < LIMIT_SECS:
        deadline = time.monotonic() + LIMIT_SECS
        try:
            with _quietly():
                found = replay(step, deadline)
                if SPOILED_EARLIER in (found.first_non_finite or ""):  # By a gradient, while the loss was finite.
                    found = replay(step - 1, deadline)
            return f"{found.report(most=3)}\n\nTo see more: {command(model.model_dir, found.step)}"
        except Exception:  # The divergence is the error to report.
            _log.debug("The step could not be replayed.", exc_info=True)
    return f"To see which examples and which layer caused it: {command(model.model_dir, step)}"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The run has said it all once already."""
    logger = logging.getLogger("estimator")
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield
