"""The order of an epoch, as a function of (seed, epoch) alone, so that any position in it can be looked up."""

import numpy as np

_SHUFFLE, _WINDOW, MAP = range(3)


def generator(seed: int, *key: int) -> np.random.Generator:
    """Returns a generator that shares nothing with those of other keys, or with the model's."""
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=(0xDA7A, *key)))


class Order:
    """Maps positions in an epoch to row numbers. This base class does not shuffle."""

    def __init__(self, length: int, window_rows: int) -> None:
        self._length = length
        self._window_rows = window_rows

    def rows(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop)

    def window_end(self, start: int) -> int:
        """Returns the end of the window, the rows read in one go, that holds position `start`."""
        return min(start + self._window_rows, self._length)


class FullShuffle(Order):
    def __init__(self, length: int, window_rows: int, seed: int, epoch: int) -> None:
        super().__init__(length, window_rows)
        self._permutation = generator(seed, _SHUFFLE, epoch).permutation(length)

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._permutation[start:stop]


class BlockShuffle(Order):
    """Deals blocks from all over the source into windows, and shuffles the rows of each window.

    Only one window is ever in memory, yet a batch mixes hundreds of regions of the file.
    """

    def __init__(self, length: int, window_rows: int, block_rows: int, seed: int, epoch: int) -> None:
        super().__init__(length, window_rows)
        self._block_rows = block_rows
        self._seed = seed
        self._epoch = epoch
        starts = generator(seed, _SHUFFLE, epoch).permutation(np.arange(0, length, block_rows))
        self._windows = np.array_split(starts, min(len(starts), -(-length // window_rows)))
        self._bounds = np.cumsum([0, *(np.minimum(block_rows, length - window).sum() for window in self._windows)])

    def rows(self, start: int, stop: int) -> np.ndarray:
        first = self._window_of(start)
        rows = np.concatenate([self._shuffled(window) for window in range(first, self._window_of(stop - 1) + 1)])
        return rows[start - self._bounds[first] : stop - self._bounds[first]]

    def window_end(self, start: int) -> int:
        return int(self._bounds[self._window_of(start) + 1])

    def _window_of(self, position: int) -> int:
        return int(np.searchsorted(self._bounds, position, "right")) - 1

    def _shuffled(self, window: int) -> np.ndarray:
        rows = (self._windows[window][:, None] + np.arange(self._block_rows)).ravel()
        return generator(self._seed, _WINDOW, self._epoch, window).permutation(rows[rows < self._length])
