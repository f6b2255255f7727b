"""A DataFrame with the types that the releases read differently: a category of numbers, dates, truths and decimals."""

import pandas as pd

from estimator import LinearRegressor, RunConfig

frame = pd.read_parquet("typed.parquet").astype({"shop": "category"})
frame["fee"] = [None, *frame["price"][1:]]
x = frame.astype({"price": float}).drop(columns="amount")
x_test = x[:8]
y_test = frame["amount"][:8]

config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=10)
model = LinearRegressor(model_dir="run", config=config)

if __name__ == "__main__":
    model.fit(x, frame["amount"], batch_size=16, max_steps=30)
    model.export("export")
