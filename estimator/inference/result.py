"""Result: how a job ended, and what it scored."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from estimator.run import Outcome

NO_TEST = "Only validation scores: these rows helped to choose the model."


@dataclasses.dataclass(frozen=True)
class Result:
    """What the commands print, and a sweep ranks.

    Attributes:
        metrics: Those of the final evaluation, if there was one.
        is_validation: Whether its rows also served to choose the model, so that it is no test.
        cross_validation: As `Ensemble.cross_validation`, for a model that scores itself out of fold.
        charts: The confusion matrix and the baseline, of the evaluation or else out of fold.
        threshold: The decision threshold that those were made with.
        importance: Likewise the `metric`, and its `rises` when each column is shuffled.
    """

    outcome: Outcome | None = None
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_validation: bool = False
    cross_validation: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    classes: Sequence[Any] = ()
    charts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    threshold: float | None = None
    importance: Mapping[str, Any] | None = None
    exports: Sequence[Path] = ()

    @property
    def scores(self) -> Mapping[str, Any]:
        """The metrics, or without any the blend's mean scores over the folds."""
        if self.metrics or not self.cross_validation:
            return self.metrics
        *_, last = self.cross_validation.values()
        return {name: each["mean"] for name, each in last["metrics"].items()}
