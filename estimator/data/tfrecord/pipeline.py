"""What the read_batch functions share: the way from their arguments to a Dataset."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from estimator.data.batches import Batch, SparseTensor, normalise, stack
from estimator.data.dataset import Dataset
from estimator.data.files import Patterns, find_files, listed_patterns
from estimator.data.tfrecord.example import Parser
from estimator.data.tfrecord.features import Feature, VarLenFeature
from estimator.data.tfrecord.record_formats import Reader
from estimator.data.tfrecord.records import BadRecords, Records, mapper
from estimator.data.tfrecord.source import RecordSource
from estimator.errors import ConfigError, DataError, check_count
from estimator.storage import is_url

KEY = "__key__"
ParseFn = Callable[[bytes], Any]
_WINDOWS_AHEAD = 2


class Examples:
    """Gives records as they are, or what `parse_fn` makes of each."""

    def __init__(self, parse_fn: ParseFn | None, threads: int) -> None:
        self._parse_fn, self._threads = parse_fn, threads

    def decode(self, records: Records) -> Batch:
        """Does the work that pays on many batches at once."""
        if self._parse_fn is None:
            return {"x": records.to_array()}, None
        return {"x": np.fromiter(_apply(self._parse_fn, records, self._threads), object)}, None

    def finish(self, features: dict[str, Any], labels: Any) -> Batch:
        """Does the work whose result depends on which records share a batch."""
        if self._parse_fn is None:
            return features, labels
        examples = [normalise(each if isinstance(each, tuple) else (each, None)) for each in features["x"]]
        try:
            return stack(examples)
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"parse_fn must give the same names and shapes for every record ({error!r}).") from error


class Features:
    """Gives the features of Examples, with the labels set apart."""

    def __init__(
        self, features: Mapping[str, Feature], label: str | list[str] | None, parse_fn: ParseFn | None, threads: int
    ) -> None:
        self._parser, self._parse_fn, self._threads = Parser(features, threads), parse_fn, threads
        self._label, self._labels = label, [label] if isinstance(label, str) else list(label or ())
        for name in self._labels:
            if name not in features:
                raise ConfigError(f"The label {name!r} must be described in features, which has {list(features)}.")
            feature = features[name]
            if not isinstance(label, str) and (isinstance(feature, VarLenFeature) or feature.shape):
                raise ConfigError(f"As one of several labels, {name!r} must be a single value, of shape [].")
        if set(features) <= set(self._labels):
            raise ConfigError(f"features describes nothing besides the label {label!r}.")

    def decode(self, records: Records) -> Batch:
        if self._parse_fn is not None:
            records = Records.of(_apply(self._parse_fn, records, self._threads))
        features = self._parser(records)
        if isinstance(self._label, str):
            return features, features.pop(self._label)
        labels = [features.pop(name) for name in self._labels]
        return features, np.stack(labels, axis=1) if labels else None

    def finish(self, features: dict[str, Any], labels: Any) -> Batch:
        return {name: _narrowed(value) for name, value in features.items()}, _narrowed(labels)


@dataclasses.dataclass(kw_only=True)
class Pipeline:
    file_pattern: Patterns
    batch_size: int
    reader: Any
    randomize_input: bool
    num_epochs: int | None
    queue_capacity: int
    reader_num_threads: int
    read_batch_size: int
    name: str | None
    skip_bad_records: bool
    feature_queue_capacity: int = 100

    def __post_init__(self) -> None:
        for name in ("batch_size", "queue_capacity", "feature_queue_capacity", "reader_num_threads", "read_batch_size"):
            check_count(name, getattr(self, name))
        if self.num_epochs is not None:
            check_count("num_epochs", self.num_epochs)
        if self.batch_size >= self.queue_capacity:
            raise ConfigError(f"queue_capacity ({self.queue_capacity}) must exceed batch_size ({self.batch_size}).")
        self.reader = self.reader() if callable(self.reader) else self.reader
        if not isinstance(self.reader, Reader):
            raise ConfigError(f"reader must be a TFRecordReader or a TextLineReader, not {self.reader!r}.")

    def dataset(self, stage: Examples | Features, *, keyed: bool) -> Dataset:
        names, paths = zip(*_named_files(self.file_pattern), strict=True)

        # Until a batch is finished its keys are row numbers, so that no path enters what a run recognises it by.
        def decode(records: Records, rows: np.ndarray) -> Batch:
            features, labels = stage.decode(records)
            return (features | {KEY: rows} if keyed else features), labels

        def finish(decoded: dict[str, Any], labels: Any) -> Batch:
            features, labels = stage.finish(decoded, labels)
            return (features | {KEY: source.keys(decoded[KEY], names)} if keyed else features), labels

        source = RecordSource(
            paths,
            self.reader,
            decode,
            name=self.name,
            most_rows=self.queue_capacity * 7 // 8,
            block_rows=self.read_batch_size,
            threads=self.reader_num_threads,
            skip_bad=self.skip_bad_records,
        )
        dataset = Dataset(source).repeat(self.num_epochs).batch(self.batch_size).map(finish)
        # The window that is being decoded and the batches that wait share the capacity.
        window = max(source.window_rows, self.batch_size)
        waiting = min(self.queue_capacity - window, _WINDOWS_AHEAD * window) // self.batch_size
        if waiting:
            dataset = dataset.prefetch(min(waiting, self.feature_queue_capacity))
        return dataset.shuffle() if self.randomize_input else dataset


def _named_files(file_pattern: Patterns) -> list[tuple[str, Path]]:
    """Returns every match, sorted, with its name in a key: relative if its pattern is."""
    found = []
    for pattern in listed_patterns(file_pattern):
        for path in find_files(pattern):
            name = str(path) if is_url(pattern) or Path(pattern).expanduser().is_absolute() else os.path.relpath(path)
            found.append((name if os.path.dirname(name) else os.path.join(os.curdir, name), path))
    return sorted(found, key=lambda pair: str(pair[1]))


def _apply(parse_fn: ParseFn, records: Records, threads: int) -> list[Any]:
    with mapper(threads) as in_threads:
        results = list(in_threads(functools.partial(_attempt, parse_fn), records.to_array()))
    if failed := [row for row, result in enumerate(results) if isinstance(result, Exception)]:
        error = results[failed[0]]
        raise BadRecords(failed, f"parse_fn raised {error!r}.") from error
    return results


def _attempt(parse_fn: ParseFn, record: bytes) -> Any:
    try:
        return parse_fn(record)
    except Exception as error:
        return error


def _narrowed(value: Any) -> Any:
    """Makes a SparseTensor as wide as its own longest row, not as the longest of the window it was cut from."""
    if not isinstance(value, SparseTensor):
        return value
    return SparseTensor(value.indices, value.values, [len(value), value.indices[:, 1].max(initial=-1) + 1])
