"""Trees need all training rows at once, and meet the same held-out rows again and again. Each is encoded only once."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from estimator.data import Batch, Dataset, SparseTensor
from estimator.data.batches import leaves
from estimator.data.checksum import checksum_of
from estimator.data.cursor import DatasetCursor, peek_or_none
from estimator.data.dataset import one_pass
from estimator.errors import DataError
from estimator.model.feed import Feed
from estimator.tabular.trees.forest import Forest

MATRIX = "input_layer"

_MAX_HELD_OUT_BYTES = 1 << 30
_MAYBE_ENDLESS_BATCHES = 20_000

_log = logging.getLogger(__name__)


def epochs_of(feed: Feed) -> int | None:
    """Returns how many passes `fit` and the input ask for together, or None for no end."""
    cursor = feed.preview()
    return cursor.settings()["num_epochs"] if isinstance(cursor, DatasetCursor) else feed.num_epochs


def read_once(feed: Feed) -> list[Batch]:
    """Returns one encoded pass. That of a Dataset is in the order of its source, whatever its batches and shuffling."""
    import psutil

    batches = []
    room = psutil.virtual_memory().available // 2  # Joining the batches copies them.
    for batch in _one_pass(feed):
        features, labels = feed.transform(*batch)
        if labels is None:
            raise DataError("The input has no labels. Give y, or name the label column.")
        batches.append((features, labels))
        room -= features[MATRIX].nbytes
        if room < 0:
            raise DataError(
                f"Trees hold every training row in memory, and it ran short after {len(batches):,} batches. "
                "If the input repeats for ever, make it a single pass. Otherwise use fewer rows or columns."
            )
        if len(batches) == _MAYBE_ENDLESS_BATCHES:
            _log.warning("Trees read all the input before the first step. If it repeats for ever, make it one pass.")
    return batches


def _one_pass(feed: Feed) -> Iterator[Batch]:
    cursor = feed.preview()
    if isinstance(cursor, DatasetCursor):
        dataset: Dataset = feed.input_fn()
        yield from one_pass(dataset)
        return
    while peek_or_none(cursor) is not None and cursor.epoch == 0:
        yield cursor.take()


class HeldOutBatches:
    """Knows by their content the batches that are evaluated during training, and has the forest keep their scores."""

    def __init__(self, forest: Forest, encode: Callable[[Any, Any], Batch]) -> None:
        self._forest = forest
        self._encode = encode
        self._encoded: dict[str, Batch] = {}
        self._room = _MAX_HELD_OUT_BYTES

    def encode(self, features: Any, labels: Any) -> Batch:
        if not all(isinstance(leaf, np.ndarray | SparseTensor) for leaf in leaves((features, labels))):
            return self._encode(features, labels)  # A checksum does not see into other objects.
        key = checksum_of([(features, labels)])
        if (batch := self._encoded.get(key)) is None:
            batch = self._encode(features, labels)
            if self._room > 0:
                matrix = batch[0][MATRIX]
                self._encoded[key] = batch
                self._room -= matrix.nbytes
                self._forest.keep_scores(matrix)
        return dict(batch[0]), batch[1]
