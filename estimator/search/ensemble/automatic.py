"""What an Ensemble without members trains: the recipe of `estimator init`, chosen from the rows that `fit` is given."""

import dataclasses
import functools
import json
import logging
from typing import Any

import numpy as np

from estimator.config import checks, document, plan
from estimator.config.recipe import choose_task
from estimator.data import Batch, Dataset
from estimator.data.checksum import is_same
from estimator.data.dataset import one_pass
from estimator.data.sources import RowSource
from estimator.errors import DataError
from estimator.estimator import Estimator
from estimator.tabular.audit import audit
from estimator.tabular.recipe import plan_for
from estimator.training.request import FitRequest
from monitors.announcing import announce

NOTE = "recipe"  # In the run's record.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Choice:
    """The run records it, so that a rerun goes on even if another release or machine would choose otherwise.

    Attributes:
        checksum, given: The rows, and the Ensemble's settings, that it was made for.
    """

    checksum: str
    given: list[str | None]
    members: list[dict[str, Any]]
    folds: int
    batch_size: int
    max_steps: int
    exclude: list[str]
    split_time: str | None

    def built_members(self) -> list[Estimator]:
        nodes = document.read_override(f"members={json.dumps(self.members)}")
        members: list[Estimator] = plan.build(checks.check(nodes, list[Estimator]))
        return members

    def applied_to(self, request: FitRequest, dataset: Dataset) -> FitRequest:
        """What the caller has given holds."""
        if request.has_one_batch or not dataset.spec.batch_size:
            dataset = dataset.batch(self.batch_size)
        if self.exclude and dataset.spec.maps:
            dataset = dataset.map(functools.partial(_without, self.exclude))
        elif self.exclude:
            dataset = dataset.with_spec(source=_Narrowed(dataset.spec.source, self.exclude))
        max_steps = request.max_steps if request.has_limit or request.num_epochs else self.max_steps
        return dataclasses.replace(request, input_fn=dataset, max_steps=max_steps)


def choose(ensemble: Any, dataset: Dataset) -> Choice:
    checksum = dataset.spec.checksum()
    named = [ensemble.split_group, ensemble.split_time, ensemble.weight_column_name]
    given = [ensemble.task, *named]
    saved = ensemble.stored_run.record().notes.get(NOTE)
    if saved and saved["given"] == given and is_same(saved["checksum"], checksum) and not dataset.spec.maps:
        return Choice(**saved)

    labels = _labels(dataset)
    task, notes = choose_task(labels, "y", ensemble.task, option='task="{}"')
    findings = audit(dataset, keep=named, is_split=bool(ensemble.split_group or ensemble.split_time))
    for note in [*notes, *findings.notes]:
        announce(_log, note)
    recipe = plan_for(task, len(labels), len(set(labels.ravel().tolist())) if task == "classification" else 0)
    shared: dict[str, Any] = {"weight_column_name": ensemble.weight_column_name}
    if task == "regression":
        shared["label_dimension"] = np.size(labels[0])
    return Choice(
        checksum,
        given,
        [member | shared for member in recipe.members],
        recipe.folds,
        recipe.batch_size,
        recipe.max_steps,
        list(findings.exclude),
        findings.split_time,
    )


def _labels(dataset: Dataset) -> np.ndarray:
    parts = [labels for _, labels in one_pass(dataset)]
    if not all(isinstance(each, np.ndarray) for each in parts):
        raise DataError("The members are chosen by the labels, which must be one array. Give y, or the label column.")
    return np.array(np.concatenate(parts).tolist())  # pandas may hold numbers as objects.


def _without(names: list[str], features: Any, labels: Any) -> Batch:
    return {name: column for name, column in features.items() if name not in names}, labels


class _Narrowed:
    """A source without some of its columns."""

    def __init__(self, source: RowSource, names: list[str]) -> None:
        self._source = source
        self._names = names

    def __len__(self) -> int:
        return len(self._source)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def read(self, rows: np.ndarray) -> Batch:
        return _without(self._names, *self._source.read(rows))
