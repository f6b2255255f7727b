# Clothes, 28x28 pixels each. The input function in fashion_mnist.py says how to get the data.
model_dir: ../runs/fashion_mnist

run_config: {tf_random_seed: 7, num_cores: 1, save_checkpoints_steps: 2000, keep_checkpoint_max: 3}

estimator:
  type: DNNClassifier
  feature_columns: [{type: numeric_column, key: pixels, shape: [28, 28], standardize: false}]  # They are 0 to 1.
  hidden_units: [256, 128, 100]
  dropout: 0.1
  optimizer: {type: Adam, learning_rate: {type: Cosine, initial: 1.5e-3, steps: 8000}}

train:
  input: {type: "fashion_mnist.py:batches", part: train}
  max_steps: 8000

eval:
  input: {type: "fashion_mnist.py:batches", part: test, batch_size: 1000}

monitors:
  - type: ValidationMonitor
    input: {type: "fashion_mnist.py:batches", part: validation, batch_size: 1000}
    every_n_steps: 500
    early_stopping_metric: accuracy
