"""The same loop for models written in PyTorch (`estimator.backends.torch`) or JAX (`estimator.backends.jax`)."""
