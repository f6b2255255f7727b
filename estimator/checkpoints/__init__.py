"""Checkpoints: their format, the background writer, rotation, and ways to look inside."""

from estimator.checkpoints.contents import describe, latest_checkpoint, list_variables, load_variable
from estimator.checkpoints.directory import list_checkpoints, pinned_checkpoints
from estimator.checkpoints.record import RunRecord
from estimator.checkpoints.remapping import generate_vocab_remapping, load_and_remap_matrix
from estimator.checkpoints.warm_settings import VocabInfo, WarmStartSettings
