"""A reader's Dataset at its defaults: one pass in order, which ends the run long before max_steps."""

import pandas as pd

from estimator import LinearRegressor, RunConfig, read_csv

FEATURES = ["a", "b", "town", "member"]
test = pd.read_csv("test.csv", dtype={"member": str})
x_test = test[FEATURES]
y_test = test["amount"]

config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=10)
model = LinearRegressor(model_dir="run", config=config)

if __name__ == "__main__":
    model.fit(input_fn=read_csv("train.csv", label="amount", columns=FEATURES, batch_size=4), max_steps=100)
    model.export("export")
