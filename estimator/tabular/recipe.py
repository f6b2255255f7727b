"""What to train on a table when nobody has chosen. One recipe serves all tables, scaled by their size."""

import dataclasses
import math
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np

from estimator.errors import how_to_install

Task = Literal["classification", "regression"]

_SMALL_TABLE = 3000  # Rows. Up to here, what each run and step costs by itself outweighs what its rows cost.
_MEDIUM_TABLE = 10_000  # Up to here, shallow trees often do better, and cost little.
_MANY_CLASSES = 20
_EPOCHS = 20  # Of the network.
_MOST_STEPS = 20_000


@dataclasses.dataclass(frozen=True)
class Plan:
    """The arguments of an Ensemble and of its `fit`. Each member is a mapping, as a config would have it."""

    members: list[dict[str, Any]]
    folds: int
    batch_size: int
    max_steps: int


def _has_trees() -> bool:
    return find_spec("lightgbm") is not None


def notes_on_plan() -> list[str]:
    """Returns what to tell whoever asks for a plan on this machine."""
    if _has_trees():
        return []
    return [f"It has no boosted trees, which lower the error on most tables. {how_to_install('trees')}"]


def plan_for(task: Task, rows: int, classes: int = 0) -> Plan:
    kind = "Classifier" if task == "classification" else "Regressor"
    has_many_classes = classes > _MANY_CLASSES
    deep: dict[str, Any] = {"type": f"BoostedTrees{kind}"}
    shallow = deep | {"num_leaves": 8, "colsample_bynode": 0.3}
    if rows <= _SMALL_TABLE:
        folds = min(4, rows)
        batch_size = _batch_size(rows / (8 if has_many_classes else 16))
        max_steps = 160 if classes else 240  # Classes are soon overfitted.
        trees = [shallow | {"learning_rate": 0.1}]
        if task == "regression":
            trees[0] |= {"colsample_bynode": 0.6, "subsample": 0.6}
        elif has_many_classes:  # Each tree has only one small class to find.
            trees[0] |= {"num_leaves": 3, "learning_rate": 0.25}
        network = _network(kind, max_steps, 0.008)
    else:
        folds = 5
        training_rows = rows * (folds - 1) // folds
        batch_size = _batch_size(training_rows / 40)
        steps = min(int(round(_EPOCHS * training_rows / batch_size, -2)), _MOST_STEPS)
        max_steps = max(steps, 2000)
        trees = [deep, shallow] if rows <= _MEDIUM_TABLE else [deep]
        network = _network(kind, steps, 0.005)
    if not _has_trees():
        trees = []
    # A member is dropped if it loses to those before it, and trees cost more with each class.
    members = [network, *trees] if has_many_classes else [*trees, network]
    return Plan(members, folds, batch_size, max_steps)


def _batch_size(wanted: float) -> int:
    return int(2 ** np.clip(round(math.log2(max(wanted, 1))), 4, 8))


def _network(kind: str, steps: int, learning_rate: float) -> dict[str, Any]:
    warmup = steps // 10
    decay = {"type": "Cosine", "initial": learning_rate, "steps": steps - warmup}
    return {
        "type": f"DNN{kind}",
        "hidden_units": [128, 128],
        "numeric_embeddings": True,
        "dropout": 0.15 if kind == "Classifier" else None,  # It blurs the trend that a regressor must follow.
        "optimizer": {
            "type": "AdamW",
            "learning_rate": {"type": "Warmup", "steps": warmup, "then": decay},
            "beta2": 0.99,
            "weight_decay": 1.0 if kind == "Classifier" else 0.3,
        },
    }
