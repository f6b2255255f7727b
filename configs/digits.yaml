# Handwritten digits, 8x8 pixels each. The validation rows pick the best step; the test rows only give the final score.
model_dir: ../runs/digits

run_config:
  tf_random_seed: 7
  num_cores: 1  # Matrices this small gain nothing from threads.
  save_checkpoints_steps: 200
  keep_checkpoint_max: 3

estimator:
  type: DNNClassifier
  hidden_units: [128, 64]
  n_classes: 10
  dropout: 0.2
  optimizer: {type: Adam, learning_rate: 1e-3}

train:
  input: {type: csv, path: ../examples/data/digits_train.csv, label: digit, batch_size: 64}
  max_steps: 10000

eval:
  input: {type: csv, path: ../examples/data/digits_test.csv, label: digit}

monitors:
  - type: ValidationMonitor
    input: {type: csv, path: ../examples/data/digits_validation.csv, label: digit}
    every_n_steps: 100
    early_stopping_rounds: 500  # In steps.
