"""One declared column beside inferred ones, with which neither that number nor the labels are standardised."""

import pandas as pd

from estimator import DNNRegressor, RunConfig
from estimator import feature_column as fc

FEATURES = ["a", "b", "town"]
train = pd.read_csv("train.csv")
test = pd.read_csv("test.csv")
x_test = test[FEATURES]
y_test = test["amount"]

config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=10)
model = DNNRegressor([4], ["a", fc.numeric_column("b"), "town"], "run", config=config)

if __name__ == "__main__":
    model.fit(train[FEATURES], train["amount"], batch_size=16, max_steps=30)
    model.export("export")
