"""A model's latest variables, by name. They are read from the checkpoint, so that needs no batch to build from."""

import numpy as np

from estimator.errors import unknown_variable
from estimator.model.protocol import Model, live_session
from estimator.run.checkpoints import format, frozen
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.readers import variables_of


def names(model: Model) -> list[str]:
    if live_session(model):
        return model.graph.names()
    checkpoint = _latest(model)
    return [*variables_of(checkpoint), *frozen.omitted(checkpoint.manifest)]


def value(model: Model, name: str) -> np.ndarray:
    graph = model.graph
    if live_session(model):
        if name == "global_step":
            return graph.read(name)
        arrays = {name: graph.array(name)} if name in graph.saved_names() else graph.arrays()  # Training may add one.
    else:
        checkpoint = _latest(model)
        if name in frozen.omitted(checkpoint.manifest):
            checkpoint = model.load_predictor("latest").weights.whole()
        arrays = variables_of(checkpoint)
    if name not in arrays:
        raise unknown_variable(name, names(model), model.model_dir)
    return graph.readable(arrays[name])


def _latest(model: Model) -> Checkpoint:
    """Returns the trained weights, and not their moving average. Before the first checkpoint, a warm start serves."""
    return model.stored_run.read("latest", (format.VARIABLES,)) or model.load_predictor("latest").weights.checkpoint
