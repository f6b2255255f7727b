"""Which columns a model has: those it was given, and those inferred from its data or read from a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from estimator.canned.preprocessing import column_inference
from estimator.canned.preprocessing.profiles import NumberProfile
from estimator.data.tabular.columns import ColumnType
from estimator.errors import ConfigError, DataError, listed
from estimator.feature_column import columns as fc
from estimator.feature_column.columns import Column, NumericColumn, from_plain, to_plain
from estimator.feature_column.values import Values, feature, flat_values, is_text

Columns = Sequence[str | Column]
TowerName = Literal["linear", "dnn"]
TowerColumns = Mapping[TowerName, Columns | None]

UNSEEN = "?"  # In place of a dtype kind, for a feature of a warm-started model that has seen no training data.


class FeatureSelection:
    """The feature columns of each tower. To fit them, call `reset`, `observe` for each batch, then `finish`.

    Args:
        requests: For each tower of the model, columns and names of features to infer columns for. None names every
            feature but `excluded`.

    Attributes:
        names: For each tower, the features to infer columns for, or None for all.
        scaling: The training data's mean and standard deviation, for each feature that needs them.
    """

    def __init__(self, requests: TowerColumns, excluded: str | None) -> None:
        self._given = {tower: _checked(tower, request) for tower, request in requests.items()}
        self.names = {
            tower: request if request is None else sorted({name for name in request if isinstance(name, str)})
            for tower, request in requests.items()
        }
        self._excluded = excluded
        self.reset()

    def columns(self, tower: TowerName) -> list[Column]:
        """Returns a tower's columns, sorted by name."""
        return _sorted_by_name([*self._given_in_use.get(tower, ()), *self._inferred.get(tower, ())])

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
        unwrapped = [fc.categorical_of(column) or column for column in columns]
        numeric = {each.features[0] for each in unwrapped if isinstance(each, NumericColumn | fc.BucketizedColumn)}
        # As text, whole-number codes can be missing and still keep all their digits.
        return {key: "float64" if key in numeric or kind == "f" else "string" for key, kind in self._kinds.items()}

    def reset(self) -> None:
        self._given_in_use: dict[TowerName, list[Column]] = dict(self._given)
        self._inferred: dict[TowerName, list[Column]] = {}
        self._profiles: dict[str, column_inference.Profile | None] = {}
        self._set_state({}, {})

    def observe(self, features: Mapping[str, Any]) -> None:
        if not self._kinds:
            self._start(features)
        values = self.values(features)
        for profile in filter(None, self._profiles.values()):
            profile.observe(values)

    def finish(self) -> None:
        numeric = [profile for profile in self._profiles.values() if isinstance(profile, NumberProfile)]
        scaling = {profile.key: profile.finish() for profile in numeric}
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
        self._set_state({key: kind for key, kind in self._kinds.items() if key in read}, scaling)
        self._profiles = {}

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["given"].keys() != self._given.keys():
            raise ConfigError(
                f"This model has the towers {listed(self._given)}, but the saved one has {listed(state['given'])}. "
                "To train another kind of model, use a new model_dir."
            )
        given = {tower: from_plain(state["given"][tower]) for tower in self._given}
        inferred = {tower: from_plain(state["inferred"][tower]) for tower in self._given}
        for tower, names in self.names.items():
            if names is not None:
                now = _by_name(names, self._given[tower])
                saved = _by_name([column.features[0] for column in inferred[tower]], given[tower])
                if changed := sorted(name for name in now.keys() | saved.keys() if now.get(name) != saved.get(name)):
                    raise ConfigError(
                        f"The feature columns differ from the saved model's in {listed(changed)}. "
                        "To train on other columns, use a new model_dir."
                    )
        self._given_in_use, self._inferred = given, inferred
        self._set_state(state["kinds"], {key: tuple(np.array(pair)) for key, pair in state["scaling"].items()})

    def _start(self, features: Mapping[str, Any]) -> None:
        """Chooses, from the first batch, the features to collect statistics for."""
        self._candidates = sorted(features.keys() - {self._excluded})
        to_infer = [key for names in self.names.values() for key in (self._candidates if names is None else names)]
        self._profiles = {key: column_inference.profile_for(key, feature(features, key)) for key in to_infer}
        given = [column for columns in self._given.values() for column in columns]
        for column in given:
            if isinstance(column, NumericColumn) and column.needs_statistics:
                self._profiles[column.key] = NumberProfile(column.key, (column.width,))
        if not (keys := sorted({*to_infer, *(key for column in given for key in column.features)})):
            raise DataError(f"The model needs a feature beside the weight column, {self._excluded!r}.")
        found = {key: feature(features, key) for key in keys}
        kinds = {key: "U" if is_text(value) else str(flat_values(value).dtype.kind) for key, value in found.items()}
        self._set_state(kinds, {})

    def _set_state(self, kinds: dict[str, str], scaling: dict[str, Any]) -> None:
        self._kinds, self.scaling = kinds, scaling  # Each feature's `dtype.kind`, with U for any text.
        self._text_keys = {key for key, kind in kinds.items() if kind == "U"}
        self._unseen = [key for key, kind in kinds.items() if kind == UNSEEN]
        self._state = {  # Made once, as every save asks for it.
            "given": {tower: to_plain(columns) for tower, columns in self._given_in_use.items()},
            "inferred": {tower: to_plain(columns) for tower, columns in self._inferred.items()},
            "kinds": kinds,
            "scaling": {key: np.array(pair).tolist() for key, pair in scaling.items()},
        }


def _checked(tower: TowerName, request: Columns | None) -> list[Column]:
    if request is None:
        return []
    if not (fc.is_list(request) and len(request) and all(isinstance(item, str | Column) for item in request)):
        raise ConfigError(f"feature_columns must list columns or names of features, or be None, not {request!r}.")
    columns = _sorted_by_name([item for item in request if isinstance(item, Column)])
    for column in columns:
        if tower == "dnn" and not isinstance(column, fc.DenseColumn):
            raise ConfigError(
                f"A network cannot read the ids of {column.name!r}. Wrap it in an indicator_column or embedding_column."
            )
        if tower == "linear" and isinstance(column, fc.EmbeddingColumn):
            raise ConfigError(f"A linear model gains nothing from {column.name!r}. Give it the categorical column.")
    return columns


def _sorted_by_name(columns: list[Column]) -> list[Column]:
    by_name: dict[str, Column] = {}
    for column in columns:
        if by_name.setdefault(column.name, column) != column:
            raise ConfigError(f"Two different feature columns are named {column.name!r}. Keep one of them.")
    return [by_name[name] for name in sorted(by_name)]


def _by_name(names: list[str], columns: list[Column]) -> dict[str, Any]:
    return dict.fromkeys(names, "inferred") | {column.name: to_plain(column) for column in columns}
