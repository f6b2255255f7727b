"""One update of a JAX model. The host only hands over a batch; nothing comes back until a monitor reads it."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from estimator.backends.jax import sharding, trees
from estimator.backends.jax.convert import Columns, for_jit
from estimator.backends.jax.graph import JaxGraph, context_for, streams_of
from estimator.backends.jax.optimizer import BoundOptax
from estimator.backends.jax.outputs import Outputs, Report
from estimator.backends.jax.trees import Arrays
from estimator.data import Batch, count_rows
from estimator.distribute import Distribution
from estimator.errors import ConfigError
from estimator.inference.evaluation import example_weights
from estimator.model import narrowing, tokens
from estimator.model.context import Context, as_objective
from estimator.model.update import WATCHED_STEPS, Update, average_step, chiefs_counters


class Carried(NamedTuple):
    """What the forward pass may change."""

    untrained: Arrays
    state: dict[str, Any]


class Sums(NamedTuple):
    """A loss and its gradients, each times `weight`, so that those of batches or of workers simply add up."""

    weight: Any
    loss: Any
    gradients: Arrays

    def means(self) -> tuple[float, Any, Any]:
        """Returns the weight, and the loss and gradients divided by it, on the host."""
        weight = float(self.weight)
        loss, gradients = jax.tree.map(lambda value: np.asarray(value) / (weight or 1), (self.loss, self.gradients))
        return weight, loss, gradients


class JaxUpdate(Update):
    """Minimises `loss_fn(context, batch)`. `compute` makes the new weights inside jit, and `apply` only adopts them.

    One batch in one process takes a single jitted call. Otherwise there is a call for each microbatch's gradients,
    then the workers' exchange on the host, then a call for the update.

    Args:
        copy_batches: Whether the input may refill a batch's memory, which JAX reads only after a call has returned.
    """

    def __init__(
        self,
        graph: JaxGraph,
        loss_fn: Callable[[Context, Batch], Any],
        optimizer: Any,
        distribution: Distribution,
        *,
        clip_norm: float | None,
        accumulate_steps: int,
        weight_column_name: str | None,
        copy_batches: bool,
    ) -> None:
        self._graph = graph
        self._loss_fn = loss_fn
        self._distribution = distribution
        self._clip_norm = clip_norm
        self._accumulates = accumulate_steps > 1
        self._weight_column_name = weight_column_name
        self._copy_batches = copy_batches
        is_narrow = jax.dtypes.canonicalize_dtype(np.float64) != np.float64
        self._refuses_rounding = is_narrow and graph.defaults.get(narrowing.REFUSES_ROUNDING, True)
        self._structure = graph.structure
        self._names = list(graph.trained)
        self._optimizer = BoundOptax(optimizer, self._structure, graph.trained)
        if self._optimizer.has_evaluation_weights:
            evaluated = jax.jit(self._optimizer.evaluation_weights)
            self.has_evaluation_weights = True
            graph.evaluation_weights = lambda: evaluated(graph.trained, self._optimizer.slots)
        graph.constants.follow("update", (loss_fn, optimizer))
        self._jit_add = graph.jit(self._add, donate_argnums=0)
        kept = sharding.of((graph.trained, self._optimizer.slots, Carried(graph.untrained, graph.state)))
        self._is_sharded = bool(jax.tree.leaves(kept))
        self._flags = {False: jnp.asarray(False), True: jnp.asarray(True)}  # On the device, to save a transfer.
        self._wants_norms = False
        self._watched: list[jax.Array] = []  # The first steps' reports, which are read only on request.
        self._takes_one_call = not self._accumulates and distribution.num_replicas == 1
        jit: Any = functools.partial(graph.jit, out_shardings=(*kept, None)) if self._is_sharded else graph.jit
        # By `guarded`: a step that may be discarded must not donate the old arrays.
        self._jit_whole = {True: jit(self._whole), False: jit(self._whole, donate_argnums=(0, 1, 2))}
        self._jit_finish = {True: jit(self._finish), False: jit(self._finish, donate_argnums=(0, 1))}

    def compute(self, microbatches: list[Batch], guarded: bool) -> bool:
        graph = self._graph
        slots = self._optimizer.slots
        batches = [self._prepare(batch) for batch in microbatches]
        carried = Carried(graph.untrained, graph.state)
        finite = True
        exact = self._flags[self._wants_norms or len(self._watched) < WATCHED_STEPS]
        self._wants_norms = False
        if self._takes_one_call:
            rng_and_step = graph.rng_and_step(training=True)
            result = self._jit_whole[guarded](graph.trained, slots, carried, batches[0], rng_and_step, exact)
        else:
            sums, changed, logged = self._sums(batches, carried)
            finite = isinstance(sums.loss, jax.Array) or math.isfinite(sums.loss)  # Only if it is on the host already.
            result = self._jit_finish[guarded](graph.trained, slots, changed, sums, logged, exact)
        *self._new, report = result
        self._outputs = functools.partial(Outputs, report, self._names, batches)
        self._guarded = guarded
        if len(self._watched) < WATCHED_STEPS:
            self._watched.append(report.scalars)
        return self._outputs({}).is_finite() if guarded else finite

    def expect_gradient_norms(self) -> None:
        self._wants_norms = True

    def gradient_norms(self) -> dict[str, float]:
        return self._outputs({}).gradient_norms()

    def find_non_finite(self, microbatches: list[Batch]) -> str | None:
        return self._outputs({}).find_non_finite(self._graph.to_host(self._graph.trained) if self._guarded else {})

    def without_gradient(self) -> list[str]:
        for scalars in map(np.asarray, self._watched):
            self.note_without_gradient([name for name, each in zip(self._names, scalars[1:], strict=True) if not each])
        return super().without_gradient()

    def apply(self) -> None:
        trained, self._optimizer.slots, carried = self._new
        self._graph.trained.update(trained)
        self._graph.untrained.update(carried.untrained)
        self._graph.state.update(carried.state)

    def outputs(self, extras: dict[str, Any]) -> Mapping[str, Any]:
        return self._outputs(extras)

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._optimizer.load_state_dict(state, self._graph.steps_done)

    # On the host.

    def _prepare(self, batch: Batch) -> Batch:
        batch = for_jit(tuple(batch), copy=self._copy_batches)
        if self._refuses_rounding and isinstance(batch[0], Columns):
            for name in [name for name, value in batch[0].items() if narrowing.loses_digits(value)]:
                batch[0].withhold(name)
        if self._weight_column_name:  # Inside jit, their values cannot be checked.
            example_weights(batch[0], self._weight_column_name, count_rows(*batch))
        return batch

    def _sums(self, batches: list[Batch], carried: Carried) -> tuple[Sums, Carried, dict[str, Any]]:
        """Returns the sums of the whole step, what its forward passes changed, and what was logged."""
        sums, changed, logged = self._accumulate(batches, carried, self._distribution.rank)
        if self._distribution.num_replicas > 1:
            sums, changed = self._average(sums, carried, changed)
        return sums, changed, logged

    def _accumulate(self, batches: list[Batch], carried: Carried, rank: int) -> tuple[Sums, Carried, dict[str, Any]]:
        sums: Any = None
        for index, batch in enumerate(batches):
            rng_and_step = self._graph.rng_and_step(training=True, rank=rank, index=index)
            sums, carried, logged = self._jit_add(sums, self._graph.trained, carried, batch, rng_and_step)
            if self._lacks_weight and self._graph.counts_tokens and tokens.is_padded(*batch):
                raise tokens.unknown_weight()
        return sums, carried, logged

    def _average(self, sums: Sums, carried: Carried, changed: Carried) -> tuple[Sums, Carried]:
        """Returns what one worker would have made of all the workers' rows."""
        weight, loss, gradients = sums.means()
        before = _on_host(carried, floats=True)
        after = _on_host(changed, floats=True)
        loss, gradients, state = average_step(self._distribution, loss, weight, gradients, before, after)
        if self._accumulates:
            state |= chiefs_counters(self._distribution, _on_host(changed, floats=False))

        def agreed(path: Any, leaf: jax.Array) -> Any:
            value = state.get(jax.tree_util.keystr(path), leaf)
            return trees.restored(value, leaf) if trees.is_key(leaf) and value is not leaf else value

        return Sums(1.0, loss, gradients), jax.tree.map_with_path(agreed, changed)

    # Inside jit.

    def _whole(self, trained: Arrays, slots: Any, carried: Carried, batch: Batch, rng_and_step: Any, exact: Any) -> Any:
        def loss_at(tree: Any) -> Any:  # For an optimizer that computes it again.
            return self._loss(self._optimizer.named(tree, trained), carried, batch, rng_and_step)[0]

        (_, loss, gradients), changed, logged = self._differentiate(trained, carried, batch, rng_and_step)
        return self._update(trained, slots, changed, loss, gradients, logged, loss_at, exact)

    def _add(self, sums: Sums | None, trained: Arrays, carried: Carried, batch: Batch, rng_and_step: Any) -> Any:
        (weight, loss, gradients), changed, logged = self._differentiate(trained, carried, batch, rng_and_step)
        ours = Sums(weight, *jax.tree.map(lambda value: _widened(value) * weight, (loss, gradients)))
        return ours if sums is None else jax.tree.map(jnp.add, sums, ours), changed, logged

    def _finish(self, trained: Arrays, slots: Any, changed: Carried, sums: Sums, logged: Any, exact: Any) -> Any:
        weight = jnp.where(sums.weight == 0, 1, sums.weight)
        gradients = {name: (sums.gradients[name] / weight).astype(array.dtype) for name, array in trained.items()}
        return self._update(trained, slots, changed, sums.loss / weight, gradients, logged, _no_loss, exact)

    def _differentiate(self, trained: Arrays, carried: Carried, batch: Batch, rng_and_step: Any) -> Any:
        differentiated = jax.value_and_grad(self._loss, has_aux=True)
        (loss, (weight, changed, logged)), gradients = differentiated(trained, carried, batch, rng_and_step)
        self._lacks_weight = weight is None  # For the host, which can see the labels.
        is_empty = jnp.logical_not(tokens.has_labels(*batch) if weight is None else weight)

        def without_nan(value: jax.Array) -> jax.Array:  # A mean over no token is 0 / 0.
            return jnp.where(is_empty & ~jnp.isfinite(value), 0, value)

        weight = _widened(count_rows(*batch) if weight is None else weight)
        return (weight, *jax.tree.map(without_nan, (loss, gradients))), changed, logged

    def _loss(self, trained: Arrays, carried: Carried, batch: Batch, rng_and_step: Any) -> tuple[Any, Any]:
        streams = streams_of(self._distribution.rank, self._structure, carried.untrained)
        own = carried.untrained | streams
        variables = self._structure.join(trained | own, training=True)
        context = context_for(rng_and_step, variables, carried.state, training=True)
        objective = as_objective(self._loss_fn(context, batch))
        if shape := jnp.shape(objective.loss):
            raise ConfigError(f"An objective's loss is one number, the batch's mean, but this one has shape {shape}.")
        untrained = self._structure.changes(variables, own) | {name: carried.untrained[name] for name in streams}
        changed = Carried(
            trees.conform(untrained, carried.untrained, "The variables"),
            trees.conform(context.state, carried.state, "context.state"),
        )
        for name, value in context.logged.items():
            if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
                raise ConfigError(f"context.log takes numbers or arrays, but {name!r} is a {type(value).__name__}.")
        return _widened(objective.loss), (objective.weight, changed, context.logged)

    def _update(
        self,
        trained: Arrays,
        slots: Any,
        changed: Carried,
        loss: Any,
        gradients: Arrays,
        logged: dict[str, Any],
        loss_at: Callable[[Any], Any],
        exact: Any,
    ) -> tuple[Arrays, Any, Carried, Report]:
        squares = self._squares([gradients[name] for name in self._names], exact)
        if self._clip_norm:
            factor = jnp.minimum(1, self._clip_norm / jnp.sqrt(sum(squares)))
            gradients = {name: (gradient * factor).astype(gradient.dtype) for name, gradient in gradients.items()}
        new_trained, new_slots = self._optimizer.apply(trained, slots, gradients, loss, loss_at)
        if (rate := self._optimizer.rate(slots, new_slots)) is not None:
            logged = {"learning_rate": rate} | logged
        return new_trained, new_slots, changed, Report(jnp.concatenate([loss[None], squares]), logged)

    def _squares(self, gradients: list[jax.Array], exact: Any) -> jax.Array:
        """Returns each gradient's sum of squares, or, unless `exact`, perhaps only a number that is as finite as that.

        On a CPU, squaring takes a pass over memory of its own, 5% of a small step. `exact` is an array, so that asking
        for norms runs the same compiled program, and cannot change how the weights round.
        """

        def sums_of_squares() -> jax.Array:  # `vdot` flattens its arguments, which would gather the shards.
            wide = map(_widened, gradients)
            return jnp.stack([jnp.square(each).sum() if self._is_sharded else jnp.vdot(each, each) for each in wide])

        def squares_of_sums() -> jax.Array:
            return jnp.square(jnp.stack([_widened(each).sum() for each in gradients]))

        if self._clip_norm or self._is_sharded or jax.default_backend() != "cpu":
            return sums_of_squares()
        return jax.lax.cond(exact, sums_of_squares, squares_of_sums)


def _widened(value: Any) -> jax.Array:
    """Sums in half precision would lose the smaller terms."""
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))


def _on_host(tree: Any, *, floats: bool) -> dict[str, np.ndarray]:
    """Returns either the floating-point leaves or all the others."""
    return {
        jax.tree_util.keystr(path): trees.stored(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if jnp.issubdtype(leaf.dtype, jnp.floating) == floats
    }


def _no_loss(tree: Any) -> Any:
    raise ConfigError(
        "An optimizer that computes the loss again, as a line search, Sophia and opaque SAM do, needs each step to be "
        "one batch: no accumulation, one worker."
    )
