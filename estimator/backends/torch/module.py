"""`get_module`: loads weights into a module that the caller can keep."""

from typing import Any, cast

from torch import nn

from estimator.backends.torch import frozen, modes, sharing
from estimator.errors import ConfigError, NotFittedError
from estimator.estimator import Estimator
from estimator.inference.weights import PARTS
from estimator.model import loading
from estimator.model.model_graph import ModelGraph
from estimator.model.protocol import Model
from estimator.run import Progress, Setup
from estimator.run.checkpoints.format import Checkpoint
from estimator.storage import PathArg


def load_module(model: Estimator, which: PathArg | None) -> nn.Module:
    """Returns a module from `build`, in eval mode, with the weights that `evaluate` would use."""
    checkpoint = model.load_predictor(which).weights.checkpoint
    graph = _built(model, checkpoint)
    if not checkpoint:
        with model.load_predictor(which).weights.running(model.graph):
            graph.assign(model.graph.arrays())
    return modes.hand_out(graph.variables)


def load_trained_module(model: Estimator) -> nn.Module:
    """Returns a module with the latest weights, and not their average."""
    if (checkpoint := model.stored_run.read("latest", PARTS)) is None:
        raise NotFittedError(f"There is no checkpoint in {model.model_dir} to load the trained module from.")
    loading.restore_state(model, checkpoint)
    return _built(model, checkpoint).variables


def _built(model: Estimator, checkpoint: Checkpoint | None) -> ModelGraph:
    session = model.fit_session
    model.unload_predictor()  # It may have a module on the device.
    # Not torch's kind of view, which may only borrow its module. Outside `fit`, later views see that `build` has run.
    graph = ModelGraph.view(model.graph.blank() if session else model.graph)
    graph.seed = Setup.of(checkpoint).seed if checkpoint else model.graph.seed
    graph.defaults = Setup.of(checkpoint).defaults if checkpoint else model.graph.defaults
    progress = session.progress if session and not checkpoint else Progress.of(cast(Any, checkpoint))
    with loading.dummy_features(progress) as features, loading.keeping_attributes(model):
        if session:
            model.graph.locked(_refuse_shared)(model, graph, features)
        if checkpoint:
            loading.build_for_inference(model, graph, features, checkpoint)
        else:
            loading.build(model, graph, features, None)
    frozen.note_use(graph.variables)
    return graph


def _refuse_shared(model: Model, graph: ModelGraph, features: Any) -> None:
    """Other weights must never reach the module in training."""

    def build() -> nn.Module:
        trial = graph.blank()
        trial.build(model.build, features)
        return trial.variables

    attributes = dict(vars(model))
    training = set(model.graph.variables.parameters())
    modules = [each for each in attributes.values() if isinstance(each, nn.Module)]
    if any(training.intersection(each.parameters()) for each in modules) or sharing.is_kept(build):
        vars(model).update(attributes)
        raise ConfigError(
            f"{type(model).__name__}.build keeps or reuses its module, so while fit is training it there is no other "
            "for get_module to fill. Call get_module after fit, or have build return a new module and keep none."
        )
