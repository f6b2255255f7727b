"""An optax optimizer bound to a model: its update, its state under lasting names, and its learning rate."""

import collections
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import contrib

from estimator.backends.jax import sharding, trees
from estimator.backends.jax.trees import Arrays, Structure
from estimator.errors import CheckpointError, ConfigError, EstimatorError

_log = logging.getLogger(__name__)

_SCHEDULE_COUNT = "ScaleByScheduleState/count"


class BoundOptax:
    """Owns `slots`, the leaves of the optimizer's state. The optimizer itself sees the model's own pytree."""

    def __init__(self, optimizer: Any, structure: Structure, trained: Arrays) -> None:
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._structure = structure
        state = optimizer.init(structure.only(trained))
        self._kinds = {type(record) for record in _records(state)}
        if contrib.DifferentiallyPrivateAggregateState in self._kinds:
            raise ConfigError(
                "optax's dpsgd and differentially_private_aggregate need a gradient for each example, and would take "
                "the batch's for those. Use another optimizer, or a Step of your own."
            )
        self.has_evaluation_weights = bool(self._kinds & {contrib.ScheduleFreeState, contrib.SAMState})
        leaves, self._treedef = jax.tree.flatten(state)
        copies = [trees.owned(leaf) for leaf in leaves]  # A state may hold the weights, or one array twice.
        self.slots = sharding.replicated_beside(copies, trained)
        self._names = list(_numbered(_slot_names(state)))
        self._scalings = list(_scalings(optimizer.update, set()))

    def apply(
        self, trained: Arrays, slots: list[Any], gradients: Arrays, loss: Any, loss_at: Callable[[Any], Any]
    ) -> tuple[Arrays, list[Any]]:
        """Returns new weights and slots. The loss is for the optimizers that want more than gradients."""
        weights = self._structure.only(trained)
        tree = self._structure.only(gradients)
        extras = {"value": loss, "grad": tree, "value_fn": loss_at}
        if contrib.SAMState in self._kinds:  # These two refuse any argument but their own.
            extras = {"grad_fn": lambda at, _: jax.grad(loss_at)(at)}
        elif contrib.HutchinsonState in self._kinds:
            extras = {"obj_fn": loss_at}
        try:
            updates, state = self._optimizer.update(tree, jax.tree.unflatten(self._treedef, slots), weights, **extras)
        except jax.errors.ConcretizationTypeError as error:
            raise ConfigError(
                "The optimizer or its schedule branches in Python on the step or a gradient, which jit cannot do. "
                "Use a schedule from optax, such as optax.cosine_decay_schedule, or write yours with jax.numpy."
            ) from error
        except EstimatorError:
            raise
        except (AttributeError, TypeError, ValueError) as error:
            kinds = ", ".join(sorted(kind.__name__.removesuffix("State") for kind in self._kinds - {optax.EmptyState}))
            raise ConfigError(
                f"The optimizer ({kinds or 'with no state'}) cannot make an update from the gradients, the weights and "
                f"{', '.join(extras)}: {error}. Use another optimizer, or a Step of your own."
            ) from error
        new_slots = trees.conform(jax.tree.leaves(state), slots, "The optimizer's state")
        return self.named(optax.apply_updates(weights, updates), trained), new_slots

    def evaluation_weights(self, trained: Arrays, slots: list[Any]) -> Arrays:
        """Returns the model's true weights, where the optimizer has gradients taken at others."""
        names = trees.by_name(self._structure.only({name: name for name in trained}))
        found = dict(trained)
        for record in _records(jax.tree.unflatten(self._treedef, slots)):
            if isinstance(record, contrib.ScheduleFreeState):
                for path, z in trees.by_name(record.z).items():  # Under a mask, it has only some.
                    if path not in names:
                        raise ConfigError("A schedule-free optimizer cannot go inside optax.flatten. Remove that.")
                    found[names[path]] = contrib.schedule_free_eval_params(record._replace(z=z), trained[names[path]])
            elif isinstance(record, contrib.SAMState):
                for path, cached in trees.by_name(record.cache).items():
                    found[names[path]] = jnp.where(record.steps_since_sync, cached, trained[names[path]])
        return {name: array.astype(trained[name].dtype) for name, array in found.items()}

    def named(self, tree: Any, trained: Arrays) -> Arrays:
        """Undoes `Structure.only`."""
        names = jax.tree.leaves(self._structure.only({name: name for name in trained}))
        return dict(zip(names, jax.tree.leaves(tree), strict=True))

    def rate(self, before: list[Any], after: list[Any]) -> Any:
        """Returns the learning rate of the update between these slots, or None unless there is just one."""
        injected = [slot for name, slot in zip(self._names, after, strict=True) if "hyperparams/learning_rate" in name]
        if injected or len(self._scalings) != 1:
            return injected[0] if len(injected) == 1 else None
        scaling = self._scalings[0]
        if not callable(scaling):
            return -scaling
        return -scaling(before[self._names.index(_SCHEDULE_COUNT)]) if _SCHEDULE_COUNT in self._names else None

    def state_dict(self) -> dict[str, Any]:
        return {"slots": trees.all_stored(dict(zip(self._names, self.slots, strict=True)))}

    def load_state_dict(self, state: Mapping[str, Any], steps_done: int) -> None:
        """Copies `state` in. Slots that it lacks, because the optimizer was changed, start afresh with a warning."""
        saved = state["slots"]
        for index, (name, slot) in enumerate(zip(self._names, self.slots, strict=True)):
            if name == _SCHEDULE_COUNT and name not in saved:  # A new schedule joins the run where it is.
                self.slots[index] = trees.restored(np.asarray(steps_done), slot)
            elif name in saved and "/hyperparams/" not in name:  # Those are settings, and today's are in force.
                if not trees.is_key(slot) and saved[name].shape != slot.shape:
                    raise CheckpointError(
                        f"The optimizer's saved {name!r} has shape {saved[name].shape}, but is now built as "
                        f"{slot.shape}. To train with the changed optimizer, warm-start a new model_dir from this one."
                    )
                self.slots[index] = trees.restored(saved[name], slot)
        missing = set(self._names) - saved.keys()
        unused = saved.keys() - set(self._names)
        if missing or unused:
            kinds = ({"/".join(name.split("/")[:2]) for name in names} for names in (missing, unused))
            _log.warning(
                "The optimizer differs from the saved one. Slots started afresh: %s. Slots dropped: %s.",
                *(", ".join(sorted(names)) or "none" for names in kinds),
            )


def _slot_names(state: Any) -> Iterator[str]:
    """Names each leaf after the record that holds it, as in `ScaleByAdamState/mu/w`.

    A position would not do: adding a link to a chain must not cost the others their state.
    """

    def is_record(node: Any) -> bool:
        return node is not state and isinstance(node, tuple) and type(node).__name__.endswith("State")

    for path, node in jax.tree.leaves_with_path(state, is_leaf=is_record):
        yield from _slot_names(node) if is_record(node) else [f"{type(state).__name__}/{trees.path_name(path)}"]


def _records(state: Any) -> list[Any]:
    """Returns the states of all the transformations that make up an optimizer."""
    nodes: list[Any] = []
    jax.tree.leaves(state, is_leaf=lambda node: bool(cast(Any, nodes).append(node)))  # It is asked about every node.
    return [node for node in nodes if type(node).__name__.endswith("State")]


def _numbered(names: Iterator[str]) -> Iterator[str]:
    seen: collections.Counter[str] = collections.Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"


def _scalings(part: Any, seen: set[int]) -> Iterator[float | Callable[[Any], Any]]:
    """Yields the factor or schedule of each `scale` link. optax keeps them only in closures; they are just charted."""
    if id(part) in seen:
        return
    seen.add(id(part))
    if inspect.isfunction(part) and inspect.getfile(part).startswith(optax.__path__[0]):
        captured = inspect.getclosurevars(part).nonlocals
        maker = part.__qualname__.partition(".")[0]
        if argument := {"scale": "step_size", "scale_by_schedule": "step_size_fn"}.get(maker):
            if argument in captured:
                yield captured[argument]
            return
        part = captured
    if isinstance(part, dict | tuple | list):
        for item in part.values() if isinstance(part, dict) else part:
            yield from _scalings(item, seen)
