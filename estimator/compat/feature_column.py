"""tf.feature_column. The arguments are TensorFlow's, and docs/canned.md says what each column does."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from estimator import feature_column as ours
from estimator.compat.columns import Column, Read, checked, parse_example_spec
from estimator.compat.tensors import as_dtype, as_text
from estimator.compat.unsupported import OWN_MODEL, missing_from, refuse_given
from estimator.errors import ConfigError

make_parse_example_spec = parse_example_spec


def numeric_column(
    key: str,
    shape: Any = (1,),
    default_value: Any = None,
    dtype: Any = "float32",
    normalizer_fn: Callable[[Any], Any] | None = None,
) -> Column:
    """`dtype` and `default_value` are for parsing Examples. `normalizer_fn` gets each batch as a NumPy array."""
    if normalizer_fn is not None and not callable(normalizer_fn):
        raise ConfigError(f"normalizer_fn must be a function, not {normalizer_fn!r}.")
    if (dtype := as_dtype(dtype)) == "string":
        raise ConfigError(f"The numeric column {key!r} cannot have the dtype string. Use a categorical column.")
    shape = tuple(np.atleast_1d(shape).tolist())
    read = Read(key, dtype, normalizer_fn, shape, default_value)
    arguments = {"key": key, "shape": shape, "default_value": default_value, "normalizer_fn": normalizer_fn}
    return Column(
        lambda rename: ours.numeric_column(rename(read), shape or 1, standardize=False),
        [read],
        dtype=dtype,
        **arguments,
    )


def bucketized_column(source_column: Column, boundaries: Iterable[float]) -> Column:
    source, limits = checked(source_column), list(boundaries)
    return Column(
        lambda rename: ours.bucketized_column(source.make(rename), limits),
        source.reads,
        source_column=source,
        boundaries=tuple(limits),
    )


def categorical_column_with_vocabulary_list(
    key: str, vocabulary_list: Iterable[Any], dtype: Any = None, default_value: int = -1, num_oov_buckets: int = 0
) -> Column:
    words = tuple(vocabulary_list)
    found = "string" if any(isinstance(word, str | bytes) for word in words) else "int64"
    if dtype is not None and _token_type(dtype) != found:
        raise ConfigError(f"The column {key!r} has dtype {dtype!r}, but its vocabulary holds {found}.")
    make = ours.categorical_column_with_vocabulary_list
    return _categorical(
        make, key, found, vocabulary_list=words, default_value=default_value, num_oov_buckets=num_oov_buckets
    )


def categorical_column_with_vocabulary_file(
    key: str,
    vocabulary_file: Any,
    vocabulary_size: int | None = None,
    num_oov_buckets: int = 0,
    default_value: int | None = None,
    dtype: Any = "string",
) -> Column:
    return _categorical(
        lambda key, **rest: ours.categorical_column_with_vocabulary_file(key, dtype=_token_type(dtype), **rest),
        *(key, dtype),
        vocabulary_file=as_text(vocabulary_file),
        vocabulary_size=vocabulary_size,
        num_oov_buckets=num_oov_buckets,
        default_value=default_value,
    )


def categorical_column_with_hash_bucket(key: str, hash_bucket_size: int, dtype: Any = "string") -> Column:
    return _categorical(
        lambda key, **rest: ours.categorical_column_with_hash_bucket(key, dtype=_token_type(dtype), **rest),
        *(key, dtype),
        hash_bucket_size=whole(hash_bucket_size),
    )


def categorical_column_with_identity(key: str, num_buckets: int, default_value: int | None = None) -> Column:
    make = ours.categorical_column_with_identity
    return _categorical(make, key, "int64", num_buckets=whole(num_buckets), default_value=default_value)


def crossed_column(keys: Iterable[str | Column], hash_bucket_size: int, hash_key: Any = None) -> Column:
    parts = [
        Read(key, "string") if isinstance(key, str) else key if isinstance(key, Read) else checked(key) for key in keys
    ]
    size = whole(hash_bucket_size)
    return Column(
        lambda rename: ours.crossed_column(
            [rename(part) if isinstance(part, Read) else part.make(rename) for part in parts], size, hash_key
        ),
        [read for part in parts for read in ([part] if isinstance(part, Read) else part.reads)],
        keys=tuple(part.key if isinstance(part, Read) else part for part in parts),
        hash_bucket_size=size,
    )


def indicator_column(categorical_column: Column) -> Column:
    ids = checked(categorical_column)
    return Column(lambda rename: ours.indicator_column(ids.make(rename)), ids.reads, categorical_column=ids)


def embedding_column(
    categorical_column: Column,
    dimension: int,
    combiner: Any = "mean",
    initializer: Any = None,
    ckpt_to_load_from: Any = None,
    tensor_name_in_ckpt: Any = None,
    max_norm: float | None = None,
    trainable: bool = True,
) -> Column:
    refuse_given("embedding_column", OWN_MODEL, initializer=initializer, max_norm=max_norm)
    refuse_given("embedding_column", OWN_MODEL, **{"trainable=False": not trainable})
    refuse_given(
        *("embedding_column", "Give the model warm_start_from=tf.estimator.WarmStartSettings(...)"),
        ckpt_to_load_from=ckpt_to_load_from,
        tensor_name_in_ckpt=tensor_name_in_ckpt,
    )
    ids, width = checked(categorical_column), whole(dimension)
    column = Column(
        lambda rename: ours.embedding_column(ids.make(rename), width, combiner or "mean"),
        ids.reads,
        categorical_column=ids,
        dimension=width,
    )
    column.scales_by_dimension = True
    return column


def whole(size: Any) -> Any:
    """Scripts write sizes such as 1e4."""
    return int(size) if isinstance(size, float) and size.is_integer() else size


def _token_type(dtype: Any) -> Any:
    if (dtype := as_dtype(dtype)) != "string" and not dtype.is_integer:
        raise ConfigError(f"A categorical column's dtype must be tf.string or an integer type, not {dtype!r}.")
    return "string" if dtype == "string" else "int64"


def _categorical(make: Callable[..., Any], key: str, dtype: Any, **arguments: Any) -> Column:
    read = Read(key, _token_type(dtype))
    return Column(lambda rename: make(rename(read), **arguments), [read], key=key, dtype=as_dtype(dtype), **arguments)


__getattr__ = missing_from("tf.feature_column")
