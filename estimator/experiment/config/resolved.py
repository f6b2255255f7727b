"""The resolved config: what was really run, kept beside the checkpoints and shown in TensorBoard."""

import logging

import yaml

from estimator import storage
from estimator.experiment.config.annotations import NUMBER
from monitors import BaseMonitor
from monitors.session import Session

FILE_NAME = "resolved.yaml"
HEADER = "# Resolved by `estimator train`, which rewrites this file. Paths are relative to this folder.\n"

_log = logging.getLogger(__name__)


class Dumper(yaml.SafeDumper):
    """Also quotes text such as `12e3`, which PyYAML does not take for a number but our reader would."""


Dumper.add_implicit_resolver("tag:yaml.org,2002:float", NUMBER, list("-+.0123456789"))


class KeepConfig(BaseMonitor):
    """Writes resolved.yaml. As a monitor it does so under the model_dir's lock, once a step has been taken."""

    def __init__(self, text: str, /) -> None:
        super().__init__()
        self._yaml = text
        self._first_step: int | None = None  # None once the file is written.

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self.session.write_text("config", self._yaml)
        self._first_step = self.session.global_step + 1

    def post_step(self, step: int, session: Session) -> None:
        if self._first_step:
            self._write()

    def end(self, session: Session | None = None) -> None:
        super().end(session)
        if self._first_step and self.session.global_step >= self._first_step:  # That step diverged.
            self._write()

    def _write(self) -> None:
        self._first_step = None
        path, content = self.session.model_dir / FILE_NAME, self._yaml.encode()
        present = path.read_bytes() if path.exists() else HEADER.encode()
        if not present.startswith(HEADER.encode()):
            _log.warning("%s is not ours, so it stays as it is. Move it away to have the config kept there.", path)
        elif present != content:
            storage.write_atomically(path, content)
