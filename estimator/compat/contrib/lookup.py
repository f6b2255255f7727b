"""tf.contrib.lookup, over the tables of tf.lookup."""

from typing import Any

from estimator.backends.tensorflow import tf
from estimator.compat.unsupported import missing_from

HashTable = tf.lookup.StaticHashTable
KeyValueTensorInitializer = tf.lookup.KeyValueTensorInitializer


def index_table_from_tensor(
    mapping: Any, num_oov_buckets: int = 0, default_value: int = -1, *, dtype: Any = None, name: Any = None
) -> Any:
    keys = tf.convert_to_tensor(mapping, dtype, dtype_hint=tf.int64)
    ids = tf.range(tf.size(keys, out_type=tf.int64))
    return _index_table(KeyValueTensorInitializer(keys, ids), num_oov_buckets, default_value, name)


def index_table_from_file(
    vocabulary_file: Any, num_oov_buckets: int = 0, vocab_size: Any = None, default_value: int = -1, *, name: Any = None
) -> Any:
    parts = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(
        vocabulary_file, tf.string, parts.WHOLE_LINE, tf.int64, parts.LINE_NUMBER, vocab_size
    )
    return _index_table(lines, num_oov_buckets, default_value, name)


def index_to_string_table_from_tensor(mapping: Any, default_value: str = "UNK", name: Any = None) -> Any:
    ids = tf.range(tf.size(mapping, out_type=tf.int64))
    return HashTable(KeyValueTensorInitializer(ids, mapping), default_value, name)


def _index_table(initializer: Any, num_oov_buckets: int, default_value: int, name: Any) -> Any:
    if num_oov_buckets:
        return tf.lookup.StaticVocabularyTable(initializer, num_oov_buckets, name=name)
    return HashTable(initializer, default_value, name)


__getattr__ = missing_from("tf.contrib.lookup")
