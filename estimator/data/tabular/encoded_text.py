"""Tables whose text is dictionary-encoded, as the CSV reader yields them. Many columns may share one dictionary.

A table's size decides whether and how it is shuffled on disk, and so how a run resumes. It is therefore always that
of the decoded table, with a bitmap only for the columns that have a null.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NULL = 1 << 32  # More than the bytes of any column, so that one sum tells both them and whether a cell is null.


class Dictionaries:
    """Turns encoded cells into values. `convert` gives those of a dictionary's entries, and is called once for each."""

    def __init__(self, convert: Callable[[pa.Array], np.ndarray]) -> None:
        self._convert = convert
        self._values: dict[tuple[int, ...], np.ndarray] = {}

    def values_of(self, cells: pa.DictionaryArray, out: np.ndarray | None = None) -> np.ndarray:
        """The cells must outlive this object, which knows a dictionary by its address."""
        dictionary = cells.dictionary
        identity = address_of(dictionary)
        if identity not in self._values:
            self._values[identity] = self._convert(dictionary)
        return self._values[identity].take(cells.indices.to_numpy(), out=out, mode="wrap")


def address_of(dictionary: pa.Array) -> tuple[int, ...]:
    return tuple(buffer.address for buffer in dictionary.buffers() if buffer)


def as_strings(dictionary: pa.Array) -> np.ndarray:
    return dictionary.fill_null("").to_numpy(zero_copy_only=False)


def decoded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_dictionary(column.type):
        return column
    return pa.chunked_array([cells.dictionary_decode() for cells in column.chunks])


def decoded_bytes(table: pa.Table) -> int:
    """Returns the size of the table, were it decoded."""
    lengths = Dictionaries(lambda entries: pc.binary_length(entries).cast(pa.int64()).fill_null(_NULL).to_numpy())
    encoded = [place for place, kind in enumerate(table.schema.types) if pa.types.is_dictionary(kind)]
    size: int = table.select(sorted(set(range(table.num_columns)).difference(encoded))).nbytes
    for place in encoded:
        for cells in table.column(place).chunks:
            nulls, characters = divmod(int(lengths.values_of(cells).sum()), _NULL)
            size += characters + 4 * len(cells) + ((len(cells) + 7) // 8 if nulls else 0)
    return size


def without_needless_bitmap(cells: pa.Array) -> pa.Array:
    if cells.null_count or isinstance(cells, pa.DictionaryArray):
        return cells
    return pa.Array.from_buffers(cells.type, len(cells), [None, *cells.buffers()[1:]])
