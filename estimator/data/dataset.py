"""Dataset, and the one place where the arguments of fit, evaluate and predict become an input_fn."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

from estimator.data.batches import Batch, select
from estimator.data.containers import is_loader
from estimator.data.copies import KEEPS_COPIES
from estimator.data.loaders import LoaderInput, callable_input
from estimator.data.sources import ArraySource, RowSource
from estimator.data.spec import DatasetSpec, Map
from estimator.errors import ConfigError, check_count

InputFn = Callable[[], Iterable[Any]]
Epochs = int | Literal["auto"] | None


class Dataset:
    """Examples, and how to make (features, labels) batches of them. Every method returns a new Dataset.

    `shard` and `shuffle` act on the examples of an epoch, wherever they stand in the chain. Calling a Dataset returns
    it, so it serves as an `input_fn`. In a run it resumes by seeking; iterated by hand, it takes 0 as the run's seed.
    The seek finds the next example even if the batch size or the number of epochs has changed.
    """

    def __init__(self, source: RowSource) -> None:
        self.spec = DatasetSpec(source)

    @staticmethod
    def from_arrays(x: Any, y: Any = None) -> "Dataset":
        """Wraps data without copying it. A bare array becomes `{"x": x}`; dicts and DataFrames keep their names."""
        return Dataset(ArraySource(x, y))

    def shuffle(self, *, seed: int | None = None) -> "Dataset":
        """Gives each epoch its own order, drawn from the epoch's number and `seed`, by default the run's."""
        return self.with_spec(shuffle=True, seed=seed)

    def repeat(self, num_epochs: int | None = None) -> "Dataset":
        """Makes `num_epochs` passes, or passes without end."""
        if num_epochs is None:
            return self.with_spec(epochs=None, auto_repeat=False)
        num_epochs = check_count("num_epochs", num_epochs)
        return self.with_spec(epochs=self.spec.epochs and self.spec.epochs * num_epochs, auto_repeat=False)

    def batch(self, size: int, drop_remainder: bool = False) -> "Dataset":
        """Groups examples. After `repeat`, batches run across epochs; before it, each epoch ends its own last batch.

        On a Dataset that has batches already, it changes their size.
        """
        spec = self.spec
        span_epochs = spec.span_epochs if spec.batch_size else spec.epochs != 1
        size = check_count("batch_size", size)
        return self.with_spec(batch_size=size, drop_remainder=drop_remainder, span_epochs=span_epochs)

    def map(self, fn: Callable[..., Any], *, random: bool = False, num_threads: int = 1) -> "Dataset":
        """Replaces each batch (before `batch`, each example) by `fn(features, labels)`.

        With `random`, `fn` also gets a NumPy Generator that depends only on the run's seed and the position.
        """
        maps = (*self.spec.maps, Map(fn, random, per_example=self.spec.batch_size is None))
        return self.with_spec(maps=maps, threads=max(self.spec.threads, check_count("num_threads", num_threads)))

    def shard(self, count: int, index: int) -> "Dataset":
        """Keeps every `count`th example, starting with number `index`."""
        if not 0 <= index < check_count("count", count):
            raise ConfigError(f"The index of one of {count} shards is between 0 and {count - 1}, not {index}.")
        outer_count, outer_index = self.spec.shard or (1, 0)
        return self.with_spec(shard=(outer_count * count, outer_index + outer_count * index))

    def prefetch(self, n: int) -> "Dataset":
        """Makes up to `n` batches ahead, in a thread. It pays when reading or `map` is slow."""
        return self.with_spec(prefetch=check_count("n", n))

    @property
    def batches(self) -> int | None:
        """The number of batches in all epochs together, or None if there is no end."""
        return self.spec.batches_from(0)

    def __call__(self) -> "Dataset":
        """Returns the Dataset itself, so that it serves as an `input_fn`."""
        return self

    def __iter__(self) -> Iterator[Batch]:
        for each in self.spec.run(seed=0, position=0):
            yield each.batch if self.spec.batch_size else select(each.batch, 0)

    def with_spec(self, **changes: Any) -> "Dataset":
        """Returns a Dataset whose `spec` has these fields changed."""
        changed = Dataset(self.spec.source)
        changed.spec = dataclasses.replace(self.spec, **changes)
        return changed


def from_reader(source: RowSource, reader: str, batch_size: int, shuffle: bool | None, num_epochs: Epochs) -> Dataset:
    """Returns what a file reader does: one pass in order, as far as its caller has not said otherwise."""
    dataset = Dataset(source).batch(batch_size)
    dataset = dataset.with_spec(reader=reader, shuffle=bool(shuffle), auto_shuffle=shuffle is None, auto_repeat=True)
    return dataset if num_epochs == "auto" else dataset.repeat(num_epochs)


def for_training(input_fn: InputFn, defaults: Mapping[str, Any], *, repeats: bool) -> InputFn:
    """Returns an input_fn in which a reader's Dataset is shuffled and, if it `repeats`, has no end.

    What the reader's caller has chosen holds, and after that the run's recorded `defaults`.
    """

    def settled() -> Iterable[Any]:
        batches = split_as_recorded(input_fn, defaults)()
        if not isinstance(batches, Dataset):
            return batches
        spec = batches.spec
        if spec.auto_shuffle and defaults.get(f"{spec.reader}.shuffle", True):
            batches = batches.shuffle(seed=spec.seed)
        if spec.auto_repeat and defaults.get(f"{spec.reader}.repeat", repeats):
            batches = batches.repeat()
        return batches.with_spec(auto_shuffle=False, auto_repeat=False)

    return settled


def split_as_recorded(input_fn: InputFn, defaults: Mapping[str, Any]) -> InputFn:
    """Returns an input_fn whose `split` parts the copies of a row, if that of a run with these `defaults` did."""

    def parting_copies() -> Iterable[Any]:
        batches = input_fn()
        if isinstance(batches, Dataset) and (source := getattr(batches.spec.source, "parting_copies", None)):
            return batches.with_spec(source=source)
        return batches

    return input_fn if defaults.get(KEEPS_COPIES, True) else parting_copies


def one_pass(dataset: Dataset) -> Dataset:
    """Returns one epoch in the source's order, for collecting statistics. Batches keep their size only for a `map`."""
    spec = dataset.spec
    once = dataset.with_spec(shuffle=False, epochs=1, span_epochs=False)
    if spec.maps and spec.batch_size:
        return once.batch(spec.batch_size, spec.drop_remainder and spec.length >= spec.batch_size)
    return once.batch(min(spec.source.window_rows, 4096))


def as_input_fn(
    x: Any, y: Any, input_fn: Any, *, batch_size: int | None, training: bool, num_epochs: int | None = None
) -> InputFn:
    """Returns `input_fn` as it is, or one over the arrays, or over a DataLoader that stands in the place of either.

    Arrays for training are shuffled and repeated `num_epochs` times (None: without end); others make one ordered pass.
    Without a `batch_size`, a batch holds every row.
    """
    if input_fn is None and is_loader(x):
        if given := [name for name, value in (("y", y), ("batch_size", batch_size)) if value is not None]:
            raise ConfigError(f"A DataLoader makes its own batches, so it cannot be given {' and '.join(given)}.")
        return LoaderInput(x)
    if input_fn is not None:
        input_fn = callable_input(input_fn)
        if given := [name for name, value in (("x", x), ("y", y), ("batch_size", batch_size)) if value is not None]:
            raise ConfigError(f"input_fn makes its own batches, so it cannot be combined with {' and '.join(given)}.")
        if not callable(input_fn):
            raise ConfigError(
                f"input_fn must be a function that returns batches, not a {type(input_fn).__name__}. "
                "Write input_fn=lambda: batches."
            )
        return input_fn
    if x is None:
        raise ConfigError("There is no input. Give either x (with y for labels) or input_fn.")
    source = ArraySource(x, y)
    dataset = Dataset(source).batch(len(source) if batch_size is None else batch_size)
    return dataset.shuffle().repeat(num_epochs) if training else dataset
