"""What `fit` does with a model and its run. Start at `fit`."""
