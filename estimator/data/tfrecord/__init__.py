"""The readers of tf.contrib.learn. Each indexes its files and returns a Dataset of (features, labels) batches."""

from collections.abc import Callable, Mapping
from typing import Any

from estimator.data.dataset import Dataset, Epochs
from estimator.data.files import Patterns
from estimator.data.tfrecord.features import FeatureSpec
from estimator.data.tfrecord.pipeline import ExampleDecoder, ParseFn, RecordDecoder, make_dataset
from estimator.data.tfrecord.record_formats import Reader, TFRecordReader
from estimator.data.tfrecord.source import ReadSettings
from estimator.errors import check_count

ReaderArg = Reader | Callable[[], Reader]


def read_batch_examples(
    file_pattern: Patterns,
    batch_size: int,
    reader: ReaderArg,
    randomize_input: bool | None = None,
    num_epochs: Epochs = "auto",
    queue_capacity: int = 10000,
    num_threads: int = 1,
    read_batch_size: int = 1,
    parse_fn: ParseFn | None = None,
    name: str | None = None,
    *,
    skip_bad_records: bool = False,
) -> Dataset:
    """Reads records into batches of `({"x": bytes objects}, None)`. Batches run across files and epochs.

    Args:
        file_pattern: A file, a pattern or a list of those. All matches are sorted by path.
        reader: TFRecordReader or TextLineReader: the class, an instance, or a function that returns one.
        randomize_input: Gives each epoch its own order of all the records. By default, only training does.
        num_epochs: By default, training repeats up to its limit, and all else is one pass. None repeats without end.
        queue_capacity: The most records that are read ahead.
        num_threads: Threads that read and call `parse_fn`. They never change the order.
        read_batch_size: How many neighbouring records a shuffle reads together. Raise it where seeking is slow.
        parse_fn: Makes one example of one record: an array, a dict of them, or a tuple (features, label).
        name: Labels this input in logs and errors.
        skip_bad_records: Checks every record first, and leaves out and counts the bad ones. The wrong `compression` is
            still an error.
    """
    return _examples(**locals(), keyed=False)


def read_keyed_batch_examples(
    file_pattern: Patterns,
    batch_size: int,
    reader: ReaderArg,
    randomize_input: bool | None = None,
    num_epochs: Epochs = "auto",
    queue_capacity: int = 10000,
    num_threads: int = 1,
    read_batch_size: int = 1,
    parse_fn: ParseFn | None = None,
    name: str | None = None,
    *,
    skip_bad_records: bool = False,
) -> Dataset:
    """Like `read_batch_examples` with the extra feature "__key__": `path:line` or `path:byte offset`, as bytes."""
    return _examples(**locals(), keyed=True)


def read_batch_features(
    file_pattern: Patterns,
    batch_size: int,
    features: Mapping[str, FeatureSpec],
    reader: ReaderArg,
    randomize_input: bool | None = None,
    num_epochs: Epochs = "auto",
    queue_capacity: int = 10000,
    feature_queue_capacity: int = 100,
    reader_num_threads: int = 1,
    parser_num_threads: int = 1,
    parse_fn: ParseFn | None = None,
    name: str | None = None,
    *,
    label: str | list[str] | None = None,
    read_batch_size: int = 1,
    skip_bad_records: bool = False,
) -> Dataset:
    """Reads Examples into batches of features, as `parse_example` gives them, and labels.

    Args:
        feature_queue_capacity: The most parsed batches that are read ahead.
        parse_fn: Turns each record into a serialized Example first.
        label: The one of `features` that is the label. A list of them gives labels of shape (rows, labels).

    The other arguments are those of `read_batch_examples`.
    """
    return _features(**locals(), keyed=False)


def read_keyed_batch_features(
    file_pattern: Patterns,
    batch_size: int,
    features: Mapping[str, FeatureSpec],
    reader: ReaderArg,
    randomize_input: bool | None = None,
    num_epochs: Epochs = "auto",
    queue_capacity: int = 10000,
    feature_queue_capacity: int = 100,
    reader_num_threads: int = 1,
    parser_num_threads: int = 1,
    parse_fn: ParseFn | None = None,
    name: str | None = None,
    *,
    label: str | list[str] | None = None,
    read_batch_size: int = 1,
    skip_bad_records: bool = False,
) -> Dataset:
    """Like `read_batch_features` with the extra feature "__key__", as in `read_keyed_batch_examples`."""
    return _features(**locals(), keyed=True)


def read_batch_record_features(
    file_pattern: Patterns,
    batch_size: int,
    features: Mapping[str, FeatureSpec],
    randomize_input: bool | None = None,
    num_epochs: Epochs = "auto",
    queue_capacity: int = 10000,
    reader_num_threads: int = 1,
    parser_num_threads: int = 1,
    name: str | None = "dequeue_record_examples",
    *,
    label: str | list[str] | None = None,
    read_batch_size: int = 1,
    skip_bad_records: bool = False,
) -> Dataset:
    """Like `read_batch_features` for TFRecord files that are not compressed."""
    return read_batch_features(**locals(), reader=TFRecordReader)


def _examples(parse_fn: ParseFn | None, num_threads: int, **settings: Any) -> Dataset:
    decoder = RecordDecoder(parse_fn, check_count("num_threads", num_threads))
    return make_dataset(decoder, ReadSettings(reader_num_threads=num_threads, **settings))


def _features(features: Any, label: Any, parse_fn: Any, parser_num_threads: int, **settings: Any) -> Dataset:
    decoder = ExampleDecoder(features, label, parse_fn, check_count("parser_num_threads", parser_num_threads))
    return make_dataset(decoder, ReadSettings(**settings))
