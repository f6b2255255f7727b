"""What goes into an export, and how it comes out again. `checkpoints.exports` has the folders."""

import logging
from collections.abc import Mapping

from estimator.model.protocol import Model, Schema, is_overridden
from estimator.run.checkpoints import exports, tree
from estimator.run.checkpoints.format import MODEL, VARIABLES, Checkpoint, CheckpointFile, Manifest
from estimator.training import old_settings
from estimator.training.run_info import RunInfo

_TRAINING_ONLY = (
    *("optimizer", "scheduler_interval", "gradient_clip_norm", "accumulate_steps", "ema_decay"),
    *("weight_column_name", "fsdp", "dropout"),
)

_log = logging.getLogger(__name__)


def from_checkpoint(model: Model, schema: Schema, checkpoint: Checkpoint) -> Checkpoint:
    """Returns the content of an export."""
    info = RunInfo.of(checkpoint)
    name = type(model).__name__
    if checkpoint.path and checkpoint.path.parent != model.model_dir:  # Loading has checked the model's own.
        warn_of_changes(info.settings.get(name, {}), model)
    section = {
        "format": exports.FORMAT,
        "model": name,
        "seed": info.seed,
        "settings": _prediction_settings(model),
        "reading": dict(schema.read_options),
    }
    if info.setup and not is_overridden(model, "transform"):  # For a server. The first release recorded no types.
        inputs = {key: shape for key, shape in info.features.items() if key not in ("labels", model.weight_column_name)}
        section["features"] = {key: [info.feature_types.get(key, "float64"), list(inputs[key])] for key in inputs}
    state = schema.export_state(checkpoint)
    described = tree.copy({"spec": schema.constructor_arguments(model), "state": state}, f"description of {name}")
    parts = {VARIABLES: checkpoint.parts[VARIABLES], MODEL: CheckpointFile.of(described, "model")}
    manifest = Manifest(checkpoint.manifest.step, sections={exports.SECTION: section}, requires=schema.requires())
    return Checkpoint(manifest, parts)


def to_checkpoint(content: Checkpoint) -> Checkpoint:
    """Returns an export's weights and state in the form that a model loads."""
    state = content.parts[MODEL].state()["state"]
    info = RunInfo(content.manifest.sections[exports.SECTION]["seed"])
    parts = {VARIABLES: content.parts[VARIABLES]} | ({MODEL: CheckpointFile.of(state, "model")} if state else {})
    return Checkpoint(Manifest(content.manifest.step, sections=info.sections()), parts, content.path)


def warn_of_changes(trained_with: Mapping[str, str], model: Model) -> None:
    if changed := old_settings.changes(trained_with, _prediction_settings(model)):
        _log.warning("%s is not set up as it was in training: %s.", type(model).__name__, ", ".join(changed))


def _prediction_settings(model: Model) -> dict[str, str]:
    found = old_settings.settings_of(model)
    return {key: value for key, value in found.items() if not key.partition(".")[0].endswith(_TRAINING_ONLY)}
