# A search around digits.yaml: estimator sweep configs/digits_sweep.yaml
model_dir: ../runs/digits_sweep

run_config: {tf_random_seed: 7, num_cores: 1}

estimator:
  type: DNNClassifier
  hidden_units: [128, 64]
  n_classes: 10
  optimizer: {type: Adam, learning_rate: 1e-3}

train:
  input: {type: csv, path: ../examples/data/digits_train.csv, label: digit, batch_size: 64}
  max_steps: 2000

eval:  # The test rows have no say in the ranking. `estimator train` on best.yaml scores the winner with them.
  input: {type: csv, path: ../examples/data/digits_test.csv, label: digit}

monitors:
  - type: ValidationMonitor
    input: {type: csv, path: ../examples/data/digits_validation.csv, label: digit}
    every_n_steps: 100
    early_stopping_rounds: 500

sweep:
  parameters:
    estimator.optimizer.learning_rate: {low: 1e-4, high: 1e-1, log: true}
    estimator.dropout: {low: 0.0, high: 0.5, step: 0.1}
    estimator.hidden_units: [[32], [128], [128, 64]]
  sampler: TPESampler
  pruner: {type: MedianPruner, n_warmup_steps: 300}
  trials: 20
  parallel: 2
