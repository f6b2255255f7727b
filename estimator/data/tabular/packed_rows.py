"""Packs the columns of one type into a single column of short lists, each of which holds a row's cells.

Storing or fetching a block of rows costs time for each column. Packed, a table of any width has only a few.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator.data.tabular.encoded_text import address_of

_TEXT = pa.large_string()  # All text of a chunk together may be too much for `string`.


class Packing:
    """How tables with the columns of `schema` are packed. Text may be encoded in some of them and not in others.

    Attributes:
        loose: The columns that stay as they are, such as lists.
    """

    def __init__(self, schema: pa.Schema) -> None:
        self._names: dict[pa.DataType, list[str]] = defaultdict(list)
        self.loose: list[str] = []
        for name, kind in zip(schema.names, schema.types, strict=True):
            if kind == pa.string() or pa.types.is_dictionary(kind):
                self._names[_TEXT].append(name)
            elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
                self._names[kind].append(name)
            else:
                self.loose.append(name)

    def pack(self, table: pa.Table) -> pa.Table:
        """Returns the loose columns and then the packed ones. Missing numbers become NaN, and missing text empty."""
        by_name = dict(zip(table.column_names, table.columns, strict=True))
        columns = [by_name[name] for name in self.loose]
        for kind, names in self._names.items():
            alike = [by_name[name] for name in names]
            cells = _text_by_row(alike) if kind == _TEXT else _by_row([column.to_numpy() for column in alike])
            columns.append(pa.FixedSizeListArray.from_arrays(cells, len(names)))
        return pa.table(columns, list(map(str, range(len(columns)))))

    def unpack(self, packed: pa.Table) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the columns that are not loose."""
        for (kind, names), column in zip(self._names.items(), packed.columns[len(self.loose) :], strict=True):
            cells = column.combine_chunks().flatten()
            if kind == _TEXT:  # Equal cells share one str, which saves time and memory.
                encoded = cells.dictionary_encode()
                codes = encoded.indices.to_numpy().reshape(-1, len(names))
                matrix = encoded.dictionary.to_numpy(zero_copy_only=False).take(codes.T)
            else:
                matrix = cells.to_numpy().reshape(-1, len(names)).T.copy()
            yield from zip(names, matrix, strict=True)


def _by_row(columns: list[np.ndarray]) -> pa.Array:
    return pa.array(np.stack(columns, axis=1).ravel())


def _text_by_row(columns: list[pa.ChunkedArray]) -> pa.Array:
    entries = []
    size = 0
    starts: dict[object, int] = {}  # Of each dictionary in the entries.
    indices = []
    for place, column in enumerate(columns):
        cells = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        is_encoded = isinstance(cells, pa.DictionaryArray)
        own = cells.dictionary if is_encoded else cells
        identity = address_of(own) if is_encoded else place
        if identity not in starts:
            starts[identity] = size
            size += len(own)
            entries.append(own.fill_null("").cast(_TEXT))
        codes = cells.indices.to_numpy() if is_encoded else np.arange(len(cells), dtype=np.uint32)
        indices.append(np.add(codes, starts[identity], dtype=np.uint32))
    return pc.take(pa.concat_arrays(entries), _by_row(indices), boundscheck=False)
