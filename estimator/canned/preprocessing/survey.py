"""A look through the training data before training, which costs the training none of it."""

import copy
import logging
from collections.abc import Iterator, Sized

from estimator.core.feed import Feed, Rewindable
from estimator.data import Dataset, InputFn, count_rows
from estimator.data.batches import Batch, leaves
from estimator.data.dataset import one_pass

# How much is read of an input that may never end. A stream's share waits in memory until training has used it.
_MOST_EXAMPLES = 50_000
_MOST_BYTES = 256 << 20

_log = logging.getLogger(__name__)


def survey(input_fn: InputFn) -> Iterator[Batch]:
    """Yields one epoch of a Dataset, all of an input that has a length, and the start of any other."""
    source = input_fn()
    if isinstance(source, Dataset):
        yield from one_pass(source)
        return
    taken: list[Batch] = []
    examples = size = 0
    for batch in Feed(lambda: source, seed=0)():
        if isinstance(source, Iterator):
            taken.append(copy.deepcopy(batch))  # A generator may refill the same arrays.
        yield batch
        if isinstance(source, Iterator) or not isinstance(source, Sized):
            examples += max(1, count_rows(batch[0]))
            size += sum(getattr(leaf, "nbytes", 0) for leaf in leaves(batch))
            if examples >= _MOST_EXAMPLES or size >= _MOST_BYTES:
                _log.info("The input has no known end, so scaling and classes come from its first %d rows.", examples)
                break
    if isinstance(source, Iterator) and isinstance(input_fn, Rewindable):
        input_fn.rewind(taken, source)
