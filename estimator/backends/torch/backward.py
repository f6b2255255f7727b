"""Makes a plain `loss.backward()` in the user's code scale the loss, and average the gradients over the workers.

When the call returns, the gradients are those that one process would have in full precision. So whatever the user then
does with them, such as clipping by hand, needs no change for float16 or for a cluster.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from estimator.backends.torch.buffers import PURPOSE
from estimator.backends.torch.parallel import sum_sparse_gradients
from estimator.distribute.data_parallel import DataParallel
from estimator.errors import ConfigError

_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward)


class InterceptedBackward(TorchFunctionMode):
    """In its block, `backward(losses, ...)` calls `wrapper(backward, losses, ...)`. Operations cost a bit more."""

    def __init__(self, wrapper: Callable[..., None]) -> None:
        super().__init__()
        self._wrapper = wrapper

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _BACKWARDS:
            return self._wrapper(function, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


class GradientAverager:
    """Averages gradients during one step, in which this worker has so many `rows`.

    Each exchange begins with a message of one size that says where the worker is. Workers that have taken different
    branches of the user's code then get an error, and not a hang or a wrong sum.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], distribution: DataParallel, rows: int) -> None:
        self._parameters = parameters
        self._distribution = distribution
        self._rows = rows

    def average(self, candidates: Sequence[torch.Tensor]) -> None:
        """Replaces the gradients of these parameters by the workers' mean. One that no worker has stays None."""
        chosen = {each for each in candidates if each.grad is not None}
        is_sparse = [each in chosen and each.grad.is_sparse for each in self._parameters]  # type: ignore[union-attr]
        total, *counts = self.meet(1, [each in chosen for each in self._parameters] + is_sparse)
        share = self._rows / (total or 1)
        reached = zip(self._parameters, counts, counts[len(self._parameters) :], strict=False)
        sparse = []
        by_type: dict[torch.dtype, list[torch.Tensor]] = {}
        for parameter, count, sparse_count in reached:
            if sparse_count:
                parameter.grad = parameter.grad * share if share and parameter.grad is not None else None
                sparse.append(parameter)
            elif count:
                by_type.setdefault(parameter.dtype, []).append(parameter)
        for parameters in by_type.values():
            self._sum_dense(parameters, share)
        if sparse:
            sum_sparse_gradients(sparse, self._distribution)

    def meet(self, place: int, flags: Sequence[bool] = ()) -> list[int]:
        """Returns the sums of the workers' rows and flags. `place` is a number that must be the same on them all."""
        message = torch.zeros(3 + 2 * len(self._parameters), dtype=torch.int64)
        message[: 3 + len(flags)] = torch.tensor([place, place**2, self._rows, *flags])
        self._distribution.group.sum(message, PURPOSE)
        places, squares, *sums = message.tolist()
        if places**2 != squares * self._distribution.num_replicas:
            raise ConfigError(
                "The workers made different calls of backward() and step() in one training step, so their weights "
                "would drift apart. Branch only on what they all share, such as context.step, and not on a loss."
            )
        return sums

    def _sum_dense(self, parameters: list[torch.Tensor], share: float) -> None:
        parts = [torch.zeros_like(each) if each.grad is None or not share else each.grad for each in parameters]
        sums = torch.cat([part.detach().flatten() for part in parts]).mul_(share)
        self._distribution.group.sum(sums, PURPOSE)
        for parameter, mean in zip(parameters, sums.split([each.numel() for each in parameters]), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(mean.view(parameter.shape))
