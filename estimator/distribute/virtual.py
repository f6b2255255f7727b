"""Virtual workers: a fixed number of them, shared out among however many processes there are.

Floating-point addition is not associative, so their arrays are always added up along the same binary tree. A process
adds the subtrees that lie within its own virtual workers, and the processes finish the tree together.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from estimator.distribute.base import Distribution, Value
from estimator.optimizers.gradients import SparseRows

Terms = dict[str, Any]  # Arrays or SparseRows, by name.
Total = TypeVar("Total")

_PURPOSE = "finish the step"


class VirtualWorkers(Distribution):
    """A Distribution whose processes act for `count` virtual workers. `rank` and `num_replicas` are of processes."""

    def __init__(self, processes: Distribution, count: int) -> None:
        self._processes = processes
        self._count = count
        self.rank = processes.rank
        self.num_replicas = processes.num_replicas
        each = count // self.num_replicas
        owned = [range(start, start + each) for start in range(0, count, each)]
        self._own = owned[self.rank]
        self._subtrees = [_subtrees_within(workers, range(count)) for workers in owned]

    @property
    def num_workers(self) -> int:
        return self._count

    @property
    def own_workers(self) -> range:
        return self._own

    def sum(self, terms_of: Callable[[int], Terms]) -> Terms:
        """Returns the sum of `terms_of(worker)` over all virtual workers, with the same bits however they are spread.

        Terms of one name have one type. A worker may leave a name out. The arrays are used up, as sums go into them.
        """
        self.has_averaged = True
        ours = [
            _along_tree(subtree, lambda workers: terms_of(workers[0]) if len(workers) == 1 else None, _add_terms)
            for subtree in self._subtrees[self.rank]
        ]
        return ours[0] if self.num_replicas == 1 else self._sum_across_processes(ours)

    def mean(self, values: Mapping[str, Any], weight: float = 1.0) -> dict[str, Any]:
        return self._processes.mean(values, weight)

    def any(self, flag: bool, purpose: str = "agree") -> bool:
        return self._processes.any(flag, purpose)

    def gather(self, value: Value, purpose: str = "share their results") -> list[Value]:
        return self._processes.gather(value, purpose)

    def broadcast(self, value: Value, purpose: str = "send its state") -> Value:
        return self._processes.broadcast(value, purpose)

    def together(self) -> contextlib.AbstractContextManager[Any]:
        return self._processes.together()

    def _sum_across_processes(self, ours: list[Terms]) -> Terms:
        """Sparse rows are gathered. Dense arrays travel in one flat buffer for each dtype."""
        outlines = [{name: _outline(value) for name, value in terms.items()} for terms in ours]
        total: Terms = {}
        shapes: dict[str, dict[str, tuple[int, ...]]] = {}  # By dtype.
        for outline in itertools.chain(*self.gather(outlines, _PURPOSE)):
            for name, found in outline.items():
                if "rows" in found:
                    _add_terms(total, {name: SparseRows(*found["rows"])})
                else:
                    total[name] = None  # Holds its place: the order of the names decides how a norm rounds.
                    shapes.setdefault(found["dtype"], {})[name] = found["shape"]
        for dtype, layout in shapes.items():
            total |= self._sum_dense(ours, layout, np.dtype(dtype))
        return total

    def _sum_dense(self, ours: list[Terms], shapes: Mapping[str, tuple[int, ...]], dtype: np.dtype) -> Terms:
        bounds = list(itertools.accumulate(map(math.prod, shapes.values()), initial=0))
        places = dict(zip(shapes, itertools.starmap(slice, itertools.pairwise(bounds)), strict=True))
        nothing = -np.zeros((), dtype)  # Adding -0.0 changes no bit, whereas 0.0 would change a -0.0.
        flat = np.empty((len(ours), (bounds[-1] // self.num_replicas + 1) * self.num_replicas), dtype)
        flat[:, bounds[-1] :] = 0
        for row, terms in zip(flat, ours, strict=True):
            for name, place in places.items():
                row[place] = np.ravel(terms.get(name, nothing))

        def finish(rows: np.ndarray) -> np.ndarray:
            known = dict(zip(itertools.chain(*self._subtrees), rows, strict=True))
            return _along_tree(range(self._count), known.get, _add)

        processes: Any = self._processes  # A DataParallel, which cannot be imported without torch.
        sums = processes.reduce(flat, list(map(len, self._subtrees)), finish)
        return {name: sums[place].reshape(shapes[name]) for name, place in places.items()}


def _halves(workers: range) -> tuple[range, range]:
    return workers[: len(workers) // 2], workers[len(workers) // 2 :]


def _subtrees_within(own: range, tree: range) -> list[range]:
    """Returns the largest subtrees that hold only `own` workers, from left to right."""
    if tree[0] in own and tree[-1] in own:
        return [tree]
    return [found for half in _halves(tree) for found in _subtrees_within(own, half)] if len(tree) > 1 else []


def _along_tree(tree: range, known: Callable[[range], Total | None], add: Callable[[Total, Total], Total]) -> Total:
    """Adds up depth first, so that it holds only one partial sum for each level."""
    total = known(tree)
    return functools.reduce(add, (_along_tree(half, known, add) for half in _halves(tree))) if total is None else total


def _add_terms(total: Terms, terms: Terms) -> Terms:
    for name, value in terms.items():
        total[name] = _add(total[name], value) if name in total else value
    return total


def _add(total: Any, value: Any) -> Any:
    if isinstance(total, SparseRows):
        return SparseRows(*map(np.concatenate, zip(total, value, strict=True)))
    with np.errstate(all="ignore"):  # The guard against NaN reports it.
        return np.add(total, value, out=total)


def _outline(value: Any) -> dict[str, Any]:
    if isinstance(value, SparseRows):
        return {"rows": tuple(value)}
    return {"dtype": value.dtype.name, "shape": value.shape}
