"""A Parquet file with dates, and with decimal labels, whose last bit the releases round differently."""

from estimator import LinearRegressor, RunConfig, read_parquet

table = read_parquet("typed.parquet", label="price", batch_size=7, num_epochs=None)
x_test, y_test = next(iter(table))

config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=10)
model = LinearRegressor(model_dir="run", config=config)

if __name__ == "__main__":
    model.fit(input_fn=table, max_steps=30)
    model.export("export")
