"""Predicting from an export. A folder can name one of the canned models, but never code to import."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from estimator import canned
from estimator.checkpoints import exports, tree
from estimator.checkpoints.format import MODEL, Checkpoint
from estimator.core.model_graph import ModelGraph
from estimator.data import InputFn
from estimator.errors import ConfigError
from estimator.estimator import Estimator
from estimator.storage import PathArg
from estimator.training.weights import Weights


class Export:
    """A trained model that can only predict. Its weights are in memory, so its folder may go.

    Attributes:
        path: The folder that it was loaded from.
        global_step: The step at which its weights were saved.
    """

    def __init__(self, content: Checkpoint, model: Estimator) -> None:
        """Takes `model` over."""
        self.path, self.global_step = content.path, content.manifest.step
        self._model = model
        model._reading = content.manifest.sections[exports.SECTION]["reading"]
        model._weights = _FixedWeights(model, content)
        if state := content.parts[MODEL].state()["state"]:
            model.load_state_dict(tree.copy(state))

    def predict(
        self,
        x: Any = None,
        input_fn: InputFn | None = None,
        *,
        batch_size: int | None = None,
        outputs: Sequence[str] | None = None,
        iterate_batches: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """Yields what the Estimator's `predict` did."""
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
        if name not in canned.MODELS:
            raise ConfigError(f"{content.path} holds a {name}, which this release lacks. Upgrade estimator-kit.")
        assert content.path
        return Export(content, canned.MODELS[name]._from_spec(tree.copy(spec), content.path))
    if not isinstance(model, Estimator):
        raise ConfigError(f"model must be an Estimator object, such as {name}(...), not {model!r}.")
    if name not in (cls.__name__ for cls in type(model).__mro__):
        raise ConfigError(f"{content.path} holds the weights of {name}, but the model is a {type(model).__name__}.")
    exports.warn_of_changes(section["settings"], model)
    # The weights that the object may have are neither needed nor always possible to copy.
    blank: dict[int, Any] = {id(model._weights): None, id(model.graph): model.graph.blank()}
    return Export(content, copy.deepcopy(model, blank))


class _FixedWeights(Weights):
    """Builds one graph, for the first batch that it sees, and never looks at the disk."""

    def __init__(self, model: Estimator, content: Checkpoint) -> None:
        super().__init__(model)
        self._content = content
        self._graph: ModelGraph | None = None

    def for_inference(self, which: PathArg | None, input_fn: Callable[[], Any]) -> Callable[[Any], ModelGraph]:
        return self._graph_for

    def _graph_for(self, features: Any) -> ModelGraph:
        if self._graph is None:
            graph = self._model.graph.view()
            graph.seed = self._content.manifest.sections[exports.SECTION]["seed"]
            self.build(graph, features, self._content)
            self._graph = graph
        return self._graph
