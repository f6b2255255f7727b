"""What one call of `fit` is asked to do, once its arguments are checked."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from estimator.data import InputFn, as_input_fn
from estimator.data.loaders import LoaderInput
from estimator.errors import ConfigError, check_count, check_optional_counts
from monitors import BaseMonitor, EarlyStopping, StopAtStep, ValidationMonitor


@dataclasses.dataclass(frozen=True)
class FitRequest:
    """See `Estimator.fit` for the limits.

    Attributes:
        repeats_itself: Whether `input_fn` is a Dataset over arrays, which has `num_epochs` built in.
        has_one_batch: Whether those arrays came with no `batch_size`.
        validates_last_step: Whether weights that end between two validations are validated too.
        is_quiet: Whether the run is one of many, whose owner tells the user how each went.
        deciding: Those of its values that the model computes with, such as a limit. A rerun must keep them.
        has_planned_length: Whether the schedule is made for these limits, so that steps beyond them are another run.
    """

    input_fn: InputFn
    monitors: Sequence[BaseMonitor] = ()
    steps: int | None = None
    max_steps: int | None = None
    num_epochs: int | None = None
    skip_steps: Sequence[int] = ()
    repeats_itself: bool = False
    has_one_batch: bool = False
    validates_last_step: bool = True
    is_quiet: bool = False
    deciding: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    has_planned_length: bool = False

    @classmethod
    def of(
        cls,
        x: Any,
        y: Any,
        input_fn: Any,
        batch_size: int | None,
        monitors: Any = None,
        skip_steps: Any = None,
        **limits: int | None,
    ) -> "FitRequest":
        """Takes the arguments as the user gave them."""
        check_optional_counts(0, steps=limits.get("steps"), max_steps=limits.get("max_steps"))
        check_optional_counts(1, num_epochs=limits.get("num_epochs"))
        if None not in (limits.get("steps"), limits.get("max_steps")):
            raise ConfigError(
                f"fit got both steps={limits['steps']} and max_steps={limits['max_steps']}. Give only one of them."
            )
        source = as_input_fn(x, y, input_fn, batch_size=batch_size, training=True, num_epochs=limits.get("num_epochs"))
        return cls(
            source,
            [monitors] if isinstance(monitors, BaseMonitor) else list(monitors or ()),
            skip_steps=checked_skips(skip_steps),
            repeats_itself=input_fn is None and not isinstance(source, LoaderInput),
            has_one_batch=input_fn is None and batch_size is None,
            **limits,  # type: ignore[arg-type]
        )

    @property
    def has_limit(self) -> bool:
        return self.steps is not None or self.max_steps is not None

    @property
    def passes(self) -> int | None:
        """How often `input_fn` is read. None is until the limit."""
        if self.repeats_itself:
            return 1
        if self.num_epochs:
            return self.num_epochs
        return None if isinstance(self.input_fn, LoaderInput) and self.has_limit else 1

    @property
    def repeats_readers(self) -> bool:
        """Whether a reader that was given no `num_epochs` repeats, as something other than its end will end the run."""
        return not self.num_epochs and (self.has_limit or any(map(_is_limit, self.monitors)))

    def options_in_use(self) -> set[str]:
        options = {"steps": self.steps is not None, "skip_steps": self.skip_steps}
        return {name for name, is_used in options.items() if is_used}


def _is_limit(monitor: BaseMonitor) -> bool:
    if isinstance(monitor, ValidationMonitor):
        return monitor.early_stopping_rounds is not None
    return isinstance(monitor, EarlyStopping | StopAtStep)


def checked_skips(skip_steps: Any) -> list[int]:
    if skip_steps is None:
        return []
    if isinstance(skip_steps, str) or not isinstance(skip_steps, Collection):
        raise ConfigError(f"skip_steps must be a list of steps, such as [151], not {skip_steps!r}.")
    return sorted({check_count("Each of skip_steps", step) for step in skip_steps})
