"""Permutation importance: how much worse a model does on held-out rows when one column's values are shuffled."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator.data import Batch, InputFn, count_rows
from estimator.data.batches import select, stack
from estimator.metrics.baselines import BASELINE
from estimator.model.feed import Feed

_MAX_COLUMNS = 200
# For all columns together, and for each.
_PREDICTIONS = 20_000
_MAX_ROWS = 2000


def metric_for(charts: Mapping[str, Any]) -> str:
    """Returns the metric whose rise is reported: "rmse" if the charts are a regressor's, and otherwise "loss"."""
    return "rmse" if "model" in charts.get(BASELINE, {}) else "loss"


def sample(input_fn: InputFn, examples: int, columns: int, *, parts: int = 1) -> Batch | None:
    """Returns an even sample of the input's first `examples`. `parts` is how many inputs share the allowance of rows.

    Returns None for one column or too many, and if the rows do not make a batch or cannot be read again.
    """
    if not 2 <= columns <= _MAX_COLUMNS or examples < 2:
        return None
    rows = min(examples, max(2, min(_MAX_ROWS, _PREDICTIONS // columns) // parts))
    wanted = np.linspace(0, examples - 1, rows).astype(int)
    found: list[Batch] = []
    start = 0
    for batch in Feed(input_fn, seed=0)():
        stop = start + count_rows(*batch)
        found += [select(batch, row - start) for row in wanted[len(found) : wanted.searchsorted(stop)].tolist()]
        if (start := stop) > wanted[-1]:
            break
    try:
        return stack(found) if len(found) == len(wanted) else None
    except ValueError:  # Each batch is padded to a length of its own.
        return None


def shuffled(rows: int) -> np.ndarray:
    """Returns the order into which a column's values are shuffled. It is the same in every run."""
    return np.random.default_rng(0).permutation(rows)


def rises(usual: float, scores: Mapping[str, float]) -> dict[str, float]:
    """Returns how far each column's score is above the usual one, largest first."""
    return {name: scores[name] - usual for name in sorted(scores, key=lambda name: -scores[name])}
