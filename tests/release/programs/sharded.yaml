# FSDP. Two workers made the stored runs, and one process goes on with them.
model_dir: run
run_config: {tf_random_seed: 3, save_checkpoints_steps: 10}
estimator: {type: sharded.py:Network, fsdp: true, optimizer: {type: "torch.optim:Adam", lr: 0.05}}
train:
  input: {type: csv, path: train.csv, label: amount, columns: [a, b], batch_size: 16}
  max_steps: 30
eval:
  input: {type: csv, path: test.csv, label: amount, columns: [a, b]}
export: {export_dir: export}
