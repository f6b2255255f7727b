"""`sweep.json`: each trial's values and result. It is all that a sweep remembers, and Optuna has no part in it."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Literal

from estimator import storage
from estimator.errors import CheckpointError, ConfigError
from estimator.run.checkpoints.format import known_fields, too_new
from estimator.run.inspection import latest_checkpoint
from estimator.search.sweep.space import Values, to_text

FORMAT = 1
FILE_NAME = "sweep.json"

State = Literal["completed", "pruned", "diverged", "failed", "unfinished"]


@dataclasses.dataclass
class Trial:
    number: int
    values: Values
    state: State = "unfinished"
    step: int | None = None  # That of the weights which have these metrics.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    curve: list[list[Any]] = dataclasses.field(default_factory=list)  # The step and score of each validation.

    @property
    def name(self) -> str:
        return f"trial-{self.number:03d}"

    @property
    def has_ended(self) -> bool:
        """False for a failed trial, which is retried: the cause, such as a full disk or a bug, may be gone by then."""
        return self.state not in ("unfinished", "failed")


class Record:
    """The trials in `folder`. It raises if they ran with other `constants` (the settings that are not swept)."""

    def __init__(self, folder: Path, constants: dict[str, Any]) -> None:
        self._path = folder / FILE_NAME
        self._constants = constants
        earlier, self.trials = self._read()
        changes = [
            f"{key}: {_describe(earlier, key)} -> {_describe(constants, key)}"
            for key in earlier | constants
            if (key in earlier, earlier.get(key)) != (key in constants, constants.get(key))
        ]
        if changes and any(trial.has_ended or latest_checkpoint(folder / trial.name) for trial in self.trials):
            raise ConfigError(
                f"The config has changed since the trials in {folder} ran ({'; '.join(changes)}), so new trials could "
                "not be ranked with them. Undo the change, or start a new sweep with another model_dir."
            )
        if changes:  # No trial has ended or saved, and the edit probably fixes what made them fail.
            self.trials = []

    def save(self) -> None:
        fields = {"constants": self._constants, "trials": [dataclasses.asdict(trial) for trial in self.trials]}
        storage.write_atomically(self._path, json.dumps({"sweep_format": FORMAT} | fields, indent=1).encode())

    def _read(self) -> tuple[dict[str, Any], list[Trial]]:
        hint = "Restore it, or start a new sweep with another model_dir."
        try:
            fields = json.loads(self._path.read_bytes())
            if (version := fields["sweep_format"]) > FORMAT:
                raise too_new(self._path, f"format {version}", FORMAT)
            return dict(fields["constants"]), [Trial(**known_fields(Trial, entry)) for entry in fields["trials"]]
        except FileNotFoundError:
            if any(name.startswith("trial-") for name in storage.names_in(self._path.parent)):
                raise CheckpointError(f"{self._path} is missing, but there are trials beside it. {hint}") from None
            return {}, []
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CheckpointError(f"{self._path} is damaged, or belongs to another program. {hint}") from None


def _describe(constants: dict[str, Any], key: str) -> str:
    return to_text(constants[key]) if key in constants else "not set"
