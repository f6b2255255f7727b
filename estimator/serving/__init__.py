"""Predicting from an export: in Python, and over HTTP as TensorFlow Serving does."""

from estimator.serving.export import Export, load_export, model_of

__all__ = ["Export", "load_export", "model_of"]
