# Nothing is named but the label: scaling, vocabularies, missing values and classes are all inferred.
model_dir: ../runs/penguins
run_config: {tf_random_seed: 7, num_cores: 1}
estimator: {type: DNNClassifier, hidden_units: [16]}
train:
  input: {type: csv, path: ../examples/data/penguins.csv, label: species, split: [0, 0.8], batch_size: 32}
  max_steps: 1000
eval:
  input: {type: csv, path: ../examples/data/penguins.csv, label: species, split: [0.8, 1]}
