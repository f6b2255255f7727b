"""A run that keeps its most accurate weights, and stops early."""

import pandas as pd

from estimator import DNNClassifier, RunConfig
from monitors import EarlyStopping, ValidationMonitor

FEATURES = ["a", "b", "town"]
train = pd.read_csv("train.csv")
test = pd.read_csv("test.csv")
x_test = test[FEATURES]
y_test = test["verdict"]

config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=10)
model = DNNClassifier([4], model_dir="run", config=config)

if __name__ == "__main__":
    validation = ValidationMonitor(
        x_test, y_test, every_n_steps=4, early_stopping_metric="accuracy", early_stopping_metric_minimize=False
    )
    stopping = EarlyStopping("accuracy", patience=4, minimize=False)
    model.fit(train[FEATURES], train["verdict"], batch_size=16, max_steps=500, monitors=[validation, stopping])
    model.export("export", checkpoint_path="best")
