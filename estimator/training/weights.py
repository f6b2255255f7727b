"""Where a model's weights come from: the run in progress, a checkpoint, memory when saving is off, or a warm start."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from estimator import storage
from estimator.checkpoints import RunRecord, directory, format, tree, warm_start
from estimator.checkpoints.format import Checkpoint, Manifest, Part
from estimator.checkpoints.readers import open_source, tensorflow, variables_of
from estimator.core import batch_errors
from estimator.core.model_graph import ModelGraph
from estimator.errors import ConfigError, DataError, NotFittedError
from estimator.storage import PathArg
from estimator.training import resume
from estimator.training.session import RunSession
from monitors.announcing import announce

if TYPE_CHECKING:
    from estimator.estimator import Estimator

_FOR_INFERENCE = (format.VARIABLES, format.MODEL)

_log = logging.getLogger(__name__)


class Weights:
    """Builds and fills graphs for one Estimator, and keeps the last one that served inference."""

    def __init__(self, model: "Estimator") -> None:
        self.session: RunSession | None = None
        self.unsaved: Checkpoint | None = None
        self._saved_layout: batch_errors.Layout | None = None
        self._model = model
        self._cached: tuple[Any, ModelGraph] | None = None
        self._pending: warm_start.Translation | None = None  # A warm start that waits for its graph to be built.
        self._untrained: Checkpoint | None = None  # A warm start's weights, which serve until there is a checkpoint.

    @property
    def live(self) -> RunSession | None:
        """The run that the caller is inside. Other threads get none, as they would see half-made updates."""
        return self.session if self.session and self.session.thread is threading.current_thread() else None

    @property
    def trained_on(self) -> batch_errors.Layout | None:
        """The layout of the features with which the run began."""
        return self._saved_layout or self._model.graph.layout

    def prepare(self, input_fn: Callable[[], Any]) -> None:
        """Has the model study its data, for a run that has no checkpoint."""
        self._cached = self._pending = self._saved_layout = None
        self._start_afresh(input_fn, training=True)

    def recall(self, which: PathArg | None = None) -> None:
        """Gives the model what it had learned from its data by the latest checkpoint, or by that one."""
        self.restore_state(self.checkpoint(which))

    def restore_state(self, checkpoint: Checkpoint) -> None:
        self._cached = self._pending = self._saved_layout = None
        if "run" in checkpoint.manifest.sections and (features := resume.History.of(checkpoint).features):
            self._saved_layout = frozenset((name, tuple(shape)) for name, shape in features.items())
        if format.MODEL in checkpoint.parts:
            self._model.load_state_dict(tree.copy(checkpoint.parts[format.MODEL].state()))

    def build(self, graph: ModelGraph, features: Any, checkpoint: Checkpoint | None) -> None:
        graph.build(self._model.build, features)
        if checkpoint:
            resume.restore_variables(graph, checkpoint)
        elif self._pending and (settings := self._model.warm_start_from):
            translation, self._pending = self._pending, None
            if graph is not self._model.graph or self._model.config.is_chief:  # The other workers follow the chief.
                graph.assign(warm_start.initial_values(settings, translation, graph.arrays()))
        if graph.settings.log_device_placement:
            for name, array in graph.arrays().items():
                announce(_log, f"{name}: {array.dtype} {array.shape} on {graph.device_of(name)}")

    def for_inference(self, which: PathArg | None, input_fn: Callable[[], Any]) -> Callable[[Any], ModelGraph]:
        """Finds the weights now. Returns a function that gives their graph, from the first batch's features."""
        which = None if which == "latest" else which
        if which is None and self.live:
            return lambda features: self._model.graph
        key = (which, id(self.unsaved), self._newest_manifest(which))
        if self._cached and self._cached[0] == key:
            cached = self._cached[1]
            return lambda features: cached
        found = self._find(which)
        if found is None:
            self._start_afresh(input_fn, training=False)
        elif not self.session:  # The run in progress needs the state it has.
            self.restore_state(found)

        def load(features: Any) -> ModelGraph:
            checkpoint = found or self._warm_start_alone(features)
            graph = self._model.graph.view()
            graph.seed = resume.History.of(checkpoint).seed
            self.build(graph, features, checkpoint)
            self._cached = key, graph
            return graph

        return load

    def fitted(
        self, graph_for: Callable[[Any], ModelGraph], features: Any
    ) -> tuple[ModelGraph, batch_errors.Layout | None]:
        """Returns the graph for these features, and the layout that it was trained on as far as that is known."""
        with batch_errors.explained(features, self._saved_layout):
            graph = graph_for(features)
            if graph is self._model.graph:  # The live one. Building beside it might disturb the run.
                return graph, graph.layout
            trained_on = self._saved_layout or graph.layout
            if not graph.fits(self._model.build, features):  # It was kept from an earlier call, with other features.
                changes = batch_errors.reshaped(features, trained_on) or f"it has {', '.join(map(str, features))}"
                raise DataError(f"The input does not fit the model's trained variables: {changes}.")
        return graph, trained_on

    def checkpoint(self, which: PathArg | None = None) -> Checkpoint:
        """Reads the latest checkpoint, a pinned one or the one at a path. Before the first, a warm start serves."""
        if checkpoint := self._find(None if which == "latest" else which):
            return checkpoint
        if self._model._builds_from_batch:
            raise NotFittedError(
                f"There is no checkpoint in {self._model.model_dir}, and a warm start needs a batch to build the model "
                "from. Call fit, evaluate or predict first."
            )
        self._start_afresh(list, training=False)
        return self._warm_start_alone({})

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the latest variables by name, with no need for a batch to build from."""
        if self.live:
            graph = self._model.graph
            return graph.arrays() | {"global_step": graph.read("global_step")}
        return variables_of(self.checkpoint())

    def _find(self, which: PathArg | None) -> Checkpoint | None:
        """Returns None if the weights have yet to come from a warm start."""
        model_dir = self._model.model_dir
        if self.live:
            self.live.wait_for_saves()
        if which is not None:
            return directory.read_named(model_dir, which, _FOR_INFERENCE)
        if checkpoint := resume.newer(directory.read_newest(model_dir, _FOR_INFERENCE)[0], self.unsaved):
            return checkpoint
        if self._model.warm_start_from and not self.session:
            return self._untrained
        self._refuse_tensorflows_folder()
        raise NotFittedError(f"There is no checkpoint in {model_dir}. Train the model first, or check model_dir.")

    def _start_afresh(self, input_fn: Callable[[], Any], *, training: bool) -> None:
        model, self._untrained = self._model, None
        self._refuse_tensorflows_folder()
        # Opened first, so that a wrong path costs no pass over the data.
        source = open_source(model.warm_start_from.ckpt_to_initialize_from) if model.warm_start_from else None
        if training:
            model.prepare(input_fn)
        if source:
            self._pending = model._inherit(source, None if training else input_fn)

    def _refuse_tensorflows_folder(self) -> None:
        """A ported script that keeps its model_dir expects to go on from there, and must not silently start afresh."""
        model_dir = self._model.model_dir
        if not self._model.warm_start_from and tensorflow.latest_in(model_dir):
            raise ConfigError(
                f"{model_dir} holds TensorFlow's checkpoints, which cannot be resumed. "
                "To go on from their weights, give that folder as warm_start_from, with a new model_dir."
            )

    def _warm_start_alone(self, features: Any) -> Checkpoint:
        """Returns the weights of step 0 as a checkpoint. It stays in memory, so a later `fit` is still a first one."""
        if self._untrained is None:
            model, graph = self._model, self._model.graph.view()
            if self._pending is None:  # An earlier try failed.
                self._start_afresh(list, training=False)
            graph.seed = resume.choose_seed(
                model.config.tf_random_seed, RunRecord(model.model_dir).read().get("seed"), 0
            )
            self.build(graph, features, None)
            parts = {format.VARIABLES: Part(graph.arrays())}
            if state := model.state_dict():
                parts[format.MODEL] = Part.of(state, f"state of {type(model).__name__}")
            history = resume.History(graph.seed, features=dict(graph.layout or ()))
            self._untrained = Checkpoint(Manifest(0, sections={"run": dataclasses.asdict(history)}), parts)
        return self._untrained

    def _newest_manifest(self, which: PathArg | None) -> Any:
        """Returns something that changes whenever `which` may mean other weights, without reading any."""
        if self.live:
            self.live.wait_for_saves()
        found = [next(directory.manifests(self._model.model_dir), None)]
        if which is not None:
            folder = storage.resolve(which)
            found.append(next(directory.manifests(folder), None))
            with contextlib.suppress(format.Damaged, OSError):
                found.append((folder, format.read_manifest(folder)))
        return found
