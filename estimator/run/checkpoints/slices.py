"""Sharded arrays: one worker's Slice on its way into a checkpoint, and all the slices Joined on the way out."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from estimator.run.checkpoints import large_arrays


class Slice(large_arrays.Remote):
    """This worker's part of an array of `shape`. The workers' parts follow one another along `axis`, by rank.

    Attributes:
        fetch: Returns the whole array, if the other workers can be asked for their parts.
    """

    def __init__(self, local: np.ndarray, shape: tuple[int, ...], axis: int) -> None:
        self.local = local
        self.shape = shape
        self.axis = axis
        self.dtype = local.dtype
        self.fetch: Callable[[], np.ndarray] | None = None

    def blocks(self) -> Iterator[np.ndarray]:
        yield self.copy()

    def copy(self) -> np.ndarray:
        if self.fetch is None:
            raise TypeError("This worker holds only a slice of the array.")
        return self.fetch()

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.copy()[index]


class Joined(large_arrays.Remote):
    """An array whose slices lie in several files. Indexing it by ranges reads only what they cover."""

    def __init__(self, slices: Sequence[np.ndarray], axis: int, dtype: Any = None) -> None:
        self._slices = slices
        self.axis = axis
        first = slices[0]
        self.shape = (*first.shape[:axis], sum(each.shape[axis] for each in slices), *first.shape[axis + 1 :])
        self.dtype = np.dtype(first.dtype if dtype is None else dtype)
        self.ndim = first.ndim
        self.itemsize = self.dtype.itemsize
        self.nbytes = math.prod(self.shape) * self.itemsize

    def astype(self, dtype: Any, copy: bool = True) -> "Joined":
        return Joined(self._slices, self.axis, dtype)

    def blocks(self) -> Iterator[np.ndarray]:
        rows = large_arrays.rows_in_block(self.shape, self.dtype)
        return (self[(slice(start, start + rows),)] for start in range(0, self.shape[0], rows))

    def copy(self) -> np.ndarray:
        return self[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.copy(), dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        if not (isinstance(index, tuple) and all(isinstance(each, slice) and each.step is None for each in index)):
            return self.copy()[index]
        ranges = [*index, *[slice(None)] * (self.ndim - len(index))]
        start, stop, _ = ranges[self.axis].indices(self.shape[self.axis])
        parts = []
        for each in self._slices:
            ranges[self.axis] = slice(max(start, 0), max(stop, 0))
            parts.append(each[tuple(ranges)])
            start = start - each.shape[self.axis]
            stop = stop - each.shape[self.axis]
        result = np.concatenate(parts, self.axis).astype(self.dtype, copy=False)
        for each in self._slices:
            large_arrays.release(each)
        return result
