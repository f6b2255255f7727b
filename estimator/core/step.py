"""Steps: one update each. A Step owns its input and its optimizer's state; the loop owns the global step."""

import contextlib
import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from estimator.core.context import Context, Objective, as_objective
from estimator.core.feed import Batch, Feed
from estimator.core.gradients import agree_on_culprit, average_step, chiefs_counters, first_non_finite, weighted_sum
from estimator.core.graph import get_default_graph
from estimator.data import Cursor, count_rows
from estimator.distribute import Distribution
from estimator.errors import EndOfInput
from estimator.optimizers import ByPrefix, Optimizer, clip_by_global_norm, global_norm, rates
from estimator.optimizers.updater import Gradients
from monitors.nan_loss import CULPRIT, GUARD


class Step:
    """One update of the variables in the default graph, which is `graph`."""

    def __init__(self, distribution: Distribution | None = None) -> None:
        self._distribution = distribution or Distribution()
        self.graph = get_default_graph()

    @property
    def distribution(self) -> Distribution:
        return self._distribution

    def initialize(self) -> list[Any]:
        """Starts the input, or rewinds it. Saved state is loaded afterwards."""
        return []

    def __call__(self, requests: Sequence[str] = ()) -> Mapping[str, Any]:
        """Performs one update and returns its outputs, always with "loss". Raises EndOfInput if no batch is left.

        `requests` are the names that monitors asked for, so that a costly output need only be made when wanted.
        """
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, requests=()).")

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold beside the variables and the input's position."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` returned."""

    def _evaluation_end(self, name: str | None, metrics: Mapping[str, Any]) -> None:
        """Called with each evaluation of the live weights, for an algorithm that reacts to them."""

    def _adopt_weights(self) -> None:
        """Called in place of `load_state_dict` after a warm start."""


class StandardInputStep(Step):
    """A Step that reads `dataset_fn()` through `next_batch`, and resumes where it was."""

    _cursor: Cursor | None = None

    def __init__(self, dataset_fn: Callable[[], Any], distribution: Distribution | None = None) -> None:
        super().__init__(distribution)
        self._feed = dataset_fn if isinstance(dataset_fn, Feed) else Feed(dataset_fn, seed=self.graph.seed)

    def initialize(self) -> list[Any]:
        if self._cursor:
            self._cursor.close()
        self._cursor = self._feed.open()
        return []

    def next_batch(self) -> Batch:
        """Returns `(features, labels)`, or raises EndOfInput."""
        if self._cursor is None:
            raise RuntimeError(f"Call {type(self).__name__}.initialize() before the first step.")
        return self._feed.transform(*self._cursor.take())

    def _next_batches(self, count: int) -> list[Batch]:
        """Returns `count` batches, or as many as are left if that is at least one."""
        batches = [self.next_batch()]
        if count > 1:
            idle = [self.distribution.idle]
            with contextlib.suppress(EndOfInput):
                while len(batches) < count:
                    batches.append(self.next_batch())
                    idle.append(self.distribution.idle)
            self.distribution.idle = all(idle)
            return [batch for batch, stands_in in zip(batches, idle, strict=True) if not stands_in] or batches[:1]
        return batches


def cursor_of(step: Step) -> Cursor | None:
    """Returns the input of a Step that has started one. Checkpoints hold its position."""
    return step._cursor if isinstance(step, StandardInputStep) else None


class StandardSingleLossStep(StandardInputStep):
    """Minimises `loss_fn(context, (features, labels))`, which reads `context.variables` and returns a mean loss.

    Args:
        gradient_clip_norm: The largest global norm that a gradient may have.
        accumulate_steps: How many batches make one update. Each counts by its Objective's weight.
        gradients_fn: Takes `loss_fn`'s arguments and returns `(objective, gradients)`, in place of autograd.
    """

    def __init__(
        self,
        dataset_fn: Callable[[], Any],
        loss_fn: Callable[[Context, Batch], Any],
        optimizer: Optimizer | ByPrefix,
        distribution: Distribution | None = None,
        *,
        gradient_clip_norm: float | None = None,
        accumulate_steps: int = 1,
        gradients_fn: Callable[[Context, Batch], tuple[Objective, Gradients]] | None = None,
    ) -> None:
        super().__init__(dataset_fn, distribution)
        self._loss_fn, self._gradients_fn = loss_fn, gradients_fn or self._differentiate
        self._optimizer, self._updater = optimizer, self.graph._bind(optimizer)
        self._clip_norm, self._accumulate_steps = gradient_clip_norm, accumulate_steps

    def __call__(self, requests: Sequence[str] = ()) -> Mapping[str, Any]:
        guarded = GUARD in requests
        batches = self._next_batches(self._accumulate_steps)
        shared = self.distribution.num_replicas > 1
        state = copy.deepcopy(self.graph.state) if guarded or shared else self.graph.state
        objective, gradients, context = self._mean_gradients(batches, state)
        loss = float(objective.loss)
        if shared:
            weight = count_rows(batches[0][0]) if objective.weight is None else objective.weight
            loss, gradients, context.state = average_step(
                self.distribution, loss, weight, gradients, self.graph.state, context.state
            )
            if self._accumulate_steps > 1:
                context.state.update(chiefs_counters(self.distribution, context.state))
        outputs = {"loss": loss, **rates(self._optimizer, context.step), **context.logged}

        norm = global_norm(gradients)
        finite = math.isfinite(loss) and math.isfinite(norm)
        if not finite:
            outputs[CULPRIT] = agree_on_culprit(
                self.distribution, first_non_finite(batches, self.graph.variables, gradients)
            )
        if guarded:
            outputs[GUARD] = not finite
        if finite or not guarded:
            if self._clip_norm:
                gradients = clip_by_global_norm(gradients, self._clip_norm, norm)
            self._updater.apply(gradients, context.step)
            self.graph.state.update(context.state)
        return outputs

    def state_dict(self) -> dict[str, Any]:
        return self._updater.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._updater.load_state_dict(state)

    def _adopt_weights(self) -> None:
        self._updater._adopt_weights()

    def _mean_gradients(self, batches: list[Batch], state: dict[str, Any]) -> tuple[Objective, Gradients, Context]:
        """Returns the objective and gradients that one batch of all the rows would give, and the last context."""
        loss_sum = weight_sum = 0.0
        total: Gradients = {}
        for piece, batch in enumerate(batches):
            context = self.graph.context(training=True, rank=self.distribution.rank, piece=piece)
            context.state.update(state)
            result, gradients = self._gradients_fn(context, batch)
            objective, state = as_objective(result), context.state
            if len(batches) == 1:
                return objective, gradients, context
            weight = float(count_rows(batch[0]) if objective.weight is None else objective.weight)
            loss_sum, weight_sum = loss_sum + float(objective.loss) * weight, weight_sum + weight
            total = weighted_sum([total, gradients], [1.0, weight])  # At once, as a model may reuse its buffers.
        objective = Objective(loss_sum / (weight_sum or 1), weight=weight_sum)
        return objective, weighted_sum([total], [1 / (weight_sum or 1)]), context

    def _differentiate(self, context: Context, batch: Batch) -> tuple[Objective, Gradients]:
        from estimator.backends.numpy.autodiff import differentiate

        return differentiate(lambda context: self._loss_fn(context, batch), context)
