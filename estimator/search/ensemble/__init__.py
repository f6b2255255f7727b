"""Ensemble: cross-validates its members, and predicts with their blend.

Each member and fold is an ordinary run in a subfolder, which resumes as any other does. The Ensemble's own checkpoint
is derived from their best ones, and holds them whole, so evaluating and exporting it need nothing special.
"""

import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from estimator import combinations
from estimator.data import Batch, InputFn
from estimator.errors import ConfigError, check_count, listed
from estimator.estimator import Estimator
from estimator.inference.predictor import Predictor
from estimator.inference.result import Result
from estimator.inference.weights import Weights
from estimator.model.context import Context
from estimator.model.protocol import inherits
from estimator.run_config import RunConfig
from estimator.search.ensemble import kept, out_of_fold, training
from estimator.search.ensemble.blend import Blend
from estimator.storage import PathArg
from estimator.tabular.model import CannedModel
from estimator.tabular.predictor import TablePredictor
from estimator.tabular.rebuilding import described
from estimator.tabular.recipe import Task
from estimator.tabular.threshold import KEY, Threshold
from estimator.training.request import FitRequest

if TYPE_CHECKING:
    import pyarrow as pa

    from estimator.search.ensemble.automatic import Choice

_FOLDS = 5

_log = logging.getLogger(__name__)


class Ensemble(Estimator):
    """Trains each member on each fold, stops it early on the rows held out, and blends them by those predictions.

    With one member it is cross-validation. The arguments of `fit` hold for each run, and its input must be arrays, a
    table or a Dataset.

    Args:
        members: Estimators that predict the same thing. They serve as patterns, and are not trained themselves.
            Their `threshold` is applied to the blend, and a metric's is chosen on its out-of-fold predictions.
            With none, `fit` chooses them as `estimator init` does, and needs no limit. It also leaves out running
            numbers and restatements of the label, and splits by a date that the label follows.
        task, weight_column_name: For the members that it chooses. By default the labels decide the task.
        folds: How many parts the rows are divided into, by default 5, or without members 4 for up to 3,000 rows. A
            canned classifier's are stratified by class.
        split_group: A column whose rows stay together in one fold.
        split_time: A column that orders the rows. Each fold is then scored on the period after its training rows,
            and two more runs, over all periods, predict. A table reader may `exclude` either column.
        patience: How many validations without improvement end a run. One comes every epoch, but 20 to 1,000 steps
            apart, or every 10 rounds of trees. For a canned model on under 2,500 rows, that is at least 40 steps or 20
            rounds.
    """

    builds_from_batch = False
    validates_itself = True
    adjustable_settings = ("threshold",)
    # Its state has the members whole.
    training_only_settings = ("members", "task", "weight_column_name", "folds", "split_group", "split_time", "patience")
    _blend: Blend

    def __init__(
        self,
        members: Sequence[Estimator] | None = None,
        *,
        task: Task | None = None,
        weight_column_name: str | None = None,
        folds: int | None = None,
        split_group: str | None = None,
        split_time: str | None = None,
        patience: int = 10,
        model_dir: PathArg | None = None,
        config: RunConfig | None = None,
    ) -> None:
        self.members = [] if members is None else _checked(members)
        if task not in (None, "classification", "regression"):
            raise ConfigError(f"task must be 'classification' or 'regression', not {task!r}.", argument="task")
        if self.members and (task or weight_column_name):
            raise ConfigError("task and weight_column_name are for an Ensemble without members. Members have theirs.")
        self.task = task
        self.task_of_class = task
        if self.members:
            self.task_of_class = self.members[0].task_of_class
            weight_column_name = self.members[0].weight_column_name
            folds = _FOLDS if folds is None else folds
        self.folds = None if folds is None else check_count("folds", folds, least=2)
        self.patience = check_count("patience", patience)
        if split_group is not None and split_time is not None:
            raise ConfigError("A group's rows may be both early and late, so give split_group or split_time, not both.")
        self.split_group = split_group
        self.split_time = split_time
        self.threshold_keeper = _shared_threshold(self.members)
        super().__init__(model_dir, config, weight_column_name=weight_column_name)

    @property
    def cross_validation(self) -> dict[str, dict[str, Any]]:
        """For each member, and for "blend" if there are several: its `weight`, and its out-of-fold `metrics`.

        Each metric has its `mean` and its standard deviation `std` over the folds, and its values in `folds`. A member
        that was stopped after one fold has that fold's scores, and no `std`. If a fold lacks a class, the means of
        precision, recall and F1 are those of all folds' rows together.
        """
        self.load_predictor()
        return self._blend.report

    @property
    def out_of_fold(self) -> "pa.Table":
        """For each row of the training input, in its order: its `fold`, its `label`, and the outputs of `predict`.

        Those are the blend of the runs that held the row out. With `split_time`, the first period's rows are null.
        Outputs of more than a vector a row are left out, and an export has no such table.
        """
        return kept.as_table(self.load_predictor(), kept.read(self.stored_run))

    def score_out_of_fold(self, metrics: Sequence[str] | Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Returns the blend's scores in the form of `cross_validation`, for any `metrics` that `evaluate` takes."""
        threshold = self.load_predictor().metadata.threshold
        return out_of_fold.score_kept(kept.read(self.stored_run)["folds"], metrics, threshold)

    def predict_classes(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[Any]:
        """Yields each example's predicted class, spelled as in the labels. The options are those of `predict`."""
        return self._predict_one("classes", x, input_fn, **options)

    def predict_proba(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[np.ndarray]:
        """Yields each example's probabilities, in the order of `label_keys` or else of the sorted classes."""
        return self._predict_one("probabilities", x, input_fn, **options)

    def predict_scores(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[Any]:
        """Yields a regressor's prediction for each example."""
        return self._predict_one("scores", x, input_fn, **options)

    def build(self, features: Any, context: Context) -> dict[str, np.ndarray]:
        return {training.BLEND: self._blend.weights}

    def forward(self, variables: Any, features: Any, context: Context) -> Mapping[str, Any]:
        return self._blend.predict(features)

    def loss(self, predictions: Any, labels: Any) -> Any:
        return self._blend.loss(predictions, labels)

    def default_metrics(self) -> Sequence[str] | Mapping[str, Any]:
        return self.threshold_keeper.metrics(self._blend.default_metrics())

    def transform(self, features: Any, labels: Any) -> Batch:
        return features, None if labels is None else self._blend.encode_labels(features, labels)

    def state_dict(self) -> dict[str, Any]:
        return self._blend.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._blend = Blend.from_state(state, self.members)
        if not self.members:  # Nothing states a threshold, so the trained one holds.
            self.threshold_keeper = Threshold(state.get(KEY, {}).get("value"))

    def run_fit(self, request: FitRequest) -> None:
        combinations.check(self.options_in_use() | request.options_in_use())
        dataset = training.dataset_of(request)
        with self._while_fitting():
            if self.members:
                return training.fit(self, dataset, request, {})
            from estimator.search.ensemble import automatic  # It imports config, which imports this class.

            dataset = automatic.usable_rows(dataset)
            choice = automatic.choose(self, dataset)
            request = choice.applied_to(request, dataset)
            chosen = self._with_members(choice)
            training.fit(chosen, training.dataset_of(request), request, {automatic.NOTE: dataclasses.asdict(choice)})
            self.outcome = chosen.outcome

    def options_in_use(self) -> set[str]:
        return {combinations.ENSEMBLE, *self.config.options_in_use()}

    def make_predictor(self, held: Weights) -> Predictor:
        decision = self.threshold_keeper
        metadata = self._blend.metadata(decision.of(held.checkpoint))
        return TablePredictor(self, held, metadata, drift=self._blend.drift, threshold_metric=decision.metric)

    def export_arguments(self) -> dict[str, Any] | None:
        members = list(map(described, self._blend.one_of_each()))
        return {"members": members} if type(self) is Ensemble and all(members) else None

    def own_result(self, metrics: Any = None) -> Result:
        classes = self.load_predictor().metadata.classes_by_id
        findings = self._blend.findings
        report = copy.deepcopy(self._blend.report)
        if metrics:
            *_, last = report.values()
            last["metrics"] |= self.score_out_of_fold(metrics)
        return Result(
            self.outcome,
            cross_validation=report,
            classes=classes,
            charts=findings.get("charts", {}),
            threshold=findings.get("threshold"),
            importance=findings.get("importance"),
        )

    def _with_members(self, choice: "Choice") -> "Ensemble":
        """Returns a copy, so that this one chooses anew for other data."""
        chosen = copy.copy(self)
        Ensemble.__init__(
            chosen,
            choice.built_members(),
            folds=self.folds or choice.folds,
            split_group=self.split_group,
            split_time=self.split_time or choice.split_time,
            patience=self.patience,
            config=self.config,
        )
        return chosen

    def _predict_one(self, output: str, x: Any, input_fn: InputFn | None, **options: Any) -> Iterator[Any]:
        return (predictions[output] for predictions in self.predict(x, input_fn, outputs=[output], **options))


def _checked(members: Any) -> list[Estimator]:
    members = [members] if isinstance(members, Estimator) else list(members)
    if not members or not all(isinstance(each, Estimator) and not isinstance(each, Ensemble) for each in members):
        raise ConfigError(f"members must be one or more Estimator objects, none an Ensemble, not {members!r}.")
    if len({each.weight_column_name for each in members}) > 1:
        raise ConfigError("The members must all have the same weight_column_name, or their losses cannot be compared.")
    for member in members:
        if not member.has_temporary_dir:
            _log.warning("A member trains in the Ensemble's own model_dir, so %s is not used.", member.model_dir)
        if len(members) > 1 and inherits(member, Estimator, "loss"):
            raise ConfigError(f"A blend is chosen by its loss, so {type(member).__name__} must define `loss`.")
    return members


def _shared_threshold(members: Sequence[Estimator]) -> Threshold:
    settings = {each.threshold_keeper.setting for each in members if isinstance(each, CannedModel)} - {None}
    if len(settings) > 1:
        raise ConfigError(
            f"A blend has one threshold, but the members have {listed(sorted(settings, key=str))}. "
            "Give them the same, or give it to only one."
        )
    return Threshold(*settings)
