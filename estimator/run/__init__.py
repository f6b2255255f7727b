"""A model_dir."""
