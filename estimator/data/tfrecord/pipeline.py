"""What the read_batch functions share: turning their arguments into a Dataset."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from estimator.data.batches import Batch, SparseTensor, normalise, ordered_sparse, stack
from estimator.data.dataset import Dataset, from_reader
from estimator.data.files import Patterns, find_files, pattern_list
from estimator.data.tfrecord.example import Parser
from estimator.data.tfrecord.features import FeatureSpec, VarLenFeature
from estimator.data.tfrecord.records import BadRecords, Records, map_in_threads
from estimator.data.tfrecord.source import ReadSettings, RecordSource
from estimator.errors import ConfigError, DataError
from estimator.storage import is_url

KEY = "__key__"
ParseFn = Callable[[bytes], Any]
_WINDOWS_AHEAD = 2


class RecordDecoder:
    """Gives records as they are, or what `parse_fn` makes of each."""

    def __init__(self, parse_fn: ParseFn | None, threads: int) -> None:
        self.parsing = {"parse_fn": parse_fn}
        self._parse_fn = parse_fn
        self._threads = threads

    def decode(self, records: Records) -> Batch:
        """Decodes a window of several batches at once."""
        if self._parse_fn is None:
            return {"x": records.to_array()}, None
        return {"x": np.fromiter(_apply(self._parse_fn, records, self._threads), object)}, None

    def finish(self, features: dict[str, Any], labels: Any) -> Batch:
        """Completes one batch that was cut from a decoded window."""
        if self._parse_fn is None:
            return features, labels
        examples = [normalise(each if isinstance(each, tuple) else (each, None)) for each in features["x"]]
        try:
            return stack(examples)
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"parse_fn must give the same names and shapes for every record ({error!r}).") from error


class ExampleDecoder:
    """Parses serialized Examples into features and labels."""

    def __init__(
        self, features: Mapping[str, FeatureSpec], label: str | list[str] | None, parse_fn: ParseFn | None, threads: int
    ) -> None:
        self.parsing = {"parse_fn": parse_fn, "features": features, "label": label}
        self._parser = Parser(features, threads)
        self._parse_fn = parse_fn
        self._threads = threads
        self._label = label
        self._labels = [label] if isinstance(label, str) else list(label or ())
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
        return {name: _trimmed(value) for name, value in features.items()}, _trimmed(labels)


def make_dataset(decoder: RecordDecoder | ExampleDecoder, settings: ReadSettings) -> Dataset:
    is_keyed = settings.keyed  # All that `finish` reads counts as the input's code, and most settings must not.

    # Until a batch is finished its keys are row numbers, so that the input's fingerprint depends on no path.
    def decode(records: Records, rows: np.ndarray) -> Batch:
        features, labels = decoder.decode(records)
        return (features | {KEY: rows} if is_keyed else features), labels

    def finish(decoded: dict[str, Any], labels: Any) -> Batch:
        features, labels = decoder.finish(decoded, labels)
        return (features | {KEY: source.keys(decoded[KEY])} if is_keyed else features), labels

    source = RecordSource(_named_files(settings.file_pattern), decode, settings)
    source.parsing = decoder.parsing
    dataset = from_reader(source, "records", settings.batch_size, settings.randomize_input, settings.num_epochs)
    dataset = dataset.with_spec(span_epochs=settings.num_epochs != 1).map(finish)
    # The window that is being decoded and the batches that wait share the capacity.
    window = max(source.window_rows, settings.batch_size)
    if waiting := min(settings.queue_capacity - window, _WINDOWS_AHEAD * window) // settings.batch_size:
        dataset = dataset.prefetch(min(waiting, settings.feature_queue_capacity))
    return dataset


def _named_files(file_pattern: Patterns) -> list[tuple[str, Path]]:
    """Returns every match, sorted, with the name that "__key__" gives it: relative if its pattern is."""
    found = []
    for pattern in pattern_list(file_pattern):
        for path in find_files(pattern):
            name = str(path) if is_url(pattern) or Path(pattern).expanduser().is_absolute() else os.path.relpath(path)
            found.append((name if os.path.dirname(name) else os.path.join(os.curdir, name), path))
    return sorted(found, key=lambda pair: str(pair[1]))


def _apply(parse_fn: ParseFn, records: Records, threads: int) -> list[Any]:
    results = map_in_threads(threads, functools.partial(_attempt, parse_fn), records.to_array())
    if failed := [row for row, result in enumerate(results) if isinstance(result, Exception)]:
        error = results[failed[0]]
        raise BadRecords(failed, f"parse_fn raised {error!r}.") from error
    return results


def _attempt(parse_fn: ParseFn, record: bytes) -> Any:
    try:
        return parse_fn(record)
    except Exception as error:
        return error


def _trimmed(value: Any) -> Any:
    """Makes a SparseTensor as wide as its own longest row, not as the longest of the window it was cut from."""
    if not isinstance(value, SparseTensor):
        return value
    return ordered_sparse(value.indices, value.values, [len(value), value.indices[:, 1].max(initial=-1) + 1])
