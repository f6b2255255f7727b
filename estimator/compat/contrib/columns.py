"""The columns of tf.contrib.layers: those of tf.feature_column, each with a note of how contrib's differed."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from estimator.backends.tensorflow import tf
from estimator.compat.towers import with_stand_in

SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY = 0xDECAFCAFFE
_OLD_HASH_TERM = np.uint64(0x9E3779B97F4A7800).view(np.int64)

core = tf.feature_column


class Note(NamedTuple):
    """`place` sorts a column among a network's inputs, and `combiner` pools its weights in a linear model."""

    place: str
    combiner: str | None = None


def note_of(column: Any) -> Note:
    """A column of tf.feature_column has no place."""
    return getattr(column, "contrib", Note(""))


def _noted(column: Any, place: str, combiner: str | None = None) -> Any:
    column.contrib = Note(place, combiner)
    return column


def real_valued_column(
    column_name: str, dimension: int = 1, default_value: Any = None, dtype: Any = tf.float32, normalizer: Any = None
) -> Any:
    return _noted(core.numeric_column(column_name, dimension, default_value, dtype, normalizer), f"Real {column_name},")


def bucketized_column(source_column: Any, boundaries: Any) -> Any:
    return _noted(core.bucketized_column(source_column, boundaries), f"Bucketized {source_column.key}'")


def sparse_column_with_keys(
    column_name: str, keys: Iterable[Any], default_value: int = -1, combiner: str = "sum", dtype: Any = tf.string
) -> Any:
    column = core.categorical_column_with_vocabulary_list(column_name, keys, dtype, default_value)
    return _noted(column, f"Keys {column_name}'", combiner)


def sparse_column_with_hash_bucket(
    column_name: str, hash_bucket_size: int, combiner: str = "sum", dtype: Any = tf.string
) -> Any:
    column = core.categorical_column_with_hash_bucket(column_name, int(hash_bucket_size), dtype)
    return _noted(column, f"Hashed {column_name}'", combiner)


def sparse_column_with_vocabulary_file(
    column_name: str,
    vocabulary_file: Any,
    num_oov_buckets: int = 0,
    vocab_size: int | None = None,
    default_value: int = -1,
    combiner: str = "sum",
    dtype: Any = tf.string,
) -> Any:
    default = None if default_value == -1 else default_value
    arguments = column_name, str(vocabulary_file), vocab_size, num_oov_buckets, default, dtype
    return _noted(core.categorical_column_with_vocabulary_file(*arguments), f"Vocabulary {column_name}'", combiner)


def sparse_column_with_integerized_feature(
    column_name: str, bucket_size: int, combiner: str = "sum", dtype: Any = tf.int64
) -> Any:
    """It reads integers of any `dtype`."""
    column = core.categorical_column_with_identity(column_name, int(bucket_size))
    return _noted(column, f"Integerized {column_name}'", combiner)


def crossed_column(
    columns: Iterable[Any], hash_bucket_size: int, combiner: str = "sum", *, hash_key: Any = None
) -> Any:
    """Unlike tf.feature_column's, it crosses a column's values and not its ids, by default with an older hash."""
    ordered = sorted(columns, key=lambda column: column.name)
    column = core.crossed_column([getattr(each, "key", each) for each in ordered], int(hash_bucket_size), hash_key)
    if not hash_key:
        column.stand_in = functools.partial(_with_old_hash, column)
    return _noted(column, " ".join(["Crossed", *(note_of(each).place for each in ordered)]), combiner)


def one_hot_column(sparse_id_column: Any) -> Any:
    return _noted(core.indicator_column(sparse_id_column), f"OneHot {note_of(sparse_id_column).place}")


def embedding_column(
    sparse_id_column: Any, dimension: int, combiner: str = "mean", initializer: Any = None, **options: Any
) -> Any:
    """`options` are those of tf.feature_column's."""
    initializer = initializer or tf.truncated_normal_initializer(stddev=sparse_id_column.num_buckets**-0.5)
    column = core.embedding_column(sparse_id_column, dimension, combiner, initializer, **options)
    return _noted(column, f"Embedding {note_of(sparse_id_column).place}")


def read(features: dict[str, Any], column: Any) -> Any:
    """Returns a dense column's values. Integers wrap around."""
    ids: Any = getattr(column, "categorical_column", None)
    features = dict(features)
    if note_of(ids).place.startswith("Integerized"):
        values = _codes(features, ids.key)
        features = {ids.key: (values % ids.num_buckets).to_sparse()}
    return core.input_layer(features, [with_stand_in(features, column)])


def _with_old_hash(cross: Any, features: dict[str, Any]) -> Any:
    features[cross.name] = _old_cross(features, cross)
    return core.categorical_column_with_identity(cross.name, cross.num_buckets)


def _old_cross(features: dict[str, Any], cross: Any) -> Any:
    """Pairs each combination so far with each of its example's values. Dense features come last, as they did."""
    leaves = sorted(_leaves(cross), key=lambda leaf: isinstance(leaf, str) and isinstance(features[leaf], tf.Tensor))
    codes = [_codes(features, leaf) for leaf in leaves]
    rows = tf.range(codes[0].nrows())
    hashes = tf.zeros_like(rows) + SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY
    for each in codes:
        pairs = tf.gather(each, rows)
        rows = tf.gather(rows, pairs.value_rowids())
        hashes = tf.gather(hashes, pairs.value_rowids())
        shifted = tf.bitwise.left_shift(hashes, 10) + tf.bitwise.right_shift(hashes, 4)
        hashes = tf.bitwise.bitwise_xor(hashes, pairs.values + _OLD_HASH_TERM + shifted)
    ids = tf.cast(tf.bitcast(hashes, tf.uint64) % cross.num_buckets, tf.int64)
    return tf.RaggedTensor.from_value_rowids(ids, rows, codes[0].nrows()).to_sparse()


def _leaves(key: Any) -> list[Any]:
    return [leaf for each in key.keys for leaf in _leaves(each)] if hasattr(key, "keys") else [key]


def _codes(features: dict[str, Any], leaf: Any) -> Any:
    """Returns, for each example, the integers that stand for a feature's values or for a column's buckets."""
    given = features[leaf] if isinstance(leaf, str) else tf.sparse.from_dense(read(features, leaf))
    if not isinstance(leaf, str):
        given = given.with_values(given.indices[:, 1])
    if isinstance(given, tf.SparseTensor):
        rows = tf.RaggedTensor.from_value_rowids(given.values, given.indices[:, 0], given.dense_shape[0])
    else:
        rows = tf.RaggedTensor.from_tensor(tf.reshape(given, [tf.shape(given)[0], -1]))
    if rows.dtype == tf.string:
        return rows.with_values(tf.bitcast(tf.fingerprint(rows.values), tf.int64))
    return tf.cast(rows, tf.int64)
