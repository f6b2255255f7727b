"""What a canned model adds to a warm start, because it knows what its weights stand for."""

from typing import TYPE_CHECKING

from estimator.canned.layers.network import Network
from estimator.canned.preprocessing import Preprocessor
from estimator.canned.warm_start import inheritance
from estimator.canned.warm_start.from_canned import FromCanned
from estimator.canned.warm_start.tensorflow import FromTensorFlow
from estimator.checkpoints.readers.base import CheckpointReader
from estimator.checkpoints.readers.tensorflow import TensorFlowCheckpoint
from estimator.checkpoints.warm_start import Translation
from estimator.core.model import Model


def inherit(
    model: Model, preprocessor: Preprocessor, network: Network | None, source: CheckpointReader, *, has_surveyed: bool
) -> Translation:
    """Gives the model the source's scaling and columns, and returns how to carry the weights over."""
    state_for = inheritance.after_survey if has_surveyed else inheritance.without_data
    model.load_state_dict(state_for(model, preprocessor, source))
    new = inheritance.Layout.of(preprocessor.state_dict())
    if old := inheritance.layout_of(source):
        return FromCanned(new, network, source, old)
    if isinstance(source, TensorFlowCheckpoint):
        return FromTensorFlow(new, network, source, preprocessor.features.declared("dnn"))
    return Translation(source)
