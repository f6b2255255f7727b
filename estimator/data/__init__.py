"""Inputs that know their position: arrays, tables, record files, and any other iterable of batches."""

from estimator.data.batches import Batch, SparseTensor, count_rows
from estimator.data.cursor import Cursor, open_cursor
from estimator.data.dataset import Dataset, InputFn, as_input_fn
from estimator.data.tabular import read_csv, read_excel, read_jsonl, read_parquet
from estimator.data.tfrecord import (
    read_batch_examples,
    read_batch_features,
    read_batch_record_features,
    read_keyed_batch_examples,
    read_keyed_batch_features,
)
from estimator.data.tfrecord.example import parse_example
from estimator.data.tfrecord.example_proto import encode_example
from estimator.data.tfrecord.features import FixedLenFeature, VarLenFeature
from estimator.data.tfrecord.record_formats import TextLineReader, TFRecordReader, TFRecordWriter
