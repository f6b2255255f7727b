"""Checkpoints: their format, the background writer, rotation, and ways to look inside."""

from estimator.checkpoints.directory import list_checkpoints, pinned_checkpoints
from estimator.checkpoints.inspection import describe, latest_checkpoint, list_variables, load_variable
from estimator.checkpoints.run_record import RunRecord
from estimator.checkpoints.warm_start.remapping import generate_vocab_remapping, load_and_remap_matrix
from estimator.checkpoints.warm_start.settings import VocabInfo, WarmStartSettings
