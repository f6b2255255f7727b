"""`sweep.json`: each trial's values and result. It is all that a sweep remembers, and Optuna has no part in it."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Literal

from estimator import storage
from estimator.errors import CheckpointError
from estimator.redaction import redact_data
from estimator.run import Setup
from estimator.run.checkpoints.format import known_fields, too_new
from estimator.search.sweep.space import Values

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
    """The trials in `folder`.

    Attributes:
        constants: The config's keys that are not swept, with their values.
        setups: That of each trial, by name. Version 0.1 recorded none.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self.constants: dict[str, Any] = {}
        self.clear()
        self._read()

    def clear(self) -> None:
        self.trials: list[Trial] = []
        self.setups: dict[str, Setup] = {}

    def save(self) -> None:
        fields = {
            "sweep_format": FORMAT,
            "constants": self.constants,
            "trials": [dataclasses.asdict(trial) for trial in self.trials],
            "setups": {name: setup.to_json() for name, setup in self.setups.items()},
        }
        storage.write_atomically(self._path, json.dumps(fields, indent=1).encode())

    def _read(self) -> None:
        hint = "Restore it, or start a new sweep with another model_dir."
        try:
            fields = json.loads(self._path.read_bytes())
            if (version := fields["sweep_format"]) > FORMAT:
                raise too_new(self._path, f"format {version}", FORMAT)
            self.constants = dict(redact_data("", fields["constants"]))  # Version 0.1 stored secrets.
            self.trials = [Trial(**known_fields(Trial, entry)) for entry in fields["trials"]]
            for trial in self.trials:
                trial.values = redact_data("", trial.values)
            self.setups = {name: Setup.from_json(each) for name, each in fields.get("setups", {}).items()}
        except FileNotFoundError:
            if any(name.startswith("trial-") for name in storage.names_in(self._path.parent)):
                raise CheckpointError(f"{self._path} is missing, but there are trials beside it. {hint}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CheckpointError(f"{self._path} is damaged, or belongs to another program. {hint}") from None
