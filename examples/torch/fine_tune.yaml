# The first run downloads the model, about 90 MB.
model_dir: ../../runs/fine_tune

run_config: {tf_random_seed: 7, save_checkpoints_steps: 100, keep_checkpoint_max: 1, save_summary_steps: 10}

estimator:
  type: estimator.integrations.transformers:TransformersEstimator
  model: fine_tune.py:classifier
  tokenizer: {type: "fine_tune.py:tokenizer"}
  learning_rate: 1e-4
  batch_size: 16

train:
  input: {type: "fine_tune.py:census", path: ../data/adult.data.gz, rows: 3200}
  max_steps: 200

eval:
  input: {type: "fine_tune.py:census", path: ../data/adult.test.gz, rows: 1000}
  metrics: [accuracy, auc]

export: {}  # A folder in runs/fine_tune/export, which pipeline() loads.
