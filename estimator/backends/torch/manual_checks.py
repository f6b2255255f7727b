"""Refuses a `train_step` that would pass over the estimator's options, or that a rerun could not go on with."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from estimator.backends.torch import slots
from estimator.errors import ConfigError


class CheckedTrainStep:
    """Stands in for `model.train_step`."""

    def __init__(self, model: Any, optimizers: list[Any]) -> None:
        self._model = model
        self._optimizers = optimizers
        self._options = [name for name in ("optimizer", "scheduler", "gradient_clip_norm") if getattr(model, name)]
        self._is_first = True

    def __call__(self, module: nn.Module, *arguments: Any) -> Mapping[str, Any]:
        before = self._schedulers()
        if self._is_first and self._options:
            outputs = self._call_watching_optimizers(module, *arguments)
        else:
            outputs = self._model.train_step(module, *arguments)
        self._is_first = False
        if self._schedulers() - before:
            raise ConfigError(
                "train_step makes a scheduler, which a resumed run could not join to its optimizer. Make it in "
                "make_optimizer and keep it in an attribute, or give it to the Estimator as `scheduler`."
            )
        return outputs

    def _schedulers(self) -> set[Any]:
        """Returns those in the model's attributes, and for any elsewhere, the optimizers that they have marked."""
        kept = [each for each in vars(self._model).values() if isinstance(each, LRScheduler)]
        marked = [each for each in self._optimizers if hasattr(each.step, "_wrapped_by_lr_sched")]
        return {*marked, *(each for each in kept if each.optimizer in self._optimizers)}

    def _call_watching_optimizers(self, module: nn.Module, *arguments: Any) -> Mapping[str, Any]:
        stepped = []
        with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(optimizer)):
            outputs = self._model.train_step(module, *arguments)
        parameters = set(module.parameters())
        updating = [each for each in stepped if parameters.intersection(slots.parameters_of(each))]
        if updating and not any(_holds(given, each) for given in self._optimizers for each in stepped):
            raise ConfigError(
                f"train_step steps its own {type(updating[0]).__name__} and none of the optimizers that it is given, "
                f"so {' and '.join(self._options)} would have no effect. Return your optimizers from make_optimizer."
            )
        return outputs


def _holds(wrapper: Any, optimizer: Any) -> bool:
    return wrapper is optimizer or any(_holds(each, optimizer) for each in slots.inner_optimizers(wrapper).values())
