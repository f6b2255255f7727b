# As `estimator init --data` writes it, with fewer folds, units, columns and steps.
model_dir: run
run_config: {tf_random_seed: 1, keep_checkpoint_max: 1}

estimator:
  type: Ensemble  # Trains each member on each fold, stops it early on the rest, and blends them.
  folds: 2
  members:
    - {type: BoostedTreesClassifier, infer_dates: true, infer_text: true}
    - {type: BoostedTreesClassifier, num_leaves: 8, colsample_bynode: 0.3, infer_dates: true, infer_text: true}
    - type: DNNClassifier
      hidden_units: [4, 4]
      numeric_embeddings: true
      dropout: 0.15
      infer_dates: true
      infer_text: true
      optimizer:
        type: AdamW
        learning_rate: {type: Warmup, steps: 4, then: {type: Cosine, initial: 0.005, steps: 36}}
        beta2: 0.99
        weight_decay: 1.0

train:
  input:
    type: csv
    path: train.csv
    label: verdict
    columns: [a, b, town, day]
    batch_size: 16
  max_steps: 40  # For each member and fold.

export: {}  # To run/export, for `estimator predict` and `estimator serve`.
