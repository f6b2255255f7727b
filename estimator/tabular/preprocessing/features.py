"""Which columns a model has: those it was given, and those inferred from its data or read from a checkpoint."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from estimator.data.cells import WordsAreMissing, truth_value
from estimator.data.records import Record, unpack_records
from estimator.errors import TO_RESTART, ConfigError, DataError, SetupChanged, listed
from estimator.tabular.columns import base as fc
from estimator.tabular.columns.base import Column, NumericColumn, from_plain, to_plain
from estimator.tabular.columns.categorical import CrossedColumn, HashedColumn, VocabularyColumn
from estimator.tabular.columns.values import Values, feature, flat_values, holds_lists, is_text
from estimator.tabular.preprocessing import column_inference, derived_features
from estimator.tabular.preprocessing.defaults import Defaults
from estimator.tabular.preprocessing.derived_features import Codes, DateCategories, Derivation, Durations
from estimator.tabular.preprocessing.profiles import NumberProfile, TokenProfile
from estimator.tabular.preprocessing.type_detection import TypeDetector

Columns = Sequence[str | Column]
TowerName = Literal["linear", "dnn", "trees"]
TowerColumns = Mapping[TowerName, Columns | None]

UNSEEN = "?"  # In place of a dtype kind, for a feature of a warm-started model that has seen no training data.


class FeatureSelection:
    """The feature columns of each tower. To fit them, call `reset`, `observe` for each batch, then `finish`.

    Args:
        requests: For each tower of the model, columns and names of features to infer columns for. None names every
            feature but `excluded`.
        infer_dates, infer_text: Whether inferred columns read dates as calendar parts, and free text as words.

    Attributes:
        names: For each tower, the features to infer columns for, or None for all.
        scaling: The training data's mean and standard deviation, for each feature that needs them.
        derivations: By feature, what prepares it for its inferred columns. `values` applies them.
        options: The names of those of `infer_dates` and `infer_text` with which the columns were inferred.
        gap_keys: The numeric features that had gaps in training, in which a word is thus one more.
    """

    def __init__(
        self, requests: TowerColumns, excluded: str | None, *, infer_dates: bool | None, infer_text: bool | None
    ) -> None:
        self._given = {tower: _checked(tower, request) for tower, request in requests.items()}
        self.names = {
            tower: request if request is None else sorted({name for name in request if isinstance(name, str)})
            for tower, request in requests.items()
        }
        self.weight_column = excluded
        self._requested = {"infer_dates": infer_dates, "infer_text": infer_text}
        _check_options(self._requested, self.names.values())
        self.reset(Defaults())

    def columns(self, tower: TowerName) -> list[Column]:
        """Returns a tower's columns, sorted by name."""
        return _sorted_by_name([*self._given_in_use.get(tower, ()), *self._inferred.get(tower, ())])

    def all_columns(self) -> list[Column]:
        return [column for tower in self._given for column in self.columns(tower)]

    def declared(self, tower: TowerName, *, standardize: bool = False) -> list[Column]:
        """Returns the columns that a tower was given, with `standardize` for those that leave it open."""
        return [fc.with_standardize(column, default=standardize) for column in self._given.get(tower, [])]

    def settled(self, tower: TowerName, request: Columns | None) -> Columns | None:
        """Returns a tower's request with each `standardize` that it leaves open as the model has it."""
        scaled = {each.name for each in self.columns(tower) if isinstance(each, NumericColumn) and each.standardize}
        if request is None:
            return None
        return [
            each if isinstance(each, str) else fc.with_standardize(each, default=each.name in scaled)
            for each in request
        ]

    @property
    def has_declared_weights(self) -> bool:
        """Whether a linear part or a network has columns that the user described."""
        return bool(self._given.get("linear") or self._given.get("dnn"))

    def values(self, features: Mapping[str, Any]) -> Values:
        """Returns a batch as the columns read it, with the derived features."""
        columns: Any = by_column(features)
        if type(columns) is Record and columns.cells.keys() >= self._kinds.keys():
            size = 1
        else:
            self._check(columns)
            foreign = [key for key in self._kinds if type(columns.get(key)) is not np.ndarray]
            columns = {**columns, **{key: feature(columns, key) for key in foreign}}
            size = len(feature(columns, next(iter(self._kinds))))
        truths = {
            key: np.where(columns[key], words.get(1, "True"), words.get(0, "False"))
            for key, words in self._truth_words.items()
            if getattr(columns.get(key), "dtype", None) == np.bool_
        }
        columns = columns | truths if truths else columns
        text_keys = self.text_keys
        if self._unseen:
            text_keys = text_keys | {key for key in self._unseen if is_text(feature(columns, key))}
        values = Values(columns, size, text_keys, self._gap_set)
        if self.derivations:
            derived = {name: array for each in self.derivations.values() for name, array in each.derive(values).items()}
            return Values(columns | derived, size, text_keys, self._gap_set)
        return values

    def types(self) -> dict[str, str]:
        """Returns the type in which a table reader should give each feature that the model reads."""
        unwrapped = [fc.categorical_of(column) or column for column in self.all_columns()]
        numeric = {each.features[0] for each in unwrapped if isinstance(each, NumericColumn | fc.BucketizedColumn)}
        spelled = {key for key, derivation in self.derivations.items() if not isinstance(derivation, Durations | Codes)}
        # As text, whole-number codes can be missing and still keep all their digits.
        types = {
            key: "float64" if (key in numeric or kind == "f") and key not in spelled else "string"
            for key, kind in self._kinds.items()
        }
        return types | {key: WordsAreMissing("float64") for key in self.gap_keys if types.get(key) == "float64"}

    def reset(self, defaults: Defaults) -> None:
        self._given_in_use = {
            tower: self.declared(tower, standardize=defaults.standardize and tower != "trees") for tower in self._given
        }
        self._defaults = defaults
        self._inferred: dict[TowerName, list[Column]] = {}
        self._detectors: dict[str, TypeDetector] = {}
        self._profiles: dict[str, NumberProfile] = {}  # For the given columns.
        self._hashed: list[TokenProfile] = []
        self.derivations: dict[str, Derivation] = {}
        self.options = [name for name, on in self._requested.items() if on or (on is None and getattr(defaults, name))]
        self._scalars: list[str] = []
        self.gap_keys: list[str] = []
        self._set_state({}, {})

    def observe(self, features: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the features that it has studied, as arrays."""
        features = by_column(features)
        if not self._kinds:
            self._start(features)
        values = self.values(features)
        for detector in self._detectors.values():
            detector.observe(values)
        for profile in self._profiles.values():
            profile.observe(values)
        for hashed in self._hashed:
            hashed.observe(values)
        return {key: values[key] for key in self._kinds}

    def finish(self) -> None:
        for detector in self._detectors.values():
            detector.finish()
        profiles = [*(each.truths or each.profile for each in self._detectors.values()), *self._profiles.values()]
        scaling = {each.key: each.finish() for each in profiles if isinstance(each, NumberProfile)}
        if wordy := [key for key in self.gap_keys if not self._profiles[key].moments.count.any()]:
            raise DataError(f"Feature {wordy[0]!r} must be an array of numbers, but it has only words.")
        self.gap_keys = sorted({each.key for each in profiles if isinstance(each, NumberProfile) and each.takes_words})
        self._infer_columns()
        for hashed in self._hashed:
            if codes := Codes.fitting(hashed.key, hashed.counts):
                self.derivations.setdefault(hashed.key, codes)
        for tower in self._given:
            kept = {each.name: each for each in self.declared(tower) if self._holds_fractions(each)}
            self._given_in_use[tower] = [kept.get(each.name, each) for each in self._given_in_use[tower]]
        if "trees" in self._given:  # If training shows them no gap, LightGBM would take one for zero.
            self._given_in_use["trees"] = list(map(self._filled_unless_gappy, self._given_in_use["trees"]))
        if inferred := [column for columns in self._inferred.values() for column in columns]:
            column_inference.report(inferred, self._detectors, self.derivations)
        for derivation in self.derivations.values():
            scaling |= derivation.scaling()
        read = {
            derived_features.source_of(name, self.derivations)
            for column in self.all_columns()
            for name in column.features
        }
        kinds = {key: kind for key, kind in self._kinds.items() if key in read}
        for key, detector in self._detectors.items():
            if kinds.get(key) in ("i", "u") and detector.has_short_codes:  # A file may spell the category 10 as 10.0.
                kinds[key] = "f"
        self._scalars = [key for key, detector in self._detectors.items() if key in read and detector.is_scalar]
        self._set_state(kinds, scaling)
        self._detectors = {}
        self._profiles = {}
        self._hashed = []

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["given"].keys() != self._given.keys():
            raise SetupChanged(
                f"This model has the towers {listed(self._given)}, but the saved one has {listed(state['given'])}. "
                f"{TO_RESTART}"
            )
        given = {tower: from_plain(state["given"][tower]) for tower in self._given}
        inferred = {tower: from_plain(state["inferred"][tower]) for tower in self._given}
        saved_derivations = derived_features.from_plain(state.get("readings", ()))
        options = state.get("options", [])
        if added := [name for name, on in self._requested.items() if on and name not in options]:
            raise SetupChanged(
                f"{added[0]} is set, but the saved model's columns were inferred without it. {TO_RESTART}"
            )
        for tower, names in self.names.items():
            if names is not None:
                used = {column.name: column for column in given[tower]}
                now = _by_name(names, [_settled(each, used.get(each.name), tower) for each in self._given[tower]])
                keys = [derived_features.source_of(column.features[0], saved_derivations) for column in inferred[tower]]
                saved = _by_name(keys, given[tower])
                if changed := sorted(name for name in now.keys() | saved.keys() if now.get(name) != saved.get(name)):
                    raise SetupChanged(
                        f"The feature columns differ from the saved model's in {listed(changed)}. {TO_RESTART}"
                    )
        self._given_in_use = given
        self._inferred = inferred
        self.derivations = saved_derivations
        self.options = options
        self._scalars = state.get("scalars", [])
        self.gap_keys = state.get("gaps", [])
        self._set_state(state["kinds"], {key: tuple(np.array(pair)) for key, pair in state["scaling"].items()})

    def _start(self, features: Mapping[str, Any]) -> None:
        """Chooses, from the first batch, the features to collect statistics for."""
        self._candidates = sorted(features.keys() - {self.weight_column})
        to_infer = [key for names in self.names.values() for key in (self._candidates if names is None else names)]
        options = {"infer_dates": "infer_dates" in self.options, "reconcile": self._defaults.reconcile_cells}
        self._detectors = {key: TypeDetector(key, **options) for key in to_infer}
        given = self.all_columns()
        for column in given:
            if isinstance(column, NumericColumn) and (column.needs_statistics or "trees" in self._given):
                self._profiles[column.key] = NumberProfile(column.key, (column.width,))
        if not (keys := sorted({*to_infer, *(key for column in given for key in column.features)})):
            raise DataError(f"The model needs a feature beside the weight column, {self.weight_column!r}.")
        found = {key: feature(features, key) for key in keys}
        kinds = {key: "U" if is_text(value) else str(flat_values(value).dtype.kind) for key, value in found.items()}
        self.gap_keys = [key for key in self._profiles if is_text(found[key])]
        self._hashed = [TokenProfile(key, text=True) for key in _hashed_as_text(given, kinds)]
        self._set_state(kinds, {})

    def _holds_fractions(self, column: Column) -> bool:
        """Tells a vector such as pixels or tf-idf, in which standardising would magnify the rare entries' noise."""
        if not (isinstance(column, NumericColumn) and column.width > 1 and column.key in self._profiles):
            return False
        moments = self._profiles[column.key].moments
        return bool(moments.low.min() == 0 and 0.5 <= moments.high.max() <= 1)

    def _filled_unless_gappy(self, column: Column) -> Column:
        if (
            isinstance(column, NumericColumn)
            and column.default_value is None
            and not self._profiles[column.key].missing
        ):
            return dataclasses.replace(column, default_value="mean")
        return column

    def _infer_columns(self) -> None:
        choices = {}
        for tower, names in self.names.items():
            self._inferred[tower] = []
            for key in self._candidates if names is None else names:
                if key not in choices:
                    choices[key] = column_inference.choose(
                        self._detectors[key], self.options, named=names is not None, defaults=self._defaults
                    )
                if (choice := choices[key]) and tower == "trees":
                    self._inferred[tower] += column_inference.for_trees(choice, self._detectors[key])
                elif choice:
                    self._inferred[tower] += getattr(choice, tower)
                elif names:
                    raise DataError(f"No column can be inferred for {key!r}. Take it out of the feature columns.")
            if not self.columns(tower):
                raise DataError(f"The model needs a feature to learn from, and can use none of {listed(self._kinds)}.")
        declared = {key for columns in self._given.values() for column in columns for key in column.features}
        for key, choice in choices.items():
            derivation = choice and choice.derivation
            # Text that a given column reads too must keep its spelling.
            keeps_spelling = isinstance(derivation, DateCategories) and derivation.from_text and key in declared
            if derivation and not keeps_spelling:
                self.derivations[key] = derivation
                if taken := sorted(self._kinds.keys() & set(map(derivation.name, derivation.parts))):
                    raise DataError(f"The model derives {taken[0]!r} from {key!r}, but a feature has that name.")

    def _check(self, features: Mapping[str, Any]) -> None:
        """Catches input that the columns would read without complaint, but not as it is meant."""
        for key in self._single_categories:
            if holds_lists(features.get(key)):
                raise DataError(
                    f"Feature {key!r} holds lists, but had one value for each example in training. "
                    "Give one record with single values, or columns that all have the same length."
                )
        for key in self._plain_numbers:
            column = features.get(key)
            if isinstance(column, np.ndarray) and column.dtype.kind == "m":
                raise DataError(
                    f"Feature {key!r} holds durations, but had numbers in training. "
                    "Convert it to numbers of the same unit, as with `.dt.total_seconds()`."
                )

    def _set_state(self, kinds: dict[str, str], scaling: dict[str, Any]) -> None:
        # Each feature's `dtype.kind`, with U for any text.
        self._kinds = kinds
        self.scaling = scaling
        self.text_keys = {key for key, kind in kinds.items() if kind == "U"}
        self._gap_set = frozenset(self.gap_keys)
        self._unseen = [key for key, kind in kinds.items() if kind == UNSEEN]
        self._state = {  # Made once, as every save asks for it.
            "given": {tower: to_plain(columns) for tower, columns in self._given_in_use.items()},
            "inferred": {tower: to_plain(columns) for tower, columns in self._inferred.items()},
            "kinds": kinds,
            "scaling": {key: np.array(pair).tolist() for key, pair in scaling.items()},
        }
        extras = {
            "readings": derived_features.to_plain(self.derivations),
            "options": self.options,
            "scalars": self._scalars,
            "gaps": self.gap_keys,
        }
        self._state |= {name: value for name, value in extras.items() if value}

        categorical = (fc.categorical_of(column) for column in self.all_columns())
        vocabularies = {each.key: each.vocabulary_list for each in categorical if isinstance(each, VocabularyColumn)}
        self._single_categories = [key for key in self._scalars if key in vocabularies or key in self.derivations]
        self._plain_numbers = [key for key in self._scalars if key in scaling and key not in self.derivations]
        self._truth_words = {
            key: {truth_value(word): word for word in words}
            for key, words in vocabularies.items()
            if all(truth_value(word) is not None for word in words) and not {"True", "False"}.issuperset(words)
        }
        for key, derivation in self.derivations.items():
            if isinstance(derivation, DateCategories):
                derivation.use(vocabularies.get(key, ()))


def by_column(features: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gives a feature to each field of a list of records, or of a structured array."""
    if "x" not in features:
        return features
    table = features["x"]
    if names := getattr(getattr(table, "dtype", None), "names", None):
        return {name: value for name, value in features.items() if name != "x"} | {name: table[name] for name in names}
    return unpack_records(features, stack=False)


def _hashed_as_text(columns: list[Column], kinds: Mapping[str, str]) -> list[str]:
    keys = set()
    for column in map(fc.categorical_of, columns):
        if isinstance(column, HashedColumn) and column.dtype == "string":
            keys.add(column.key)
        elif isinstance(column, CrossedColumn):
            keys |= {leaf for leaf in column.leaves() if isinstance(leaf, str) and kinds[leaf] == "U"}
    return sorted(keys)


def _check_options(options: Mapping[str, Any], names: Collection[list[str] | None]) -> None:
    for option, value in options.items():
        if not isinstance(value, bool | np.bool_ | None):
            raise ConfigError(f"{option} must be True or False, not {value!r}.", argument=option)
        if value and not any(each is None or each for each in names):
            raise ConfigError(
                f"{option} acts on inferred columns, and there are none. Name the feature as a column.", argument=option
            )


def _checked(tower: TowerName, request: Columns | None) -> list[Column]:
    if request is None:
        return []
    if not (fc.is_list(request) and len(request) and all(isinstance(item, str | Column) for item in request)):
        raise ConfigError(
            f"feature_columns must list columns or names of features, or be None, not {request!r}.",
            argument="feature_columns",
        )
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


def _settled(declared: Column, saved: Column | None, tower: TowerName) -> Column:
    """Returns a declared column with what it leaves open as the saved model has it."""
    if not (isinstance(declared, NumericColumn) and isinstance(saved, NumericColumn)):
        return declared
    if tower == "trees" and declared.default_value is None and saved.default_value == "mean":
        declared = dataclasses.replace(declared, default_value="mean")
    return fc.with_standardize(declared, default=bool(saved.standardize))


def _by_name(names: list[str], columns: list[Column]) -> dict[str, Any]:
    return dict.fromkeys(names, "inferred") | {column.name: to_plain(column) for column in columns}
