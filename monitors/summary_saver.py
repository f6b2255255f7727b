from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monitors.every_n import EveryN
from monitors.nan_loss import CULPRIT, GUARD, SKIPPED
from monitors.session import BATCH, MICROBATCHES


class SummarySaver(EveryN):
    """Charts the loss, the learning rate and whatever the model logs, every `save_steps` steps.

    `loss_max` is the highest loss since the last point, so that no spike falls between two.

    `summary_op` names further outputs or variables to chart: a single number as a curve, an array as a histogram.
    `SummarySaver("grad_norm")` charts the norm of the gradients. A histogram counts only finite values.
    With `histograms`, every trainable variable gets one.
    """

    def __init__(
        self, summary_op: str | Sequence[str] | None = None, save_steps: int = 100, *, histograms: bool = False
    ) -> None:
        super().__init__(save_steps)
        self.save_steps = save_steps
        self.histograms = histograms
        self.summary_op = [summary_op] if isinstance(summary_op, str) else list(summary_op or ())
        self._unchecked = list(self.summary_op)

    def every_n_step_begin(self, step: int) -> list[str]:
        return self.summary_op + (self.session.variable_names(trainable_only=True) if self.histograms else [])

    def every_n_step_end(self, step: int, output: Mapping[str, Any]) -> None:
        wanted = self.every_n_step_begin(step)
        variables = self.session.variable_names()
        scalars = {}
        for name in output:
            is_charted = name in wanted if name in variables else name not in (GUARD, CULPRIT) and SKIPPED not in output
            if not is_charted:
                continue
            if name in (BATCH, MICROBATCHES) and isinstance(output[name], tuple | list):  # Another monitor's request.
                continue
            value = np.asarray(output[name])
            if value.dtype.kind in "OSU":
                continue
            if value.size == 1:
                scalars[name] = float(value.item())
            elif name in wanted:
                self.session.write_histogram(step, name, value)
        if step > 1 and (highest := self.session.highest_loss(step - self.save_steps + 1, step)) is not None:
            scalars["loss_max"] = highest
        self.session.write_scalars(step, scalars)
