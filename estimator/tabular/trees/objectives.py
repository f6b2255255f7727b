"""The heads of a regressor's trees, for other losses than the squared error. Their logits are not standardised."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator.errors import ConfigError, DataError, check_number, listed
from estimator.tabular.layers.heads import Head

OBJECTIVES = ("squared_error", "absolute_error", "quantile", "poisson")

_LEAST_RATE = 1e-30  # Another member of an Ensemble may predict a rate of 0, or less.


class ObjectiveHead(Head):
    """Labels and weights are those of all training rows, and labels have the shape of the logits."""

    @abstractmethod
    def best_constant(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def newton_terms(self, gradients: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the gradients and hessians to grow a tree to, which do not depend on the labels' unit."""

    def _as_scores(self, values: np.ndarray) -> dict[str, Any]:
        return {"scores": values[:, 0] if self.units == 1 else values}


class QuantileHead(ObjectiveHead):
    """The pinball loss, times `factor`. Twice that of the median is the absolute error.

    It has no curvature, so gradients only choose the splits, and a leaf takes the quantile of its rows' residuals
    (Friedman, 2001). `scale` is the unit of `max_delta_step`.
    """

    def __init__(self, units: int, scale: np.ndarray, quantile: float, factor: float = 1) -> None:
        super().__init__(units)
        self.scale = np.broadcast_to(scale, units)
        self._quantile = quantile
        self._factor = factor

    def predictions(self, logits: Any) -> dict[str, Any]:
        return self._as_scores(logits)

    def loss(self, predictions: Mapping[str, Any], labels: np.ndarray) -> Any:
        errors = (predictions["scores"] - labels).reshape(-1, self.units)
        return (errors * self._slopes(errors)).mean(axis=1)

    def differentiate(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        losses: np.ndarray = self.loss({"scores": logits}, labels)
        logits[...] = self._slopes(logits - labels)
        return losses

    def best_constant(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        one_leaf = np.zeros(len(labels), int)
        return np.concatenate([self.leaf_values(one_leaf, column, weights) for column in labels.T])

    def newton_terms(self, gradients: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return gradients, np.ones((1, self.units))

    def fewest_rows(self, rows: int) -> int:
        """A leaf needs a few rows beyond its quantile, or its value lies too near the median."""
        return min(round(2 / min(self._quantile, 1 - self._quantile)), rows // 10)

    def leaf_values(self, leaves: np.ndarray, residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns the weighted quantile of the residuals in each leaf, given each row's leaf."""
        order = np.lexsort((residuals, leaves))
        totals = np.bincount(leaves, weights)
        ranks = totals.cumsum() - (1 - self._quantile) * totals
        return residuals[order[weights[order].cumsum(dtype=np.float64).searchsorted(ranks)]]

    def _slopes(self, errors: np.ndarray) -> np.ndarray:
        return self._factor * np.sign(errors) * np.where(errors > 0, 1 - self._quantile, self._quantile)


class PoissonHead(ObjectiveHead):
    """The Poisson deviance. A logit is the logarithm of the expected label."""

    def predictions(self, logits: Any) -> dict[str, Any]:
        return self._as_scores(np.exp(logits))

    def loss(self, predictions: Mapping[str, Any], labels: np.ndarray) -> Any:
        _refuse_negative(labels)
        rates = np.maximum(predictions["scores"], _LEAST_RATE, dtype=np.float64)
        deviances = 2 * (labels * np.log(np.where(labels > 0, labels / rates, 1)) - labels + rates)
        return deviances.reshape(-1, self.units).mean(axis=1)

    def differentiate(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        rates = np.exp(logits)
        logits[...] = 2 * (rates - labels)
        return np.asarray(self.loss({"scores": rates}, labels))

    def best_constant(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        _refuse_negative(labels)
        return np.log(np.maximum(np.average(labels, axis=0, weights=weights), _LEAST_RATE))

    def newton_terms(self, gradients: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The hessian is twice the rate. Rate plus label is the same at the optimum, and keeps a leaf within ±2."""
        unit = np.maximum(2 * labels.mean(axis=0), _LEAST_RATE)
        return gradients / unit, (gradients / 2 + 2 * labels) / unit


def check(objective: str, quantile: float | None) -> None:
    if objective not in OBJECTIVES:
        raise ConfigError(f"objective must be one of {listed(OBJECTIVES)}, not {objective!r}.", argument="objective")
    if (objective == "quantile") != (quantile is not None):
        raise ConfigError(
            f"objective='quantile' and a quantile, such as 0.9, go together, but objective is {objective!r} and "
            f"quantile is {quantile!r}. Give both or neither.",
            argument="quantile",
        )
    if quantile is not None:
        check_number("quantile", quantile, positive=True)
        if quantile >= 1:
            raise ConfigError(f"quantile must be above 0 and below 1, not {quantile!r}.", argument="quantile")


def _refuse_negative(labels: np.ndarray) -> None:
    if (labels < 0).any():
        raise DataError(
            f"objective='poisson' needs labels of 0 or more, but one is {labels.min():g}. "
            "Correct it, or choose another objective."
        )
