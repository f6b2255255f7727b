"""Runs as Lightning and Hugging Face's Trainer count them: gradient accumulation ends with each epoch."""

import contextlib
import math
from collections.abc import Iterator

from estimator.data import Dataset
from estimator.data.loaders import LoaderInput
from estimator.model.update import GradientStep
from estimator.training.request import FitRequest


class EpochStep(GradientStep):
    """A GradientStep that takes no batch of the next epoch, so an epoch's last step may have fewer."""

    def batch_indices(self) -> Iterator[int]:
        cursor = self.input_cursor
        assert cursor is not None
        cursor.peek()
        epoch = cursor.epoch
        yield 0
        for index in range(1, self.batches_per_step):
            if cursor.epochs_done() > epoch:
                return
            yield index

    def steps_for(self, batches: int) -> int:
        length = self.input_cursor and self.input_cursor.epoch_length
        return _steps_for(batches, length or batches or 1, self.batches_per_step)


def planned_steps(request: FitRequest, accumulate_steps: int) -> int | None:
    """Returns the step at which the limits of a `fit` end the run, or None if that cannot be known beforehand."""
    if request.steps is not None:
        return None
    length = epoch_length(request)
    batches = length
    if isinstance(source := request.input_fn, Dataset):
        batches = None if source.spec.auto_repeat and request.repeats_readers else source.batches
    if not (length and batches and request.passes):
        return request.max_steps
    steps = _steps_for(batches * request.passes, length, accumulate_steps)
    return steps if request.max_steps is None else min(steps, request.max_steps)


def epoch_length(request: FitRequest) -> int | None:
    """Returns the number of batches in an epoch of arrays, a Dataset or a DataLoader, if it has a length."""
    source = request.input_fn
    if isinstance(source, Dataset):
        return source.spec.epoch_length
    if isinstance(source, LoaderInput):
        with contextlib.suppress(TypeError):
            return len(source.loader)  # type: ignore[arg-type]
    return None


def _steps_for(batches: int, epoch_length: int, accumulate_steps: int) -> int:
    epochs, rest = divmod(batches, epoch_length)
    return epochs * math.ceil(epoch_length / accumulate_steps) + math.ceil(rest / accumulate_steps)
