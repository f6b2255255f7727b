"""tf.data.Dataset. Its order is a function of a key, so that a run can repeat it."""

import collections
import functools
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

import estimator
from estimator.compat import elements
from estimator.compat.elements import VALUES, Reference
from estimator.compat.tensors import Deferred, Source, Tensor, as_array, as_arrays, as_text
from estimator.compat.unsupported import missing_from, refuse
from estimator.data.batches import leaves, map_leaves
from estimator.data.files import find_files
from estimator.errors import DataError, check_count

AUTOTUNE = -1

# The run's seed, the step at which it began to read the input, and then the pass of each enclosing `repeat`.
Key = tuple[int, ...]
Stream = Callable[[Key], Iterable[Reference]]


class _ExplainsMissing(type):
    def __getattr__(cls, name: str) -> Any:
        return missing_from("tf.data.Dataset")(name)


class Dataset(metaclass=_ExplainsMissing):
    """A sequence of elements, with TensorFlow's methods. Functions that are given to them get NumPy arrays.

    Arguments for parallelism and buffering are accepted, as they never change the elements.
    """

    def __init__(self, stream: Stream, *, endless: bool = False, depth: int = 0) -> None:
        self._stream, self._endless, self._depth = stream, endless, depth

    @staticmethod
    def from_tensor_slices(tensors: Any) -> "Dataset":
        block = elements.Slices(tensors)
        return Dataset(lambda key: zip(itertools.repeat(block), range(block.length)))

    @staticmethod
    def from_tensors(tensors: Any) -> "Dataset":
        reference = VALUES, (as_arrays(tensors),)
        return Dataset(lambda key: [reference])

    @staticmethod
    def from_generator(generator: Any, output_types: Any, output_shapes: Any = None, args: Any = None) -> "Dataset":
        start = functools.partial(generator, *(args or ()))
        if isinstance(first := start(), Iterator) and first is start():
            refuse("a generator that can be read only once", "Give from_generator a function that starts it anew")
        return Dataset(lambda key: ((VALUES, (_typed(each, output_types),)) for each in start()))

    @staticmethod
    def range(*args: int) -> "Dataset":
        return Dataset.from_tensor_slices(np.arange(*args, dtype=np.int64))

    @staticmethod
    def list_files(file_pattern: Any, shuffle: bool | None = None, seed: int | None = None) -> "Dataset":
        names = [str(path) for path in find_files(_names(file_pattern))]
        files = Dataset.from_tensor_slices(names)
        return files if shuffle is False else files.shuffle(len(names), seed)

    @staticmethod
    def zip(datasets: Any) -> "Dataset":
        parts = list(leaves(datasets))

        def stream(key: Key) -> Iterator[Reference]:
            for references in zip(*(part._stream(key) for part in parts), strict=False):  # noqa: SLF001
                values = iter(elements.resolve(references))
                yield VALUES, (map_leaves(lambda _, values=values: next(values), datasets),)  # type: ignore[misc]

        return Dataset(stream, endless=all(map(is_endless, parts)))

    def shuffle(
        self, buffer_size: int, seed: int | None = None, reshuffle_each_iteration: bool | None = None
    ) -> "Dataset":
        size = check_count("buffer_size", int(buffer_size))

        def stream(key: Key) -> Iterator[Reference]:
            own = key if seed is None else (int(seed), 0, *key[2:])
            draw = random.Random(str((self._depth, own[:1] if reshuffle_each_iteration is False else own))).random
            source = iter(self._stream(key))
            buffer = list(itertools.islice(source, size))
            for reference in source:
                yield buffer[index := int(draw() * size)]
                buffer[index] = reference
            yield from sorted(buffer, key=lambda _: draw())

        return self._then(stream)

    def repeat(self, count: int | None = None) -> "Dataset":
        forever = count is None or count == -1

        def stream(key: Key) -> Iterator[Reference]:
            for epoch in itertools.count() if forever else range(int(count or 0)):
                source = iter(self._stream((*key, epoch)))
                if (first := next(source, None)) is None:
                    return
                yield first
                yield from source

        return self._then(stream, endless=forever or self._endless)

    def batch(self, batch_size: int, drop_remainder: bool = False) -> "Dataset":
        return self._batched(elements.Batches(), batch_size, drop_remainder)

    def padded_batch(
        self, batch_size: int, padded_shapes: Any = None, padding_values: Any = None, drop_remainder: bool = False
    ) -> "Dataset":
        sizes = [size for shape in leaves(padded_shapes) for size in np.ravel(shape)]
        if padding_values is not None or any(size not in (None, -1, 1) for size in sizes):
            refuse("padded_batch with padding_values or a fixed size", "Pad with numpy.pad in Dataset.map")
        return self._batched(elements.Batches(functools.partial(elements.stack, pad=True)), batch_size, drop_remainder)

    def unbatch(self) -> "Dataset":
        return self.flat_map(lambda *parts: Dataset.from_tensor_slices(parts if len(parts) > 1 else parts[0]))

    def map(self, map_func: Callable[..., Any], num_parallel_calls: int | None = None) -> "Dataset":
        mapped = functools.lru_cache(1024)(lambda block: elements.Mapped(block, map_func))
        return self._then(lambda key: ((mapped(block), row) for block, row in self._stream(key)))

    def filter(self, predicate: Callable[..., Any]) -> "Dataset":
        return self._then(lambda key: (each for each in self._stream(key) if elements.call(predicate, _value(each))))

    def take(self, count: int) -> "Dataset":
        if count == -1:
            return self
        return self._then(lambda key: itertools.islice(self._stream(key), int(count)), endless=False)

    def skip(self, count: int) -> "Dataset":
        if count == -1:
            return self.take(0)
        return self._then(lambda key: itertools.islice(self._stream(key), int(count), None))

    def shard(self, num_shards: int, index: int) -> "Dataset":
        return self._then(lambda key: itertools.islice(self._stream(key), index, None, num_shards))

    def concatenate(self, dataset: "Dataset") -> "Dataset":
        return self._then(
            lambda key: itertools.chain(self._stream(key), references(dataset, key)),
            endless=self._endless or is_endless(dataset),
        )

    def flat_map(self, map_func: Callable[..., "Dataset"]) -> "Dataset":
        return self.interleave(map_func, cycle_length=1)

    def interleave(
        self, map_func: Any, cycle_length: int = AUTOTUNE, block_length: int = 1, num_parallel_calls: int | None = None
    ) -> "Dataset":
        width = 16 if cycle_length == AUTOTUNE else cycle_length  # Not the number of cores, which a rerun may lack.
        remembered = functools.lru_cache(1024)(lambda reference: elements.call(map_func, _value(reference)))

        def stream(key: Key) -> Iterator[Reference]:
            inner = (
                remembered(each) if isinstance(each[1], int) else elements.call(map_func, _value(each))
                for each in self._stream(key)
            )
            waiting = (iter(references(dataset, (*key, number))) for number, dataset in enumerate(inner))
            cycle = collections.deque(itertools.islice(waiting, width))
            while cycle:
                yield from (taken := list(itertools.islice(current := cycle.popleft(), block_length)))
                cycle.extend([current] if len(taken) == block_length else itertools.islice(waiting, 1))

        return self._then(stream)

    def cache(self, filename: str = "") -> "Dataset":
        """Gives every pass the order of the first."""
        return self._then(lambda key: self._stream(key[:2]))

    def prefetch(self, buffer_size: int | None) -> "Dataset":
        return self

    def apply(self, transformation_func: Callable[["Dataset"], "Dataset"]) -> "Dataset":
        return transformation_func(self)

    def make_one_shot_iterator(self) -> "OneShotIterator":
        return OneShotIterator(self)

    def __iter__(self) -> Iterator[Any]:
        for element in values(self, (0, 0)):
            yield map_leaves(lambda leaf: leaf.view(Tensor) if isinstance(leaf, np.ndarray) else leaf, element)

    def __getattr__(self, name: str) -> Any:
        return missing_from("tf.data.Dataset")(name)

    def _then(self, stream: Stream, *, endless: bool | None = None) -> "Dataset":
        return Dataset(stream, endless=self._endless if endless is None else endless, depth=self._depth + 1)

    def _batched(self, block: elements.Batches, batch_size: int, drop_remainder: bool) -> "Dataset":
        size = check_count("batch_size", int(batch_size))

        def stream(key: Key) -> Iterator[Reference]:
            source = iter(self._stream(key))
            while len(rows := list(itertools.islice(source, size))) >= (size if drop_remainder else 1):
                yield block, rows

        return self._then(stream)


class _FileDataset(Dataset):
    _reader: Any

    def __init__(
        self, filenames: Any, compression_type: Any = None, buffer_size: Any = None, num_parallel_reads: Any = None
    ) -> None:
        reader = self._reader(compression=(as_text(compression_type) or "").lower() or None)

        def read(name: Any) -> Dataset:
            block = elements.Records(_names(name)[0], reader)
            return Dataset(lambda key: zip(itertools.repeat(block), range(block.length)))

        if not isinstance(filenames, Dataset):
            filenames = Dataset.list_files(filenames, shuffle=False)
        records = filenames.interleave(read, num_parallel_reads or 1)
        super().__init__(lambda key: references(records, key), endless=is_endless(records), depth=100)


class TFRecordDataset(_FileDataset):
    """The records of TFRecord files."""

    _reader = estimator.TFRecordReader


class TextLineDataset(_FileDataset):
    """The lines of text files."""

    _reader = estimator.TextLineReader


class OneShotIterator:
    """Lets an input_fn return a Dataset's elements in the form of tensors."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def get_next(self, name: str | None = None) -> Any:
        if (first := next(values(self._dataset, (0, 0)), None)) is None:
            raise DataError("The Dataset is empty.")
        return parts_of(Source(name, dataset=self._dataset), first)


def parts_of(whole: Deferred, structure: Any) -> Any:
    """Returns `structure`, with the corresponding part of `whole` for each leaf."""
    if isinstance(structure, Mapping):
        return type(structure)((key, parts_of(whole[key], part)) for key, part in structure.items())  # type: ignore[call-arg]
    if isinstance(structure, tuple):
        return tuple(parts_of(whole[index], part) for index, part in enumerate(structure))
    return None if structure is None else whole


def references(dataset: Dataset, key: Key) -> Iterable[Reference]:
    return dataset._stream(key)  # noqa: SLF001


def is_endless(dataset: Dataset) -> bool:
    return dataset._endless  # noqa: SLF001


def values(dataset: Dataset, key: Key, start: int = 0) -> Iterator[Any]:
    """Yields the elements from number `start` on."""
    for reference in itertools.islice(references(dataset, key), start, None):
        element = _value(reference)
        yield np.array(element, object) if isinstance(element, bytes) else map_leaves(lambda leaf: leaf, element)


def _value(reference: Reference) -> Any:
    block, row = reference
    return block.take([row])[0]


def _names(filenames: Any) -> list[str]:
    return [os.fsdecode(name) for name in np.asarray(filenames, object).ravel()]


def _typed(value: Any, types: Any) -> Any:
    if isinstance(types, Mapping):
        return {name: _typed(value[name], each) for name, each in types.items()}
    if isinstance(types, tuple):
        return tuple(itertools.starmap(_typed, zip(value, types, strict=True)))
    return as_array(value, types)
