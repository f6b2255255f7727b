# The first run downloads the model, about 90 MB.
model_dir: ../../runs/fine_tune

run_config: {tf_random_seed: 7, save_checkpoints_steps: 100, keep_checkpoint_max: 1, save_summary_steps: 10}

estimator:
  type: fine_tune.py:TextClassifier
  pretrained: sentence-transformers/all-MiniLM-L6-v2
  optimizer: {type: "torch.optim:AdamW", lr: 1e-4}
  scheduler: {type: "torch.optim.lr_scheduler:LinearLR", start_factor: 1, end_factor: 0, total_iters: 200}
  gradient_clip_norm: 1

train:
  input: {type: "fine_tune.py:census", path: ../data/adult.data.gz, shuffle: true}
  max_steps: 200

eval:
  input: {type: "fine_tune.py:census", path: ../data/adult.test.gz, rows: 1000, batch_size: 100}
