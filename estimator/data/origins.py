"""Says where each example of a batch came from: "train.csv:123", "data.parquet row 122" or "index 122".

A source takes part by having the method `origins(rows)`, which is `read` for these labels. Lines and the rows of a
sheet count from 1, as in an editor, and all else from 0, as in Python.
"""

import copy
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from estimator.data.batches import count_rows
from estimator.data.containers import is_loader
from estimator.data.cursor import Cursor, DatasetCursor, peek_or_none
from estimator.data.dataset import InputFn
from estimator.data.iterables import IterableCursor
from estimator.data.loaders import LoaderInput
from estimator.errors import DataError


def origins(cursor: Cursor, row_slice: Callable[[int], slice] | None = None) -> list[str] | None:
    """Returns a label for each row of the batch that `cursor.take()` will return, or None if they are unknown.

    The cursor does not move. A `map` or `collate_fn` that keeps the number of rows is taken to keep their order.
    `row_slice` picks a worker's rows, given the size of the whole batch.
    """
    if hasattr(cursor, "own_origins"):  # A ShardedCursor, which asks again about the cursor that it wraps.
        return cursor.own_origins()
    if (batch := peek_or_none(cursor)) is None:
        return None
    labels = None
    is_whole = True
    if isinstance(cursor, DatasetCursor):
        spec, rows = cursor.next_rows()
        labels = spec.source.origins(rows) if hasattr(spec.source, "origins") else None
        is_whole = spec.row_slice is None
        row_slice = row_slice or spec.row_slice
    elif isinstance(cursor, IterableCursor):
        loader, number = cursor.last_fetched()
        sampler = _recording_sampler(loader)
        labels = sampler.origins(number) if sampler is not None else None
    try:
        if labels is None or (is_whole and len(labels) != count_rows(*batch)):
            return None
    except DataError:  # The batch has nothing with one row per example.
        return None
    return labels[row_slice(len(labels))] if row_slice else labels


def watched(input_fn: InputFn) -> InputFn:
    """Returns an input_fn with the same batches, for which `origins` also knows a DataLoader's indices.

    It wraps the function, not an open cursor, because a loader with workers draws its first indices as it is opened.
    The user's loader is left alone: a shallow copy is iterated in its place.
    """
    if isinstance(input_fn, LoaderInput):  # It keeps its type, by which `fit` knows to repeat it.
        return LoaderInput(watched(input_fn.__call__)())
    copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def watched_input_fn() -> Any:
        loader: Any = input_fn()
        if (name := _batch_sampler_attribute(loader)) is None:
            return loader
        # Persistent workers live in `_iterator`, and keep the sampler that they started with from epoch to epoch.
        if loader.persistent_workers and loader in copies:
            return copies[loader]
        twin = copy.copy(loader)
        read_ahead = loader.num_workers * (loader.prefetch_factor or 0)
        vars(twin)[name] = _RecordingSampler(getattr(loader, name), read_ahead)  # A DataLoader refuses `setattr`.
        vars(twin)["_iterator"] = None
        copies[loader] = twin
        return twin

    return watched_input_fn


class _RecordingSampler:
    """A batch sampler that remembers the indices of its latest batches."""

    def __init__(self, sampler: Any, read_ahead: int) -> None:
        self._sampler = sampler
        self._latest: deque[tuple[int, list[Any] | None]] = deque(maxlen=read_ahead + 1)

    def __iter__(self) -> Iterator[Any]:
        self._latest.clear()
        return map(self._record, enumerate(self._sampler))

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)

    def origins(self, number: int) -> list[str] | None:
        """Returns the labels of this batch of the epoch, unless the dataset's keys are something other than indices."""
        if (keys := dict(self._latest).get(number)) is None:
            return None
        try:
            return [f"index {operator.index(key)}" for key in keys]
        except TypeError:
            return None

    def _record(self, numbered: tuple[int, Any]) -> Any:
        number, keys = numbered
        is_sequence = isinstance(keys, list | tuple | range | np.ndarray | sys.modules["torch"].Tensor)
        self._latest.append((number, list(keys) if is_sequence else None))  # Listing an iterator would use it up.
        return keys


def _batch_sampler_attribute(loader: Any) -> str | None:
    """Names the attribute that lists each batch's indices, if `loader` is sure to yield just those batches in order."""
    if not is_loader(loader):
        return None
    data = sys.modules["torch.utils.data"]
    is_plain = all(getattr(type(loader), f) is getattr(data.DataLoader, f) for f in ("__iter__", "_get_iterator"))
    if not is_plain or isinstance(loader.dataset, data.IterableDataset) or not getattr(loader, "in_order", True):
        return None
    if loader.batch_sampler is not None:
        return "batch_sampler"
    return "sampler" if isinstance(loader.sampler, data.BatchSampler) else None


def _recording_sampler(loader: Any) -> _RecordingSampler | None:
    samplers = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
    return next((each for each in samplers if isinstance(each, _RecordingSampler)), None)
