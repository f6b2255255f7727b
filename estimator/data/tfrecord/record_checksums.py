"""Notes each record's CRC while its file is indexed, so that the input's checksum needs no second pass."""

import array
from collections.abc import Callable, Iterator

import numpy as np

from estimator.data.tfrecord.records import Records


class RecordChecksums:
    """The CRCs of one file's records. Pass its chunks through `watch`, and give `add` the bounds found in them."""

    def __init__(self, crcs_of: Callable[[Records], np.ndarray], crcs: "array.array[int]") -> None:
        self._crcs_of = crcs_of
        self._crcs = crcs
        self._pending = bytearray()  # What has been read since the last bound.
        self._last_bound: int | None = None

    def watch(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._pending += chunk
            yield chunk

    def add(self, bounds: np.ndarray) -> None:
        if not len(bounds):
            return
        edges = bounds if self._last_bound is None else np.append(0, bounds - self._last_bound)
        if len(edges) > 1:
            crcs = self._crcs_of(Records(np.frombuffer(self._pending, np.uint8), edges[:-1], edges[1:]))
            self._crcs.frombytes(crcs.astype(np.uint32).tobytes())
        self._pending = self._pending[edges[-1] :]
        self._last_bound = int(bounds[-1])
