"""A classifier's `threshold`: a number, or a metric to maximise on held-out rows.

A chosen threshold depends only on the weights and the validator's rows. It is worked out whenever live weights are
evaluated or saved, so each checkpoint has the one that suits it, and a resumed run has nothing to remember.
"""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from estimator.data import as_input_fn
from estimator.errors import ConfigError, failing_to, listed
from estimator.metrics import resolve
from estimator.metrics.thresholds import CRITERIA, BestThreshold
from estimator.model.feed import Rewindable
from estimator.model.protocol import Schema
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.record import RunRecord
from estimator.storage import PathArg
from estimator.training.remote_validation import Arguments, validations
from estimator.training.runner import Runner
from monitors import BaseMonitor

KEY = "threshold"  # In a model's state, and in run.json.

_AT_A_HALF = "_0.500000_"


class Threshold:
    """The setting, and where to find its value for some weights.

    Attributes:
        metric: The setting, if it is a metric's name.
        choose: While `fit` runs, returns the best threshold for the live weights, or None if they are not live yet.
    """

    def __init__(self, setting: Any = None) -> None:
        is_number = isinstance(setting, numbers.Real) and not isinstance(setting, bool) and 0 <= float(setting) <= 1
        if not (setting is None or is_number or (isinstance(setting, str) and setting in CRITERIA)):
            raise ConfigError(
                f"threshold must be a probability from 0 to 1, or one of {', '.join(CRITERIA)}, not {setting!r}."
            )
        self.setting: float | str | None = float(setting) if is_number else setting
        self.metric: str | None = None if is_number else setting
        self.choose: Callable[[], float | None] | None = None

    def check(self, classes: Sequence[Any]) -> None:
        if self.setting is not None and len(classes) != 2:
            raise ConfigError(
                f"threshold decides between two classes, but there are {len(classes)}: {listed(classes)}. "
                "To favour some of them, use class_weight."
            )

    def of(self, checkpoint: Checkpoint | None) -> float | None:
        """Returns the value for a checkpoint's weights, or with None for those in training."""
        if isinstance(self.setting, float):
            return self.setting
        if checkpoint is None:
            return self.choose() if self.choose else None
        saved = _saved(checkpoint)
        if saved.get("is_final") or (self.metric and saved.get("metric") == self.metric):
            return float(saved["value"])
        if self.metric is None:
            return None
        noted = RunRecord(checkpoint.path.parent).done(KEY, self.metric) if checkpoint.path else None
        if (value := (noted or {}).get(_identity(checkpoint))) is None:
            raise ConfigError(
                f"threshold={self.metric!r} has not been chosen for {checkpoint.path or 'these weights'}. Run the "
                "training again, which chooses it even if no step is left, or give a number."
            )
        return float(value)

    def state(self, value: float | None) -> dict[str, Any]:
        return {} if value is None else {KEY: {"value": value, "metric": self.metric}}

    def metrics(self, defaults: Any) -> Any:
        """Adds the metrics that follow the threshold. Those with 0.5 in their names stay true to that."""
        if self.setting is None:
            return defaults
        kept: dict[str, Any] = resolve(defaults)
        kept |= {name: dataclasses.replace(kept[name], key="probabilities") for name in kept if _AT_A_HALF in name}
        return kept | resolve(["precision", "recall", "f1"])


class ThresholdSchema(Schema):
    """The Schema of a model that may have a threshold."""

    decision = Threshold()

    def threshold(self, checkpoint: Checkpoint | None) -> float | None:
        return self.decision.of(checkpoint)

    def requires(self) -> tuple[str, ...]:
        return super().requires() + (() if self.decision.setting is None else (format.THRESHOLD,))

    def export_state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The value in force goes along as final, so a model that loads it needs no setting."""
        state = {name: value for name, value in super().export_state(checkpoint).items() if name != KEY}
        if (value := self.threshold(checkpoint)) is None:
            return state
        return state | {KEY: {"value": value, "metric": self.decision.metric, "is_final": True}}


class ThresholdRunner(Runner):
    """Lends a classifier's Threshold the validator's rows."""

    schema: ThresholdSchema

    def fit(self, monitors: Sequence[BaseMonitor], input_fn: Rewindable, **arguments: Any) -> None:
        decision = self.schema.decision
        if (metric := decision.metric) is None:
            return super().fit(monitors, input_fn, **arguments)
        held_out = _held_out(monitors, metric)
        chosen = dict[int, float]()

        def choose() -> float | None:
            if (session := self.finder.live) and session.global_step not in chosen:
                chosen[session.global_step] = self._best(metric, held_out, None)
            return chosen[session.global_step] if session else None

        decision.choose = choose
        try:
            super().fit(monitors, input_fn, **arguments)
        finally:
            decision.choose = None
        if self._model.config.is_chief and not self._model.outcome.diverged:
            self._choose_for_older_checkpoints(metric, held_out)

    def _best(self, metric: str, held_out: Arguments, which: PathArg | None) -> float:
        rows = as_input_fn(
            held_out["x"], held_out["y"], held_out["input_fn"], batch_size=held_out["batch_size"], training=False
        )
        return float(self.inference.measure(rows, which, held_out["steps"], {KEY: BestThreshold(metric)})[KEY])

    def _choose_for_older_checkpoints(self, metric: str, held_out: Arguments) -> None:
        """Serves those that were saved before the metric was set. They cannot change, so run.json has the values."""
        root = self._model.model_dir
        decision = self.schema.decision
        record = RunRecord(root)
        noted = dict(record.done(KEY, metric) or {})
        self.schema.decision = Threshold()
        try:
            for folder in filter(
                None, [*directory.pinned_checkpoints(root).values(), directory.latest_checkpoint(root)]
            ):
                checkpoint = format.read(folder, (format.MODEL,))
                if _saved(checkpoint).get("metric") != metric and _identity(checkpoint) not in noted:
                    noted[_identity(checkpoint)] = self._best(metric, held_out, folder)
        finally:
            self.schema.decision = decision
            self.inference.release()
        if noted:
            with failing_to(f"write to the model_dir {root}"):
                record.mark_done(KEY, metric, noted)


def _held_out(monitors: Sequence[BaseMonitor], metric: str) -> Arguments:
    found = validations(monitors)
    if not found:
        raise ConfigError(
            f"threshold={metric!r} is chosen on held-out rows, and this run has none. Add a ValidationMonitor, "
            "make the model a member of an Ensemble, or give a number such as 0.3."
        )
    if None not in found and len(found) > 1:
        raise ConfigError(
            f"threshold={metric!r} is chosen on one validator's rows, but there are {listed(found)}. "
            "Leave that one without a name."
        )
    return found.get(None) or found.popitem()[1]


def _saved(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return checkpoint.parts[format.MODEL].state().get(KEY, {}) if format.MODEL in checkpoint.parts else {}


def _identity(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.manifest.step}:{checkpoint.manifest.files[f'{format.VARIABLES}.safetensors']['crc32c']}"
