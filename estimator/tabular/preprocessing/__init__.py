"""Preprocessing, independent of any model: which features to read, how to scale them, and how to encode labels."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from estimator.data import Dataset, InputFn, count_rows
from estimator.data.batches import Batch, leaves
from estimator.data.dataset import one_pass
from estimator.errors import TO_RESTART, ConfigError, DataError, SetupChanged, listed
from estimator.inference.predictor import Metadata
from estimator.metrics import Metric
from estimator.metrics.baselines import BASELINE, MajorityBaseline, MeanBaseline
from estimator.metrics.charts import class_names, for_classes
from estimator.model.feed import Feed, Rewindable
from estimator.model.graph import get_default_graph
from estimator.tabular.columns.base import NumericColumn
from estimator.tabular.preprocessing import class_weights, robust_scaling, training_data
from estimator.tabular.preprocessing.defaults import Defaults
from estimator.tabular.preprocessing.drift import Drift
from estimator.tabular.preprocessing.features import FeatureSelection, by_column
from estimator.tabular.preprocessing.numeric import Scaling
from estimator.tabular.preprocessing.targets import Classes, Target

# How much `fit` reads of an input that may never end.
_MAX_SCAN_EXAMPLES = 50_000
_MAX_SCAN_BYTES = 256 << 20
_FINDINGS = ("class_totals", "training_data")  # A state may lack either.

_log = logging.getLogger(__name__)


class Preprocessor:
    """Gets its columns, scaling and classes from the training data in `fit`, or from `load_state_dict`."""

    _by_class: np.ndarray | None
    _drift: Drift | None

    def __init__(self, features: FeatureSelection, target: Target, *, numeric_embeddings: bool = False) -> None:
        self.features = features
        self.target = target
        self.robust: Scaling | None = {} if numeric_embeddings else None  # Each number's centre and spread.
        self.batch_size = 0  # That of the largest batch that `fit` has seen.
        self.class_weight: class_weights.ClassWeight | None = None
        self._keep_findings({})

    def fit(self, input_fn: InputFn, defaults: Defaults, *, uses_sgd: bool = False) -> None:
        """SGD's steps grow with the loss. A rate that suits labels as they are suits only a standardised loss too."""
        self.features.reset(defaults)
        self.target.reset()
        self.batch_size = 0
        sample = training_data.RowSample()
        for features, labels in _scan(input_fn):
            sample.add(self.features.observe(features))
            self.target.observe(labels, self._observed_weights(features))
            self.batch_size = max(self.batch_size, count_rows(features))
        if not self.batch_size:
            raise DataError("The training input has no examples.")
        self.features.finish()
        if isinstance(self.target, Classes):
            self.target.finish(defaults)
        else:
            declared = self.features.has_declared_weights
            self.target.finish(standardize=defaults.standardize or not declared, scale_loss=declared and uses_sgd)
        if self.robust is not None:  # In a second pass, as only now is it known which features are numbers.
            numeric = [column for column in self.features.columns("dnn") if isinstance(column, NumericColumn)]
            self.robust = robust_scaling.fit(numeric, (self.features.values(batch[0]) for batch in _scan(input_fn)))
        findings: dict[str, Any] = {"class_totals": self.target.totals()} if isinstance(self.target, Classes) else {}
        if isinstance(input_fn, Rewindable):  # A subclass that passes other rows may not predict on the like of them.
            findings["training_data"] = training_data.describe(self.features, sample)
        self._keep_findings(findings)

    def training_weights(self, weights: np.ndarray | None, labels: np.ndarray) -> np.ndarray | None:
        """Multiplies the examples' own weights, if they have any, by those of their classes."""
        if self.class_weight is None or not isinstance(self.target, Classes):
            return weights
        if self._by_class is None:
            self._by_class = class_weights.by_id(self.class_weight, self.target, self._findings.get("class_totals"))
        return self._by_class[labels] if weights is None else self._by_class[labels] * weights

    def drift(self) -> Drift:
        self._drift = self._drift or Drift.of(self.features, self.describe_data() or {"columns": {}})
        return self._drift

    def describe_data(self) -> dict[str, Any]:
        return self._findings.get("training_data", {})

    def metadata(self, threshold: float | None) -> Metadata:
        names = class_names(self.classes())
        columns = [*self.features.columns("linear"), *self.features.columns("dnn")]
        return Metadata(
            input_types=self.features.types(),
            input_widths={
                each.key: each.width for each in columns if isinstance(each, NumericColumn) and each.width > 1
            },
            classes=self.target.order if isinstance(self.target, Classes) else [],
            classes_by_id=self.classes(),
            threshold=threshold,
            charts=for_classes(self.classes()) | {BASELINE: MajorityBaseline(names) if names else MeanBaseline(names)},
            training_data=self.describe_data(),
        )

    def encode_labels(self, labels: Any, rows: int) -> np.ndarray:
        if len(encoded := self.target.encode(labels)) != rows:
            raise DataError(f"A batch has {rows} rows of features, but {len(encoded)} labels.")
        return encoded

    def classes(self) -> list[Any]:
        return self.target.keys if isinstance(self.target, Classes) else []

    def state_dict(self) -> dict[str, Any]:
        state = {"columns": self.features.state_dict(), "target": self.target.state_dict()}
        return state | robust_scaling.to_state(self.robust) | self._findings

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        robust = robust_scaling.from_state(state)
        if (robust is None) != (self.robust is None):
            raise SetupChanged(
                f"numeric_embeddings is {self.robust is not None}, but the saved model was trained with "
                f"{robust is not None}. {TO_RESTART}"
            )
        self.robust = robust
        self.features.load_state_dict(state["columns"])
        self.target.load_state_dict(state["target"])
        if (findings := {name: state[name] for name in _FINDINGS if name in state}) != self._findings:
            self._keep_findings(findings)  # Otherwise a feature that has drifted would be reported again.

    def _keep_findings(self, findings: dict[str, Any]) -> None:
        self._findings = findings
        self._by_class = self._drift = None

    def _observed_weights(self, features: Any) -> np.ndarray | None:
        """Only classes are counted by weight. A subclass's `transform` may be what adds the column."""
        features = by_column(features)
        name = self.features.weight_column
        if name is None or name not in features or not isinstance(self.target, Classes):
            return None
        return checked_weights(features, name, count_rows(features))


def checked_weights(features: Mapping[str, Any], name: str, rows: int) -> np.ndarray:
    if name not in features:
        raise DataError(f"weight_column_name is {name!r}, but the input has only {listed(features)}.")
    weights = np.asarray(features[name]).reshape(-1)
    if weights.dtype.kind not in "biuf" or len(weights) != rows or not (np.isfinite(weights) & (weights >= 0)).all():
        raise DataError(f"The weight column {name!r} must hold one finite number, 0 or more, for each example.")
    return weights.astype(np.float32, copy=False)


def _scan(input_fn: InputFn) -> Iterator[Batch]:
    """Yields one epoch of a Dataset, all of an input that has a length, and the start of any other.

    Batches taken from a one-shot iterator are put back, so that training still sees them.
    """
    source = input_fn()
    if isinstance(source, Dataset):
        yield from one_pass(source)
        return
    taken: list[Batch] = []
    examples = size = 0
    before_fetch = getattr(get_default_graph(), "before_fetch", None)  # So that they are those that a resume reads.
    for batch in Feed(lambda: source, seed=0, before_fetch=before_fetch)():
        if isinstance(source, Iterator):
            taken.append(copy.deepcopy(batch))  # A generator may refill the same arrays.
        yield batch
        if isinstance(source, Iterator) or not isinstance(source, Sized):
            examples += max(1, count_rows(batch[0]))
            size += sum(getattr(leaf, "nbytes", 0) for leaf in leaves(batch))
            if examples >= _MAX_SCAN_EXAMPLES or size >= _MAX_SCAN_BYTES:
                _log.info("The input has no known end, so scaling and classes come from its first %d rows.", examples)
                break
    if isinstance(source, Iterator) and isinstance(input_fn, Rewindable):
        input_fn.rewind(taken, source)
