"""The blend's out-of-fold predictions, as its checkpoint keeps them. They hold labels, so an export has none."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from estimator.errors import ConfigError, NotFittedError
from estimator.inference.predictor import Predictor
from estimator.metrics.thresholds import with_threshold
from estimator.run import Run
from estimator.run.checkpoints.format import OUT_OF_FOLD
from estimator.search.ensemble.blend import Blend, mix
from estimator.search.ensemble.out_of_fold import HeldOut

if TYPE_CHECKING:
    import pyarrow as pa


def of_fold(blend: Blend, batches: Iterable[HeldOut], positions: np.ndarray) -> dict[str, Any]:
    """Keeps the outputs that are one value or one vector a row. `positions` are those of the rows in the input."""
    outputs: dict[str, list[np.ndarray]] = {}
    labels = []
    weights = []
    for batch in batches:
        labels.append(batch.labels)
        weights.append(batch.weights)
        for name, values in mix(batch.predictions, blend.weights.tolist()).items():
            if values.ndim <= 2:
                outputs.setdefault(name, []).append(values)
    joined = {name: _joined(parts, len(positions)) for name, parts in outputs.items()}
    return {
        "positions": positions,
        "predictions": {name: values for name, values in joined.items() if values is not None},
        "labels": _joined(labels, len(positions)),
        "weights": _joined(weights, len(positions)),
    }


def read(run: Run) -> dict[str, Any]:
    """Returns the input's number of `rows`, and the `folds` as `of_fold` made them."""
    checkpoint = run.read("latest", (OUT_OF_FOLD,))
    if checkpoint is None:
        raise NotFittedError(f"There is no checkpoint in {run.path}, and only that has out-of-fold predictions.")
    if OUT_OF_FOLD not in checkpoint.parts:
        raise NotFittedError(
            f"{checkpoint.path} is from a release that kept no out-of-fold predictions. Delete that folder and call "
            "fit again, which blends the same runs anew."
        )
    state: dict[str, Any] = checkpoint.parts[OUT_OF_FOLD].state()
    if not (state["folds"] and all(fold["predictions"] for fold in state["folds"])):
        raise ConfigError("There are no out-of-fold predictions, as no output has one value or vector for each row.")
    return state


def as_table(predictor: Predictor, state: dict[str, Any]) -> "pa.Table":
    import pyarrow as pa

    metadata = predictor.metadata
    tables = []
    for number, fold in enumerate(state["folds"]):
        columns = {"fold": np.full(len(fold["positions"]), number)}
        if (labels := fold["labels"]) is not None:
            columns["label"] = np.array(metadata.classes_by_id)[labels] if metadata.classes_by_id else labels
        columns |= predictor.decode(with_threshold(fold["predictions"], metadata.threshold))
        tables.append(pa.table({name: each if each.ndim == 1 else each.tolist() for name, each in columns.items()}))
    positions = np.concatenate([fold["positions"] for fold in state["folds"]])
    places = np.full(state["rows"], -1)
    places[positions] = np.arange(len(positions))
    return pa.concat_tables(tables, promote_options="permissive").take(pa.array(places, mask=places < 0))


def _joined(parts: Sequence[Any], rows: int) -> np.ndarray | None:
    """Returns None unless they are alike arrays with just these rows, which sequences, or a `map`, may prevent."""
    if not all(isinstance(each, np.ndarray) and each.ndim and each.shape[1:] == parts[0].shape[1:] for each in parts):
        return None
    return np.concatenate(parts) if sum(map(len, parts)) == rows else None
