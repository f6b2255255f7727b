"""Checkpoints: their format, the background writer, rotation, and ways to look inside."""

from estimator.checkpoints.contents import describe, list_variables, load_variable
from estimator.checkpoints.directory import latest_checkpoint, list_checkpoints, pinned_checkpoints
from estimator.checkpoints.record import RunRecord

__all__ = [
    "RunRecord",
    "describe",
    "latest_checkpoint",
    "list_checkpoints",
    "list_variables",
    "load_variable",
    "pinned_checkpoints",
]
