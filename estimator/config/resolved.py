"""The resolved config: what was really run, kept beside the checkpoints and shown in TensorBoard."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from estimator import storage
from estimator.config.annotations import NUMBER
from estimator.run.record import CONFIG_FILE
from monitors import BaseMonitor

HEADER = "# Resolved by `estimator train`, which rewrites this file. Paths are relative to this folder.\n"

_log = logging.getLogger(__name__)


class Dumper(yaml.SafeDumper):
    """Also quotes text such as `12e3`, which PyYAML does not take for a number but our reader would."""


Dumper.add_implicit_resolver("tag:yaml.org,2002:float", NUMBER, list("-+.0123456789"))


class KeepConfig(BaseMonitor):
    """Writes resolved.yaml. As a monitor it does so under the model_dir's lock, once a step has been taken."""

    _unlisted = True  # The config is not one of its own settings.

    def __init__(self, text: str, /) -> None:
        super().__init__()
        self._yaml = text
        self._is_written = False

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self.session.write_text("config", self._yaml)
        self._is_written = False

    def step_end(self, step: int, output: Mapping[str, Any]) -> None:
        super().step_end(step, output)
        if not self._is_written:
            self._write(self.session.model_dir)

    def after_training(self, estimator: Any) -> None:
        super().after_training(estimator)
        storage.discard_draft(estimator.model_dir / CONFIG_FILE)
        is_due = estimator.outcome.steps_run or not (estimator.model_dir / CONFIG_FILE).exists()
        if is_due and not self._is_written:  # An Ensemble shows this monitor no step.
            self._write(estimator.model_dir)

    def _write(self, model_dir: Path) -> None:
        path = model_dir / CONFIG_FILE
        content = self._yaml.encode()
        self._is_written = True
        present = path.read_bytes() if path.exists() else HEADER.encode()
        if not present.startswith(HEADER.encode()):
            _log.warning("%s is not ours, so it stays as it is. Move it away to have the config kept there.", path)
        elif present != content:
            storage.write_atomically(path, content)
