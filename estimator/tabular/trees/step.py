"""One boosting round. The head gives the gradients, and LightGBM grows a tree to them for each logit.

A rerun is exact because nothing that LightGBM remembers has a part in a round. Its running scores are recomputed from
the forest, its column sampler is seeded anew from the step, and rows are sampled here, by giving them no weight:
LightGBM ignores a new `bagging_seed` once training has begun.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from estimator.data import Dataset
from estimator.errors import ConfigError, DataError, check_count, check_number, check_optional_counts
from estimator.model.step import StandardInputStep
from estimator.tabular.layers.heads import Head, RegressionHead
from estimator.tabular.trees.forest import Forest, ForestGraph, import_lightgbm
from estimator.tabular.trees.objectives import ObjectiveHead, QuantileHead

_FIXED = {
    "objective": "none",
    "metric": "none",
    "verbosity": -1,
    "feature_pre_filter": False,
    # With these three, one thread adds up each histogram, so the number of threads changes no bit.
    "deterministic": True,
    "force_col_wise": True,
    "is_enable_sparse": False,
}
_MAX_LEAVES = 131_072  # LightGBM's limit.
_AMPLE_ROWS = 5000  # From here, LightGBM's own defaults serve.
_FEW_ROWS = 1000

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Settings:
    """See BoostedTreesClassifier."""

    learning_rate: float
    num_leaves: int
    max_depth: int | None
    min_child_samples: int | None
    min_child_weight: float
    reg_lambda: float
    max_delta_step: float | None
    subsample: float
    colsample_bynode: float
    max_bin: int

    def __post_init__(self) -> None:
        for name in ("learning_rate", "subsample", "colsample_bynode"):
            value = getattr(self, name)
            check_number(name, value, positive=True)
            if value > 1:
                raise ConfigError(f"{name} must be above 0 and at most 1, not {value!r}.", argument=name)
        if check_count("num_leaves", self.num_leaves, 2) > _MAX_LEAVES:
            raise ConfigError(
                f"num_leaves must be at most {_MAX_LEAVES}, not {self.num_leaves}.", argument="num_leaves"
            )
        check_count("max_bin", self.max_bin, 2)
        check_optional_counts(1, max_depth=self.max_depth, min_child_samples=self.min_child_samples)
        check_number("min_child_weight", self.min_child_weight, positive=True)
        check_number("reg_lambda", self.reg_lambda)
        if self.max_delta_step is not None:
            check_number("max_delta_step", self.max_delta_step, positive=True)

    def for_lightgbm(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and name != "subsample"}


def _limits_for(rows: int) -> dict[str, Any]:
    """LightGBM wants 100 rows on each side of a split on categories, so in a small table it would make none."""
    share = min(1, rows / _AMPLE_ROWS)
    limits = {
        "min_child_samples": min(max(2, rows // 100), 10),
        "min_data_per_group": math.ceil(100 * share),
        "min_data_in_bin": min(1 + rows // 100, 3),
        "cat_smooth": max(1, 10 * share),
    }
    # Setting one category apart overfits less than dividing them all by their labels' means.
    return limits | {"max_cat_to_onehot": 32} if rows < _FEW_ROWS else limits


class Table(NamedTuple):
    """All training rows, encoded. `categorical` lists the matrix's columns that hold ids."""

    matrix: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None
    categorical: list[int]


class BoostingStep(StandardInputStep):
    """Grows the default graph's forest. A round is a pass over the table, so its input only counts `epochs`."""

    def __init__(self, table: Table, head: Head, settings: Settings, epochs: int | None) -> None:
        super().__init__(Dataset.from_arrays(np.zeros(1)).batch(1).repeat(epochs))
        self._head = head
        self._settings = settings
        self._matrix = table.matrix if isinstance(head, QuantileHead) else None
        self._labels = table.labels
        if isinstance(head, ObjectiveHead):
            self._labels = table.labels.reshape(-1, head.units).astype(np.float64)
        self._weights = table.weights
        if table.weights is not None and not table.weights.any():
            raise DataError("Every example's weight is zero, so there is nothing to learn from.")
        # With a mean of 1, the unit of the weights has no bearing on reg_lambda and min_child_weight.
        self._relative_weights = np.ones(len(table.matrix), np.float32)
        if table.weights is not None:
            self._relative_weights[:] = table.weights / table.weights.mean(dtype=np.float64)

        forest: Forest = self.graph.variables
        if forest.is_empty:
            forest.start_from(self._best_constant())
        self._logits = forest.logits(table.matrix)
        self._booster = self._make_booster(table)
        self._fetched = 0
        forest.new_trees = self._new_trees if self._booster else None

    def __call__(self, requests: Sequence[str] = ()) -> Mapping[str, Any]:
        """Returns the loss before the round, over all rows."""
        self.next_batch()
        rng = self.graph.context(training=True).rng
        outputs = {"learning_rate": self._settings.learning_rate}

        weights = self._relative_weights

        def objective(logits: np.ndarray, dataset: Any = None) -> tuple[np.ndarray, np.ndarray]:
            nonlocal weights
            losses, gradients, hessians = self._derivatives(logits.reshape(self._logits.shape))
            outputs["loss"] = (losses if self._weights is None else losses * self._weights).mean(dtype=np.float64)
            if self._settings.subsample < 1:
                weights = weights * (rng.random(len(weights), np.float32) < self._settings.subsample)
            return (gradients * weights[:, None]).ravel("F"), (hessians * weights[:, None]).ravel("F")

        if self._booster is None:
            objective(self._logits)
            return outputs
        self._booster.reset_parameter({"feature_fraction_seed": int(rng.integers(2**31))})
        is_first = self._booster.current_iteration() == 0
        if self._booster.update(fobj=objective):
            if is_first:
                self._fetched = 1  # LightGBM drops a round that finds no split, unless it is its first. We always do.
        elif isinstance(self._head, QuantileHead):
            self._refit_leaves(self._head, weights)
        return outputs

    def _refit_leaves(self, head: QuantileHead, weights: np.ndarray) -> None:
        """LightGBM's running scores do not follow the new values, so `_logits` does."""
        last = self._booster.current_iteration() - 1
        threads = self._booster.params["num_threads"]
        leaves = self._booster.predict(self._matrix, last, num_iteration=1, pred_leaf=True, num_threads=threads)
        for output, of_rows in enumerate(leaves.reshape(self._logits.shape).T):
            values = head.leaf_values(of_rows, self._labels[:, output] - self._logits[:, output], weights)
            limit = (self._settings.max_delta_step or np.inf) * head.scale[output]
            values = self._settings.learning_rate * values.clip(-limit, limit)
            for leaf, value in enumerate(values.tolist()):
                self._booster.set_leaf_output(last * head.units + output, leaf, value)
            self._logits[:, output] += values[of_rows]

    def _derivatives(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """Returns each row's loss, and the first and second derivatives by each logit."""
        head = self._head
        if isinstance(head, ObjectiveHead):
            gradients = (self._logits if isinstance(head, QuantileHead) else logits).copy()
            losses = head.differentiate(gradients, self._labels)
            return losses, *head.newton_terms(gradients, self._labels)
        if isinstance(head, RegressionHead):  # Of half the squared error, in the labels' deviations.
            errors = logits - (self._labels.reshape(logits.shape) - head.offset) / head.scale
            return np.square(errors * head.scale).mean(axis=1), errors.astype(np.float32), np.ones((1, head.units), "f")
        gradients = logits.astype(np.float32, order="F")
        losses = head.differentiate(gradients, self._labels)
        distance = np.abs(gradients)  # Either p or 1 - p.
        return losses, gradients, distance * (1 - distance)

    def _best_constant(self) -> np.ndarray:
        head = self._head
        weights = self._relative_weights
        if isinstance(head, ObjectiveHead):
            return head.best_constant(self._labels, weights)
        if isinstance(head, RegressionHead):
            labels = self._labels.reshape(-1, head.units).astype(np.float64)
            return np.asarray(np.average((labels - head.offset) / head.scale, axis=0, weights=weights))
        logits = np.log(np.bincount(self._labels, weights, max(2, head.units)) + 0.5)  # A class may have no rows.
        return np.asarray(np.diff(logits) if head.units == 1 else logits - logits.mean())

    def _make_booster(self, table: Table) -> Any:
        """Returns None if no column can be split, which LightGBM would refuse."""
        lightgbm = import_lightgbm()
        graph = cast(ForestGraph, self.graph)
        threads = graph.settings.intra_op_parallelism_threads
        params = _FIXED | graph.defaults.get("trees.limits", _limits_for(len(table.matrix)))
        if isinstance(self._head, QuantileHead):
            params["min_child_samples"] = max(params["min_child_samples"], self._head.fewest_rows(len(table.matrix)))
        params |= self._settings.for_lightgbm() | {"num_class": self._head.units, "num_threads": threads}
        scores = self._logits.ravel("F")
        dataset = lightgbm.Dataset(
            table.matrix, init_score=scores, categorical_feature=table.categorical, params=params
        )
        dataset.construct()
        if any(dataset.feature_num_bin(index) > 1 for index in range(table.matrix.shape[1])):
            return lightgbm.Booster(params, dataset)
        _log.warning("No feature varies enough to split on, so the trees learn nothing from these rows.")
        return None

    def _new_trees(self) -> str:
        start = self._fetched
        self._fetched = self._booster.current_iteration()
        return str(self._booster.model_to_string(self._fetched - start, start)) if self._fetched > start else ""
