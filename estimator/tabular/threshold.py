"""A classifier's `threshold`: a number, or a metric to maximise on held-out rows.

A chosen threshold depends only on the weights and the validator's rows. It is worked out whenever live weights are
evaluated or saved, so each checkpoint has the one that suits it, and a resumed run has nothing to remember.
"""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from estimator.data import as_input_fn
from estimator.errors import ConfigError, listed
from estimator.inference import weights
from estimator.inference.predictor import Predictor
from estimator.metrics import resolve
from estimator.metrics.thresholds import CRITERIA, BestThreshold
from estimator.model.protocol import Model, live_session
from estimator.run import Run
from estimator.run.checkpoints import format
from estimator.run.checkpoints.format import Checkpoint
from monitors import BaseMonitor, ValidationMonitor
from monitors.validation import validators

KEY = "threshold"  # In a model's state.
_NOTE = "thresholds"  # In the run's record: by metric, those of checkpoints that were saved before it was set.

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
                f"threshold must be a probability from 0 to 1, or one of {', '.join(CRITERIA)}, not {setting!r}.",
                argument="threshold",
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
        noted = _noted(Run(checkpoint.path.parent), self.metric) if checkpoint.path else {}
        if not noted or (value := noted.get(_identity(checkpoint))) is None:
            raise ConfigError(
                f"threshold={self.metric!r} has not been chosen for {checkpoint.path or 'these weights'}. Run the "
                "training again, which chooses it even if no step is left, or give a number."
            )
        return float(value)

    def is_settled_in(self, checkpoint: Checkpoint) -> bool:
        """Tells whether a checkpoint was saved with this very setting."""
        saved = _saved(checkpoint)
        return (saved.get("metric") or saved.get("value")) == self.setting

    def state(self, value: float | None) -> dict[str, Any]:
        return {} if value is None else {KEY: {"value": value, "metric": self.metric}}

    def metrics(self, defaults: Any) -> Any:
        """Adds the metrics that follow the threshold. Those with 0.5 in their names stay true to that."""
        if self.setting is None:
            return defaults
        kept: dict[str, Any] = resolve(defaults)
        kept |= {name: dataclasses.replace(kept[name], key="probabilities") for name in kept if _AT_A_HALF in name}
        return kept | resolve(["precision", "recall", "f1"])

    @contextlib.contextmanager
    def chosen_during_fit(self, model: Model, monitors: Sequence[BaseMonitor]) -> Iterator[None]:
        """Within the block, a metric's threshold is chosen on the rows of the validator among `monitors`."""
        if (metric := self.metric) is None:
            yield
            return
        validator = _validator(monitors, metric)
        rows = as_input_fn(
            validator.x, validator.y, validator.input_fn, batch_size=validator.batch_size, training=False
        )

        def best_for(held: weights.Weights) -> float:
            return float(Predictor(model, held).measure(rows, validator.eval_steps, {KEY: BestThreshold(metric)})[KEY])

        @functools.lru_cache(maxsize=1)
        def best_at(step: int) -> float:
            return best_for(weights.LiveWeights(model.graph, model.fit_session))

        self.choose = lambda: best_at(model.graph.steps_done) if live_session(model) else None
        try:
            yield
        finally:
            self.choose = None
        if model.config.is_chief and not model.outcome.diverged:
            _choose_for_older_checkpoints(model, metric, best_for)


def made_final(state: Mapping[str, Any], value: float | None, metric: str | None) -> dict[str, Any]:
    """Returns a model's state with the value in force, so that a model that loads it needs no setting."""
    rest = {name: each for name, each in state.items() if name != KEY}
    return rest if value is None else rest | {KEY: {"value": value, "metric": metric, "is_final": True}}


def _choose_for_older_checkpoints(model: Model, metric: str, best_for: Callable[[weights.Weights], float]) -> None:
    """Serves those that were saved before the metric was set. They cannot change, so the record has the values."""
    run = model.stored_run
    noted = _noted(run, metric)
    for folder in filter(None, [*run.pins().values(), run.latest()]):
        checkpoint = format.read(folder, (format.MODEL,))
        if _saved(checkpoint).get("metric") != metric and _identity(checkpoint) not in noted:
            noted[_identity(checkpoint)] = best_for(weights.load(model, folder, list))
    if noted:
        run.keep_note(_NOTE, {metric: noted})


def _validator(monitors: Sequence[BaseMonitor], metric: str) -> ValidationMonitor:
    found = validators(monitors)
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


def _noted(run: Run, metric: str) -> dict[str, float]:
    return dict(run.record().notes.get(_NOTE, {}).get(metric, {}))


def _saved(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return checkpoint.parts[format.MODEL].state().get(KEY, {}) if format.MODEL in checkpoint.parts else {}


def _identity(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.manifest.step}:{checkpoint.manifest.files[f'{format.VARIABLES}.safetensors']['crc32c']}"
