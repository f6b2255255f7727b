# Resolved by `estimator train`, which rewrites this file. Paths are relative to this folder.
model_dir: .
run_config:
  tf_random_seed: 3
  save_checkpoints_steps: 10
  keep_checkpoint_max: 1
  num_cores: 0
  log_device_placement: false
  gpu_memory_fraction: 1
  save_summary_steps: 100
  keep_checkpoint_every_n_hours: 10000
  evaluation_master: ''
  cluster_timeout_secs: 600
estimator:
  type: ../../../own:Line
  optimizer:
    type: SGD
    learning_rate: 0.1
    momentum: 0.0
    nesterov: false
  accumulate_steps: 1
train:
  input:
    type: ../../../own:rows
    repeat: true
  max_steps: 30
eval:
  input:
    type: ../../../own:rows
    repeat: false
monitors:
- type: ValidationMonitor
  every_n_steps: 10
  early_stopping_metric: loss
  early_stopping_metric_minimize: true
- type: ../../../own:Trouble
