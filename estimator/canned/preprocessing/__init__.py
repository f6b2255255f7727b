"""From a table to arrays: which columns to read, how to scale them, and what the labels mean. It knows no model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator.canned.preprocessing.features import FeatureSelection
from estimator.canned.preprocessing.survey import survey
from estimator.canned.preprocessing.targets import Classes, Target
from estimator.core.model import Schema
from estimator.data import InputFn, count_rows
from estimator.errors import DataError, listed


class Preprocessor(Schema):
    """Learns from the training data in `fit`, or takes back what it learned in `load_state_dict`."""

    def __init__(self, features: FeatureSelection, target: Target) -> None:
        self.features, self.target = features, target

    def fit(self, input_fn: InputFn) -> None:
        self.features.reset()
        self.target.reset()
        examples = 0
        for features, labels in survey(input_fn):
            self.features.observe(features)
            self.target.observe(labels)
            examples += count_rows(features)
        if not examples:
            raise DataError("The training input has no examples.")
        self.features.finish()
        self.target.finish(rescale=self.features.is_inferred)

    def encode_labels(self, labels: Any, rows: int) -> np.ndarray:
        if len(encoded := self.target.encode(labels)) != rows:
            raise DataError(f"A batch has {rows} rows of features, but {len(encoded)} labels.")
        return encoded

    def input_types(self) -> dict[str, Any]:
        return self.features.types()

    def classes(self) -> list[Any]:
        return self.target.keys if isinstance(self.target, Classes) else []

    def decode(self, predictions: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.classes() and "classes" in predictions:
            return {**predictions, "classes": np.array(self.classes())[predictions["classes"]]}
        return predictions

    def state_dict(self) -> dict[str, Any]:
        return {"columns": self.features.state_dict(), "target": self.target.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.features.load_state_dict(state["columns"])
        self.target.load_state_dict(state["target"])


def checked_weights(features: Mapping[str, Any], name: str, rows: int) -> np.ndarray:
    if name not in features:
        raise DataError(f"weight_column_name is {name!r}, but the input has only {listed(features)}.")
    weights = np.asarray(features[name]).reshape(-1)
    if weights.dtype.kind not in "biuf" or len(weights) != rows or not (np.isfinite(weights) & (weights >= 0)).all():
        raise DataError(f"The weight column {name!r} must hold one finite number, 0 or more, for each example.")
    return weights.astype(np.float32, copy=False)
