"""The Predictor of a TransformersEstimator, whose exports `from_pretrained` and `pipeline` load."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from estimator.data import InputFn
from estimator.inference.predictor import Predictor
from estimator.integrations.transformers.models import without_peft
from estimator.model.context import Objective
from estimator.run.checkpoints.attachments import Attach


@dataclasses.dataclass(frozen=True, eq=False)
class TransformersPredictor(Predictor):
    """Without `has_metrics`, an evaluation leaves the logits on the device. A language model's are huge."""

    tokenizer: Any = None
    has_metrics: bool = True

    def measure(self, input_fn: InputFn, steps: int | None, metrics: Mapping[str, Any], *args: Any, **more: Any) -> Any:
        predictor = dataclasses.replace(self, has_metrics=bool(metrics))
        return Predictor.measure(predictor, input_fn, steps, metrics, *args, **more)

    @property
    def objective(self) -> Callable[..., Any]:
        return self.model.objective if self.has_metrics else self._loss_alone

    def export_attachments(self) -> Attach:
        return self._save_pretrained

    def _loss_alone(self, *arguments: Any) -> Objective:
        return dataclasses.replace(self.model.objective(*arguments), predictions=None)

    def _save_pretrained(self, folder: Path) -> None:
        """Adapters come with their base model, whose head and labels may be unlike any that could be downloaded."""
        graph = self.weights.graph_for({})
        with self.weights.running(graph):
            module = _sharing_tensors(graph.variables)
            if without_peft(module) is not module:
                module.save_pretrained(folder)
                module = module.unload() if hasattr(module, "unload") else without_peft(module)
            module.save_pretrained(folder)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)


def _sharing_tensors(module: Any) -> Any:
    """Returns a copy that costs no memory. Saving writes to a model's config, and unloading takes its layers apart."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})
