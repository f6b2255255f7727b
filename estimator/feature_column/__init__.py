"""Feature columns, named as in `tf.feature_column`. They say how a canned model reads each feature."""

from estimator.feature_column import categorical as _categorical
from estimator.feature_column import columns as _columns

numeric_column = _columns.NumericColumn
bucketized_column = _columns.BucketizedColumn
indicator_column = _columns.IndicatorColumn
embedding_column = _columns.EmbeddingColumn
categorical_column_with_vocabulary_list = _categorical.VocabularyColumn
categorical_column_with_vocabulary_file = _categorical.VocabularyFileColumn
categorical_column_with_hash_bucket = _categorical.HashedColumn
categorical_column_with_identity = _categorical.IdentityColumn
crossed_column = _categorical.CrossedColumn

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
