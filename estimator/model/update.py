"""A gradient step, written once for all back ends: take microbatches, guard against NaN, and apply the update."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from estimator import combinations
from estimator.data import Batch
from estimator.distribute import Distribution, VirtualWorkers
from estimator.errors import ConfigError, EndOfInput
from estimator.model.feed import worker_of
from estimator.model.requests import ON_REQUEST, batch_outputs, total_norm
from estimator.model.step import StandardInputStep
from estimator.optimizers.gradients import Gradients, is_finite
from monitors.nan_loss import CULPRIT, GUARD
from monitors.session import GRAD_NORM

WATCHED_STEPS = 100  # How many steps of a `fit` are watched for variables that get no gradient.


class Update(ABC):
    """A back end's arithmetic for GradientStep, with its optimizer. `apply` or `discard` follows each `compute`."""

    has_evaluation_weights = False  # Whether inference needs other weights than training, which `Averages` then keep.
    steps_to_watch = WATCHED_STEPS
    _unreached: set[str] | None = None

    @abstractmethod
    def compute(self, microbatches: list[Batch], guarded: bool) -> bool:
        """Finds the gradients of one batch of all the workers' rows, and returns False if they or the loss diverged.

        Unless `guarded`, no `discard` can follow, and a back end need not wait for its device to find out.
        """

    @abstractmethod
    def gradient_norms(self) -> dict[str, float]:
        """Returns the L2 norm of each variable's gradient, between `compute` and `apply` or `discard`.

        The gradients are those of the whole step: accumulated, averaged over the workers, free of any loss scale, and
        not yet clipped. A variable that got no gradient may be left out.
        """

    @abstractmethod
    def find_non_finite(self, microbatches: list[Batch]) -> str | None:
        """Returns what `first_non_finite` says of this worker's microbatches, variables and gradients."""

    @abstractmethod
    def apply(self) -> None:
        """Clips the gradients and updates the variables."""

    def discard(self) -> None:  # noqa: B027
        """Undoes whatever `compute` has changed, such as batch-norm statistics."""

    def skip(self) -> None:  # noqa: B027
        """Called in place of all the above for a step in `skip_steps`, so that a schedule keeps pace."""

    @abstractmethod
    def outputs(self, extras: dict[str, Any]) -> Mapping[str, Any]:
        """Returns the step's loss, learning rates and logged values, with `extras`."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies `state` in. Its arrays are read-only views of a file."""

    def attend_save(self) -> None:  # noqa: B027
        """Called in place of `state_dict` on a worker that writes no checkpoint."""

    def before_batches(self) -> None:  # noqa: B027
        """Called before a step's microbatches go through the model's `transform`.

        The graph's `epoch` is already that of this step, so a schedule in epochs catches up with it here.
        """

    def expect_gradient_norms(self) -> None:  # noqa: B027
        """Called before a `compute` that `gradient_norms` will follow."""

    def overflowed(self) -> bool:
        """Tells whether the last `apply` changed no weight, because loss scaling made a gradient overflow."""
        return False

    def check_run(self, total_steps: int | None, *, validates: bool) -> None:  # noqa: B027
        """Called before a `fit` trains. `validates` tells whether a monitor may lead to a `validation_end`."""

    def note_without_gradient(self, names: Collection[str]) -> None:
        """A back end calls it while there are `steps_to_watch`, with the variables that a step gave no gradient."""
        self._unreached = {*names} if self._unreached is None else self._unreached & {*names}
        self.steps_to_watch = self.steps_to_watch - 1 if self._unreached else 0

    def without_gradient(self) -> list[str]:
        """Returns the trainable variables that none of the watched steps has given a gradient."""
        return sorted(self._unreached or ())

    def warm_start(self) -> None:  # noqa: B027
        """Called in place of `load_state_dict` after a warm start."""

    def validation_end(self, loss: float) -> None:  # noqa: B027
        """Called with the loss of each evaluation of the live weights that has no name."""

    def validation_changed(self) -> None:  # noqa: B027
        """Called if those evaluations are now on other data, so that their losses cannot be compared with the past."""


class LazyOutputs(Mapping[str, Any]):
    """A step's outputs, of which a back end converts each only when it is read, as that may wait for the device."""

    _values: Mapping[str, Any]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class GradientStep(StandardInputStep):
    """Makes one `update` from every `accumulate_steps` batches."""

    graph: Any  # A ModelGraph, which builds on this module.
    gradient_update: Update

    def __init__(
        self, dataset_fn: Callable[[], Any], distribution: Distribution | None, update: Update, accumulate_steps: int
    ) -> None:
        super().__init__(dataset_fn, distribution)
        self.gradient_update = update
        self.batches_per_step = accumulate_steps
        self._is_virtual = isinstance(distribution, VirtualWorkers)

    def __call__(self, requests: Sequence[str] = ()) -> Mapping[str, Any]:
        update = self.gradient_update
        guarded = GUARD in requests
        update.before_batches()
        is_single = self.batches_per_step == 1 and not self._is_virtual
        microbatches = [self.next_batch()] if is_single else self._next_microbatches()
        requested: dict[str, Any] = {}
        if wanted := requests and ON_REQUEST.intersection(requests):
            shown = [each for each in microbatches if worker_of(each) == worker_of(microbatches[0])]  # One worker's.
            requested = batch_outputs(wanted, [] if self.distribution.idle else shown, self.graph.to_host)
            if GRAD_NORM in wanted:
                update.expect_gradient_norms()
        finite = update.compute(microbatches, guarded)
        if wanted and GRAD_NORM in wanted:
            requested[GRAD_NORM] = total_norm(update.gradient_norms())
        extras: dict[str, Any] = {GUARD: not finite} if guarded else {}
        if not finite:  # A bad input reaches one worker, and the others see only the gradient that it spoiled.
            culprits = filter(None, self.distribution.gather(update.find_non_finite(microbatches)))
            extras[CULPRIT] = min(culprits, key=lambda found: found.startswith("the gradient"), default=None)
        if finite or not guarded:
            update.apply()
        else:
            update.discard()
        if requested:  # A variable or a logged value of the model's keeps its name.
            taken = {*update.outputs(extras), *self.graph.names()}
            extras |= {name: value for name, value in requested.items() if name not in taken}
        return update.outputs(extras)

    def state_dict(self) -> dict[str, Any]:
        return self.gradient_update.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.gradient_update.load_state_dict(state)

    def check_virtual(self, dataset_fn: Callable[[], Any]) -> None:
        """Raises unless this Step can act for several virtual workers in turn. `dataset_fn` is what `make_step` got."""
        if type(self).next_batch is not GradientStep.next_batch:
            combinations.check({combinations.OWN_STEP, "virtual_workers"})
        if self._feed is not dataset_fn or not self._is_virtual:
            raise ConfigError(
                "With virtual_workers, make_step must pass its `dataset_fn` and `distribution` on to "
                f"{type(self).__name__} as they are. To change the batches, define `transform`."
            )

    def _next_microbatches(self) -> list[Batch]:
        """Returns fewer at the end of the input. An idle worker's dummy batches are dropped unless it has no others."""
        if self._is_virtual:
            return self._next_virtual_microbatches()
        batches = self._take_each(lambda _: (self.next_batch(), self.distribution.idle))
        real = [batch for batch, is_dummy in batches if not is_dummy]
        self.distribution.idle = not real
        return real or [batches[0][0]]

    def _next_virtual_microbatches(self) -> list[Batch]:
        """Returns those of all this process's virtual workers, one worker after another. There may be none."""
        cursor = self.input_cursor
        assert cursor is not None
        first = self.graph.steps_done * self.batches_per_step
        parts = self._take_each(lambda index: self._feed.virtual_batches(cursor, first + index))
        return sorted(itertools.chain.from_iterable(parts), key=worker_of)

    def _take_each(self, take: Callable[[int], Any]) -> list[Any]:
        """Raises EndOfInput only if the step has no batch at all."""
        taken = []
        try:
            for index in self.batch_indices():
                taken.append(take(index))
        except EndOfInput:
            if not taken:
                raise
        return taken


def average_step(
    distribution: Distribution,
    loss: float,
    weight: float,
    gradients: Gradients,
    old_state: Mapping[str, Any],
    new_state: Mapping[str, Any],
) -> tuple[float, dict[str, Any], dict[str, Any]]:
    """Returns the loss, gradients and state of all the workers' rows together, after one exchange.

    Of floating-point state the change is averaged, not the value, so that a constant keeps every bit. Other state,
    such as a counter, is taken to be the same on every worker.
    """
    moved = [name for name, value in old_state.items() if np.asarray(value).dtype.kind in "fV"]
    values = {f"gradient/{name}": gradient for name, gradient in gradients.items()}
    with np.errstate(invalid="ignore"):  # A mask may hold infinities.
        for name in moved:
            new = new_state[name]
            old = old_state[name]
            values[f"state/{name}"] = np.where(new == old, 0, new - old)
    means = distribution.mean(values | {"loss": loss}, weight)
    state = {name: np.asarray(old_state[name] + means[f"state/{name}"], old_state[name].dtype) for name in moved}
    return float(means["loss"]), {name: means[f"gradient/{name}"] for name in gradients}, {**new_state, **state}


def chiefs_counters(distribution: Distribution, state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the chief's integer state. In accumulation, a worker that runs out of rows counts fewer batches."""
    counters = {name: value for name, value in state.items() if np.asarray(value).dtype.kind in "iu"}
    return counters and distribution.broadcast(counters, "finish the step")


def first_non_finite(batches: Iterable[Any], variables: Mapping[str, Any], gradients: Mapping[str, Any]) -> str | None:
    """Names the first value that is NaN or infinite, among inputs, then variables, then gradients, last layer first."""
    suspects: list[tuple[str, Any]] = []
    for features, labels in batches:
        suspects += [(f"input {name!r}", value) for name, value in features.items()]
        suspects += [("the labels", value) for value in (labels.values() if isinstance(labels, Mapping) else [labels])]
    suspects += [(f"variable {name!r}", value) for name, value in variables.items()]
    suspects += [(f"the gradient of {name!r}", value) for name, value in reversed(list(gradients.items()))]
    return next((label for label, value in suspects if not is_finite(value)), None)
