"""Predicting from an export. A folder can name one of the canned models, but never code to import."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from estimator import storage
from estimator.data import InputFn
from estimator.errors import ConfigError
from estimator.estimator import Estimator
from estimator.inference import export, weights
from estimator.metrics.charts import class_names
from estimator.run.checkpoints import directory, exports, saved_models
from estimator.run.checkpoints.format import MODEL, Checkpoint
from estimator.storage import PathArg
from estimator.tabular.rebuilding import rebuild

_FOR_DRIFT = ("magnitudes", "hashes", "unseen")


class Export:
    """A trained model that can only predict. Its weights are in memory, so its folder may go.

    Attributes:
        path: The folder that it was loaded from.
        global_step: The step at which its weights were saved.
        columns: The names of the features that it reads, as far as it knows them.
        classes: A classifier's classes, in the order of `probabilities`.
        positive_class: Of two classes, the one that `logistic` and `threshold` are about. Otherwise None.
        threshold: The probability above which it predicts the positive class, or None if it takes the likeliest.
        training_data: The number of training `rows`, and figures for each of the `columns`, by which `predict` notices
            drift: its `type`, its share `missing`, and its range or commonest values, from up to 4,096 rows. It is
            empty for a model of your own, and for a run that began without them.
    """

    def __init__(self, content: Checkpoint, model: Estimator) -> None:
        """Loads `content` into `model`, which the caller must not use afterwards."""
        self.path = content.path
        self.global_step = content.manifest.step
        self.model = model
        self.section = content.manifest.sections[exports.SECTION]
        self.predictor = model.load_exported(content)
        metadata = self.predictor.metadata
        self.columns: list[str] = list(metadata.input_types or self.section.get("features", ()))
        self.classes: list[Any] = list(metadata.classes)
        self.positive_class = _positive(metadata.classes_by_id)
        self.threshold = metadata.threshold
        self.training_data: dict[str, Any] = copy.deepcopy(dict(metadata.training_data))

    def predict(
        self,
        x: Any = None,
        input_fn: InputFn | None = None,
        *,
        batch_size: int | None = None,
        outputs: Sequence[str] | None = None,
        iterate_batches: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """Yields predictions, as `Estimator.predict` does."""
        return self.model.predict(x, input_fn, batch_size=batch_size, outputs=outputs, iterate_batches=iterate_batches)


def load_export(path: PathArg, *, model: Estimator | None = None) -> Export:
    """Loads one export, or the newest in an `export_dir`, after checking every byte.

    An export holds no code. For a class of your own, pass an object of it as `model`; that object is left as it is.
    """
    _refuse_saved_model(storage.resolve(path))
    content = exports.read(path)
    name = content.manifest.sections[exports.SECTION]["model"]
    spec = export.arguments_in(content)
    if model is None:
        if spec is None:
            raise ConfigError(
                f"{content.path} holds the weights of {name}, whose code is not part of an export. Pass the model as "
                f"it was set up in training: load_export(path, model={name}(...)), or --model CONFIG to the command."
            )
        return Export(content, rebuild(name, spec, model_dir=content.path))
    if not isinstance(model, Estimator):
        raise ConfigError(f"model must be an Estimator object, such as {name}(...), not {model!r}.")
    if name not in (cls.__name__ for cls in type(model).__mro__):
        raise ConfigError(f"{content.path} holds the weights of {name}, but the model is a {type(model).__name__}.")
    weights.check_setup(model, content)
    return Export(content, model.untrained_copy())


def describe(path: PathArg) -> dict[str, Any]:
    """Returns JSON data about an export's model, columns and classes. It needs none of the user's code."""
    content = exports.read(path)
    section = content.manifest.sections[exports.SECTION]
    stored = content.parts[MODEL].state()
    found: dict[str, Any] = {"model": section["model"], "threshold": None}
    classes: Sequence[Any] = ()
    by_id = classes
    if (spec := export.arguments_in(content)) is None:  # A subclass of a canned model has the same state as its base.
        state = stored["state"]
        data = state.get("training_data", {}) if isinstance(state.get("training_data"), dict) else {}
        names = list(data.get("columns") or section.get("features", ()))
        if data:
            by_id = state["target"].get("keys", [])
            classes = state["target"].get("order", by_id)
            found["threshold"] = state.get("threshold", {}).get("value")
    else:
        loaded = Export(content, rebuild(section["model"], spec, model_dir=content.path))
        names = loaded.columns
        data = loaded.training_data
        by_id = loaded.predictor.metadata.classes_by_id
        classes = loaded.classes
        found["threshold"] = loaded.threshold
    figures = {name: data.get("columns", {}).get(name, {}) for name in names}
    columns = {name: {k: v for k, v in each.items() if k not in _FOR_DRIFT} for name, each in figures.items()}
    found |= {"classes": class_names(classes), "positive_class": _positive(class_names(by_id))}
    return found | {"rows": data.get("rows"), "columns": columns}


def _refuse_saved_model(path: Path) -> None:
    """One of ours beside it is not the newest, so it is loaded only by its own name."""
    found = [path] if saved_models.is_saved_model(path) else saved_models.folders(path)
    if found:
        ours = "".join(f" To load an export of ours, name it: {each}." for each in directory.exports(path)[-1:])
        raise ConfigError(
            f"{found[-1]} is a SavedModel, which only TensorFlow runs. Load it with "
            f"tf.compat.v2.saved_model.load, or serve it with `estimator serve`.{ours}"
        )


def _positive(classes_by_id: Sequence[Any]) -> Any:
    return classes_by_id[1] if len(classes_by_id) == 2 else None
