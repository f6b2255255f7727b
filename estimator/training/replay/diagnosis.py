"""What a run that has diverged says about it: the findings of a replay if one is quick, and else how to start one."""

import contextlib
import logging
import time
import warnings
from collections.abc import Iterator

from estimator import combinations
from estimator.model.feed import Rewindable
from estimator.model.protocol import Model
from estimator.training.replay.replayer import Replayer
from estimator.training.replay.result import Replay, command

LIMIT_SECS = 60.0

_log = logging.getLogger(__name__)


def diagnose(model: Model, step: int, seconds: float, input_fn: Rewindable, passes: int | None) -> str:
    """`seconds` is how long the `fit` took."""
    if combinations.MODEL_FN in model.options_in_use():
        return "To find the operation that caused it, see tf.debugging.check_numerics."
    run = model.stored_run
    deadline = time.monotonic() + LIMIT_SECS

    def replay(step: int) -> Replay:
        return Replayer(model, deadline=deadline).replay(step, input_fn.repeatable(), passes)

    saved = next((each.step for _, each in run.manifests() if each.step < step), 0)
    is_quick = seconds / max(model.outcome.steps_run, 1) * (step - saved) < LIMIT_SECS
    is_alone = len(model.config.cluster.members) < 2  # A cluster's tasks have parted by now.
    if is_quick and is_alone:
        try:
            with _quietly():
                found = replay(step)
                if found.was_spoiled_earlier:  # By a gradient, while the loss was finite.
                    found = replay(step - 1)
            return f"{found.report(most=3)}\n\nTo see more: {command(run, found.step)}"
        except Exception:  # The divergence is the error to report.
            _log.debug("The step could not be replayed.", exc_info=True)
    return f"To see which examples and which layer caused it: {command(run, step)}"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The run has said it all once already."""
    logger = logging.getLogger("estimator")
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield
