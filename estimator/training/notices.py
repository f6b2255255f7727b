"""What `fit` tells the user about the changes that it has found."""

import logging
from collections.abc import Mapping
from pathlib import Path

from estimator.run import Change, Ending, Outcome
from estimator.run.setup.changes import DATA, FIT, INPUT, INPUT_CODE, Effect
from estimator.training.decide import Decision
from monitors.announcing import announce

_TO_GO_ON = {Ending.LAST_STEP: "raise max_steps", Ending.END_OF_INPUT: "raise num_epochs"}

_log = logging.getLogger(__name__)


def before_training(decision: Decision, validation: Mapping[str | None, str], *, is_looping: bool) -> None:
    """`validation` describes the validators' changed data. A program that loops over `fit` may vary its input."""
    for change in decision.changes:
        if is_looping and change.owner in (FIT, INPUT, INPUT_CODE, DATA):
            continue
        if change.owner == DATA:
            position = "Weights go on; input and monitors start afresh"
            if decision.keeps_position:
                position = "Training goes on from the same position in it"
            announce(_log, f"{change}. {position}.")
        elif change.effect is Effect.NONE:
            announce(_log, f"{change}.")
        elif change.effect is Effect.BITS:
            _log.warning("%s. Training goes on, but may not match an unbroken run bit for bit.", change)
        else:
            announce(_log, f"{change}. This holds from now on.")
    for name, description in validation.items():
        _log.warning(
            "%s Earlier scores cannot be compared with new ones, so the best checkpoint and early stopping start "
            "afresh. To keep them, restore the old data.",
            _validation_changed(name, description),
        )


def resuming(step: int, *, is_looping: bool) -> None:
    """A program that loops over `fit` knows that it goes on. One that has just started may not."""
    message = f"Resuming from step {step}."
    if is_looping:
        _log.info(message)
    else:
        announce(_log, message)


def interrupted(outcome: Outcome) -> None:
    announce(_log, f"Stopped at step {outcome.step} ({outcome.reason}).")


def scores_voided() -> None:
    announce(_log, "Earlier scores are those of another model, so the best checkpoint and early stopping start afresh.")


def nothing_to_train(
    outcome: Outcome, changes: list[Change], validation: Mapping[str | None, str], *, has_planned_length: bool
) -> None:
    for change in changes:
        if change.effect is Effect.WEIGHTS:
            _log.warning("%s. That takes no effect, as no step is left.", change)
        elif change.effect is Effect.COURSE:
            announce(_log, f"{change}.")
    for name, description in validation.items():
        _log.warning(
            "%s The best checkpoint was chosen on the old data, and is scored anew.",
            _validation_changed(name, description),
        )
    cure = _TO_GO_ON.get(outcome.ending, "change or remove the monitor that stopped it")
    if has_planned_length and outcome.ending in _TO_GO_ON:
        cure += ' and give RunConfig(on_change="continue"), as that changes the schedule'
    announce(
        _log,
        f"Nothing to train at step {outcome.step} ({outcome.reason}). To go on, {cure}. "
        "To start afresh, use another model_dir.",
    )


def restarted(changes: list[Change], folder: Path) -> None:
    listed = "".join(f"\n  {change}" for change in changes)
    announce(_log, f"Starting afresh, as this is another run:{listed}\nThe old one is now in {folder}.")


def skipped_phase(step: int) -> None:
    announce(_log, f"Nothing to train: this phase is done, and the run has gone on to step {step}.")


def input_ran_short(outcome: Outcome, limit: str) -> None:
    """`limit` is such as "max_steps=100"."""
    _log.warning(
        "The input was used up at step %d, short of %s, because an input_fn is read only once. To go on, give "
        "num_epochs to fit or to the file reader (None there repeats without end), call repeat() on a Dataset, "
        "or pass a DataLoader itself in place of a function that returns it.",
        outcome.step,
        limit,
    )


def _validation_changed(name: str | None, description: str) -> str:
    whose = f" of {name!r}" if name else ""
    return f"The validation data{whose} changed (now {description})."
