"""`run.json`: the little that a run must remember outside its checkpoints."""

import json
from typing import Any

from estimator import storage
from estimator.errors import CheckpointError
from estimator.run.checkpoints.format import FORMAT, too_new
from estimator.storage import PathArg

CONFIG_FILE = "resolved.yaml"  # Beside it, if the run came from a config.


class RunRecord:
    """The seed, why the run ended, and which closing actions are done. Writing what is there changes no file."""

    def __init__(self, model_dir: PathArg) -> None:
        self._path = storage.resolve(model_dir) / "run.json"

    def read(self) -> dict[str, Any]:
        try:
            fields = json.loads(self._path.read_bytes())
            version = fields["estimator_format"]
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError):
            raise CheckpointError(
                f"{self._path} is damaged, or belongs to another program. "
                "Move it away: checkpoints hold all that a rerun needs."
            ) from None
        if version > FORMAT:
            raise too_new(self._path, f"format {version}", FORMAT)
        return fields

    def update(self, **changes: Any) -> None:
        fields = self.read()
        if any(fields.get(key) != value for key, value in changes.items()):
            fields = {"estimator_format": FORMAT} | fields | changes
            storage.write_atomically(self._path, json.dumps(fields, indent=1).encode())

    def discard_draft(self) -> None:
        """Removes what a kill left of an `update`."""
        storage.discard_draft(self._path)

    def done(self, action: str, key: Any) -> Any:
        """Returns the result that `mark_done` noted for this action and key, or None."""
        entry = self.read().get("closing", {}).get(action)
        return entry["result"] if entry and entry["key"] == json.loads(json.dumps(key)) else None

    def key_of(self, action: str) -> dict[str, Any]:
        """Returns the key with which this action was last done, or an empty one."""
        return self.read().get("closing", {}).get(action, {}).get("key", {})

    def mark_done(self, action: str, key: Any, result: Any) -> None:
        self.update(closing=self.read().get("closing", {}) | {action: {"key": key, "result": result}})
