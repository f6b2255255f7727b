"""The outputs of a gradient step that cost time, and so are made only when a monitor asks for them."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from estimator.data import Batch
from estimator.data.batches import map_leaves
from monitors.session import BATCH, GRAD_NORM, MICROBATCHES

ON_REQUEST = frozenset({GRAD_NORM, BATCH, MICROBATCHES})


def batch_outputs(wanted: Collection[str], microbatches: list[Batch], to_host: Callable[[Any], Any]) -> dict[str, Any]:
    """Copies the batches. Call it before the forward pass, in which an in-place layer may change them."""

    def copied(batch: Batch) -> Batch:
        return map_leaves(copy.deepcopy, to_host(tuple(batch)))

    outputs: dict[str, Any] = {}
    if BATCH in wanted:  # The last, as it is the one that the logged values come from.
        outputs[BATCH] = copied(microbatches[-1]) if microbatches else None
    if MICROBATCHES in wanted:
        outputs[MICROBATCHES] = list(map(copied, microbatches))
    return outputs


def total_norm(norms: Mapping[str, float]) -> float:
    """Returns the norm of all the gradients together, which is what `gradient_clip_norm` limits."""
    return math.hypot(*norms.values())
