# A regression: a penguin's mass in grams, from its species, sex and other measurements.
model_dir: ../runs/penguin_mass
run_config: {tf_random_seed: 7, num_cores: 1}
estimator: {type: LinearRegressor}
train:
  input: &penguins
    type: csv
    path: ../examples/data/penguins.csv
    label: body_mass_g
    skip_bad_rows: true  # Two penguins were not weighed.
    split: [0, 0.8]
    batch_size: 32
  max_steps: 1000
eval:
  input: {<<: *penguins, split: [0.8, 1]}
  metrics: [mae]
