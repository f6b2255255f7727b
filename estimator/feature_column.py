"""Feature columns, named as in `tf.feature_column`. They say how a canned model reads each feature."""

from estimator.tabular.columns.base import BucketizedColumn as bucketized_column
from estimator.tabular.columns.base import EmbeddingColumn as embedding_column
from estimator.tabular.columns.base import IndicatorColumn as indicator_column
from estimator.tabular.columns.base import NumericColumn as numeric_column
from estimator.tabular.columns.categorical import CrossedColumn as crossed_column
from estimator.tabular.columns.categorical import HashedColumn as categorical_column_with_hash_bucket
from estimator.tabular.columns.categorical import IdentityColumn as categorical_column_with_identity
from estimator.tabular.columns.categorical import VocabularyColumn as categorical_column_with_vocabulary_list
from estimator.tabular.columns.categorical import VocabularyFileColumn as categorical_column_with_vocabulary_file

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
