"""From whatever an input_fn returns to our batches, and to the place in them at which a `train` goes on."""

import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from estimator.compat import dataset as datasets
from estimator.compat.dataset import Dataset
from estimator.compat.tensors import as_array, as_arrays, compute, sources_of
from estimator.compat.unsupported import refuse
from estimator.data.batches import Batch, fingerprint, is_data_frame
from estimator.errors import ConfigError, DataError

_log = logging.getLogger(__name__)


def numpy_input_fn(
    x: Any,
    y: Any = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool | None = None,
    queue_capacity: int = 1000,
    num_threads: int = 1,
) -> Callable[[], Any]:
    """Returns an input_fn over arrays. A shuffle is of the whole epoch, and the order depends on no thread."""
    if not isinstance(shuffle, bool):
        raise ConfigError(f"shuffle must be given as True (to train) or False (to predict), not {shuffle!r}.")

    def input_fn() -> Any:
        rows = Dataset.from_tensor_slices(x if y is None else (x, y))
        if shuffle:  # Each of TensorFlow's threads made `num_epochs` passes of its own.
            rows = rows.shuffle(2**31).repeat(num_threads)
        return rows.repeat(num_epochs).batch(batch_size).make_one_shot_iterator().get_next()

    return input_fn


def pandas_input_fn(
    x: Any,
    y: Any = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool | None = None,
    queue_capacity: int = 1000,
    num_threads: int = 1,
    target_column: str = "target",
) -> Callable[[], Any]:
    """Like `numpy_input_fn`, over a DataFrame. `target_column` only named the labels inside TensorFlow."""
    if not is_data_frame(x):
        raise ConfigError(f"x must be a DataFrame, not a {type(x).__name__}. For arrays, use numpy_input_fn.")
    if y is not None and not np.array_equal(x.index, y.index):
        raise DataError("The indexes of x and y differ, so their rows may not belong together. Align them.")
    features = {name: np.array(x[name]) for name in x.columns}
    return numpy_input_fn(features, y, batch_size, num_epochs, shuffle, queue_capacity, num_threads)


class Input:
    """The result of one call of an input_fn: a Dataset, an iterator's tensors, or constants.

    Attributes:
        is_constant: Whether it is one batch, which TensorFlow would give again at every step.
    """

    def __init__(self, input_fn: Any, offered: Mapping[str, Any]) -> None:
        """`offered` holds the arguments, such as `mode`, that the function may ask for."""
        if not callable(input_fn):
            raise ConfigError(f"input_fn must be a function, not a {type(input_fn).__name__}. Write `lambda: ...`.")
        parameters = inspect.signature(input_fn).parameters
        bound = input_fn.keywords if isinstance(input_fn, functools.partial) else {}
        result = input_fn(**{name: each for name, each in offered.items() if name in parameters and name not in bound})
        self._outputs, sources = None, sources_of(result)
        self.is_constant = not (sources or isinstance(result, Dataset))
        if isinstance(result, Dataset):
            self._dataset = result
        elif self.is_constant:
            self._dataset = Dataset.from_tensors(_split(result)).repeat()
        elif all("dataset" in vars(source) for source in sources):
            self._outputs, self._sources = result, list(map(id, sources))
            parts = tuple(source.dataset for source in sources)
            self._dataset = parts[0] if len(parts) == 1 else Dataset.zip(parts)
        else:
            refuse("placeholders in an input_fn", "Return a tf.data.Dataset, or use tf.estimator.inputs.numpy_input_fn")
        self.is_endless = datasets.is_endless(self._dataset)

    def batches(self, key: datasets.Key = (0, 0), start: int = 0) -> Iterator[tuple[Any, Any]]:
        """Yields (features, labels), from batch number `start` on."""
        for element in datasets.values(self._dataset, key, start):
            if self._outputs is not None:
                fed = dict(zip(self._sources, element if len(self._sources) > 1 else [element], strict=True))
                element = compute(self._outputs, lambda source, fed=fed: fed[id(source)])  # type: ignore[misc]
            yield as_arrays(_split(element))

    def has(self, key: datasets.Key, count: int) -> bool:
        """Tells whether there are at least `count` batches."""
        return self.is_endless or any(itertools.islice(datasets.references(self._dataset, key), count - 1, None))


class UsedUp(Exception):
    """Earlier steps have read all of the input."""


class TrainingInput:
    """The input_fn that our `fit` gets. Its position follows from the global step.

    The model's checkpoints hold `reading`: the step at which the input was begun, its first batch's fingerprint, and
    the `steps` of the call with the step at which they end.

    Args:
        wanted: With this many batches left the input goes on, and otherwise it starts again, as it did at each of
            TensorFlow's calls. 0 always goes on, and None always starts a finite input again.
    """

    def __init__(
        self, source: Input, engine: Any, convert: Callable[..., Batch], wanted: int | None, call: dict[str, Any]
    ) -> None:
        self._source, self._engine, self._convert, self._wanted, self._call = source, engine, convert, wanted, call

    def __call__(self) -> "_Batches":
        return _Batches(self._batches(self._key, max(self._engine.graph.steps_done - self._key[1], 0)))

    def _batches(self, key: datasets.Key, start: int) -> Iterator[Batch]:
        batches = itertools.starmap(self._convert, self._source.batches(key, start))
        if first := next(batches, None):
            yield first
        elif start:
            raise UsedUp
        yield from batches

    @functools.cached_property
    def _key(self) -> datasets.Key:
        graph, saved = self._engine.graph, self._engine.saved_reading if self._engine.graph.steps_done else None
        key = graph.seed, graph.steps_done
        if saved and self._fingerprint(old := (graph.seed, saved["origin"])) != saved["first_batch"]:
            level = logging.INFO if self._engine.outcome else logging.WARNING
            _log.log(level, "The input differs from that of step %d. Weights go on; the input starts afresh.", key[1])
        elif saved and (self._source.is_endless or self._goes_on(old, key[1] - old[1])):
            key = old
        self._engine.reading = {"origin": key[1], "first_batch": self._fingerprint(key), **self._call}
        return key

    def _goes_on(self, key: datasets.Key, done: int) -> bool:
        return self._wanted is not None and (not self._wanted or self._source.has(key, done + self._wanted))

    def _fingerprint(self, key: datasets.Key) -> str:
        return fingerprint(next(self._source.batches(key), None))


class _Batches:
    """Batches that begin in the right place. They claim a state, or a resumed run would skip some of them."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Batch]:
        return self._batches

    def state_dict(self) -> dict[str, Any]:
        return {"follows_global_step": True}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


def _split(element: Any) -> tuple[Any, Any]:
    is_pair = isinstance(element, tuple) or (isinstance(element, list) and element and isinstance(element[0], Mapping))
    if element is None or (is_pair and len(element) not in (1, 2)):
        raise DataError(f"An input_fn must give features or (features, labels), not {element!r:.80}.")
    features, labels = (*element, None)[:2] if is_pair else (element, None)
    return features if isinstance(features, Mapping) else as_array(features), labels
