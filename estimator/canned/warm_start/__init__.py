"""What a canned model adds to a warm start, because it knows what its weights stand for."""

from typing import TYPE_CHECKING

from estimator.canned.warm_start import inheritance
from estimator.canned.warm_start.between import Between
from estimator.canned.warm_start.tensorflow import FromTensorFlow
from estimator.checkpoints.readers.base import Source
from estimator.checkpoints.readers.tensorflow import TensorFlowCheckpoint
from estimator.checkpoints.warm_start import Translation

if TYPE_CHECKING:
    from estimator.canned.model import CannedModel


def inherit(model: "CannedModel", source: Source, *, has_surveyed: bool) -> Translation:
    """Gives the model the source's scaling and columns, and returns how to carry the weights over."""
    model.load_state_dict((inheritance.after_survey if has_surveyed else inheritance.without_data)(model, source))
    if old := inheritance.layout_of(source):
        return Between(model, source, old)
    return FromTensorFlow(model, source) if isinstance(source, TensorFlowCheckpoint) else Translation(source)
