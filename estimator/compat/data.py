"""tf.data."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from estimator.compat import parsing
from estimator.compat.dataset import AUTOTUNE, Dataset, OneShotIterator, TextLineDataset, TFRecordDataset, values
from estimator.compat.unsupported import Namespace, missing_from, refuse_given
from estimator.errors import ConfigError

Transformation = Callable[[Dataset], Dataset]

make_one_shot_iterator = OneShotIterator


def make_csv_dataset(
    file_pattern: Any,
    batch_size: int,
    column_names: Sequence[str] | None = None,
    column_defaults: Sequence[Any] | None = None,
    label_name: str | None = None,
    select_columns: Sequence[str | int] | None = None,
    field_delim: str = ",",
    use_quote_delim: bool = True,
    na_value: str = "",
    header: bool = True,
    num_epochs: int | None = None,
    shuffle: bool = True,
    shuffle_buffer_size: int = 10000,
    shuffle_seed: int | None = None,
    prefetch_buffer_size: int | None = None,
    num_parallel_reads: int | None = None,
    sloppy: bool = False,
    num_rows_for_inference: int | None = 100,
    compression_type: str | None = None,
    ignore_errors: bool = False,
) -> Dataset:
    """Reads CSV files into batches of features, or of (features, labels) if there is a `label_name`."""
    refuse_given("make_csv_dataset", "Use estimator.read_csv(skip_bad_rows=True)", ignore_errors=ignore_errors)
    files = Dataset.list_files(file_pattern, shuffle=False)

    def lines(name: Any) -> Dataset:
        return TextLineDataset(name, compression_type)

    def split(line: Any) -> list[str]:
        return parsing.split_csv(line.item().decode("utf-8-sig"), field_delim, use_quote_delim)

    def rows(name: Any) -> Dataset:
        return lines(name).skip(int(header))

    headers = {tuple(split(line)) for line in values(files.flat_map(lambda name: lines(name).take(1)), (0, 0))}
    if column_names is None and not (header and len(headers) == 1):
        raise ConfigError("make_csv_dataset needs column_names, or files that all begin with the same header.")
    names = list(headers.pop() if column_names is None else column_names)
    wanted = [*(select_columns or ()), *([label_name] if label_name else [])]
    if unknown := [name for name in wanted if isinstance(name, str) and name not in names]:
        raise ConfigError(f"There is no column {unknown[0]!r}. The columns are {names}.")
    chosen = sorted(names.index(each) if isinstance(each, str) else each for each in select_columns or names)
    if column_defaults is None:
        sample = [split(line) for line in values(files.flat_map(rows).take(num_rows_for_inference or -1), (0, 0))]
        column_defaults = [_default_for([row[i] for row in sample if row[i] not in ("", na_value)]) for i in chosen]

    def parse(batch: Any) -> Any:
        columns = parsing.decode_csv(
            batch, column_defaults, field_delim, use_quote_delim, None, na_value, chosen if select_columns else None
        )
        features = collections.OrderedDict(zip([names[index] for index in chosen], columns, strict=True))
        return (features, features.pop(label_name)) if label_name else features

    records = Dataset.list_files(file_pattern, shuffle, shuffle_seed).interleave(rows, num_parallel_reads or 1)
    records = records.shuffle(shuffle_buffer_size, shuffle_seed) if shuffle else records
    return records.repeat(num_epochs).batch(batch_size).map(parse)


def make_batched_features_dataset(
    file_pattern: Any,
    batch_size: int,
    features: Any,
    reader: Any = TFRecordDataset,
    label_key: str | None = None,
    reader_args: Sequence[Any] | None = None,
    num_epochs: int | None = None,
    shuffle: bool = True,
    shuffle_buffer_size: int = 10000,
    shuffle_seed: int | None = None,
    prefetch_buffer_size: int | None = None,
    reader_num_threads: int | None = None,
    parser_num_threads: int | None = None,
    sloppy_ordering: bool = False,
    drop_final_batch: bool = False,
) -> Dataset:
    """Reads Examples into batches of features, or of (features, labels) if there is a `label_key`."""
    files = Dataset.list_files(file_pattern, shuffle, shuffle_seed)
    records = files.interleave(lambda name: reader(name, *(reader_args or ())), reader_num_threads or 1)
    records = records.shuffle(shuffle_buffer_size, shuffle_seed) if shuffle else records
    batches = records.repeat(num_epochs).batch(batch_size, drop_final_batch).apply(_parse_example_dataset(features))
    return batches.map(lambda parsed: (parsed, parsed.pop(label_key))) if label_key else batches


def _default_for(cells: list[str]) -> np.ndarray:
    for parse, dtype in ((int, np.int32), (int, np.int64), (float, np.float32)) if cells else ():
        try:
            np.array(list(map(parse, cells)), dtype)
        except (ValueError, OverflowError):
            continue
        return np.zeros(1, dtype)
    return np.array([b""], object)


def _parse_example_dataset(features: Any, num_parallel_calls: int = 1) -> Transformation:
    return lambda dataset: dataset.map(lambda records: parsing.parse_example(records, features))


def _shuffle_and_repeat(buffer_size: int, count: int | None = None, seed: int | None = None) -> Transformation:
    return lambda dataset: dataset.shuffle(buffer_size, seed).repeat(count)


def _map_and_batch(
    map_func: Any,
    batch_size: int,
    num_parallel_batches: int | None = None,
    drop_remainder: bool = False,
    num_parallel_calls: int | None = None,
) -> Transformation:
    return lambda dataset: dataset.map(map_func).batch(batch_size, drop_remainder)


def _parallel_interleave(map_func: Any, cycle_length: int, block_length: int = 1, sloppy: bool = False) -> Any:
    return lambda dataset: dataset.interleave(map_func, cycle_length, block_length)


experimental = Namespace(
    "tf.data.experimental",
    AUTOTUNE=AUTOTUNE,
    make_csv_dataset=make_csv_dataset,
    make_batched_features_dataset=make_batched_features_dataset,
    parse_example_dataset=_parse_example_dataset,
    shuffle_and_repeat=_shuffle_and_repeat,
    map_and_batch=_map_and_batch,
    parallel_interleave=_parallel_interleave,
    unbatch=lambda: Dataset.unbatch,
)

__getattr__ = missing_from("tf.data")
