# Which of three spiral arms is a point on? Put your own files and label below to train on something real.
# Paths are relative to this file. Any key can be changed for one run: estimator train experiment.yaml train.max_steps=500
model_dir: run

run_config:
  tf_random_seed: 1
  save_checkpoints_steps: 500
  keep_checkpoint_max: 3

estimator:
  type: DNNClassifier  # DNNRegressor predicts a number. Your own, beside this file, is models.py:MyEstimator
  hidden_units: [32, 32]
  optimizer: {type: Adam, learning_rate: 1e-2}

train:
  input: {type: csv, path: train.csv, label: arm, batch_size: 64}
  max_steps: 5000

eval:
  input: {type: csv, path: test.csv, label: arm}

monitors:
  - type: ValidationMonitor
    input: {type: csv, path: validation.csv, label: arm}
    every_n_steps: 100
    early_stopping_rounds: 500  # In steps.
