"""The Predictor of a canned model or an Ensemble: it names the classes, applies the threshold and watches for drift."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from estimator.data import InputFn
from estimator.data.records import OneRecord
from estimator.inference import evaluation
from estimator.inference.predictor import Predictions, Predictor
from estimator.metrics.thresholds import with_threshold
from estimator.model.context import Objective
from estimator.model.feed import Feed
from estimator.model.model_graph import ModelGraph
from estimator.tabular import threshold
from estimator.tabular.preprocessing.drift import Drift


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TablePredictor(Predictor):
    """`threshold_metric` is the metric by which the threshold was chosen, if it was."""

    drift: Drift
    threshold_metric: str | None

    def predict(self, input_fn: InputFn, outputs: Sequence[str] | None, *, by_batch: bool) -> Iterator[dict[str, Any]]:
        if type(input_fn) is OneRecord and self.reads_records:
            return self._predict_record(input_fn, outputs, by_batch)
        return super().predict(input_fn, outputs, by_batch=by_batch)

    def decode(self, predictions: Predictions) -> Predictions:
        by_id = self.metadata.classes_by_id
        decoded = dict(predictions)
        if by_id and "classes" in decoded:
            decoded["classes"] = np.array(by_id)[decoded["classes"]]
        if by_id != self.metadata.classes and "probabilities" in decoded:  # The positive class is listed first.
            decoded["probabilities"] = np.flip(decoded["probabilities"], axis=-1).copy()
        return decoded

    def observe(self, features: Any) -> None:
        self.drift.watch(1).add(features)

    def evaluate(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        results = super().evaluate(*arguments, **options)
        if self.metadata.threshold is not None:
            results.setdefault("threshold", self.metadata.threshold)
        return results

    @property
    def objective(self) -> Callable[..., Any]:
        def deciding(*arguments: Any) -> Objective:
            found = self.model.objective(*arguments)
            predictions = with_threshold(found.predictions or {}, self.metadata.threshold)
            return dataclasses.replace(found, predictions=predictions)

        return self.model.objective if self.metadata.threshold is None else deciding

    def export_state(self) -> dict[str, Any]:
        return threshold.made_final(super().export_state(), self.metadata.threshold, self.threshold_metric)

    def _predict_record(
        self, source: OneRecord, outputs: Sequence[str] | None, by_batch: bool
    ) -> Iterator[dict[str, Any]]:
        given = source.columns()
        features = self.model.transform(given, None)[0]
        predictions = self._infer(self.weights.graph_for(features), features, 0)
        self.observe(given)
        selected = evaluation.select(self.decode(predictions), outputs)
        yield selected if by_batch else {name: values[0] for name, values in selected.items()}

    def _predict_batches(self, feed: Feed) -> Any:
        with contextlib.closing(self.drift.watch(feed.preview().remaining)) as watch:
            for given, features, predictions in super()._predict_batches(feed):
                watch.add(given)
                yield given, features, predictions

    def _infer(self, graph: ModelGraph, features: Any, batch_index: int) -> Predictions:
        return with_threshold(super()._infer(graph, features, batch_index), self.metadata.threshold)
