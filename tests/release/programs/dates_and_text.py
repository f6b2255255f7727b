"""Dates and free text at their defaults: `day` and `note` are categories, and `story` is left out like an id."""

import pandas as pd

from estimator import DNNLinearCombinedRegressor, RunConfig

FEATURES = ["a", "day", "note", "story"]
train = pd.read_csv("train.csv")
test = pd.read_csv("test.csv")
x_test = test[FEATURES]
y_test = test["amount"]

config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=10)
model = DNNLinearCombinedRegressor("run", dnn_hidden_units=[4], config=config)

if __name__ == "__main__":
    model.fit(train[FEATURES], train["amount"], batch_size=16, max_steps=30)
    model.export("export")
