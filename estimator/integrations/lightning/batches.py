"""A LightningModule gets each batch as its loader made it, while the run handles features and labels.

A tensor, a pair of tensors and a dict keep the names that any model would see, so that an export can be served.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from estimator.backends.torch.graph import TorchGraph
from estimator.data import Batch
from estimator.data.batches import fields_of, is_dataclass

_WHOLE = "batch"
_ITEMS = "batch items"  # Those of a list, as a tuple, so that the run looks for rows inside them.


def as_batch(item: Any) -> Batch:
    if isinstance(item, torch.Tensor):
        return {"x": item}, None
    if type(item) is list:
        is_pair = len(item) == 2 and isinstance(item[0], torch.Tensor) and isinstance(item[1], torch.Tensor)
        return ({"x": item[0]}, item[1]) if is_pair else ({_ITEMS: tuple(item)}, None)
    is_plain = type(item) is dict and item.keys() - {"x", _WHOLE, _ITEMS} and not _has_arrays(item)
    return item if is_plain else {_WHOLE: item}, None


def as_item(batch: Batch, graph: TorchGraph) -> Any:
    """Undoes `as_batch`. Arrays, as from a Dataset, become the tensors that a DataLoader would give."""
    features, labels = batch
    if len(features) == 1 and _WHOLE in features:
        return features[_WHOLE]
    if len(features) == 1 and _ITEMS in features:
        return list(features[_ITEMS])
    has_labels = labels is not None and labels is not features.get("labels")
    if _has_arrays(features):
        features, labels = graph.place(batch)
    inputs = features["x"] if len(features) == 1 and "x" in features else features
    return [inputs, labels] if has_labels else inputs


def size_of(item: Any) -> int | None:
    """Returns the length of the first tensor in a batch, which Lightning takes for its size."""
    if isinstance(item, torch.Tensor):
        return len(item) if item.ndim else 1
    if is_dataclass(item):
        item = fields_of(item)
    parts = item.values() if isinstance(item, Mapping) else item
    return next(filter(None, map(size_of, parts)), None) if isinstance(item, Mapping | list | tuple) else None


def _has_arrays(features: dict[str, Any]) -> bool:
    return any(isinstance(value, np.ndarray) for value in features.values())
