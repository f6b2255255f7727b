"""What to train on a table when nobody has chosen. One recipe serves all tables, scaled by their size."""

import dataclasses
import math
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np

Task = Literal["classification", "regression"]

# Of the network.
_EPOCHS = 20
_FEWEST_STEPS = 400
_MOST_STEPS = 20_000
_SMALL_TABLE = 10_000  # Rows. Up to here, shallow trees often do better, and cost little.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The arguments of an Ensemble and of its `fit`. Each member is a mapping, as a config would have it."""

    members: list[dict[str, Any]]
    folds: int
    batch_size: int
    max_steps: int


def has_trees() -> bool:
    return find_spec("lightgbm") is not None


def plan_for(task: Task, rows: int, classes: int = 0) -> Plan:
    kind = "Classifier" if task == "classification" else "Regressor"
    folds = min(5, rows)
    training_rows = rows * (folds - 1) // folds
    batch_size = 2 ** int(np.clip(round(math.log2(max(training_rows, 1) / 40)), 4, 8))
    steps = int(np.clip(round(_EPOCHS * training_rows / batch_size, -2), _FEWEST_STEPS, _MOST_STEPS))
    trees = _trees(kind, rows) if has_trees() else []
    return Plan([*trees, _network(kind, steps)], folds, batch_size, max(steps, 2000))


def _trees(kind: str, rows: int) -> list[dict[str, Any]]:
    deep = {"type": f"BoostedTrees{kind}"}
    shallow = deep | {"num_leaves": 8, "colsample_bynode": 0.3}
    return [deep, shallow] if rows <= _SMALL_TABLE else [deep]


def _network(kind: str, steps: int) -> dict[str, Any]:
    warmup = steps // 10
    decay = {"type": "Cosine", "initial": 0.005, "steps": steps - warmup}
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
