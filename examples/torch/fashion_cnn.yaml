# Clothes, 28x28 pixels each. It reaches about 92% on the test set in a few minutes on one core.
# The input function in configs/fashion_mnist.py says how to get the data.
model_dir: ../../runs/fashion_cnn

run_config: {tf_random_seed: 7, num_cores: 1, save_checkpoints_steps: 500, keep_checkpoint_max: 3}

estimator:
  type: fashion_cnn.py:FashionCNN
  optimizer: {type: "torch.optim:AdamW", weight_decay: 0.05}
  scheduler: {type: "torch.optim.lr_scheduler:OneCycleLR", max_lr: 4e-3, total_steps: 3500}

train:
  input: {type: "../../configs/fashion_mnist.py:batches", part: train}
  max_steps: 3500

eval:
  input: {type: "../../configs/fashion_mnist.py:batches", part: test, batch_size: 250}

monitors:
  - type: ValidationMonitor
    input: {type: "../../configs/fashion_mnist.py:batches", part: validation, batch_size: 250}
    every_n_steps: 500
    early_stopping_metric: accuracy
