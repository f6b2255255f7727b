"""SKCompat. This module imports scikit-learn, so `estimator` loads it on first use."""

import contextlib
import copy
import functools
import inspect
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from estimator import storage
from estimator.config.recipe import choose_task
from estimator.data import Batch, Dataset, InputFn, count_rows
from estimator.data.batches import normalise
from estimator.data.containers import frame_columns, is_data_frame, to_array
from estimator.data.loaders import callable_input, is_loader
from estimator.errors import ConfigError, DataError, MissingExtra, check_optional_counts, how_to_install, listed
from estimator.estimator import Estimator, copy_sharing_modules
from estimator.inference import export
from estimator.model import restoring
from estimator.run.checkpoints import exports
from estimator.run_config import RunConfig
from estimator.search.ensemble import Ensemble
from estimator.serving import Export
from estimator.storage import PathArg, scratch
from estimator.tabular.model import Classifier, Regressor
from estimator.tabular.trees import BoostedTrees
from monitors import BaseMonitor, ValidationMonitor
from monitors.announcing import without_repeating
from monitors.validation import validators

try:
    from sklearn.base import BaseEstimator
    from sklearn.metrics import accuracy_score, r2_score
    from sklearn.utils import ClassifierTags, RegressorTags, Tags, check_consistent_length, check_random_state
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise MissingExtra(f"SKCompat needs scikit-learn 1.6 or later. {how_to_install('sklearn')}") from error

_NESTED = "estimator__"
_WEIGHTS = "sample_weight"
_BATCH = 128
_STEPS = 1000
_FOLDS = 5
_PREDICT_BATCH = 4096
_PREDICT_VALUES = 1 << 24
_PRINTED: set[str] = set()  # A search makes hundreds of fits, each of which would describe the same columns.
_NO_FILES: dict[str, Any] = {"save_checkpoints_secs": None, "save_checkpoints_steps": None, "save_summary_steps": 0}


class SKCompat(BaseEstimator):
    """An Estimator as scikit-learn expects one. The model's own arguments are the parameters `estimator__<name>`.

    `estimator` is only a template: each `fit` trains a new model like it, and keeps the result in memory: the best
    weights if a ValidationMonitor pinned any, and otherwise the last. If it was given a `model_dir`, each run is also
    kept there in a new subfolder.

    Args:
        batch_size: "auto" is 128, or the choice of an Ensemble without members. None is all rows.
        max_steps: Training ends here or after `num_epochs`, whichever comes first. One of them may be None. "auto" is
            1000, or such an Ensemble's choice. Trees with no other limit and no ValidationMonitor are then trained as
            an Ensemble, which stops them early.
        random_state: Replaces the `tf_random_seed` of the model's config.
        task: What a model of your own does. A classifier gets class ids from 0 up and predicts `probabilities`, one
            for each class; a regressor predicts `scores`. An Ensemble without members may leave it to `y`.

    Attributes:
        classes_: After `fit`, a classifier's classes, in the order of `predict_proba`.
    """

    def __init__(
        self,
        estimator: Estimator,
        *,
        batch_size: int | Literal["auto"] | None = "auto",
        max_steps: int | Literal["auto"] | None = "auto",
        num_epochs: int | None = None,
        monitors: Sequence[BaseMonitor] | None = None,
        random_state: int | np.random.RandomState | None = None,
        task: Literal["classification", "regression"] | None = None,
    ) -> None:
        self.estimator = estimator
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.num_epochs = num_epochs
        self.monitors = monitors
        self.random_state = random_state
        self.task = task

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "SKCompat":
        """Trains a fresh copy of `estimator`, and keeps its weights in memory."""
        self._check_settings()
        if y is None:
            raise DataError("SKCompat requires y to be passed, but the target y is None.")
        features = self._features(X, reset=True)
        self._fitted_task = self._stated_task() or _task_of(y)
        labels, changes = self._classes(y) if self._classifies() else self._scores(y)
        check_consistent_length(X, labels)
        if sample_weight is not None:
            features[_WEIGHTS] = _checked_weights(sample_weight, labels)
            changes["weight_column_name"] = _WEIGHTS

        given = _arguments(self.estimator)
        config: RunConfig = given.get("config") or RunConfig()
        if self.random_state is not None:
            config = config.replace(tf_random_seed=int(check_random_state(self.random_state).randint(2**31)))
        with contextlib.ExitStack() as cleanup, without_repeating(_PRINTED):
            if given.get("model_dir") is None and config.model_dir is None:
                folder = str(cleanup.enter_context(scratch.folder("fit")))
                config = config.replace(**_NO_FILES)
            elif storage.is_url(self.estimator.model_dir):
                folder = f"{self.estimator.model_dir}/fit-{uuid.uuid4().hex[:12]}"
            else:
                self.estimator.model_dir.mkdir(parents=True, exist_ok=True)
                folder = tempfile.mkdtemp(prefix="fit-", dir=self.estimator.model_dir)
            config = config.replace(model_dir=folder)
            modules = self.estimator.graph.modules_in(given)
            for module in (each for each in modules if hasattr(each, "state_dict")):  # Restored for the next fit.
                cleanup.callback(module.load_state_dict, copy.deepcopy(module.state_dict()))
            model = self._new_model(changes, config, len(labels))
            monitors = copy.deepcopy(self.monitors)
            model.graph.needs_untrained = True
            for validator in validators(monitors or ()).values():
                self._adapt(validator, weighted=sample_weight is not None)
            model.fit(features, labels, monitors=monitors, **self._fit_options(len(labels)))
            self._content = copy.deepcopy(export.content_of(model.load_predictor()))
            self._export = Export(self._content, self._new_model(changes, config, len(labels)))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Returns a class for each row, by the model's `threshold` if it has one, or a regressor's scores."""
        if self._classifies():
            probabilities = self.predict_proba(X)
            if (threshold := self._export.threshold) is not None:
                ids = np.argsort(np.argsort(self._export.predictor.metadata.classes_by_id or (0, 1)))
                return self.classes_[ids[(probabilities[:, ids[1]] > threshold).astype(int)]]
            return self.classes_[probabilities.argmax(axis=1)]
        return self._output(X, "scores").reshape(-1, *self._score_shape)

    @available_if(lambda self: self._classifies() or self._is_undecided())
    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns a classifier's probability of each of `classes_`, for each row."""
        probabilities = self._output(X, "probabilities")
        return probabilities[:, np.argsort(self._export.classes)] if self._export.classes else probabilities

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns a classifier's accuracy or a regressor's R²."""
        measure = accuracy_score if self._classifies() else r2_score
        return float(measure(y, self.predict(X), sample_weight=sample_weight))

    def export(self, export_dir: PathArg, *, exports_to_keep: int | None = None) -> Path:
        """Writes the fitted model as `Estimator.export` does, for `load_export`, `estimator predict` and the server."""
        check_is_fitted(self)
        check_optional_counts(1, exports_to_keep=exports_to_keep)
        exports.check_folder(export_dir, self.estimator.model_dir)
        return exports.write(storage.resolve(export_dir), restoring.for_predictions(self._content), exports_to_keep)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params = super().get_params(deep=False)
        if deep and isinstance(self.estimator, Estimator):
            nested = _defaults(type(self.estimator)) | _arguments(self.estimator)
            params |= {_NESTED + name: value for name, value in nested.items()}
        return params

    def set_params(self, **params: Any) -> "SKCompat":
        super().set_params(**{name: value for name, value in params.items() if not name.startswith(_NESTED)})
        if nested := {name.removeprefix(_NESTED): value for name, value in params.items() if name.startswith(_NESTED)}:
            if unknown := [name for name in nested if _NESTED + name not in self.get_params()]:
                raise ConfigError(
                    f"{type(self.estimator).__name__} has no argument {unknown[0]!r}. "
                    f"The parameters are {', '.join(self.get_params())}."
                )
            self.estimator = type(self.estimator)(**_arguments(self.estimator) | nested)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_export")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._is_canned()
        if self._classifies():
            tags.estimator_type = "classifier"
            tags.classifier_tags = ClassifierTags()
        elif not self._is_undecided():
            tags.estimator_type = "regressor"
            tags.regressor_tags = RegressorTags()
            tags.target_tags.multi_output = True
        return tags

    def _classifies(self) -> bool:
        return (self._stated_task() or vars(self).get("_fitted_task")) == "classification"

    def _stated_task(self) -> str | None:
        return getattr(self.estimator, "task_of_class", None) or self.task

    def _is_undecided(self) -> bool:
        return not (self._members() or self._stated_task() or "_fitted_task" in vars(self))

    def _members(self) -> list[Estimator]:
        """Returns the models that are trained, or none if an Ensemble is to choose them."""
        return self.estimator.members if isinstance(self.estimator, Ensemble) else [self.estimator]

    def _is_canned(self) -> bool:
        """Such models take missing values, and classes by their names."""
        return all(_canned_arguments(each).keys() & {"label_keys", "label_dimension"} for each in self._members())

    def _new_model(self, changes: dict[str, Any], config: RunConfig, rows: int) -> Estimator:
        """Returns an untrained model in the config's folder. `changes` are to the arguments of each member."""
        pattern = self.estimator
        if not self._members():
            weights = changes.get("weight_column_name", pattern.weight_column_name)
            return _clone(pattern, {"config": config, "task": self._fitted_task, "weight_column_name": weights})
        if isinstance(pattern, Ensemble):
            members = [_clone(each, self._changes_for(each, changes)) for each in pattern.members]
            return _clone(pattern, {"config": config, "members": members})
        changes = self._changes_for(pattern, changes)
        has_end = self.max_steps != "auto" or self.num_epochs or validators(self.monitors or ())
        if isinstance(pattern, BoostedTrees) and not has_end:
            return Ensemble([_clone(pattern, changes | {"config": None})], folds=min(_FOLDS, rows), config=config)
        return _clone(pattern, changes | {"config": config})

    def _fit_options(self, rows: int) -> dict[str, Any]:
        automatic = {"batch_size": _BATCH, "max_steps": _STEPS} if self._members() else {}
        given = {"batch_size": self.batch_size or rows, "max_steps": self.max_steps, "num_epochs": self.num_epochs}
        return {name: automatic.get(name) if value == "auto" else value for name, value in given.items()}

    def _check_settings(self) -> None:
        if not isinstance(self.estimator, Estimator):
            raise ConfigError(f"SKCompat needs an Estimator, such as DNNClassifier([32]), not {self.estimator!r}.")
        name = type(self.estimator).__name__
        tasks: list[str | None] = ["classification", "regression"]
        if self.estimator.task_of_class:
            tasks = [None, self.estimator.task_of_class]
        elif not self._members():
            tasks.append(None)
        if self.task not in tasks:
            raise ConfigError(f"For {name}, task must be {tasks[0]!r} or {tasks[1]!r}, not {self.task!r}.")
        if "config" not in _defaults(type(self.estimator)) | _arguments(self.estimator):
            raise ConfigError(f"{name} must take the argument `config`, or **kwargs, and pass it on to Estimator.")
        if self.max_steps is None and self.num_epochs is None and not self.estimator.validates_itself:
            raise ConfigError("With neither max_steps nor num_epochs, training would never end. Set one of them.")

    def _features(self, X: Any, *, reset: bool) -> dict[str, Any]:
        """A table keeps its named columns, which may hold text and missing cells. Anything else is the matrix `x`."""
        is_table = is_data_frame(X) and all(isinstance(name, str) for name in getattr(X, "column_names", X.columns))
        finite = "allow-nan" if self._is_canned() else True
        checked = validate_data(
            self, X, reset=reset, skip_check_array=is_table, accept_sparse="csr", ensure_all_finite=finite
        )
        names = getattr(self, "feature_names_in_", None)
        if names is None:
            return {"x": checked}
        if is_table:
            return frame_columns(X)
        matrix = checked.toarray() if hasattr(checked, "toarray") else checked
        return {name: matrix[:, place] for place, name in enumerate(names)}

    def _adapt(self, monitor: ValidationMonitor, *, weighted: bool) -> None:
        """Gives a monitor's data the form of the training data: ids for classes, and weights if the model reads any."""

        def adapt(features: Any, labels: Any) -> Batch:
            if weighted and _WEIGHTS not in features:
                features = {**features, _WEIGHTS: np.ones(count_rows(features), np.float32)}
            needs_ids = self._classifies() and not self._is_canned() and labels is not None
            return features, self._class_ids(labels) if needs_ids else labels

        def adapted_batches(input_fn: InputFn) -> Any:
            batches = input_fn()
            return batches.map(adapt) if isinstance(batches, Dataset) else (adapt(*normalise(each)) for each in batches)

        if monitor.input_fn is not None:
            monitor.input_fn = functools.partial(adapted_batches, callable_input(monitor.input_fn))
        elif not is_loader(monitor.x):
            features = monitor.x if isinstance(monitor.x, Mapping) else self._features(monitor.x, reset=False)
            monitor.x, monitor.y = adapt(features, monitor.y)
            if hasattr(features.get("x"), "tocsr") and monitor.batch_size is None and monitor.eval_steps is None:
                monitor.batch_size = self._batch_rows()

    def _class_ids(self, y: Any) -> np.ndarray:
        ids = {label: index for index, label in enumerate(self.classes_.tolist())}
        labels = to_array(y).ravel().tolist()
        if not (unknown := set(labels) - ids.keys()):
            return np.array([ids[label] for label in labels])
        if set(labels) <= set(ids.values()):  # Validation data may hold the ids already.
            return np.array(labels)
        raise DataError(
            f"The validation labels hold {listed(sorted(unknown, key=str))}, but the classes in y are {listed(ids)}."
        )

    def _batch_rows(self) -> int:
        """Returns how many rows to predict at once. A wide sparse matrix gets fewer, as each batch is made dense."""
        return max(1, min(_PREDICT_BATCH, _PREDICT_VALUES // self.n_features_in_))

    def _classes(self, y: Any) -> tuple[np.ndarray, dict[str, Any]]:
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(y)
        self.classes_, ids = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise DataError(f"y has only one class, {self.classes_[0]!r}, and a classifier needs two.")
        return y if self._is_canned() else ids, {"n_classes": len(self.classes_)}

    def _changes_for(self, model: Estimator, changes: dict[str, Any]) -> dict[str, Any]:
        """Returns the changes that one member takes, and mends those of its arguments that name classes."""
        taken = _canned_arguments(model).keys() | {"weight_column_name"}
        changes = {name: value for name, value in changes.items() if name in taken}
        if not isinstance(model, Classifier):
            return changes
        names = self.classes_.tolist()
        if "label_keys" in taken and not (self._is_canned() and set(model.declared_label_keys() or ()) == set(names)):
            changes["label_keys"] = None
        given = _arguments(model).get("class_weight")
        if self._is_canned() or not isinstance(given, Mapping):
            return changes
        if unknown := [label for label in given if label not in names]:
            raise ConfigError(f"class_weight names {unknown[0]!r}, but the classes in y are {listed(names)}.")
        return changes | {"class_weight": {names.index(label): weight for label, weight in given.items()}}

    def _scores(self, y: Any) -> tuple[np.ndarray, dict[str, Any]]:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        self._score_shape = y.shape[1:]
        return y, {"label_dimension": y[0].size}

    def _output(self, X: Any, name: str) -> np.ndarray:
        check_is_fitted(self)
        features = self._features(X, reset=False)
        batches = self._export.predict(features, batch_size=self._batch_rows(), outputs=[name], iterate_batches=True)
        return np.concatenate([batch[name] for batch in batches], dtype=np.float64)


def _task_of(y: Any) -> str:
    labels = check_array(y, ensure_2d=False, dtype=None, input_name="y")
    return choose_task(labels, "y", None, option='task="{}"')[0]


def _checked_weights(sample_weight: Any, labels: np.ndarray) -> np.ndarray:
    weights = check_array(sample_weight, ensure_2d=False, input_name=_WEIGHTS)
    if weights.shape != (len(labels),):
        raise DataError(f"sample_weight has shape {weights.shape}, but there are {len(labels)} examples.")
    if not weights.any():
        raise DataError("Every sample_weight is zero, so there is nothing to learn from.")
    return weights


def _arguments(model: Estimator) -> dict[str, Any]:
    """Returns what the model's constructor was given, all by name."""
    args, kwargs = vars(model)["constructor_call"]
    inherited = (inspect.signature(vars(cls)["__init__"]) for cls in type(model).__mro__ if "__init__" in vars(cls))
    names: list[str] = []
    while len(names) < len(args):  # What a constructor takes as *args, it passes on to the next.
        names += [name for name, p in next(inherited).parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    return dict(zip(names, args, strict=False)) | kwargs


def _defaults(model_type: type) -> dict[str, Any]:
    """Returns the constructor's optional arguments, with those that it passes on as **kwargs."""
    found: dict[str, Any] = {}
    for cls in model_type.__mro__:
        if "__init__" in vars(cls):
            parameters = inspect.signature(vars(cls)["__init__"]).parameters.values()
            found = {p.name: p.default for p in parameters if p.default is not p.empty} | found
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return found


def _canned_arguments(model: Estimator) -> dict[str, Any]:
    return _defaults(type(model)) if isinstance(model, Classifier | Regressor) else {}


def _clone(model: Estimator, changes: dict[str, Any]) -> Estimator:
    """Returns a new, untrained model. Its folder is the one in `changes["config"]`, if any."""
    arguments = {name: value for name, value in _arguments(model).items() if name != "model_dir"}
    return type(model)(**copy_sharing_modules(arguments, model.graph) | changes)
