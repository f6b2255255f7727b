"""The back end of a plain Estimator: NumPy arrays, with gradients from autograd."""
