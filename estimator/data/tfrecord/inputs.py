"""The YAML input types `tfrecord` and `text`: the read_batch functions, with `csv`'s argument names."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from estimator.data import tfrecord as readers
from estimator.data.dataset import Dataset, Epochs
from estimator.data.tfrecord.features import FixedLenFeature, VarLenFeature
from estimator.data.tfrecord.record_formats import TextLineReader, TFRecordReader
from estimator.errors import ConfigError, check_count
from estimator.storage import PathArg

Dtype = Literal["int64", "float32", "string"]
Compression = Literal["gzip", "zlib"]


@dataclasses.dataclass
class Feature:
    """One entry of `features`. A bare dtype is short for a single value of that type."""

    dtype: Dtype
    shape: list[int] | None = None
    default_value: Any = None
    ragged: bool = False

    def __post_init__(self) -> None:
        if self.ragged and (self.shape is not None or self.default_value is not None):
            raise ConfigError("A ragged feature has any number of values, or none, so give it no shape or default.")
        shape = self.shape or []
        self.spec = VarLenFeature(self.dtype) if self.ragged else FixedLenFeature(shape, self.dtype, self.default_value)


def tfrecord(
    path: PathArg | list[PathArg],
    *,
    features: dict[str, Dtype | Feature] | None = None,
    label: str | list[str] | None = None,
    parse_fn: Callable[[bytes], Any] | None = None,
    compression: Compression | None = None,
    batch_size: int = 128,
    shuffle: bool | None = None,
    num_epochs: Epochs = "auto",
    keyed: bool = False,
    queue_capacity: int = 10000,
    read_batch_size: int = 1,
    num_threads: int = 1,
    skip_bad_records: bool = False,
) -> Dataset:
    return _read(TFRecordReader, **locals())


def text(
    path: PathArg | list[PathArg],
    *,
    parse_fn: Callable[[bytes], Any] | None = None,
    skip_header_lines: int = 0,
    compression: Compression | None = None,
    batch_size: int = 128,
    shuffle: bool | None = None,
    num_epochs: Epochs = "auto",
    keyed: bool = False,
    queue_capacity: int = 10000,
    read_batch_size: int = 1,
    num_threads: int = 1,
    skip_bad_records: bool = False,
) -> Dataset:
    settings = dict(locals())
    reader = functools.partial(TextLineReader, settings.pop("skip_header_lines"))
    return _read(reader, features=None, label=None, **settings)


def described(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a `tfrecord` input's features and compression as JSON data for an export, or {} if it needs code."""
    if not arguments.get("features") or arguments.get("parse_fn"):
        return {}
    features = {name: dataclasses.asdict(_in_full(each)) for name, each in arguments["features"].items()}
    return {"features": features, "compression": arguments.get("compression")}


def read_described(path: Path, description: Mapping[str, Any], names: Iterable[str], batch_size: int) -> Dataset:
    """Returns these features of every record, in order."""
    features: dict[str, Dtype | Feature] = {name: Feature(**description["features"][name]) for name in names}
    return tfrecord(path, features=features, compression=description["compression"], batch_size=batch_size)


def for_prediction(path: Path, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the changes that make an input give every record of `path` in order, with no need of a label."""
    changes: dict[str, Any] = {"path": path, "shuffle": False, "num_epochs": 1, "skip_bad_records": False}
    if label := arguments.get("label"):
        labels = [label] if isinstance(label, str) else label
        features = arguments.get("features") or {}
        changes |= {"label": None, "features": {name: features[name] for name in features if name not in labels}}
    return changes


def _in_full(feature: Dtype | Feature) -> Feature:
    return Feature(feature) if isinstance(feature, str) else feature


def _read(make_reader: Callable[..., Any], features: Any, label: Any, keyed: bool, **settings: Any) -> Dataset:
    """Calls the read_batch function that fits, with the settings under that function's names for them."""
    settings["reader"] = make_reader(compression=settings.pop("compression"))
    settings["file_pattern"] = settings.pop("path")
    settings["randomize_input"] = settings.pop("shuffle")
    if features is None:
        if label is not None:
            raise ConfigError("A label is one of the features, so list it and the others under `features`.")
        return (readers.read_keyed_batch_examples if keyed else readers.read_batch_examples)(**settings)
    specs = {name: _in_full(each).spec for name, each in features.items()}
    threads = check_count("num_threads", settings.pop("num_threads"))
    read = readers.read_keyed_batch_features if keyed else readers.read_batch_features
    return read(features=specs, label=label, reader_num_threads=threads, parser_num_threads=threads, **settings)
