"""Turns serialized Examples into arrays."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from estimator.data.batches import ordered_sparse, ragged_indices
from estimator.data.tfrecord import example_proto, example_wire
from estimator.data.tfrecord.example_wire import MIN_RECORDS, FeatureValues
from estimator.data.tfrecord.features import FeatureSpec, VarLenFeature, checked, default_values
from estimator.data.tfrecord.records import BadRecords, Records, map_in_threads
from estimator.errors import DataError


def parse_example(records: Iterable[bytes], features: Mapping[str, FeatureSpec]) -> dict[str, Any]:
    """Returns an array for each FixedLenFeature and a SparseTensor for each VarLenFeature, with a row per record.

    Strings are bytes objects. Types are never converted, and features that are not asked for are passed over.
    """
    if isinstance(records, bytes | str):
        raise DataError("parse_example takes a list of records. For a single one, write [record].")
    try:
        return Parser(features)(Records.of(list(records)))
    except BadRecords as bad:
        raise DataError(f"records[{bad.rows[0]}]: {bad}") from None


class Parser:
    """Decodes what it can with vectorized NumPy, one feature to a thread, and falls back to protobuf for the rest."""

    def __init__(self, features: Mapping[str, FeatureSpec], threads: int = 1) -> None:
        self._features = checked(features)
        self._threads = threads
        self._names = example_wire.Names(list(features))

    def __call__(self, records: Records) -> dict[str, Any]:
        columns = self._one_by_one(records) if len(records) < MIN_RECORDS else self._vectorized(records)
        return {name: _shaped(columns[name], name, feature) for name, feature in self._features.items()}

    def _one_by_one(self, records: Records) -> dict[str, FeatureValues]:
        examples = example_proto.parse(records, np.arange(len(records)), self._features)
        rows = list(examples)
        return {name: example_proto.decode(examples, rows, name, each.dtype) for name, each in self._features.items()}

    def _vectorized(self, records: Records) -> dict[str, FeatureValues]:
        messages, unusual = example_wire.locate(records, self._names)
        dtypes = [feature.dtype for feature in self._features.values()]
        results = map_in_threads(self._threads, example_wire.decode, messages, dtypes)
        decoded, unusual_features = zip(*results, strict=True)
        columns = dict(zip(self._features, decoded, strict=True))
        anywhere = np.logical_or.reduce([unusual, *unusual_features])
        if not anywhere.any():
            return columns

        examples = example_proto.parse(records, np.flatnonzero(anywhere), self._features)
        for name, dtype, here in zip(self._features, dtypes, unusual_features, strict=True):
            redo = unusual | here
            if redo.any():
                patch = example_proto.decode(examples, np.flatnonzero(redo).tolist(), name, dtype)
                columns[name] = _patched(columns[name], redo, patch)
        return columns


def _patched(column: FeatureValues, where: np.ndarray, patch: FeatureValues) -> FeatureValues:
    """Returns `column` with the rows of `patch` in place of those that `where` marks."""
    counts = column.counts.copy()
    present = column.present.copy()
    counts[where] = patch.counts
    present[where] = patch.present
    values = np.empty(counts.sum(), column.values.dtype)
    is_new = np.repeat(where, counts)
    values[is_new] = patch.values
    values[~is_new] = column.values[np.repeat(~where, column.counts)]
    return FeatureValues(values, counts, present)


def _shaped(column: FeatureValues, name: str, feature: FeatureSpec) -> Any:
    values, counts, present = column
    if isinstance(feature, VarLenFeature):
        return ordered_sparse(ragged_indices(counts), values, [len(counts), counts.max(initial=0)])

    size = math.prod(feature.shape)
    wrong = np.flatnonzero(present & (counts != size))
    if len(wrong):
        problem = f"has {counts[wrong[0]]} values, but its shape {list(feature.shape)} holds {size}."
        raise BadRecords(wrong, f"the feature {name!r} {problem}")
    if not present.all():
        if feature.default_value is None:
            raise BadRecords(np.flatnonzero(~present), f"the feature {name!r} is missing and has no default_value.")
        filled = np.empty((len(counts), size), values.dtype)
        filled[present] = values.reshape(present.sum(), size)
        filled[~present] = default_values(feature)
        values = filled
    return values.reshape(len(counts), *feature.shape)
