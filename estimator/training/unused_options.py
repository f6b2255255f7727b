"""Refuses an option that only the built-in Step would act on, where a `make_step` of the user's leaves it unread."""

from estimator.errors import ConfigError
from estimator.model.attributes import kinds
from estimator.model.protocol import Model
from estimator.model.step import Step
from estimator.run.setup import calls, origins

# Each option, with the other members through which code can use it.
_STEP_OPTIONS = {
    "accumulate_steps": (),
    "autocast": (),
    "compile": (),
    "gradient_clip_norm": (),
    "optimizer": ("make_optimizer",),
    "scheduler": (),
    "scheduler_interval": (),
}


def refuse_unused(model: Model, step: Step) -> None:
    author = next(each for each in type(model).__mro__ if "make_step" in vars(each))
    if not kinds.is_users(author):
        return
    read = names_read_by_user([*type(model).__mro__, *type(step).__mro__])
    if "make_step" in read:  # It builds on the built-in Step.
        return
    for option in sorted(_STEP_OPTIONS.keys() & model.options_in_use()):
        if read.isdisjoint([option, *_STEP_OPTIONS[option]]):
            raise ConfigError(
                f"{option} would have no effect: {author.__name__}.make_step returns a Step of its own, and neither "
                f"reads self.{option}. Use it there, or remove it.",
                argument=option,
            )


def names_read_by_user(classes: list[type]) -> set[str]:
    """Returns what the user's classes among these read, and the functions that they call by name."""
    functions = [
        function
        for each in filter(kinds.is_users, classes)
        for member in vars(each).values()
        for function in origins.unwrapped(member)
    ]
    return {name for summary in calls.reached_from(functions) for name in summary.names}
