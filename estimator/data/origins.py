"""Says where each example of a batch came from: "train.csv:123", "data.parquet row 122" or "index 122".

A source takes part by having the method `origins(rows)`, which is `read` for these labels. Lines and the rows of a
sheet count from 1, as in an editor, and all else from 0, as in Python.
"""

from collections.abc import Callable

from estimator.data.batches import count_rows
from estimator.data.cursor import Cursor, DatasetCursor, peek_or_none
from estimator.data.iterables import IterableCursor
from estimator.errors import DataError


def origins(cursor: Cursor, row_slice: Callable[[int], slice] | None = None) -> list[str] | None:
    """Returns a label for each row of the batch that `cursor.take()` will return, or None if they are unknown.

    The cursor does not move. A `map` or `collate_fn` that keeps the number of rows is taken to keep their order.
    `row_slice` picks a worker's rows, given the size of the whole batch.
    """
    if hasattr(cursor, "own_origins"):  # A ShardedCursor, which asks again about the cursor that it wraps.
        return cursor.own_origins()
    if (batch := peek_or_none(cursor)) is None:
        return None
    labels = None
    is_whole = True
    if isinstance(cursor, DatasetCursor):
        spec, rows = cursor.next_rows()
        labels = spec.source.origins(rows) if hasattr(spec.source, "origins") else None
        is_whole = spec.row_slice is None
        row_slice = row_slice or spec.row_slice
    elif isinstance(cursor, IterableCursor):
        labels = cursor.last_origins()
    try:
        if labels is None or (is_whole and len(labels) != count_rows(*batch)):
            return None
    except DataError:  # The batch has nothing with one row per example.
        return None
    return labels[row_slice(len(labels))] if row_slice else labels
