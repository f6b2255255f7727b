# Inferred columns, a split of one table, and a validator.
model_dir: run
run_config: {tf_random_seed: 3, save_checkpoints_steps: 10}
estimator: {type: DNNLinearCombinedClassifier, dnn_hidden_units: [4], dnn_dropout: 0.1}
train:
  input: {type: csv, path: train.csv, label: verdict, columns: [a, b, town, member], split: [0, 0.75], batch_size: 16}
  max_steps: 30
eval:
  input: {type: csv, path: train.csv, label: verdict, columns: [a, b, town, member], split: [0.75, 1]}
  metrics: [precision, recall]
monitors: [{type: ValidationMonitor, every_n_steps: 10}]
export: {export_dir: export}
