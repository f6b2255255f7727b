"""What a canned model takes from its warm start other than weights, so that those weights keep their meaning."""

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
from estimator.feature_column.categorical import CrossedColumn, HashedColumn, VocabularyColumn
from estimator.feature_column.columns import (
    BucketizedColumn,
    Column,
    EmbeddingColumn,
    IndicatorColumn,
    NumericColumn,
    categorical_of,
    from_plain,
    to_plain,
)

_OUTPUT_BIASES = ("dnn/logits/biases", "dnn/logits/bias", "linear/bias_weight", "linear/linear_model/bias_weights")


@dataclasses.dataclass
class Layout:
    """A canned model's `state_dict`, with its columns as objects, by tower."""

    given: Mapping[str, list[Any]]
    inferred: Mapping[str, list[Any]]
    kinds: Mapping[str, str]
    scaling: Scaling
    target: Mapping[str, Any]

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "Layout":
        saved = state["columns"]
        given, inferred = ({tower: from_plain(c) for tower, c in saved[key].items()} for key in ("given", "inferred"))
        scaling = {key: (np.array(mean), np.array(deviation)) for key, (mean, deviation) in saved["scaling"].items()}
        return cls(given, inferred, saved["kinds"], scaling, state["target"])

    def state(self) -> dict[str, Any]:
        given, inferred = ({tower: to_plain(c) for tower, c in parts.items()} for parts in (self.given, self.inferred))
        columns = {"given": given, "inferred": inferred, "kinds": dict(self.kinds), "scaling": self.scaling}
        return {"columns": columns, "target": self.target}

    @functools.cached_property
    def columns(self) -> dict[str, list[Any]]:
        """In the order of the input layer."""
        return {
            tower: sorted([*given, *self.inferred[tower]], key=lambda c: c.name) if self.inferred.get(tower) else given
            for tower, given in self.given.items()
        }

    @property
    def classes(self) -> list[Any]:
        return self.target.get("keys", [])

    def column(self, tower: str, name: str) -> Column | None:
        return next((column for column in self.columns.get(tower, ()) if column.name == name), None)


def layout_of(source: CheckpointReader) -> Layout | None:
    """Returns None unless the source is one of our canned models."""
    is_canned = source.state.keys() >= {"columns", "target"} and "given" in source.state["columns"]
    return Layout.of(source.state) if is_canned else None


def after_survey(model: Model, preprocessor: Preprocessor, source: CheckpointReader) -> dict[str, Any]:
    """Returns the state to train with: the new data's words and classes, in the source's scaling and buckets."""
    new, old = Layout.of(model.state_dict()), layout_of(source)
    if old:
        new.inferred = {
            tower: _as_before(columns, old.inferred.get(tower, [])) for tower, columns in new.inferred.items()
        }
        new.scaling = _with_old_scaling(new.scaling, old)
    new.target = _output_scaling(model, preprocessor, source, old) or new.target
    return model.state_dict() | new.state()


def without_data(model: Model, preprocessor: Preprocessor, source: CheckpointReader) -> dict[str, Any]:
    """Returns the state to predict with before any training: what is declared, and the source's for the rest."""
    selection, old = preprocessor.features, layout_of(source)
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
        target = {
            "keys": preprocessor.target.assumed_keys(old.classes if old and old.classes else range(max(2, count)))
        }
    else:
        target = _output_scaling(model, preprocessor, source, old) or {"offset": 0, "scale": 1}
    new = Layout(given, inferred, kinds, _with_old_scaling(scaling, old) if old else scaling, target)
    return {**source.state, **new.state()}


def _as_before(columns: list[Column], old: list[Column]) -> list[Column]:
    """Returns the old columns of each feature that is read as it was, with today's words in them."""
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


def _with_old_scaling(scaling: Scaling, old: Layout) -> Scaling:
    fitting = {
        key: pair for key, pair in old.scaling.items() if key in scaling and pair[0].size == scaling[key][0].size
    }
    return {**scaling, **fitting}


def _output_scaling(
    model: Model, preprocessor: Preprocessor, source: CheckpointReader, old: Layout | None
) -> Mapping[str, Any] | None:
    """Returns the offset and scale under which a regressor's output weights were trained, if they are carried over."""
    assert model.warm_start_from
    outputs = [name for name in source.tensors if name.startswith(("dnn/logits/", "linear/"))]
    if not isinstance(preprocessor.target, Scores) or not chosen_by(
        model.warm_start_from, [*outputs, "dnn/logits/weights"]
    ):
        return None
    if old and "scale" in old.target and np.size(old.target["scale"]) in (1, preprocessor.target.units):
        return old.target
    return {"offset": 0, "scale": 1} if isinstance(source, TensorFlowCheckpoint) else None


def _kinds(columns: Sequence[str | Column]) -> dict[str, str]:
    """Returns NumPy's letter for each feature whose column says what it holds. A cross's own keys may be either."""
    kinds: dict[str, str] = {}
    for column in (categorical_of(column) or column for column in columns if isinstance(column, Column)):
        match column:
            case CrossedColumn():
                kinds |= _kinds(column.keys)
            case NumericColumn() | BucketizedColumn():
                kinds[column.features[0]] = "f"
            case VocabularyColumn(vocabulary_list=[str(), *_]) | HashedColumn(dtype="string"):
                kinds[column.key] = "U"
            case _:
                kinds[column.features[0]] = "i"
    return kinds
