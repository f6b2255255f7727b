"""Checkpoints and exports on disk: their format, the background writer, and rotation."""
