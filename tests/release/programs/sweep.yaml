# A grid of three trials, whose best is then exported.
model_dir: run
run_config: {tf_random_seed: 3, save_checkpoints_steps: 10}
estimator: {type: DNNClassifier, hidden_units: [4], optimizer: {type: Adam, learning_rate: 0.01}}
train:
  input: {type: csv, path: train.csv, label: verdict, columns: [a, b, town], batch_size: 16}
  max_steps: 20
eval:
  input: {type: csv, path: test.csv, label: verdict, columns: [a, b, town]}
monitors: [{type: ValidationMonitor, every_n_steps: 10}]
export: {export_dir: export}
sweep:
  parameters:
    estimator.optimizer.learning_rate: [0.001, 0.05, 0.01]
