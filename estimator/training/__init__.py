"""What `fit`, `evaluate`, `predict` and `export` do with a model and its model_dir. Start at `trainer`."""
