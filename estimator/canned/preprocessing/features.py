"""Which columns a model has: those it was given, and those inferred from its data or read from a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from estimator.canned.preprocessing import column_inference
from estimator.canned.preprocessing.profiles import NumberProfile
from estimator.data.tabular.columns import ColumnType
from estimator.errors import ConfigError, DataError, listed
from estimator.feature_column.columns import (
    BucketizedColumn,
    Column,
    DenseColumn,
    EmbeddingColumn,
    NumericColumn,
    categorical_of,
    from_plain,
    is_list,
    to_plain,
)
from estimator.feature_column.values import Values, feature, flat_values, is_text

Columns = Sequence[str | Column]
TowerName = Literal["linear", "dnn"]

UNSEEN = "?"  # The kind of a feature in a warm start that has had no training data.


class FeatureSelection:
    """Learns by `reset`, then `observe` for each batch, then `finish`.

    Args:
        requests: For each tower of the model, columns and names of features to infer columns for. None names every
            feature but `excluded`.

    Attributes:
        names: For each tower, the features to infer columns for, or None for all.
        scaling: The training data's mean and deviation, for each feature that needs them.
    """

    def __init__(self, requests: Mapping[TowerName, Columns | None], excluded: str | None) -> None:
        self._given = {tower: _checked(tower, request) for tower, request in requests.items()}
        self.names = {
            tower: request if request is None else sorted({name for name in request if isinstance(name, str)})
            for tower, request in requests.items()
        }
        self._excluded = excluded
        self.reset()

    def columns(self, tower: TowerName) -> list[Column]:
        """Returns a tower's columns, sorted by name."""
        return _in_order([*self._settled.get(tower, ()), *self._inferred.get(tower, ())])

    def declared(self, tower: TowerName) -> list[Column]:
        return self._given.get(tower, [])

    @property
    def is_inferred(self) -> bool:
        return not any(self._given.values())

    def values(self, features: Mapping[str, Any]) -> Values:
        text_keys = self._text_keys
        if self._unseen:
            text_keys = text_keys | {key for key in self._unseen if is_text(feature(features, key))}
        return Values(features, len(feature(features, next(iter(self._kinds)))), text_keys)

    def types(self) -> dict[str, ColumnType]:
        """Returns the type in which a table reader should give each feature that the model reads."""
        columns = [column for tower in self._given for column in self.columns(tower)]
        quantities = {
            column.features[0]
            for column in columns
            if isinstance(categorical_of(column) or column, NumericColumn | BucketizedColumn)
        }
        # As text, whole-number codes can be missing and still keep all their digits.
        return {key: "float64" if key in quantities or kind == "f" else "string" for key, kind in self._kinds.items()}

    def reset(self) -> None:
        self._settled: dict[TowerName, list[Column]] = dict(self._given)
        self._inferred: dict[TowerName, list[Column]] = {}
        self._profiles: dict[str, column_inference.Profile | None] = {}
        self._adopt({}, {})

    def observe(self, features: Mapping[str, Any]) -> None:
        if not self._kinds:
            self._start(features)
        values = self.values(features)
        for profile in filter(None, self._profiles.values()):
            profile.observe(values)

    def finish(self) -> None:
        numeric = [profile for profile in self._profiles.values() if isinstance(profile, NumberProfile)]
        for profile in numeric:
            profile.flush()
        choices = {}
        for tower, names in self.names.items():
            self._inferred[tower] = []
            for key in self._candidates if names is None else names:
                if key not in choices:
                    choices[key] = column_inference.choose(self._profiles[key], key, named=names is not None)
                if choice := choices[key]:
                    self._inferred[tower] += getattr(choice, tower)
                elif names:
                    raise DataError(f"No column can be inferred for {key!r}. Take it out of the feature columns.")
            if not self.columns(tower):
                raise DataError(f"The model needs a feature to learn from, and can use none of {listed(self._kinds)}.")
        if inferred := [column for columns in self._inferred.values() for column in columns]:
            column_inference.report(inferred, self._profiles)
        read = {key for tower in self._given for column in self.columns(tower) for key in column.features}
        scaling = {profile.key: (profile.moments.mean, profile.moments.deviation) for profile in numeric}
        self._adopt({key: kind for key, kind in self._kinds.items() if key in read}, scaling)
        self._profiles = {}

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["given"].keys() != self._given.keys():
            raise ConfigError(
                f"This model has the parts {listed(self._given)}, but the saved one has {listed(state['given'])}. "
                "To train another kind of model, use a new model_dir."
            )
        given, inferred = (
            {tower: from_plain(state[key][tower]) for tower in self._given} for key in ("given", "inferred")
        )
        for tower, names in self.names.items():
            if names is not None:
                now = _by_name(names, self._given[tower])
                saved = _by_name([column.features[0] for column in inferred[tower]], given[tower])
                if changed := sorted(name for name in now.keys() | saved.keys() if now.get(name) != saved.get(name)):
                    raise ConfigError(
                        f"The feature columns differ from the saved model's in {listed(changed)}. "
                        "To train on other columns, use a new model_dir."
                    )
        self._settled, self._inferred = given, inferred
        self._adopt(state["kinds"], {key: tuple(np.array(pair)) for key, pair in state["scaling"].items()})

    def _start(self, features: Mapping[str, Any]) -> None:
        """Decides from the first batch what to study."""
        self._candidates = sorted(features.keys() - {self._excluded})
        to_infer = [key for names in self.names.values() for key in (self._candidates if names is None else names)]
        self._profiles = {key: column_inference.profile_for(key, feature(features, key)) for key in to_infer}
        given = [column for columns in self._given.values() for column in columns]
        for column in given:
            if isinstance(column, NumericColumn) and column.learns:
                self._profiles[column.key] = NumberProfile(column.key, (column.width,))
        if not (keys := sorted({*to_infer, *(key for column in given for key in column.features)})):
            raise DataError(f"The model needs a feature beside the weight column, {self._excluded!r}.")
        found = {key: feature(features, key) for key in keys}
        self._adopt({key: "U" if is_text(value) else flat_values(value).dtype.kind for key, value in found.items()}, {})

    def _adopt(self, kinds: dict[str, str], scaling: dict[str, Any]) -> None:
        self._kinds, self.scaling = kinds, scaling  # A kind is NumPy's letter for it, with U for any text.
        self._text_keys = {key for key, kind in kinds.items() if kind == "U"}
        self._unseen = [key for key, kind in kinds.items() if kind == UNSEEN]
        self._state = {  # Made once, as every save asks for it.
            "given": {tower: to_plain(columns) for tower, columns in self._settled.items()},
            "inferred": {tower: to_plain(columns) for tower, columns in self._inferred.items()},
            "kinds": kinds,
            "scaling": {key: np.array(pair).tolist() for key, pair in scaling.items()},
        }


def _checked(tower: TowerName, request: Columns | None) -> list[Column]:
    if request is None:
        return []
    if not (is_list(request) and len(request) and all(isinstance(item, str | Column) for item in request)):
        raise ConfigError(f"feature_columns must list columns or names of features, or be None, not {request!r}.")
    columns = _in_order([item for item in request if isinstance(item, Column)])
    for column in columns:
        if tower == "dnn" and not isinstance(column, DenseColumn):
            raise ConfigError(
                f"A network cannot read the ids of {column.name!r}. Wrap it in an indicator_column or embedding_column."
            )
        if tower == "linear" and isinstance(column, EmbeddingColumn):
            raise ConfigError(f"A linear model gains nothing from {column.name!r}. Give it the categorical column.")
    return columns


def _in_order(columns: list[Column]) -> list[Column]:
    by_name: dict[str, Column] = {}
    for column in columns:
        if by_name.setdefault(column.name, column) != column:
            raise ConfigError(f"Two different feature columns are named {column.name!r}. Keep one of them.")
    return [by_name[name] for name in sorted(by_name)]


def _by_name(names: list[str], columns: list[Column]) -> dict[str, Any]:
    return dict.fromkeys(names, "inferred") | {column.name: to_plain(column) for column in columns}
