"""What goes into an export, and how it comes out again. `run.checkpoints.exports` has the folders."""

from typing import Any

from estimator.inference.predictor import Predictor
from estimator.inference.weights import StoredWeights, bears_on_predictions
from estimator.model import loading
from estimator.model.protocol import is_overridden
from estimator.run import Progress, Setup
from estimator.run.checkpoints import exports, tree
from estimator.run.checkpoints.format import ATTRIBUTES, MODEL, VARIABLES, Checkpoint, CheckpointFile, Manifest
from estimator.run.setup import changes
from estimator.run.setup.settings import with_defaults


def content_of(predictor: Predictor) -> Checkpoint:
    """Returns all that an export holds. The weights must be stored ones."""
    assert isinstance(predictor.weights, StoredWeights)
    model = predictor.model
    name = type(model).__name__
    checkpoint = predictor.weights.whole()

    section: dict[str, Any] = {"model": name, "reading": dict(model.config_read_options)}
    if not is_overridden(model, "transform") and not Setup.of(checkpoint).is_partial:  # For a server.
        progress = Progress.of(checkpoint)
        section["features"] = {
            key: [progress.feature_types.get(key, "float64"), list(shape)]
            for key, shape in progress.feature_shapes.items()
            if key not in ("labels", model.weight_column_name)
        }

    saved = Setup.of(checkpoint)
    today = loading.setup_of(model, saved.seed)
    settings = {key: text for key, text in today.deciding(changes.MODEL).items() if bears_on_predictions(model, key)}
    setup = Setup(
        today.seed,
        {changes.MODEL: with_defaults(settings, settings, saved.defaults)[1]},
        environment=today.environment,
        defaults=saved.defaults,
        contents={changes.MODEL: saved.contents.get(changes.MODEL, {})},
    )
    described = tree.copy(
        {"spec": model.export_arguments(), "state": predictor.export_state()}, f"description of {name}"
    )
    parts = _trained_parts(checkpoint) | {MODEL: CheckpointFile.of(described, "model")}
    sections = {exports.SECTION: section, "setup": setup.to_json()}
    return Checkpoint(Manifest(checkpoint.manifest.step, sections=sections), parts)


def as_checkpoint(content: Checkpoint) -> Checkpoint:
    """Returns an export's weights and state in the form that a model loads."""
    parts = _trained_parts(content)
    if state := content.parts[MODEL].state()["state"]:
        parts[MODEL] = CheckpointFile.of(state, "model")
    return Checkpoint(content.manifest, parts, content.path)


def _trained_parts(checkpoint: Checkpoint) -> dict[str, CheckpointFile]:
    return {name: part for name, part in checkpoint.parts.items() if name in (VARIABLES, ATTRIBUTES)}


def arguments_in(content: Checkpoint) -> dict[str, Any] | None:
    """Returns the `export_arguments` of the model that an export was made of."""
    return tree.copy(content.parts[MODEL].state()["spec"])
