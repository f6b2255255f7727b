"""Losses that are means over tokens, where a label of -100 marks a token that does not count."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator.data.batches import count_rows, map_leaves
from estimator.errors import ConfigError
from estimator.metrics.classification import IGNORED_LABEL


def sum_over_tokens(losses: Any, features: Any, labels: Any, by_example: Any) -> tuple[Any, Any]:
    """Returns the sum of one loss for each token and their number, both weighted by any `by_example`.

    The losses have the labels' shape or are flattened, and may lack each row's first token, as a causal model's do.
    """
    shape = tuple(getattr(losses, "shape", ()))
    matches = [found for each in _label_arrays(features, labels) if (found := _aligned(each, shape)) is not None]
    if len(matches) != 1:
        raise ConfigError(
            f"loss must return one value for each of {count_rows(features, labels, losses)} examples, or for each "
            f"token of one array of labels, but returned shape {shape}. Do not average over the batch, and check for "
            "shapes [n] and [n, 1], which broadcast to [n, n]."
        )
    targets = matches[0]
    counted = (targets != IGNORED_LABEL) | (not _is_signed(targets))
    counted = counted.reshape(*targets.shape[: max(2, len(shape))], -1).any(-1).reshape(len(targets), -1)
    losses = _zeroed(losses.reshape(counted.shape), counted)
    if by_example is None:
        return losses.sum(), counted.sum()
    return (losses * by_example[:, None]).sum(), (counted * by_example[:, None]).sum()


def has_labels(features: Any, labels: Any) -> Any:
    """Tells, without leaving the device, whether a batch is other than tokens of which none counts."""
    found: Any = False
    for each in _label_arrays(features, labels):
        if each.ndim < 2 or not _is_signed(each):
            return True
        found = found | (each != IGNORED_LABEL).any()
    return True if found is False else found


def is_padded(features: Any, labels: Any) -> bool:
    """Tells whether any label is marked as not counting. A regression's labels would have other negative values too."""
    negatives = [each[each < 0] for each in _label_arrays(features, labels) if _is_signed(each)]
    return any(len(each) and (each == IGNORED_LABEL).all() for each in negatives)


def unknown_weight() -> ConfigError:
    return ConfigError(
        "The labels hold -100, and batches must be weighed against each other, but `objective` does not say how many "
        "tokens its mean is over. Return Objective(loss, weight=(labels != -100).sum()), with labels[:, 1:] for a "
        "model that shifts them, or weight=len(labels) for a mean over the rows."
    )


def _label_arrays(features: Any, labels: Any) -> list[Any]:
    """If a batch has no labels, they may be among its features, as Hugging Face's collators have them."""
    if labels is None and isinstance(features, Mapping):
        labels = [value for name, value in features.items() if re.search("label|target", str(name))]
    leaves: list[Any] = []
    map_leaves(leaves.append, labels)
    return [leaf for leaf in leaves if getattr(leaf, "ndim", 0)]


def _aligned(labels: Any, shape: tuple[int, ...]) -> Any:
    """Returns the labels that losses of this shape are for, or None."""
    for each in (labels, labels[:, 1:]) if labels.ndim > 1 and shape else ():
        is_flat = shape == (each.shape[0] * each.shape[1],)
        if is_flat or (len(shape) > 1 and shape == tuple(each.shape[: len(shape)])):
            return each
    return None


def _is_signed(labels: Any) -> bool:
    return str(labels.dtype).removeprefix("torch.").startswith("int")


def _zeroed(losses: Any, counted: Any) -> Any:
    """Multiplying would not do: optax gives NaN for a label of -100."""
    if hasattr(losses, "masked_fill"):
        return losses.masked_fill(~counted, 0)
    if isinstance(counted, np.ndarray):
        from autograd.numpy import where

        return where(counted, losses, 0)
    return counted.__array_namespace__().where(counted, losses, 0)
