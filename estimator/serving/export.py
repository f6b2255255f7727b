"""Predicting from an export. A folder can name one of the canned models, but never code to import."""

from collections.abc import Iterator, Sequence
from typing import Any

from estimator.canned.rebuilding import rebuild
from estimator.checkpoints import exports, tree
from estimator.checkpoints.format import MODEL, Checkpoint
from estimator.data import InputFn
from estimator.errors import ConfigError
from estimator.estimator import Estimator, runner_of, untrained_copy
from estimator.storage import PathArg
from estimator.training import export


class Export:
    """A trained model that can only predict. Its weights are in memory, so its folder may go.

    Attributes:
        path: The folder that it was loaded from.
        global_step: The step at which its weights were saved.
    """

    def __init__(self, content: Checkpoint, model: Estimator) -> None:
        """Loads `content` into `model`, which the caller must not use afterwards."""
        self.path, self.global_step = content.path, content.manifest.step
        self._model, self._section = model, content.manifest.sections[exports.SECTION]
        runner_of(model).load_export(content)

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
        return self._model.predict(x, input_fn, batch_size=batch_size, outputs=outputs, iterate_batches=iterate_batches)


def load_export(path: PathArg, *, model: Estimator | None = None) -> Export:
    """Loads one export, or the newest in an `export_dir`, after checking every byte.

    An export holds no code. For a class of your own, pass an object of it as `model`; that object is left as it is.
    """
    content = exports.read(path)
    section, spec = content.manifest.sections[exports.SECTION], content.parts[MODEL].state()["spec"]
    name = section["model"]
    if model is None:
        if spec is None:
            raise ConfigError(
                f"{content.path} holds the weights of {name}, whose code is not part of an export. Pass the model as "
                f"it was set up in training: load_export(path, model={name}(...)), or --model CONFIG to the command."
            )
        return Export(content, rebuild(name, tree.copy(spec), model_dir=content.path))
    if not isinstance(model, Estimator):
        raise ConfigError(f"model must be an Estimator object, such as {name}(...), not {model!r}.")
    if name not in (cls.__name__ for cls in type(model).__mro__):
        raise ConfigError(f"{content.path} holds the weights of {name}, but the model is a {type(model).__name__}.")
    export.warn_of_changes(section["settings"], model)
    return Export(content, untrained_copy(model))


def model_of(loaded: Export) -> Estimator:
    return loaded._model  # noqa: SLF001


def section_of(loaded: Export) -> dict[str, Any]:
    return loaded._section  # noqa: SLF001
