"""The feature columns of tf.contrib.layers."""

from collections.abc import Iterable
from typing import Any

from estimator import feature_column as ours
from estimator.compat import feature_column as core
from estimator.compat.columns import Column, Modulo, Read, checked, parse_example_spec
from estimator.compat.unsupported import OWN_MODEL, missing_from, refuse_given

SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY = 0xDECAFCAFFE

bucketized_column = core.bucketized_column
create_feature_spec_for_parsing = parse_example_spec


def real_valued_column(
    column_name: str, dimension: int = 1, default_value: Any = None, dtype: Any = "float32", normalizer: Any = None
) -> Column:
    return core.numeric_column(column_name, dimension, default_value, dtype, normalizer)


def sparse_column_with_keys(
    column_name: str, keys: Iterable[Any], default_value: int = -1, combiner: str = "sum", dtype: Any = "string"
) -> Column:
    return _pooled(core.categorical_column_with_vocabulary_list(column_name, keys, dtype, default_value), combiner)


def sparse_column_with_hash_bucket(
    column_name: str, hash_bucket_size: int, combiner: str = "sum", dtype: Any = "string", hash_keys: Any = None
) -> Column:
    refuse_given("sparse_column_with_hash_bucket", "Leave it out, and train anew", hash_keys=hash_keys)
    return _pooled(core.categorical_column_with_hash_bucket(column_name, hash_bucket_size, dtype), combiner)


def sparse_column_with_vocabulary_file(
    column_name: str,
    vocabulary_file: Any,
    num_oov_buckets: int = 0,
    vocab_size: int | None = None,
    default_value: int = -1,
    combiner: str = "sum",
    dtype: Any = "string",
) -> Column:
    arguments = column_name, vocabulary_file, vocab_size, num_oov_buckets, default_value, dtype
    return _pooled(core.categorical_column_with_vocabulary_file(*arguments), combiner)


def sparse_column_with_integerized_feature(
    column_name: str, bucket_size: int, combiner: str = "sum", dtype: Any = "int64"
) -> Column:
    read = Read(column_name, "int64", Modulo(size := core.whole(bucket_size)))
    column = Column(lambda rename: ours.categorical_column_with_identity(rename(read), size), [read], key=column_name)
    return _pooled(column, combiner)


def one_hot_column(sparse_id_column: Column) -> Column:
    return core.indicator_column(sparse_id_column)


def embedding_column(sparse_id_column: Column, dimension: int, *arguments: Any, **options: Any) -> Column:
    """The other arguments are those of tf.feature_column's."""
    column = core.embedding_column(sparse_id_column, dimension, *arguments, **options)
    column.scales_by_dimension = False
    return column


def crossed_column(
    columns: Iterable[Column],
    hash_bucket_size: int,
    combiner: str = "sum",
    ckpt_to_load_from: Any = None,
    tensor_name_in_ckpt: Any = None,
    hash_key: int | None = None,
) -> Column:
    """Unlike tf.feature_column's, it crosses a sparse column's values and not its ids, and has an older hash."""
    refuse_given(
        "crossed_column", OWN_MODEL, ckpt_to_load_from=ckpt_to_load_from, tensor_name_in_ckpt=tensor_name_in_ckpt
    )
    keys: list[Any] = [
        column.reads[0]._replace(function=None) if hasattr(column, "key") and column.reads[0].shape is None else column
        for column in sorted(map(checked, columns), key=lambda column: column.name)
    ]
    return _pooled(core.crossed_column(keys, hash_bucket_size, hash_key or "legacy"), combiner)


def _pooled(column: Column, combiner: str | None) -> Column:
    column.combiner = combiner or "sum"
    return column


__getattr__ = missing_from("tf.contrib.layers")
