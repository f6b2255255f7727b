"""Inputs that know their position: arrays, tables, and any other iterable of batches."""

from estimator.data.batches import SparseTensor, count_rows, slice_rows
from estimator.data.cursor import Cursor, open_cursor
from estimator.data.dataset import Dataset, InputFn, as_input_fn
from estimator.data.tables import read_csv, read_parquet

__all__ = [
    "Cursor",
    "Dataset",
    "InputFn",
    "SparseTensor",
    "as_input_fn",
    "count_rows",
    "open_cursor",
    "read_csv",
    "read_parquet",
    "slice_rows",
]
