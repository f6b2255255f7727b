"""Declared columns, unscaled, and two named classes of which the rarer comes first in the alphabet."""

import pandas as pd

from estimator import DNNLinearCombinedClassifier, RunConfig
from estimator import feature_column as fc
from monitors import ValidationMonitor

FEATURES = ["a", "b", "town"]
train = pd.read_csv("train.csv")
test = pd.read_csv("test.csv")
x_test = test[FEATURES]
y_test = test["verdict"]

town = fc.categorical_column_with_vocabulary_list("town", ["Oslo", "Lima", "Pune"])
ranges = fc.bucketized_column("a", [-1, 0, 1])
config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=10)
model = DNNLinearCombinedClassifier(
    "run",
    linear_feature_columns=[town, ranges, fc.crossed_column([ranges, "town"], 7)],
    dnn_feature_columns=[fc.numeric_column("a"), fc.numeric_column("b"), fc.embedding_column(town, 2)],
    dnn_hidden_units=[4],
    config=config,
)

if __name__ == "__main__":
    validation = ValidationMonitor(x_test, y_test, every_n_steps=10)
    model.fit(train[FEATURES], train["verdict"], batch_size=16, max_steps=30, monitors=[validation])
    model.export("export", checkpoint_path="best")
