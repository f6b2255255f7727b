"""What an Ensemble without members trains: the recipe of `estimator init`, chosen from the rows that `fit` is given."""

import dataclasses
import functools
import json
import logging
from typing import Any

import numpy as np
import pyarrow as pa

from estimator.config import checks, document, plan
from estimator.config.recipe import choose_task
from estimator.data import Batch, Dataset, dates
from estimator.data.batches import leaves
from estimator.data.checksum import is_same
from estimator.data.containers import is_missing
from estimator.data.dataset import one_pass
from estimator.data.sources import ArraySource, RowSource
from estimator.data.tabular.totals import TAIL_ROWS, without_totals
from estimator.errors import DataError
from estimator.estimator import Estimator
from estimator.search.ensemble import folds
from estimator.tabular.audit import audit
from estimator.tabular.recipe import notes_on_plan, plan_for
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


def usable_rows(dataset: Dataset) -> Dataset:
    """Leaves out the rows that have no label or hold totals, as the reader in a config of `init` does."""
    if dataset.spec.maps:  # Their labels need not line up with the source's rows.
        return dataset
    labels = _labels(dataset)
    is_blank = np.vectorize(is_missing, [bool])(labels).reshape(len(labels), -1).any(axis=1)
    if is_blank.all():
        raise DataError("No row has a label, so there is nothing to learn.")
    if is_blank.any():
        _log.warning("It leaves out the rows that have no label: %s of %s.", is_blank.sum(), len(labels))
    is_used = ~is_blank
    if isinstance(dataset.spec.source, ArraySource) and not dataset.spec.shard:
        is_used[_totals(dataset.spec.source)] = False
    return folds.only(dataset, is_used)


def choose(ensemble: Any, dataset: Dataset) -> Choice:
    checksum = dataset.spec.checksum()
    named = [ensemble.split_group, ensemble.split_time, ensemble.weight_column_name]
    given = [ensemble.task, *named]
    saved = ensemble.stored_run.record().notes.get(NOTE)
    if saved and saved["given"] == given and is_same(saved["checksum"], checksum) and not dataset.spec.maps:
        return Choice(**saved)

    labels = np.array(_labels(dataset).tolist())  # pandas may hold numbers as objects.
    task, notes = choose_task(labels, "y", ensemble.task, option='task="{}"')
    findings = audit(dataset, keep=named, group=ensemble.split_group, is_split=bool(ensemble.split_time))
    for note in [*notes, *findings.notes, *notes_on_plan()]:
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
    return np.concatenate(parts)


def _totals(source: ArraySource) -> np.ndarray:
    def chunk(rows: np.ndarray) -> tuple[np.ndarray, pa.Table]:
        flat = [each for each in leaves(source.read(rows)) if isinstance(each, np.ndarray) and each.size == len(rows)]
        return rows, pa.table({str(place): dates.as_text(each.ravel()) for place, each in enumerate(flat)})

    rows = np.arange(len(source))
    tail = rows[-TAIL_ROWS:]
    windows = np.split(rows, rows[source.window_rows :: source.window_rows])
    [(kept, _)] = without_totals(iter([chunk(tail)]), lambda: map(chunk, windows), "Row {} of x".format, warn=True)
    return np.setdiff1d(tail, kept)


def _without(names: list[str], features: Any, labels: Any) -> Batch:
    return {name: column for name, column in features.items() if name not in names}, labels


class _Narrowed:
    """A source without some of its columns."""

    def __init__(self, source: RowSource, names: list[str]) -> None:
        self.with_all_columns = source
        self._names = names

    def __len__(self) -> int:
        return len(self.with_all_columns)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.with_all_columns, name)

    def read(self, rows: np.ndarray) -> Batch:
        return _without(self._names, *self.with_all_columns.read(rows))
