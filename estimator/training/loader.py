"""Puts a checkpoint, or a warm start, into a model: first its `state_dict`, and once it is built, its variables."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from estimator.data import InputFn
from estimator.errors import ConfigError, NotFittedError
from estimator.model import warm_start
from estimator.model.batch_errors import FeatureShapes
from estimator.model.model_graph import ModelGraph
from estimator.model.protocol import Model, Schema
from estimator.run.checkpoints import format, frozen, tree
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile, Manifest
from estimator.run.readers import open_reader, tensorflow
from estimator.run.record import RunRecord
from estimator.training.run_info import RunInfo
from monitors.announcing import announce

_log = logging.getLogger(__name__)


class Loader:
    """Call `restore_state` or `start_afresh`, and then `build`.

    Attributes:
        version: Counts the changes of the model's state. A graph that was built before the last one is out of date.
        first_step: The global step of a run that has no checkpoint yet. It is above 0 to go on from TensorFlow's.
        trained_shapes: The shapes of the features with which the restored run began.
        untrained: What `build_untrained` returned, until the next fresh start.
    """

    def __init__(self, model: Model, schema: Schema) -> None:
        self._model = model
        self._schema = schema
        self.version = self.first_step = 0
        self.trained_shapes: FeatureShapes = frozenset()
        self.untrained: Checkpoint | None = None
        self._warm_start: warm_start.Translation | None = None  # Waits for its graph to be built.

    def requires(self) -> tuple[str, ...]:
        """Returns the features of the stored format that the model's present state needs."""
        return self._schema.requires()

    def restore_state(self, checkpoint: Checkpoint) -> None:
        self._reset(RunInfo.of(checkpoint).features)
        if format.MODEL in checkpoint.parts:
            self._model.load_state_dict(tree.copy(checkpoint.parts[format.MODEL].state()))

    def start_afresh(self, input_fn: InputFn, *, training: bool) -> None:
        """Has a model with no checkpoint study its training data, if `training`, and opens its warm start."""
        model = self._model
        self.untrained = None
        self._reset({})
        self.refuse_tensorflow_model_dir()
        # Opened first, so that a wrong path costs no pass over the data.
        settings = model.warm_start_from
        source = open_reader(settings.ckpt_to_initialize_from, averaged=True) if settings else None
        if training:
            model.prepare(input_fn)
        if source:
            self._warm_start = self._schema.warm_start(model, source, None if training else input_fn)

    def build(self, graph: ModelGraph, features: Any, checkpoint: Checkpoint | None) -> None:
        graph.build(self._model.build, features)
        graph.trained_shapes = self.trained_shapes or graph.trained_shapes
        is_training = graph is self._model.graph
        # The other workers copy what the chief finds, unless each needs slices of its own.
        is_copied = is_training and not (self._model.config.is_chief or graph.is_sharded)
        if checkpoint and (omitted := frozen.omitted(checkpoint.manifest)):
            values = graph.arrays() if is_copied else self._frozen_values(graph, checkpoint)
            _restore_variables(graph, frozen.completed(checkpoint, values))
            if is_training:
                graph.frozen.resume(graph.variables, omitted)
        elif checkpoint:
            if is_training:
                graph.frozen.start(graph.variables, resuming=True)
            _restore_variables(graph, checkpoint)
        elif self._warm_start and (settings := self._model.warm_start_from):
            translation = self._warm_start
            self._warm_start = None
            if not is_copied:
                built = graph.arrays()
                any_shape = graph.takes_any_shape
                graph.assign(warm_start.initial_values(settings, translation, built, any_shape, step=self.first_step))
        if is_training and not checkpoint:
            graph.frozen.start(graph.variables, resuming=False)
        if graph.settings.log_device_placement:
            for name, array in graph.arrays().items():
                announce(_log, f"{name}: {array.dtype} {array.shape} on {graph.device_of(name)}")

    def build_untrained(self, features: Any) -> Checkpoint:
        """Returns a warm start's weights as a checkpoint. It is not saved, so a later `fit` starts afresh."""
        if self.untrained is None:
            model = self._model
            graph = self._model.graph.view()
            if self._warm_start is None:  # An earlier try failed.
                self.start_afresh(list, training=False)
            seed = model.config.tf_random_seed
            graph.seed = RunRecord(model.model_dir).read().get("seed", 0) if seed is None else seed
            self.build(graph, features, None)
            parts = {format.VARIABLES: CheckpointFile(graph.arrays())} | model_part(model)
            info = RunInfo(graph.seed, features=dict(graph.trained_shapes))
            self.untrained = Checkpoint(Manifest(self.first_step, sections=info.sections()), parts)
        return self.untrained

    def refuse_tensorflow_model_dir(self) -> None:
        """A ported script that keeps its model_dir expects to go on from there, and must not silently start afresh."""
        model_dir = self._model.model_dir
        if not self._model.warm_start_from and tensorflow.latest_in(model_dir):
            raise ConfigError(
                f"{model_dir} holds TensorFlow's checkpoints, which cannot be resumed. "
                "To go on from their weights, give that folder as warm_start_from, with a new model_dir."
            )

    def _frozen_values(self, graph: ModelGraph, checkpoint: Checkpoint) -> dict[str, np.ndarray]:
        """Returns what a checkpoint leaves out. The warm start is opened only if `build` does not give it all."""

        def sources() -> Iterator[dict[str, np.ndarray]]:
            yield (built := graph.arrays())
            yield graph.frozen.originals(graph.variables)
            if settings := self._model.warm_start_from:
                try:
                    source = open_reader(settings.ckpt_to_initialize_from, averaged=True)
                except NotFittedError as error:
                    raise ConfigError(
                        f"{checkpoint.path} was saved with save_frozen=False, and needs its warm start for the frozen "
                        f"weights. {error} Put it back, or point warm_start_from at where it is now."
                    ) from None
                yield warm_start.initial_values(
                    settings, warm_start.Translation(source), built, graph.takes_any_shape, quiet=True
                )

        values = frozen.recover(checkpoint, sources())
        return {name: array.copy() for name, array in values.items()} if graph.borrows_variables() else values

    def _reset(self, features: dict[str, Any]) -> None:
        self.version = self.version + 1
        self._warm_start = None
        self.trained_shapes = frozenset((name, tuple(shape)) for name, shape in features.items())


def model_part(model: Model) -> dict[str, CheckpointFile]:
    """Returns the part of a checkpoint that holds the model's `state_dict`, if it has one."""
    state = model.state_dict()
    return {format.MODEL: CheckpointFile.of(state, f"state of {type(model).__name__}")} if state else {}


def _restore_variables(graph: ModelGraph, checkpoint: Checkpoint) -> None:
    """Loads a checkpoint into a built graph, unless the model no longer fits it."""
    saved = checkpoint.parts[format.VARIABLES].arrays
    built = graph.arrays()
    misfits = [name for name in saved if name not in built or saved[name].shape != np.shape(built[name])]
    misfits = [name for name in misfits if not graph.takes_any_shape(name, saved[name])]
    problems = [f"{name!r} is no longer built" for name in misfits if name not in built]
    for name, array in built.items():
        if name not in saved:
            problems.append(f"{name!r} is not in the checkpoint")
        elif name in misfits:
            problems.append(f"{name!r} was saved with shape {saved[name].shape}, but is built as {np.shape(array)}")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ConfigError(
            f"The model, as built for this input, does not fit {checkpoint.path or 'its last weights'}: "
            f"{'; '.join(problems[:3])}{more}. If the input is right, train the changed model in a new model_dir."
        )
    graph.assign(saved)
    assert graph.global_step is not None
    graph.global_step[()] = checkpoint.manifest.step
