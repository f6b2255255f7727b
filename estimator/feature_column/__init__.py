"""Feature columns, named as in `tf.feature_column`. They say how a canned model reads each feature."""

import functools

from estimator import habits
from estimator.feature_column.categorical import CrossedColumn as crossed_column
from estimator.feature_column.categorical import HashedColumn as categorical_column_with_hash_bucket
from estimator.feature_column.categorical import IdentityColumn as categorical_column_with_identity
from estimator.feature_column.categorical import VocabularyColumn as categorical_column_with_vocabulary_list
from estimator.feature_column.categorical import VocabularyFileColumn as categorical_column_with_vocabulary_file
from estimator.feature_column.columns import BucketizedColumn as bucketized_column
from estimator.feature_column.columns import EmbeddingColumn as embedding_column
from estimator.feature_column.columns import IndicatorColumn as indicator_column
from estimator.feature_column.columns import NumericColumn as numeric_column

__all__ = [
    "bucketized_column",
    "categorical_column_with_hash_bucket",
    "categorical_column_with_identity",
    "categorical_column_with_vocabulary_file",
    "categorical_column_with_vocabulary_list",
    "crossed_column",
    "embedding_column",
    "indicator_column",
    "numeric_column",
]

__getattr__ = functools.partial(habits.no_attribute, f"module {__name__!r}")
