"""The Step of a TorchEstimator: forward, backward and update, for one loss and one optimizer."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from estimator.backends.torch.convert import Outputs, lent
from estimator.backends.torch.graph import TorchGraph
from estimator.backends.torch.optimizer import FullUpdater
from estimator.core import batch_errors
from estimator.core.context import Context, Objective, as_objective
from estimator.core.feed import Batch
from estimator.core.gradients import agree_on_culprit, first_non_finite
from estimator.core.step import StandardInputStep
from estimator.data import count_rows
from estimator.distribute import Distribution
from estimator.errors import ConfigError
from estimator.estimator import Estimator
from monitors.nan_loss import CULPRIT, GUARD


class TorchStep(StandardInputStep):
    """Minimises `objective(module, features, labels, context)`."""

    graph: TorchGraph

    def __init__(
        self,
        dataset_fn: Callable[[], Any],
        objective: Callable[..., Any],
        updater: FullUpdater,
        distribution: Distribution | None = None,
        *,
        accumulate_steps: int = 1,
        trained_on: batch_errors.Layout | None = None,
    ) -> None:
        super().__init__(dataset_fn, distribution)
        self.updater = updater
        self._module, self._objective = self.graph.variables, objective
        self._accumulate_steps, self._trained_on = accumulate_steps, trained_on
        self._transforms = getattr(self._feed.transform, "__func__", None) is not Estimator.transform

    def __call__(self, requests: Sequence[str] = ()) -> Mapping[str, Any]:
        guarded = GUARD in requests
        if self._transforms:
            self.graph.reseed("transform", self.graph.steps_done, self.distribution.rank)
        batches = self._next_batches(self._accumulate_steps)
        if isinstance(self.updater.optimizer, torch.optim.LBFGS):
            batches = lent(batches)
        roll_back = self._remember_state() if guarded else None
        loss, logged = self._renew_gradients(batches)
        outputs = {"loss": loss, **self.updater.rates(), **logged}

        # Looking makes the host wait for a GPU, so there it is done only on request.
        bad = (guarded or not loss.is_cuda) and not self._is_finite(loss, gradients_too=guarded)
        if bad:
            outputs[CULPRIT] = self._culprit(batches)
        if guarded:
            outputs[GUARD] = bad
        if bad and roll_back:
            roll_back()
            self.updater.skip()
        else:
            self.updater.apply(lambda: self._renew_gradients(batches)[0])
        return Outputs(outputs)

    def _evaluation_end(self, name: str | None, metrics: Mapping[str, Any]) -> None:
        if name is None:
            self.updater.note_validation(metrics["loss"])

    def state_dict(self) -> dict[str, Any]:
        return self.updater.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updater.load_state_dict(state)

    def _renew_gradients(self, batches: list[Batch]) -> tuple[torch.Tensor, dict[str, Any]]:
        self.updater.clear()
        return self._mean_gradients(batches)

    def _mean_gradients(self, batches: list[Batch]) -> tuple[torch.Tensor, dict[str, Any]]:
        """Leaves the gradients that one batch of all the rows would give. Returns its loss, and what was logged."""
        if len(batches) == 1:
            objective, context = self._forward(batches[0], 0)
            self.updater.backward(objective.loss)
            return objective.loss.detach(), context.logged
        rows = [count_rows(features) for features, _ in batches]
        loss: Any = 0.0
        total: Any = 0.0
        for piece, batch in enumerate(batches):
            objective, context = self._forward(batch, piece)
            # The true denominator is known only at the end. Until then, the rows keep half precision in range.
            share = (rows[piece] if objective.weight is None else objective.weight) / sum(rows)
            self.updater.backward(objective.loss * share)
            loss, total = loss + objective.loss.detach().float() * share, total + share
        total = total + (total == 0)
        with torch.no_grad():
            for gradient in self.updater.gradients().values():
                gradient.div_(total)
        return loss / total, context.logged

    def _forward(self, batch: Batch, piece: int) -> tuple[Objective, Context]:
        graph = self.graph
        features, labels = graph.place(batch)
        context = graph.context(training=True, rank=self.distribution.rank, piece=piece)
        try:
            with graph.autocast():
                objective = as_objective(self._objective(self._module, features, labels, context))
        except Exception:  # Entered only now, so that a step that works pays nothing for it.
            with batch_errors.explained(features, self._trained_on, lacks_labels=labels is None):
                raise
        if not isinstance(objective.loss, torch.Tensor) or objective.loss.ndim:
            found = getattr(objective.loss, "shape", type(objective.loss).__name__)
            raise ConfigError(f"objective must give the batch's mean loss as a scalar tensor, not {found}.")
        for name, value in context.state.items():
            graph.state[name] = torch.as_tensor(value).detach()
        return objective, context

    def _is_finite(self, loss: torch.Tensor, *, gradients_too: bool) -> bool:
        if not gradients_too or self.updater.scales_loss:
            return math.isfinite(loss.item())
        tensors = [loss, *(g.coalesce().values() if g.is_sparse else g for g in self.updater.gradients().values())]
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())

    def _culprit(self, batches: list[Batch]) -> str | None:
        parameters = dict(self.graph.variables.named_parameters())
        suspects = self.graph.to_host((batches, parameters, self.updater.gradients()))
        return agree_on_culprit(self.distribution, first_non_finite(*suspects))

    def _remember_state(self) -> Callable[[], None]:
        """Returns a function that undoes what a bad batch did to batch-norm statistics and their like."""
        graph = self.graph
        buffers = {name: buffer.clone() for name, buffer in graph.variables.named_buffers()}
        state = {name: value.clone() for name, value in graph.state.items()}

        def roll_back() -> None:
            graph.state.update(state)
            for name, value in buffers.items():
                graph.variables.get_buffer(name).data = value

        return roll_back
