"""The weights that a Predictor has: those of a checkpoint, of a warm start, or of the `fit` that the caller is in."""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from estimator.data import InputFn
from estimator.errors import DataError, NotFittedError, SetupChanged, listed
from estimator.model import loading, restoring
from estimator.model.checks import describe_shape_changes, explaining_batch_errors
from estimator.model.model_graph import ModelGraph
from estimator.model.protocol import FitSession, Model
from estimator.model.warm_start import Translation
from estimator.run import Change, Progress, Setup
from estimator.run.checkpoints import format, frozen
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile, Manifest
from estimator.run.setup.changes import MODEL, MODEL_CODE, TYPE, Effect
from estimator.storage import PathArg

PARTS = (format.VARIABLES, format.AVERAGE, format.MODEL, format.ATTRIBUTES)  # All that inference reads of a checkpoint.

LOADING = threading.RLock()  # Held while a model is given a state, so that no `fit` begins meanwhile.

_log = logging.getLogger(__name__)


class Weights(Protocol):
    @property
    def checkpoint(self) -> Checkpoint | None:
        """None for the weights in training."""

    @property
    def setup(self) -> Setup:
        """That of the run which has trained them."""

    def graph_for(self, features: Any) -> ModelGraph:
        """Returns the graph that holds them. The first call may build it, for which it takes a batch's features."""

    def running(self, graph: ModelGraph) -> contextlib.AbstractContextManager[None]:
        """Holds the graph ready to compute, for the length of a block."""


class LiveWeights:
    """Those of the `fit` that the caller is inside."""

    checkpoint = None

    def __init__(self, graph: ModelGraph, session: FitSession) -> None:
        self._graph = graph
        self._session = session
        self.setup = session.setup

    def graph_for(self, features: Any) -> ModelGraph:
        return self._graph

    def running(self, graph: ModelGraph) -> contextlib.AbstractContextManager[None]:
        return self._session.running_for_inference()


class StoredWeights:
    """Those of a checkpoint, with any moving averages in their place, or else those that a warm start gives."""

    def __init__(self, model: Model, source: Checkpoint | Translation) -> None:
        self._model = model
        self._source = source
        self._graph: ModelGraph | None = None
        self._loan = restoring.Loan(())

    @property
    def checkpoint(self) -> Checkpoint:
        if isinstance(self._source, Translation) and self._model.builds_from_batch:
            raise NotFittedError(
                f"There is no checkpoint in {self._model.model_dir}, and a warm start needs a batch to build the model "
                "from. Call fit, evaluate or predict first."
            )
        return self._checkpoint_for({})

    @property
    def setup(self) -> Setup:
        return Setup.of(self._source) if isinstance(self._source, Checkpoint) else Setup(0)

    def whole(self) -> Checkpoint:
        """Returns the checkpoint with the frozen weights that it leaves out. If there are any, that takes a `build`."""
        checkpoint = self.checkpoint
        if not frozen.omitted(checkpoint.manifest):
            return checkpoint
        with loading.dummy_features(Progress.of(checkpoint)) as features:
            return frozen.completed(checkpoint, self.graph_for(features).arrays())

    def graph_for(self, features: Any) -> ModelGraph:
        with explaining_batch_errors(features, self._trained_shapes):
            if self._graph is None:
                self._graph = self._build(features)
            elif not self._graph.fits(self._model.build, features):
                misfit = describe_shape_changes(features, self._graph.trained_shapes) or f"it has {listed(features)}"
                raise DataError(f"The input does not fit the model's trained variables: {misfit}.")
        return self._graph

    @contextlib.contextmanager
    def running(self, graph: ModelGraph) -> Iterator[None]:
        with graph.running(), graph.evaluating(), self._loan.given_to(graph):
            yield

    @functools.cached_property
    def _trained_shapes(self) -> Any:
        return Progress.of(self._source).trained_shapes() if isinstance(self._source, Checkpoint) else None

    def _build(self, features: Any) -> ModelGraph:
        checkpoint = self._checkpoint_for(features)
        graph = self._model.graph.view(during_fit=self._model.fit_session is not None)
        setup = Setup.of(checkpoint)
        graph.seed = setup.seed
        graph.defaults = setup.defaults
        graph.epoch = Progress.of(checkpoint).epoch
        loading.build_for_inference(self._model, graph, features, checkpoint)
        self._loan = restoring.Loan(restoring.entries_in(checkpoint) if graph.borrows_variables() else ())
        return graph

    def _checkpoint_for(self, features: Any) -> Checkpoint:
        """A warm start's weights become a checkpoint that is not saved, so a later `fit` starts afresh."""
        if isinstance(self._source, Translation):
            model = self._model
            graph = model.graph.view()
            seed = model.config.tf_random_seed
            graph.seed = (model.stored_run.record().seed or 0) if seed is None else seed
            loading.build(model, graph, features, self._source)
            progress = Progress(feature_shapes=dict(graph.trained_shapes))
            sections = {"setup": Setup(graph.seed).to_json(), "progress": progress.to_json()}
            arrays = {name: np.array(array) for name, array in graph.arrays().items()}
            parts = {format.VARIABLES: CheckpointFile(arrays)} | loading.state_part(model)
            self._source = Checkpoint(Manifest(model.step_of_new_run, sections=sections), parts)
        return self._source


def load(model: Model, which: PathArg, input_fn: InputFn) -> StoredWeights:
    """Reads a checkpoint, and gives the model the state in it unless it is training.

    Before the first checkpoint, a warm start serves. If that brings no state, the model studies `input_fn`.
    """
    checkpoint = model.stored_run.read(which, PARTS)
    with LOADING:
        return _take(model, checkpoint, input_fn)


def _take(model: Model, checkpoint: Checkpoint | None, input_fn: InputFn) -> StoredWeights:
    is_training = loading.is_training(model)
    if checkpoint and not (model.stored_run.owns(checkpoint) and model.stored_run.unfinished_move()):
        if not is_training:
            if model.stored_run.owns(checkpoint):  # Another run's weights are expected to have other settings.
                check_setup(model, checkpoint)
            with loading.noting_own_changes(model):
                loading.restore_for_inference(model, checkpoint)
            model.graph.seed = Setup.of(checkpoint).seed  # The input's randomness is then as in validation.
        return StoredWeights(model, format.averaged(checkpoint))
    if not is_training and (warm_start := loading.start_afresh(model, input_fn, training=False)):
        return StoredWeights(model, warm_start)
    raise NotFittedError(f"There is no checkpoint in {model.model_dir}. Train the model first, or check model_dir.")


def of_export(model: Model, checkpoint: Checkpoint) -> StoredWeights:
    loading.restore_for_inference(model, checkpoint)
    return StoredWeights(model, checkpoint)


def changes_since(model: Model, saved: Setup) -> list[Change]:
    """Returns how the model's code, and those of its settings that bear on predictions, differ from `saved`."""
    return [change for change in saved.diff(loading.setup_of(model, saved.seed)) if _alters_model(model, change)]


def changes_scores(model: Model, change: Change) -> bool:
    """Tells whether the same weights may score otherwise after this change."""
    return change.effect is Effect.WEIGHTS and _alters_model(model, change)


def _alters_model(model: Model, change: Change) -> bool:
    return change.owner == MODEL_CODE or (change.owner == MODEL and bears_on_predictions(model, change.key))


def bears_on_predictions(model: Model, key: str) -> bool:
    """`key` is a setting's dotted path. A name counts with any prefix, so `dnn_optimizer` is an optimizer."""
    endings = tuple(f"_{name}" for name in model.training_only_settings)
    return not any(f"_{name}".endswith(endings) for name in key.split("."))


def check_setup(model: Model, checkpoint: Checkpoint) -> None:
    """Refuses a changed setting that bears on predictions, and warns of edited code."""
    saved = Setup.of(checkpoint)
    edits = [change for change in changes_since(model, saved) if change.effect is Effect.WEIGHTS]
    in_code = [change for change in edits if _is_in_code(model, change)]
    refused = [change for change in edits if change not in in_code]
    if refused and model.config.on_change == "continue":  # Each phase's model may use the weights of any other.
        history = (model.stored_run.setup() or saved).history
        used = {(change.key, value) for _, change in history for value in (change.old, change.new)}
        refused = [change for change in refused if (change.key, change.new) not in used]
    if refused:
        raise SetupChanged.listing(
            f"The weights in {checkpoint.path or model.model_dir} were trained for another model:",
            refused,
            [
                "Set the model up as it was. Or train this one, with "
                'RunConfig(on_change="restart") or --on-change restart.',
                "To try these weights in it all the same, give them as warm_start_from, with a new model_dir.",
            ],
        )
    for change in in_code if model.config.is_chief or model.config.task_type == "evaluator" else ():
        _log.warning("%s. The weights were trained before that.", change)


def _is_in_code(model: Model, change: Change) -> bool:
    """A subclass of the trained model is edited code too, and so is a lambda, which has no name to be known by."""
    is_subclass = change.key == TYPE and change.old in (cls.__name__ for cls in type(model).__mro__)
    return change.owner == MODEL_CODE or is_subclass or "<lambda>" in (change.old, change.new)
