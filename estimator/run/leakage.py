"""Refuses an evaluation input with a `split` that holds rows which a run has trained on."""

import numpy as np

from estimator.data import Cursor
from estimator.data.sources import Split, TableSource
from estimator.data.spec import DatasetSpec
from estimator.data.table_split import TableSplit
from estimator.errors import SetupChanged
from estimator.run.setup import Data, Setup

_WAYS_OUT = (
    "Its scores would be too good. Either the two splits overlap, or the table has been edited, which moves rows "
    "between the sides of a split. Restore the table, or give a split apart from training's. "
    'To train on the table as it is now, give RunConfig(on_change="restart"), or --on-change restart to the command.'
)


def refuse_trained_rows(setup: Setup, cursor: Cursor) -> None:
    """The run's own training input passes, as no one takes its scores for those of new rows."""
    split = cursor.split
    inputs = [*setup.earlier_data, setup.data]
    if split is None or setup.data is None or repr(inputs) in split.cleared:
        return
    for data in filter(None, inputs):
        if problem := _overlap(split, data):
            if _is_same(split, setup.data):
                break
            raise SetupChanged(f"The split of {cursor.description}, {problem}. {_WAYS_OUT}")
    split.cleared.add(repr(inputs))


def _overlap(split: TableSplit, data: Data) -> str | None:
    if data.sample:
        share = split.share_of(data.sample)
        return f"holds about {max(share, 0.01):.0%} of the rows that this run trained on" if share else None
    if (trained := _find(split, data)) is not None:
        count = len(np.intersect1d(trained, split.rows))
        return f"holds {count:,} of the rows that this run trained on" if count else None
    others = len(split.table) - len(split.rows)
    if data.sample is None and data.rows and 0 < abs(others - data.rows) <= 2 + data.rows / 50:
        return f"leaves {others:,} rows where this run trained on {data.rows:,}, so it may hold some of those"
    return None


def _is_same(split: TableSplit, data: Data) -> bool:
    return split.is_source_of(data.sample) if data.sample else _are_rows_of(data, split, split.rows)


def _find(split: TableSplit, data: Data) -> np.ndarray | None:
    """Looks for an input that is known only by its checksum among the usual parts of a table, which may have grown."""
    count = data.rows
    if not count:
        return None
    everything = np.arange(len(split.table))
    by_position = np.argsort(split.positions(), kind="stable")
    parts = np.delete(everything, split.rows)[:count], everything[:count], by_position[:count], by_position[-count:]
    return next((rows for rows in map(np.sort, parts) if _are_rows_of(data, split, rows)), None)


def _are_rows_of(data: Data, split: TableSplit, rows: np.ndarray) -> bool:
    if len(rows) != data.rows:
        return False
    spec = DatasetSpec(TableSource(Split(split.table, rows, 1), "", lambda rows: None, {}))
    return spec.identity().startswith(data.identity or "") and data.checksum in (None, spec.checksum())
