"""From a file of rows to tables of predictions, a few thousand rows at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from estimator.config.column_types import with_types
from estimator.data import Dataset, formats
from estimator.data.files import BadRowError
from estimator.data.tabular.columns import IfPresent, key
from estimator.data.tfrecord import inputs
from estimator.errors import ConfigError, DataError, suggest
from estimator.inference.predictor import Predictor

_BATCH_ROWS = 4096
_MEMORY_MB = 8  # The rows are read once and in order, so holding more of them would gain nothing.
_SINGLE: list[list[int] | None] = [None, [], [1]]
_PLACES = {"classes": -2, "probabilities": -1}  # What people look for comes first.
_PER_CLASS = ("probabilities", "logits")


def read_features(path: Path, predictor: Predictor) -> Dataset:
    """Returns every row in order, without the label. A model that knows its columns gets just those, as in training."""
    table, options = _table_reading(path, predictor)
    label = options.pop("label", None) or []
    labels = set(map(key, [label] if isinstance(label, str) else label))
    if records := _records(path, predictor):
        names = [name for name in predictor.metadata.input_types or records["features"] if key(name) not in labels]
        if missing := [name for name in names if name not in records["features"]]:
            raise ConfigError(f"The model reads {missing[0]!r}, which is not among its TFRecord input's features.")
        return inputs.read_described(path, records, names, _BATCH_ROWS)
    if isinstance(options.get("types"), dict):
        options["types"] = {name: kind for name, kind in options["types"].items() if key(name) not in labels}
    if excluded := options.pop("exclude", None):
        options["exclude"] = [] if predictor.metadata.input_types else list(map(IfPresent, excluded))
    if known := predictor.metadata.input_types:
        options |= {"columns": list(known), "types": with_types(options.get("types"), known), "batch_size": _BATCH_ROWS}
        options["types"] = {name: kind for name, kind in options["types"].items() if key(name) in set(map(key, known))}
    try:
        rows = table.read(path, max_memory_mb=_MEMORY_MB, **options)
    except BadRowError as error:  # Each row gets a prediction, so none can be skipped.
        raise DataError(*error.args) from None
    return rows.map(lambda columns, _: ({name: columns[name] for name in columns if key(name) not in labels}, None))


def read_verbatim(path: Path, predictor: Predictor, names: Sequence[str]) -> Iterator[pa.Table]:
    """Yields columns as the file has them: a CSV's as text with nothing trimmed, others with their own types."""
    names = list(dict.fromkeys(names))
    if records := _records(path, predictor):
        return _kept_features(path, records, names)
    table, options = _table_reading(path, predictor)
    options |= {"types": list(predictor.metadata.input_types), "batch_size": _BATCH_ROWS, "max_memory_mb": _MEMORY_MB}
    return table.read_verbatim(path, names, **options)


def _table_reading(path: Path, predictor: Predictor) -> tuple[Any, dict[str, Any]]:
    """Returns the file's Format, which is CSV unless its name says otherwise, and the model's options for that."""
    table = formats.table_format(path) or formats.FORMATS["csv"]
    return table, {
        name: value for name, value in predictor.model.config_read_options.items() if name in table.kept_options
    }


def _records(path: Path, predictor: Predictor) -> Mapping[str, Any] | None:
    """Returns the description of the file's records, or None if it is a table."""
    records = predictor.model.config_read_options.get("records")
    is_named_so = any(suffix.lower().startswith(".tfrec") for suffix in path.suffixes)
    if formats.table_format(path) or (records is None and not is_named_so):
        return None
    if not records:
        raise ConfigError(
            f"Reading {path} as records takes a `tfrecord` input with `features` and no `parse_fn`, which this model "
            "did not have. Name a config whose eval.input reads the file (for an export, --model CONFIG), without "
            "--keep if it has a parse_fn. A table's name must end in .csv, .tsv, .parquet, .jsonl or .xlsx."
        )
    return records


def _kept_features(path: Path, records: Mapping[str, Any], names: Sequence[str]) -> Iterator[pa.Table]:
    single = [name for name, each in records["features"].items() if not each["ragged"] and each["shape"] in _SINGLE]
    if wrong := [name for name in names if name not in single]:
        raise ConfigError(
            f"--keep takes a feature of one value that the input's `features` describe, not {wrong[0]!r}. "
            f"There are: {', '.join(single) or 'none'}."
        )
    batches = inputs.read_described(path, records, names, _BATCH_ROWS)
    return (pa.table({name: features[name].reshape(-1) for name in names}) for features, _ in batches)


class Tables:
    """Batches of predictions, each beside its rows of `kept`.

    With `flat`, an output with several values an example becomes the columns `name_<class>`, or `name_0` and so on.
    """

    def __init__(
        self,
        batches: Iterable[Mapping[str, np.ndarray]],
        kept: Iterator[pa.Table] | None,
        classes: Sequence[str],
        *,
        flat: bool,
    ) -> None:
        self.rows = 0
        self._batches = batches
        self._kept = kept
        self._classes = classes
        self._flat = flat
        self._waiting: list[pa.Table] = []

    def __iter__(self) -> Iterator[pa.Table]:
        for batch in self._batches:
            names = sorted(batch, key=lambda name: _PLACES.get(name, 0))
            table = pa.table(dict(column for name in names for column in self._columns(name, np.asarray(batch[name]))))
            self.rows += len(table)
            yield table if self._kept is None else _beside(self._take(self._kept, len(table)), table)
        if self._kept and any(map(len, [*self._waiting, *self._kept])):
            raise DataError("There are fewer predictions than rows, so the columns to keep would not line up.")

    def _columns(self, name: str, values: np.ndarray) -> Iterator[tuple[str, Any]]:
        if values.ndim == 0:
            raise ConfigError(f"The prediction {name!r} is a single number, not one for each row.")
        if values.ndim == 1 or not self._flat:
            yield name, values if values.ndim == 1 else values.tolist()
            return
        matrix = values.reshape(len(values), math.prod(values.shape[1:]))
        by_class = name in _PER_CLASS and matrix.shape[1] == len(self._classes)
        for place, column in enumerate(matrix.T):
            yield f"{name}_{self._classes[place] if by_class else place}", column

    def _take(self, kept: Iterator[pa.Table], count: int) -> pa.Table:
        while sum(map(len, self._waiting)) < count or not self._waiting:
            if (more := next(kept, None)) is None:
                raise DataError("There are more predictions than rows, so the columns to keep would not line up.")
            self._waiting.append(more)
        joined = pa.concat_tables(self._waiting)
        self._waiting = [joined[count:]]
        return joined[:count]


def choose(table: pa.Table, choices: Sequence[str], kept: Sequence[str]) -> pa.Table:
    """Returns the columns chosen as `NAME` or `NEW=NAME`, after those that are `kept` and not chosen."""
    sources = {}
    for choice in choices:
        is_renamed = "=" in choice and choice not in table.column_names  # A class may be called <=50K.
        new, name = choice.split("=", 1) if is_renamed else (choice, choice)
        if name not in table.column_names:
            raise ConfigError(f"--column {choice}: there is no column {name!r}. {suggest(name, table.column_names)}")
        if not new or new in sources or (new in kept and new != name):
            raise ConfigError(f"--column {choice}: each column needs a name of its own, which {new!r} is not.")
        sources[new] = name
    sources = {name: name for name in kept if name not in sources.values()} | sources
    return pa.table({new: table[name] for new, name in sources.items()})


def _beside(kept: pa.Table, predictions: pa.Table) -> pa.Table:
    """A prediction gives way to a kept column of its name, such as the true `classes`."""
    for name, column in zip(predictions.column_names, predictions.columns, strict=True):
        while name in kept.column_names:
            name = f"predicted_{name}"
        kept = kept.append_column(name, column)
    return kept
