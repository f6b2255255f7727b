"""Predicting from an export: in Python, and over HTTP as TensorFlow Serving does."""

from estimator.serving.export import Export as Export
from estimator.serving.export import load_export as load_export
