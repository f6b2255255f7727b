"""Runs a model's `transform` on many batches at once, if it treats each row by itself.

Encoding a table takes a few calls for each column however few the rows are, which outweighs a small network's step.
A Dataset reads a window of batches at a time, so these are encoded together, and each batch is a slice of the result.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from estimator.data.batches import Batch, leaves, select
from estimator.data.spec import Window
from estimator.errors import DataError

Transform = Callable[[Any, Any], Batch]
Method = TypeVar("Method", bound=Callable[..., Batch])

_MAX_BYTES = 4 << 20  # Of transformed rows. One-hot columns can be far larger than the window that they come from.


def row_wise(method: Method) -> Method:
    """Marks a `transform` that leaves its input as it is, and whose result for a row depends on that row alone.

    Its features are arrays with a row for each example, or have a method `between(start, stop)` that selects examples.
    An override is not marked, and so gets one batch at a time.
    """
    vars(method)["is_row_wise"] = True
    return method


class WindowTransform:
    """Gives what `transform` would for each batch of a window. It keeps only the rows that it transformed last."""

    def __init__(self, transform: Transform) -> None:
        self._transform = transform
        self._window: Window | None = None
        self._batches = range(0)  # Those of the window that were transformed last.
        self._result: Batch | None = None
        self._at_once = 1  # Until the size of a transformed batch is known.

    def __call__(self, batch: Batch, window: Window, index: int) -> Batch:
        """`batch` is number `index` of `window`."""
        if window is not self._window or index not in self._batches:
            self._transform_from(window, index)
        if self._result is None:
            return self._transform(*batch)
        if len(self._batches) == 1:
            return self._result
        first = window.bounds[self._batches.start]
        (features, labels) = self._result
        start = window.bounds[index] - first
        stop = window.bounds[index + 1] - first
        return {name: _between(value, start, stop) for name, value in features.items()}, _between(labels, start, stop)

    def _transform_from(self, window: Window, index: int) -> None:
        batches = range(index, min(index + self._at_once, len(window.bounds) - 1))
        self._window = window
        self._batches = batches
        self._result = None
        try:
            self._result = self._transform(
                *select(window.rows, slice(window.bounds[index], window.bounds[batches.stop]))
            )
        except DataError:
            return  # These batches go one by one, so that a bad row stops only the step that reads it.
        size = sum(leaf.nbytes for leaf in leaves(self._result))
        self._at_once = max(1, _MAX_BYTES * len(batches) // max(1, size))


def _between(value: Any, start: int, stop: int) -> Any:
    if not isinstance(value, np.ndarray):
        return None if value is None else value.between(start, stop)
    rows = value[start:stop]
    return rows if rows.flags.c_contiguous else rows.copy("K")  # Laid out as a lone batch, so BLAS gives the same bits.
