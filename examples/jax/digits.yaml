# Handwritten digits with Flax and optax. It needs: pip install '.[jax]' flax
model_dir: ../../runs/jax_digits

run_config:
  tf_random_seed: 7
  save_checkpoints_steps: 200

estimator:
  type: digits.py:Digits
  optimizer:
    type: optax:adamw
    learning_rate: {type: optax:cosine_decay_schedule, init_value: 5e-3, decay_steps: 1000}
    weight_decay: 1e-2

train:
  input: {type: csv, path: ../data/digits_train.csv, label: digit, batch_size: 64}
  max_steps: 1000

eval:
  input: {type: csv, path: ../data/digits_test.csv, label: digit}

monitors:
  - type: ValidationMonitor
    input: {type: csv, path: ../data/digits_validation.csv, label: digit}
