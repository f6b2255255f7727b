"""Ensemble: cross-validates its members, and predicts with their blend.

Each member and fold is an ordinary run in a subfolder, which resumes as any other does. The Ensemble's own checkpoint
is derived from their best ones, and holds them whole, so evaluating and exporting it need nothing special.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from estimator.data import Batch
from estimator.errors import ConfigError, check_count, listed
from estimator.estimator import Estimator, runner_of
from estimator.metrics import Metric
from estimator.model.context import Context
from estimator.model.protocol import Model, Schema, Watch, inherits
from estimator.run_config import RunConfig
from estimator.search.ensemble.blend import Blend
from estimator.search.ensemble.training import BLEND, EnsembleRunner
from estimator.storage import PathArg
from estimator.tabular.drift import Drift
from estimator.tabular.preprocessing import Preprocessor
from estimator.tabular.rebuilding import described
from estimator.tabular.threshold import Threshold, ThresholdSchema

_log = logging.getLogger(__name__)


class _Schema(ThresholdSchema):
    builds_from_batch = False
    blend: Blend
    _drift = Drift({})

    def input_types(self) -> dict[str, Any]:
        return {name: kind for schema in self.blend.schemas() for name, kind in schema.input_types().items()}

    def input_widths(self) -> dict[str, int]:
        return {name: width for schema in self.blend.schemas() for name, width in schema.input_widths().items()}

    def requires(self) -> tuple[str, ...]:
        return tuple(sorted({*self.blend.requires(), *super().requires()}))

    def charts(self) -> dict[str, Metric]:
        return self.blend.schemas()[0].charts()

    def describe_data(self) -> dict[str, Any]:
        columns = {key: column.trained for key, column in self._drift.columns.items()}
        return {"rows": self._drift.training_rows, "columns": columns} if columns else {}

    def watch(self, batches: int | None) -> Watch:
        return self._drift.watch(batches)

    def load(self, blend: Blend) -> None:
        """A feature that has drifted is not reported again, unless the training data was another."""
        before = (self.describe_data(), self._drift)
        self.blend = blend
        self._drift = Drift.merged([each.drift() for each in blend.schemas() if isinstance(each, Preprocessor)])
        if self.describe_data() == before[0]:
            self._drift = before[1]

    def classes(self) -> list[Any]:
        return self.blend.schemas()[0].classes()

    def decode(self, predictions: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.blend.schemas()[0].decode(predictions)

    def constructor_arguments(self, model: Model) -> dict[str, Any] | None:
        members = list(map(described, self.blend.one_of_each()))
        return {"members": members} if type(model) is Ensemble and all(members) else None


class Ensemble(Estimator):
    """Trains each member on each fold, stops it early on the rows held out, and blends them by those predictions.

    With one member it is cross-validation. The arguments of `fit` hold for each run, and its input must be arrays, a
    table or a Dataset.

    Args:
        members: Estimators that predict the same thing. They serve as patterns, and are not trained themselves.
            Their `threshold` is applied to the blend, and a metric's is chosen on its out-of-fold predictions.
        folds: How many parts the rows are divided into. A canned classifier's parts have alike shares of each class.
        split_group: A feature whose rows stay together in one fold.
        split_time: A feature that orders the rows. Each run is then validated on the period after its training rows.
        patience: How many validations without improvement end a run. One comes every epoch, or every 10 trees.
    """

    _runner_type = EnsembleRunner

    def __init__(
        self,
        members: Sequence[Estimator],
        *,
        folds: int = 5,
        split_group: str | None = None,
        split_time: str | None = None,
        patience: int = 10,
        model_dir: PathArg | None = None,
        config: RunConfig | None = None,
    ) -> None:
        self.members = _checked(members)
        self.folds = check_count("folds", folds, least=2)
        self.patience = check_count("patience", patience)
        if split_group is not None and split_time is not None:
            raise ConfigError("A group's rows may be both early and late, so give split_group or split_time, not both.")
        self.split_group = split_group
        self.split_time = split_time
        self._schema = _Schema()
        self._schema.decision = _shared_threshold(self.members)
        super().__init__(model_dir, config, weight_column_name=self.members[0].weight_column_name)

    @property
    def cross_validation(self) -> dict[str, dict[str, Any]]:
        """For each member, and for "blend" if there are several: its `weight`, and its out-of-fold `metrics`.

        Each metric has its `mean` and its standard deviation `std` over the folds, and its values in `folds`.
        """
        runner_of(self).inference.restore()
        return self._schema.blend.report

    def build(self, features: Any, context: Context) -> dict[str, np.ndarray]:
        return {BLEND: self._schema.blend.weights}

    def forward(self, variables: Any, features: Any, context: Context) -> Mapping[str, Any]:
        return self._schema.blend.predict(features)

    def loss(self, predictions: Any, labels: Any) -> Any:
        return self._schema.blend.loss(predictions, labels)

    def default_metrics(self) -> Sequence[str] | Mapping[str, Any]:
        return self._schema.decision.metrics(self._schema.blend.default_metrics())

    def transform(self, features: Any, labels: Any) -> Batch:
        return features, None if labels is None else self._schema.blend.encode_labels(features, labels)

    def state_dict(self) -> dict[str, Any]:
        return self._schema.blend.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._schema.load(Blend.from_state(state, self.members))

    def _make_schema(self) -> Schema:
        return self._schema


def _checked(members: Any) -> list[Estimator]:
    members = [members] if isinstance(members, Estimator) else list(members)
    if not members or not all(isinstance(each, Estimator) and not isinstance(each, Ensemble) for each in members):
        raise ConfigError(f"members must be one or more Estimator objects, none an Ensemble, not {members!r}.")
    if len({each.weight_column_name for each in members}) > 1:
        raise ConfigError("The members must all have the same weight_column_name, or their losses cannot be compared.")
    for member in members:
        if not runner_of(member).is_temporary:
            _log.warning("A member trains in the Ensemble's own model_dir, so %s is not used.", member.model_dir)
        if len(members) > 1 and inherits(member, Estimator, "loss"):
            raise ConfigError(f"A blend is chosen by its loss, so {type(member).__name__} must define `loss`.")
    return members


def _shared_threshold(members: Sequence[Estimator]) -> Threshold:
    schemas = [runner_of(member).schema for member in members]
    settings = {each.decision.setting for each in schemas if isinstance(each, ThresholdSchema)} - {None}
    if len(settings) > 1:
        raise ConfigError(
            f"A blend has one threshold, but the members have {listed(sorted(settings, key=str))}. "
            "Give them the same, or give it to only one."
        )
    return Threshold(*settings)
