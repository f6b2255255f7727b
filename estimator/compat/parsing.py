"""Examples and lines of CSV: their messages, and the operations that parse them."""

import csv
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

import estimator
from estimator.compat.dataset import TFRecordDataset, parts_of, values
from estimator.compat.elements import row_of
from estimator.compat.tensors import Deferred, DType, as_array, as_dtype, as_text
from estimator.errors import DataError


def _example_messages() -> dict[str, Any]:
    """Returns the classes of example.proto, from a pool of their own so that TensorBoard's can live beside them."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="tensorflow", syntax="proto3")
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    feature, features = file.message_type.add(name="Feature"), file.message_type.add(name="Features")
    feature.oneof_decl.add(name="kind")
    for number, kind in enumerate(("Bytes", "Float", "Int64"), 1):
        items = file.message_type.add(name=f"{kind}List")
        items.field.add(name="value", number=1, type=getattr(kinds, f"TYPE_{kind.upper()}"), label=kinds.LABEL_REPEATED)
        feature.field.add(name=f"{kind.lower()}_list", number=number, type_name=items.name, oneof_index=0)
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=kinds.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name="Feature")
    features.field.add(name="feature", number=1, type_name="FeatureEntry", label=kinds.LABEL_REPEATED)
    file.message_type.add(name="Example").field.add(name="features", number=1, type_name="Features")
    found = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name.removeprefix("tensorflow."): cls for name, cls in found.items()}


MESSAGES = _example_messages()


class TFRecordWriter(estimator.TFRecordWriter):
    """Writes a TFRecord file, which appears when it is closed. `options` is "GZIP", "ZLIB" or None."""

    def __init__(self, path: Any, options: str | None = None) -> None:
        super().__init__(os.fsdecode(path), (options or "").lower() or None)


def record_options(compression_type: str | None = None) -> str | None:
    """Stands for TFRecordOptions."""
    return compression_type


def tf_record_iterator(path: Any, options: str | None = None) -> Any:
    """Yields a file's records."""
    return (record for batch in values(TFRecordDataset(path, options).batch(1024), (0, 0)) for record in batch)


def parse_batch(serialized: Any, features: Mapping[str, Any]) -> dict[str, Any]:
    return estimator.parse_example(np.asarray(serialized, object).ravel().tolist(), features)


def parse_one(serialized: Any, features: Mapping[str, Any]) -> dict[str, Any]:
    return row_of(parse_batch(serialized, features), 0)


def parse_example(serialized: Any, features: Mapping[str, Any], name: Any = None, example_names: Any = None) -> Any:
    """Parses a batch of serialized Examples."""
    return _parsed(parse_batch, serialized, features)


def parse_single_example(serialized: Any, features: Any, name: Any = None, example_names: Any = None) -> Any:
    """Parses one serialized Example."""
    return _parsed(parse_one, serialized, features)


def _parsed(parse: Any, serialized: Any, features: Mapping[str, Any]) -> Any:
    if isinstance(serialized, Deferred):
        return parts_of(Deferred(parse, serialized, dict(features)), dict(features))
    return parse(serialized, features)


def decode_csv(
    records: Any,
    record_defaults: Sequence[Any],
    field_delim: str = ",",
    use_quote_delim: bool = True,
    name: str | None = None,
    na_value: str = "",
    select_cols: Sequence[int] | None = None,
) -> list[Any]:
    """Returns a tensor for each column, of the type of its default. A type or an empty default marks it required."""
    if isinstance(records, Deferred):
        whole = Deferred(
            decode_csv, records, record_defaults, field_delim, use_quote_delim, name, na_value, select_cols
        )
        return [whole[index] for index in range(len(record_defaults))]
    records = np.asarray(records, object)
    lines = [as_text(line) for line in records.flat]
    rows = [split_csv(line, field_delim, use_quote_delim) for line in lines]
    if select_cols is not None:
        rows = [[row[index] for index in select_cols if index < len(row)] for row in rows]
    for line, row in zip(lines, rows, strict=True):
        if len(row) != len(record_defaults):
            raise DataError(f"Expected {len(record_defaults)} fields, but there are {len(row)} in {line!r:.200}.")
    return [
        _column([row[index] for row in rows], index, default, na_value).reshape(records.shape)
        for index, default in enumerate(record_defaults)
    ]


def split_csv(line: str, delimiter: str, quotes: bool) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE))


def _column(cells: list[str], index: int, default: Any, na_value: str) -> np.ndarray:
    default = as_array([], default) if isinstance(default, DType) else as_array(default)
    parse: Any = {"O": str.encode, "f": float}.get(default.dtype.kind, int)
    try:
        if not default.size and not {"", na_value}.isdisjoint(cells):
            raise ValueError("it is empty, and has no default")
        fill = default.size and default.flat[0]
        fill = fill.encode() if isinstance(fill, str) else fill
        return np.array([fill if cell in ("", na_value) else parse(cell) for cell in cells], default.dtype)
    except (ValueError, OverflowError) as error:
        raise DataError(
            f"Field {index} of a line of CSV is no {as_dtype(default.dtype)}: {error}. "
            "Skip any header, or correct record_defaults."
        ) from None
