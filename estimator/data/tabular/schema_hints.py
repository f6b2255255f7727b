"""What the schema of a file declares about its columns, beyond the few types that a batch can hold."""

import contextlib
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from estimator.data.batches import Batch, SparseTensor
from estimator.data.containers import Hint, with_hint
from estimator.data.tabular.columns import ColumnRequest, key


class Declared:
    """Applies a schema to the batches that `request` describes. A column that the user gave a type gets no hint."""

    def __init__(self, schema: pa.Schema, request: ColumnRequest, partitions: Collection[str]) -> None:
        stored = {key(field.name): field.type for field in schema}
        types = {name: stored.get(key(name), pa.null()) for name in request.wanted}
        # Parquet itself knows no categories of numbers, but pandas notes them.
        notes = (schema.pandas_metadata or {}).get("columns", ())
        categories = {key(str(each["name"])) for each in notes if each["pandas_type"] == "categorical"}
        self._hints: dict[str, Hint] = {}
        for name in (name for name in request.features or () if not request.type_of(name)):
            if pa.types.is_fixed_size_list(types[name]):
                self._hints[name] = "vector"
            elif key(name) in categories and (pa.types.is_integer(types[name]) or pa.types.is_floating(types[name])):
                self._hints[name] = "category"
        self._decimals = {name: kind for name, kind in types.items() if pa.types.is_decimal(kind)}
        self._partitions = set(map(key, partitions))
        self._labels = request.labels

    def with_hints(self, batch: Batch) -> Batch:
        features, labels = batch
        for name, hint in self._hints.items():
            if isinstance(column := features[name], SparseTensor):
                features[name] = SparseTensor(column.indices, with_hint(column.values, hint), column.dense_shape)
            else:
                features[name] = with_hint(column, hint)
        return features, labels

    def as_first_released(self, batch: Batch) -> Batch:
        """Returns a batch as the first release read it: without partition columns, and with decimals cast by Arrow."""
        features, labels = batch
        features = {
            name: self._recast(name, each) for name, each in features.items() if key(name) not in self._partitions
        }
        if self._decimals.keys() & self._labels and isinstance(labels, np.ndarray):
            columns = zip(self._labels, labels.reshape(len(labels), -1).T, strict=True)
            labels = np.stack([self._recast(name, each) for name, each in columns], axis=1).reshape(labels.shape)
        return features, labels

    def _recast(self, name: str, column: Any) -> Any:
        if name in self._decimals and column.dtype.kind == "f":
            with contextlib.suppress(pa.ArrowInvalid):  # A decimal of over 15 digits may not come back from its float.
                decimals = pa.array(column, from_pandas=True).cast(pa.string()).cast(self._decimals[name])
                return decimals.cast(pa.from_numpy_dtype(column.dtype), safe=False).to_numpy(zero_copy_only=False)
        return column
