"""The columns, scaling and classes that a warm start takes along, so that the weights keep their meaning."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from estimator.canned.preprocessing import Preprocessor
from estimator.canned.preprocessing.features import UNSEEN
from estimator.canned.preprocessing.numeric import Scaling
from estimator.canned.preprocessing.targets import Classes, Scores
from estimator.checkpoints.readers.base import CheckpointReader
from estimator.checkpoints.readers.tensorflow import TensorFlowCheckpoint
from estimator.checkpoints.warm_start.settings import chosen_by
from estimator.core.model import Model
from estimator.errors import NotFittedError, listed
from estimator.feature_column import columns as fc
from estimator.feature_column.categorical import CrossedColumn, HashedColumn, VocabularyColumn
from estimator.feature_column.columns import Column, EmbeddingColumn, IndicatorColumn, NumericColumn

_OUTPUT_BIASES = ("dnn/logits/biases", "dnn/logits/bias", "linear/bias_weight", "linear/linear_model/bias_weights")


@dataclasses.dataclass
class CannedState:
    """A canned model's `state_dict`, with its columns as objects, by tower."""

    given: Mapping[str, list[Any]]
    inferred: Mapping[str, list[Any]]
    kinds: Mapping[str, str]
    scaling: Scaling
    target: Mapping[str, Any]

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "CannedState":
        saved = state["columns"]
        given, inferred = ({t: fc.from_plain(c) for t, c in saved[key].items()} for key in ("given", "inferred"))
        scaling = {key: (np.array(mean), np.array(deviation)) for key, (mean, deviation) in saved["scaling"].items()}
        return cls(given, inferred, saved["kinds"], scaling, state["target"])

    def state(self) -> dict[str, Any]:
        given, inferred = ({t: fc.to_plain(c) for t, c in towers.items()} for towers in (self.given, self.inferred))
        columns = {"given": given, "inferred": inferred, "kinds": dict(self.kinds), "scaling": self.scaling}
        return {"columns": columns, "target": self.target}

    @functools.cached_property
    def columns(self) -> dict[str, list[Any]]:
        """Each tower's columns, in the order of the input layer."""
        return {
            tower: sorted([*given, *self.inferred[tower]], key=lambda c: c.name) if self.inferred.get(tower) else given
            for tower, given in self.given.items()
        }

    @property
    def classes(self) -> list[Any]:
        return self.target.get("keys", [])

    def column(self, tower: str, name: str) -> Column | None:
        return next((column for column in self.columns.get(tower, ()) if column.name == name), None)


def state_of(source: CheckpointReader) -> CannedState | None:
    """Returns None unless the source is one of our canned models."""
    is_canned = source.state.keys() >= {"columns", "target"} and "given" in source.state["columns"]
    return CannedState.of(source.state) if is_canned else None


def for_training(model: Model, preprocessor: Preprocessor, source: CheckpointReader) -> dict[str, Any]:
    """Returns the state to train with: the new data's vocabularies and classes, the source's scaling and buckets."""
    new, old = CannedState.of(model.state_dict()), state_of(source)
    if old:
        new.inferred = {t: _with_old_encoding(now, old.inferred.get(t, [])) for t, now in new.inferred.items()}
        new.scaling = _with_old_scaling(new.scaling, old)
    new.target = _output_scaling(model, preprocessor, source, old) or new.target
    return model.state_dict() | new.state()


def for_prediction(model: Model, preprocessor: Preprocessor, source: CheckpointReader) -> dict[str, Any]:
    """Returns the state to predict with before any training: what is declared, and the source's for the rest."""
    selection, old = preprocessor.features, state_of(source)
    given: dict[str, list[Column]] = {}
    inferred: dict[str, list[Column]] = {}
    for tower, names in selection.names.items():
        given[tower], offered = selection.declared(tower), old.columns.get(tower, []) if old else []
        taken = {column.name for column in given[tower]}
        inferred[tower] = [c for c in offered if (names is None or c.features[0] in names) and c.name not in taken]
        missing = set(names or ()) - {column.features[0] for column in inferred[tower]}
        if missing or not (given[tower] or inferred[tower]):
            raise NotFittedError(
                f"{source.path} does not say how to read {listed(sorted(missing)) or 'the features'}, and columns are "
                "only inferred from training data. Declare the feature columns, or train first."
            )
    columns = [column for tower in given for column in (*given[tower], *inferred[tower])]
    kinds = {key: UNSEEN for column in columns for key in column.features} | _kinds(columns)
    kinds |= {key: kind for key, kind in (old.kinds if old else {}).items() if key in kinds}
    scaling = {c.key: (np.zeros(c.width), np.ones(c.width)) for c in columns if isinstance(c, NumericColumn)}
    target: Mapping[str, Any]
    if isinstance(preprocessor.target, Classes):
        biases = [source.tensors[name] for name in _OUTPUT_BIASES if name in source.tensors]
        count = next((bias.shape[-1] for bias in biases if bias.shape), 2)
        likely = old.classes if old and old.classes else range(max(2, count))
        target = {"keys": preprocessor.target.assumed_keys(likely)}
    else:
        target = _output_scaling(model, preprocessor, source, old) or {"offset": 0, "scale": 1}
    new = CannedState(given, inferred, kinds, _with_old_scaling(scaling, old) if old else scaling, target)
    return {**source.state, **new.state()}


def _with_old_encoding(columns: list[Column], old: list[Column]) -> list[Column]:
    """Keeps the source's buckets and embedding sizes for features of unchanged type, with the new vocabularies."""
    kept: list[Column] = []
    for key in dict.fromkeys(column.features[0] for column in columns):
        now, before = ([column for column in side if column.features[0] == key] for side in (columns, old))
        match now, before:
            case [NumericColumn(shape=shape), *_], [NumericColumn(shape=old_shape), *_] if shape == old_shape:
                kept += before
            case [IndicatorColumn(words) | EmbeddingColumn(words)], [IndicatorColumn() | EmbeddingColumn() as form]:
                kept.append(dataclasses.replace(form, categorical_column=words))
            case _:
                kept += now
    return kept


def _with_old_scaling(scaling: Scaling, old: CannedState) -> Scaling:
    shared = [key for key in scaling if key in old.scaling and old.scaling[key][0].size == scaling[key][0].size]
    return {**scaling, **{key: old.scaling[key] for key in shared}}


def _output_scaling(
    model: Model, preprocessor: Preprocessor, source: CheckpointReader, old: CannedState | None
) -> Mapping[str, Any] | None:
    """Returns the offset and scale under which a regressor's output weights were trained, if they are carried over."""
    assert model.warm_start_from
    outputs = [name for name in source.tensors if name.startswith(("dnn/logits/", "linear/"))]
    target = preprocessor.target
    if not isinstance(target, Scores) or not chosen_by(model.warm_start_from, [*outputs, "dnn/logits/weights"]):
        return None
    if old and "scale" in old.target and np.size(old.target["scale"]) in (1, target.units):
        return old.target
    return {"offset": 0, "scale": 1} if isinstance(source, TensorFlowCheckpoint) else None


def _kinds(columns: Sequence[str | Column]) -> dict[str, str]:
    """Returns the `dtype.kind` of each feature whose column implies one. A name in a cross's keys implies none."""
    kinds: dict[str, str] = {}
    for column in (fc.categorical_of(column) or column for column in columns if isinstance(column, Column)):
        match column:
            case CrossedColumn():
                kinds |= _kinds(column.keys)
            case NumericColumn() | fc.BucketizedColumn():
                kinds[column.features[0]] = "f"
            case VocabularyColumn(vocabulary_list=[str(), *_]) | HashedColumn(dtype="string"):
                kinds[column.key] = "U"
            case _:
                kinds[column.features[0]] = "i"
    return kinds
