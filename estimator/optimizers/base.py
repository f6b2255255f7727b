"""Optimizer, the base of all update rules, and the BoundOptimizer that applies one in place and owns its state."""

import functools
import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from estimator.errors import CheckpointError, ConfigError, check_number
from estimator.optimizers.gradients import Gradients, SparseRows, coalesced
from estimator.optimizers.packing import Pack, Slots
from estimator.schedules import Schedule

_log = logging.getLogger(__name__)

# A rule makes a dozen passes over five arrays. In chunks of this size, all passes but the first stay in the cache.
# Smaller chunks lose more to NumPy's cost per call than they gain.
_CHUNK_BYTES = 512 * 1024
_CACHE_LINE = 64

# Where a gradient stays zero, as for a dead ReLU, moments decay into denormal numbers, on which arithmetic is many
# times slower. So every _FLUSH_EVERY updates, those below _FLUSH_MARGIN times the smallest normal are zeroed.
_FLUSH_EVERY = 64
_FLUSH_MARGIN = 2.0**20

_MAX_PACKED_SIZE = 8192  # Values in a variable. Beyond this, copying it in and out costs more than the calls saved.
_MIN_PACKED_VARIABLES = 4
_PACKABLE: set[Callable[..., None]] = set()

Method = TypeVar("Method", bound=Callable[..., None])


def packable(update: Method) -> Method:
    """Marks an `update` that looks at no other value of a chunk, such as for its norm. An override is not marked."""
    _PACKABLE.add(update)
    return update


class Chunk(NamedTuple):
    """A slice of one variable, as `Optimizer.update` gets it: vectors of one length and dtype.

    Attributes:
        weights: To be changed in place.
        gradient: The caller's memory: never to be written to.
        slots: The arrays that `Optimizer.slots` named, by name, to be changed in place.
    """

    weights: np.ndarray
    gradient: np.ndarray
    slots: Slots
    scratch: np.ndarray  # Two rows of working space, with arbitrary contents.


@dataclass(frozen=True)
class Optimizer(ABC):
    """An elementwise update rule. A subclass writes `update`, and `slots` if it keeps something for each weight."""

    learning_rate: float | Schedule

    def __post_init__(self) -> None:
        if not callable(self.learning_rate):
            self._check("learning_rate")

    def slots(self) -> dict[str, float]:
        """Returns the name and initial value of each array that is kept beside a variable."""
        return {}

    @abstractmethod
    def update(self, chunk: Chunk, rate: float, count: int) -> None:
        """Changes `chunk.weights` and `chunk.slots` in place. `count` is the number of updates, this one included."""

    def rate(self, step: int) -> float:
        """Returns the learning rate at `step`, counted from 1."""
        rate = float(self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate)
        if not 0 <= rate < math.inf:
            raise ConfigError(f"The schedule gave the rate {rate} at step {step}; a rate is finite and 0 or more.")
        return rate

    def rates_by_tag(self, step: int) -> dict[str, float]:
        """Returns the learning rate at `step` under its summary tag."""
        return {"learning_rate": self.rate(step)}

    def bind(self, variables: Mapping[str, np.ndarray]) -> "BoundOptimizer":
        """Returns a BoundOptimizer, with fresh slots, that changes these arrays in place."""
        return BoundOptimizer(variables, dict.fromkeys(variables, self))

    def warm_start_slots(self, weights: np.ndarray, slots: Mapping[str, np.ndarray]) -> None:  # noqa: B027
        """Changes fresh slots so that training goes on from these weights."""

    def _check(self, *names: str, positive: bool = False, below: float = math.inf) -> None:
        for name in names:
            check_number(name, getattr(self, name), positive=positive, below=below, of=self)
            # A NumPy float64 would drag float32 arithmetic up to double precision.
            object.__setattr__(self, name, float(getattr(self, name)))


class BoundOptimizer:
    """Optimizers bound to variables. It holds on to the arrays, so change those in place and never swap them."""

    def __init__(self, variables: Mapping[str, np.ndarray], optimizers: Mapping[str, Optimizer]) -> None:
        for name, variable in variables.items():
            _check_variable(name, variable)
        self._variables = dict(variables)
        self._optimizers = dict(optimizers)
        self._updates = 0
        self._packs: list[tuple[Optimizer, Pack]] = []
        packed: dict[str, Slots] = {}
        for names in _pack_groups(variables, optimizers):
            pack = Pack({name: variables[name] for name in names}, optimizers[names[0]].slots())
            self._packs.append((optimizers[names[0]], pack))
            packed |= pack.slots()
        self._slots = {
            name: packed.get(name) or {slot: aligned(variable, fill) for slot, fill in optimizers[name].slots().items()}
            for name, variable in variables.items()
        }
        # Two rows for the rule, and one for a gradient that needs casting.
        dtypes = {variable.dtype for variable in variables.values()}
        self._scratch = {dtype: aligned(np.empty((3, _CHUNK_BYTES // dtype.itemsize), dtype)) for dtype in dtypes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a deep copy, views have become arrays of their own."""
        vars(self).update(state)
        for _, pack in self._packs:
            self._slots |= pack.slots()

    def apply(self, gradients: Gradients, step: int) -> None:
        """Updates the variables that have a gradient, at the rate for `step`. If one does not fit, none is changed.

        SparseRows touch only their own rows: elsewhere, moments and weights do not decay.
        """
        checked = {name: self._checked(name, gradient) for name, gradient in gradients.items()}
        optimizers = {id(self._optimizers[name]): self._optimizers[name] for name in checked}
        rates = {key: optimizer.rate(step) for key, optimizer in optimizers.items()}
        self._updates += 1
        for optimizer, pack in self._packs:
            if id(optimizer) in rates:
                pack.update(checked, functools.partial(self._update, optimizer, rates[id(optimizer)]))
        for name, gradient in checked.items():  # Those that no pack has taken.
            optimizer = self._optimizers[name]
            update = self._update_rows if isinstance(gradient, SparseRows) else self._update
            update(optimizer, rates[id(optimizer)], self._variables[name], self._slots[name], gradient)

    def warm_start(self) -> None:
        """Fits the fresh slots to the present weights, for a rule that derives its weights from its slots."""
        for name, optimizer in self._optimizers.items():
            optimizer.warm_start_slots(self._variables[name], self._slots[name])

    def state_dict(self) -> dict[str, Any]:
        """Returns the number of updates and the live slot arrays, not copies."""
        return {"updates": self._updates, "slots": {name: dict(slots) for name, slots in self._slots.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies `state` in. Slots that it lacks, because the optimizer was changed, start afresh with a warning."""
        saved = {(name, slot): value for name, slots in state["slots"].items() for slot, value in slots.items()}
        live = {(name, slot): array for name, slots in self._slots.items() for slot, array in slots.items()}
        for (name, slot), array in live.items():
            if (shape := np.shape(saved.get((name, slot), array))) != array.shape:
                raise CheckpointError(
                    f"The optimizer's saved {slot!r} for {name!r} has shape {shape}, but the variable has shape "
                    f"{array.shape}. To train the changed model, use a new model_dir."
                )
        for (name, slot), array in live.items():
            array[...] = saved.get((name, slot), self._optimizers[name].slots()[slot])
        missing = live.keys() - saved.keys()
        unused = saved.keys() - live.keys()
        # Fresh moments need their bias correction from the start, or the next steps are several times too long.
        self._updates = 0 if missing else int(state["updates"])
        if missing or unused:
            _log.warning(
                "The optimizer differs from the saved one. Slots started afresh: %s. Slots dropped: %s.",
                *(", ".join(sorted({slot for _, slot in keys})) or "none" for keys in (missing, unused)),
            )

    def _checked(self, name: str, gradient: np.ndarray | SparseRows) -> Any:
        if name not in self._variables:
            raise ValueError(f"There is a gradient for {name!r}, but the variables are {list(self._variables)}.")
        shape = self._variables[name].shape
        if not isinstance(gradient, SparseRows):
            gradient = np.asarray(gradient)
            if gradient.shape != shape:
                raise ValueError(f"Variable {name!r} has shape {shape}, but its gradient has shape {gradient.shape}.")
            return gradient
        rows = coalesced(gradient)
        indices, values = rows
        if not shape or values.shape[1:] != shape[1:]:
            raise ValueError(f"Variable {name!r} has shape {shape}, but its gradient's rows are {values.shape[1:]}.")
        if indices.size and not 0 <= indices[0] <= indices[-1] < shape[0]:
            raise ValueError(
                f"Variable {name!r} has {shape[0]} rows, but its gradient names rows {indices[0]} to {indices[-1]}."
            )
        return rows

    def _update_rows(self, rule: Optimizer, rate: float, table: np.ndarray, slots: Slots, gradient: SparseRows) -> None:
        rows = table.take(gradient.indices, axis=0)
        slot_rows = {slot: array.take(gradient.indices, axis=0) for slot, array in slots.items()}
        self._update(rule, rate, rows, slot_rows, gradient.values)
        table[gradient.indices] = rows
        for slot, array in slots.items():
            array[gradient.indices] = slot_rows[slot]

    def _update(self, rule: Optimizer, rate: float, weights: np.ndarray, slots: Slots, gradient: np.ndarray) -> None:
        weights = weights.ravel()
        gradient = gradient.ravel()
        slots = {slot: array.ravel() for slot, array in slots.items()}
        buffer = self._scratch[weights.dtype]
        for start in range(0, weights.size, buffer.shape[1]):
            span = slice(start, start + buffer.shape[1])
            grad = gradient[span]
            if grad.dtype != weights.dtype:
                np.copyto(buffer[2, : grad.size], grad)
                grad = buffer[2, : grad.size]
            slot_slices = {slot: array[span] for slot, array in slots.items()}
            chunk = Chunk(weights[span], grad, slot_slices, buffer[:2, : grad.size])
            rule.update(chunk, rate, self._updates)
            if self._updates % _FLUSH_EVERY == 0:  # By the saved count, so that a resumed run flushes in step.
                _flush_tiny_slots(chunk)


def _pack_groups(variables: Mapping[str, np.ndarray], optimizers: Mapping[str, Optimizer]) -> list[list[str]]:
    """Returns the names of the variables that can share each Pack."""
    if _overlap(variables.values()):  # Tied weights get each of their updates in turn.
        return []
    found: dict[tuple[int, np.dtype], list[str]] = {}
    for name, variable in variables.items():
        if 0 < variable.size <= _MAX_PACKED_SIZE and type(optimizers[name]).update in _PACKABLE:
            found.setdefault((id(optimizers[name]), variable.dtype), []).append(name)
    return [names for names in found.values() if len(names) >= _MIN_PACKED_VARIABLES]


def _overlap(arrays: Iterable[np.ndarray]) -> bool:
    spans = sorted((array.ctypes.data, array.nbytes) for array in arrays if array.size)
    return any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans))


def _flush_tiny_slots(chunk: Chunk) -> None:
    keep = chunk.scratch[0]
    for slot in chunk.slots.values():
        np.abs(slot, out=keep)
        np.greater_equal(keep, np.finfo(slot.dtype).tiny * _FLUSH_MARGIN, out=keep)
        slot *= keep


def aligned(like: np.ndarray, value: float = 0.0) -> np.ndarray:
    """Like `np.full_like`, but starting on a cache line. Pages of zeros take no memory until they are written to."""
    memory = np.zeros(like.nbytes + _CACHE_LINE, np.uint8)
    array = np.ndarray(like.shape, like.dtype, memory.data, offset=-memory.ctypes.data % _CACHE_LINE)
    if value:
        array.fill(value)
    return array


def _check_variable(name: str, variable: object) -> None:
    if not isinstance(variable, np.ndarray):
        problem = f"is a {type(variable).__name__}"
    elif variable.dtype not in (np.float32, np.float64):
        problem = f"has dtype {variable.dtype}"
    elif not (variable.flags.c_contiguous and variable.flags.writeable):
        problem = "is read-only or not C-contiguous"
    else:
        return
    raise ConfigError(
        f"Variable {name!r} {problem}, but an optimizer updates float32 or float64 arrays in place. "
        "Build it with np.array(value, dtype=np.float32, order='C')."
    )
