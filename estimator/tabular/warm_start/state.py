"""The columns, scaling and classes that a warm start takes along, so that the weights keep their meaning."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from estimator.errors import NotFittedError, listed
from estimator.model.protocol import Model
from estimator.model.warm_start.settings import chosen_by
from estimator.run.readers.base import CheckpointReader
from estimator.tabular.columns import base as fc
from estimator.tabular.columns.base import Column, EmbeddingColumn, IndicatorColumn, NumericColumn
from estimator.tabular.columns.categorical import CrossedColumn, HashedColumn, VocabularyColumn
from estimator.tabular.preprocessing import Preprocessor, derived_features, robust_scaling
from estimator.tabular.preprocessing.derived_features import CalendarParts, Codes, Derivation, TruthValues
from estimator.tabular.preprocessing.features import UNSEEN
from estimator.tabular.preprocessing.numeric import Scaling
from estimator.tabular.preprocessing.targets import UNSCALED, Classes, Scores

_OUTPUT_BIASES = ("dnn/logits/biases", "dnn/logits/bias", "linear/bias_weight", "linear/linear_model/bias_weights")

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class CannedState:
    """A canned model's `state_dict`, with its columns as objects, by tower."""

    given: Mapping[str, list[Any]]
    inferred: Mapping[str, list[Any]]
    kinds: Mapping[str, str]
    scaling: Scaling
    target: Mapping[str, Any]
    derivations: dict[str, Derivation]
    options: list[str]
    scalars: list[str]
    robust: Scaling | None = None
    gaps: Sequence[str] = ()

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "CannedState":
        saved = state["columns"]
        given, inferred = ({t: fc.from_plain(c) for t, c in saved[key].items()} for key in ("given", "inferred"))
        scaling = {key: (np.array(mean), np.array(deviation)) for key, (mean, deviation) in saved["scaling"].items()}
        options = saved.get("options", [])
        scalars = saved.get("scalars", [])
        chosen = derived_features.from_plain(saved.get("readings", ()))
        robust = robust_scaling.from_state(state)
        return cls(
            given,
            inferred,
            saved["kinds"],
            scaling,
            state["target"],
            chosen,
            options,
            scalars,
            robust,
            saved.get("gaps", ()),
        )

    def state(self) -> dict[str, Any]:
        given, inferred = ({t: fc.to_plain(c) for t, c in towers.items()} for towers in (self.given, self.inferred))
        columns = {"given": given, "inferred": inferred, "kinds": dict(self.kinds), "scaling": self.scaling}
        extras = {
            "readings": derived_features.to_plain(self.derivations),
            "options": self.options,
            "scalars": self.scalars,
            "gaps": list(self.gaps),
        }
        return {"columns": columns | extras, "target": self.target} | robust_scaling.to_state(self.robust)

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

    def source(self, column: Column) -> str:
        """Returns the input's feature behind an inferred column."""
        return derived_features.source_of(column.features[0], self.derivations)

    def column(self, tower: str, name: str) -> Column | None:
        return next((column for column in self.columns.get(tower, ()) if column.name == name), None)


def state_of(source: CheckpointReader) -> CannedState | None:
    """Returns None unless the source is one of our canned models."""
    is_canned = source.state.keys() >= {"columns", "target"} and "given" in source.state["columns"]
    return CannedState.of(source.state) if is_canned else None


def for_training(model: Model, preprocessor: Preprocessor, source: CheckpointReader) -> dict[str, Any]:
    """Returns the state to train with: the new data's vocabularies and classes, the source's scaling and buckets."""
    new = CannedState.of(model.state_dict())
    old = state_of(source)
    if old:
        _keep_old_derivations(new, old)
        new.inferred = {t: _with_old_encoding(now, old.inferred.get(t, [])) for t, now in new.inferred.items()}
        new.scaling = _with_old_scaling(new.scaling, old.scaling)
        new.robust = new.robust and _with_old_scaling(new.robust, old.robust or {})
    if source.is_from_tensorflow:
        new.given = {tower: preprocessor.features.declared(tower) for tower in preprocessor.features.names}
    state = model.state_dict()
    target = preprocessor.target
    if isinstance(target, Scores):
        kept = _output_scaling(model, preprocessor, source, old)
        is_left_open = old is None and target.setting is None
        if kept and (is_left_open or UNSCALED not in (kept, new.target)):  # Otherwise the weights are converted.
            new.target = kept
    elif old and not target.label_keys and _has_other_positive(old, new):
        new.target = {**new.target, "keys": old.classes}  # Its positive class holds, even if no longer the rarer.
        state["class_totals"] = state["class_totals"][::-1]
    return state | new.state()


def for_prediction(model: Model, preprocessor: Preprocessor, source: CheckpointReader) -> dict[str, Any]:
    """Returns the state to predict with before any training: what is declared, and the source's for the rest."""
    selection = preprocessor.features
    old = state_of(source)
    given: dict[str, list[Column]] = {}
    inferred: dict[str, list[Column]] = {}
    origin = functools.partial(derived_features.source_of, derivations=old.derivations if old else {})
    for tower, names in selection.names.items():
        given[tower] = selection.declared(tower, standardize=old is not None)
        offered = old.columns.get(tower, []) if old else []
        taken = {column.name for column in given[tower]}
        offered = [column for column in offered if column.name not in taken]
        inferred[tower] = [column for column in offered if names is None or origin(column.features[0]) in names]
        missing = set(names or ()) - {origin(column.features[0]) for column in inferred[tower]}
        if missing or not (given[tower] or inferred[tower]):
            raise NotFittedError(
                f"{source.path} does not say how to read {listed(sorted(missing)) or 'the features'}, and columns are "
                "only inferred from training data. Declare the feature columns, or train first."
            )
    columns = [column for tower in given for column in (*given[tower], *inferred[tower])]
    kinds = {key: UNSEEN for column in columns for key in column.features} | _kinds(columns)
    kinds = {origin(name): kind for name, kind in kinds.items()}
    kinds |= {key: kind for key, kind in (old.kinds if old else {}).items() if key in kinds}
    scaling = {c.key: (np.zeros(c.width), np.ones(c.width)) for c in columns if isinstance(c, NumericColumn)}
    target: Mapping[str, Any]
    if isinstance(preprocessor.target, Classes):
        biases = [source.tensors[name] for name in _OUTPUT_BIASES if name in source.tensors]
        count = next((bias.shape[-1] for bias in biases if bias.shape), 2)
        likely = old.classes if old and old.classes else range(max(2, count))
        keys = preprocessor.target.assumed_keys(likely)
        target = old.target if old and keys == old.classes and not preprocessor.target.label_keys else {"keys": keys}
    else:
        target = _output_scaling(model, preprocessor, source, old) or UNSCALED
    new = CannedState(given, inferred, kinds, scaling, target, {}, selection.options, [])
    if old:
        read = {old.source(column) for tower in inferred.values() for column in tower}
        new.derivations = {key: derivation for key, derivation in old.derivations.items() if key in read}
        new.scaling = _with_old_scaling(scaling, old.scaling)
        new.scalars = [k for k in old.scalars if k in read]
        new.gaps = [k for k in old.gaps if k in read]
        new.options = sorted({*new.options, *old.options})
    if preprocessor.robust is not None:
        new.robust = _robust_scaling_of(old, new.columns["dnn"], source)
    dropped = robust_scaling.to_state(old.robust if old else None)
    return {key: value for key, value in source.state.items() if key not in dropped} | new.state()


def _has_other_positive(old: CannedState, new: CannedState) -> bool:
    """A source without an `order` did not choose its positive class, but took the second in the alphabet."""
    return "order" in old.target and len(old.classes) == 2 and old.classes == new.classes[::-1]


def _robust_scaling_of(old: CannedState | None, columns: Sequence[Column], source: CheckpointReader) -> Scaling:
    saved = (old and old.robust) or {}
    keys = [column.key for column in columns if isinstance(column, NumericColumn)]
    if missing := [key for key in keys if key not in saved]:
        raise NotFittedError(
            f"{source.path} has no numeric embeddings of {listed(missing)}, and their scaling comes only from training "
            "data. Train first, or leave out numeric_embeddings."
        )
    return {key: saved[key] for key in keys}


def _keep_old_derivations(new: CannedState, old: CannedState) -> None:
    """Where the new data alone would be read in a way that loses the source's weights, reads it as the source did."""
    for key in new.kinds.keys() & old.kinds.keys():
        now = new.derivations.get(key)
        before = old.derivations.get(key)
        columns, old_columns = (
            {tower: [c for c in each if state.source(c) == key] for tower, each in state.inferred.items()}
            for state in (new, old)
        )
        was_number = key in old.scaling and not before
        if isinstance(now, CalendarParts) and isinstance(before, CalendarParts):
            if now.is_guess and before.order not in (None, now.order):
                _log.warning("Feature %r is read with the %s after all, as in the warm start.", key, before.order)
                now = before
            span = min(now.first, before.first), max(now.last, before.last)
            new.derivations[key] = CalendarParts(
                key, now.order or before.order, *span, now.is_guess, now.zone, now.offsets
            )
            columns = {tower: _with_all_parts(each, old_columns.get(tower, [])) for tower, each in columns.items()}
        elif isinstance(before, Codes) and isinstance(now, Codes):
            new.derivations[key] = before
        elif not all(old_columns.get(tower) for tower, each in columns.items() if each):
            continue
        elif isinstance(now, TruthValues) and key not in old.scaling:  # The source has a vocabulary of TRUE and FALSE.
            del new.derivations[key]
            columns = {tower: each and old_columns[tower] for tower, each in columns.items()}
        elif was_number and not now and key not in new.scaling and new.kinds[key] in "iuf":  # Now they are categories.
            new.scaling = {**new.scaling, key: old.scaling[key]}
            columns = {tower: each and old_columns[tower] for tower, each in columns.items()}
        new.inferred = {t: [c for c in each if new.source(c) != key] + columns[t] for t, each in new.inferred.items()}


def _with_all_parts(columns: list[Column], old: list[Column]) -> list[Column]:
    """Joins two models' calendar parts, so that training on one more month forgets none of the others."""
    joined = {column.name: column for column in old} if columns else {}
    for column in columns:
        words, old_words = (fc.categorical_of(each) for each in (column, joined.get(column.name, column)))
        if isinstance(words, VocabularyColumn) and isinstance(old_words, VocabularyColumn):
            words = VocabularyColumn(words.key, sorted({*words.vocabulary_list, *old_words.vocabulary_list}))
            column = IndicatorColumn(words) if isinstance(column, IndicatorColumn) else words
        joined[column.name] = column
    return list(joined.values())


def _with_old_encoding(columns: list[Column], old: list[Column]) -> list[Column]:
    """Keeps the source's buckets and embedding sizes for features of unchanged type, with the new vocabularies."""
    kept: list[Column] = []
    for key in dict.fromkeys(column.features[0] for column in columns):
        now, before = ([column for column in side if column.features[0] == key] for side in (columns, old))
        match now, before:
            case [NumericColumn(shape=shape), *_], [NumericColumn(shape=old_shape), *_] if shape == old_shape:
                kept += before
            case [EmbeddingColumn(HashedColumn())], [EmbeddingColumn(HashedColumn())]:
                kept += before
            case [IndicatorColumn(words) | EmbeddingColumn(words)], [IndicatorColumn() | EmbeddingColumn() as form]:
                kept.append(dataclasses.replace(form, categorical_column=words))
            case _:
                kept += now
    return kept


def _with_old_scaling(scaling: Scaling, old: Scaling) -> Scaling:
    shared = [key for key in scaling if key in old and old[key][0].size == scaling[key][0].size]
    return {**scaling, **{key: old[key] for key in shared}}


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
    return UNSCALED if source.is_from_tensorflow else None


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
