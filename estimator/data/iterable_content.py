"""What can be known of an iterable's data without iterating it, which could use it up or advance an RNG."""

import functools
import logging
import sys
from typing import Any

import numpy as np

from estimator.data.batches import normalise
from estimator.data.checksum import checksum_of, checksum_of_many, derive
from estimator.errors import counted

_log = logging.getLogger(__name__)


class IterableContent:
    """The `description` and `checksum` of an input that is not a Dataset. See `Cursor`.

    Attributes:
        is_portable: Whether a copy of the data on another machine has the same checksum, once that is computed.
            Hugging Face's fingerprints depend on the paths and dates of files.
    """

    def __init__(self, batches: Any) -> None:
        self._batches = None
        self._dataset = None
        self._indices = None
        self.is_portable = True
        self.description = f"a {type(batches).__name__}"
        if isinstance(batches, list | tuple):
            self._batches = batches
            self.description += f", {counted(len(batches), 'batch', 'batches')}"
        elif (torch := sys.modules.get("torch")) and isinstance(batches, torch.utils.data.DataLoader):
            self._dataset = batches.dataset  # Not the loader, whose worker processes must end with the cursor.
            sampler = getattr(batches.batch_sampler, "sampler", batches.sampler)
            if isinstance(sampler, torch.utils.data.SubsetRandomSampler):
                self._indices = sampler.indices
            if (rows := _length(self._dataset if self._indices is None else self._indices)) is not None:
                self.description += f", {counted(rows, 'row', 'rows')}"
        elif _hugging_face_fingerprint(batches):
            self._dataset = batches
            self.description = "a Hugging Face dataset"

    @functools.cached_property
    def checksum(self) -> str | None:
        batches = self._batches
        dataset = self._dataset
        # Each epoch may build its own, so the first must not be kept.
        self._batches = None
        self._dataset = None
        try:
            if batches is not None:
                return checksum_of_many(list(map(normalise, batches)))
            checksum = None if dataset is None else self._dataset_checksum(dataset)
            return checksum if self._indices is None else _subset_checksum(checksum, self._indices)
        except Exception:  # These are the user's objects. If they are faulty too, reading them will say so.
            _log.debug("The input has no checksum.", exc_info=True)
            return None

    def _dataset_checksum(self, dataset: Any) -> str | None:
        """Returns the checksum of the examples that a DataLoader draws from, or failing that, of their number."""
        if fingerprint := _hugging_face_fingerprint(dataset):
            self.is_portable = False
            return checksum_of([fingerprint])
        torch = sys.modules["torch"]
        if isinstance(dataset, torch.utils.data.TensorDataset):
            return checksum_of([dataset.tensors])
        if isinstance(dataset, torch.utils.data.Subset):
            return _subset_checksum(self._dataset_checksum(dataset.dataset), dataset.indices)
        if isinstance(dataset, torch.utils.data.ConcatDataset):
            return derive(checksum_of, map(self._dataset_checksum, dataset.datasets))
        if isinstance(dataset, list | tuple):
            return checksum_of_many(dataset)
        if isinstance(dataset, np.ndarray | torch.Tensor):
            return checksum_of([dataset])
        rows = _length(dataset)
        return None if rows is None else checksum_of([rows])


def _subset_checksum(checksum: str | None, indices: Any) -> str:
    return derive(lambda whole: checksum_of([(*whole, np.sort(np.asarray(indices)))]), [checksum])


def _hugging_face_fingerprint(dataset: Any) -> str | None:
    is_hugging_face = any(kind.__module__.startswith("datasets.") for kind in type(dataset).__mro__)
    return getattr(dataset, "_fingerprint", None) if is_hugging_face else None


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None
