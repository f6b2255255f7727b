"""Examples one at a time, by the protobuf library, which is loaded on first use."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from estimator.data.tfrecord.example_wire import FeatureValues
from estimator.data.tfrecord.features import ARRAY_TYPES, flatten
from estimator.data.tfrecord.records import BadRecords, Records
from estimator.errors import ConfigError
from estimator.storage import protos

# TensorFlow's example.proto. Its map is spelled out as the list of entries that it is on the wire, which keeps the
# order of what we write fixed. Each list is named for its dtype. A SequenceExample is an Example with feature lists.
_SCHEMA = """
Example { Features features = 1; repeated bytes feature_lists = 2 }
FeatureLists { repeated ListEntry entries = 1 }
ListEntry { bytes key = 1 }
Features { repeated Entry entries = 1 }
Entry { bytes key = 1; Feature feature = 2 }
Feature { oneof BytesList string = 1; oneof FloatList float32 = 2; oneof Int64List int64 = 3 }
BytesList { repeated bytes values = 1 }
FloatList { repeated float values = 1 }
Int64List { repeated int64 values = 1 }
"""
_example_class = functools.partial(protos.message_class, _SCHEMA, "Example")


def encode_example(features: Mapping[str, Any]) -> bytes:
    """Returns a serialized Example. Each value is a number, text, bytes, or a list or array of one of those.

    Integers and truth values become int64, other numbers float32, and text UTF-8. None leaves the feature out.
    """
    example = _example_class()()
    for name, value in features.items():
        if not isinstance(name, str):
            raise ConfigError(f"The name of a feature is text, not {name!r}.")
        if value is not None:
            dtype, values = flatten(value, f"The feature {name!r}")
            feature = example.features.entries.add(key=name.encode()).feature
            feature.SetInParent()
            if dtype:
                getattr(feature, dtype).SetInParent()
                getattr(feature, dtype).values.extend(values.tolist())
    return example.SerializeToString()


def parse(records: Records, rows: np.ndarray, names: Iterable[str]) -> dict[int, dict[bytes, Any]]:
    """Returns the Feature messages of these rows, by row and key. `names` are those that will be asked for."""
    from google.protobuf.message import DecodeError

    examples = {}
    bad = []
    sequences = {}
    wanted = {name.encode() for name in names}
    for row, record in zip(rows.tolist(), records[rows].views(), strict=True):
        try:
            example = _example_class().FromString(bytes(record))
        except DecodeError:
            bad.append(row)
            continue
        examples[row] = {entry.key: entry.feature for entry in example.features.entries}
        if example.feature_lists and (listed := _list_names(example) & (wanted - examples[row].keys())):
            sequences[row] = min(listed).decode()
    if bad:
        raise BadRecords(bad, "this is not a valid Example.")
    if sequences:
        raise BadRecords(
            list(sequences),
            f"{next(iter(sequences.values()))!r} is a feature list of a SequenceExample, of which only the context is "
            "read. Store its values as one feature of an Example, or decode the records with a parse_fn.",
        )
    return examples


def _list_names(example: Any) -> set[bytes]:
    from google.protobuf.message import DecodeError

    try:
        lists = protos.message_class(_SCHEMA, "FeatureLists").FromString(b"".join(example.feature_lists))
    except DecodeError:  # To an Example this field is unknown, so it may hold anything.
        return set()
    return {entry.key for entry in lists.entries}


def decode(examples: dict[int, dict[bytes, Any]], rows: list[int], name: str, dtype: str) -> FeatureValues:
    features = [examples[row].get(name.encode()) for row in rows]
    kinds = [None if feature is None else feature.WhichOneof("kind") for feature in features]
    if wrong := {row: kind for row, kind in zip(rows, kinds, strict=True) if kind not in (dtype, None)}:
        found = next(iter(wrong.values()))
        raise BadRecords(list(wrong), f"the feature {name!r} is stored as {found}, but described as {dtype}.")
    lists = [getattr(feature, dtype).values if kind else () for feature, kind in zip(features, kinds, strict=True)]
    values = np.array([value for values in lists for value in values], ARRAY_TYPES[dtype])
    return FeatureValues(values, np.fromiter(map(len, lists), np.int64), np.fromiter(map(bool, kinds), bool))
