"""Running a model outside training: `evaluate`, `predict` and `export`. Start at `predictor`."""
