"""Boosted trees, with their sampling of rows and columns."""

import pandas as pd

from estimator import BoostedTreesClassifier, RunConfig
from monitors import ValidationMonitor

FEATURES = ["a", "b", "town", "day"]
train = pd.read_csv("train.csv")
test = pd.read_csv("test.csv")
x_test = test[FEATURES]
y_test = test["verdict"]

config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=10)
model = BoostedTreesClassifier(model_dir="run", config=config, num_leaves=4, learning_rate=0.2)

if __name__ == "__main__":
    validation = ValidationMonitor(x_test, y_test, every_n_steps=10)
    model.fit(train[FEATURES], train["verdict"], max_steps=30, monitors=[validation])
    model.export("export", checkpoint_path="best")
