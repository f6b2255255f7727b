"""Finds how many tokens a model's own loss is the mean of, and keeps a batch with none out of the gradients."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from estimator.model import tokens
from estimator.model.context import Context, Objective, as_objective

Method = TypeVar("Method", bound=Callable[..., Objective])

_LOSSES = (functional.cross_entropy, functional.nll_loss)


class _Means(TorchFunctionMode):
    """Notes each mean that torch's losses take over class labels, with its denominator."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Objective] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        result = function(*args, **options)
        if function in _LOSSES and options.get("reduction", "mean") == "mean" and not args[1].is_floating_point():
            counted = args[1] != options.get("ignore_index", -100)
            if options.get("weight") is not None:
                counted = counted * options["weight"][args[1].long() * counted]
            self.found.append(Objective(result, weight=counted.sum()))
        return result


def states_weight(objective: Method) -> Method:
    """Marks an `objective` that always gives its weight. It is spared the counting, which slows every operation."""
    vars(objective)["states_weight"] = True
    return objective


def counting_tokens(objective: Callable[..., Any]) -> Callable[..., Objective]:
    """Gives an Objective that has no weight the denominator of its cross-entropy, if there is no doubt which that is.

    It is read from the call itself, so it is right however the model shifts, masks or makes its labels.
    """
    if getattr(objective, "states_weight", False):
        return objective

    def call(*arguments: Any) -> Objective:
        with _Means() as means:
            result = as_objective(objective(*arguments))
        found = [each for each in means.found if each.loss is result.loss] or means.found
        if result.weight is None and found and all(each.weight == found[0].weight for each in found[1:]):
            return Objective(result.loss, weight=found[0].weight, predictions=result.predictions)
        return result

    return call


def for_training(objective: Callable[..., Any], *, counts: bool) -> Callable[..., Objective]:
    """Wraps an `objective` of the user's own. With `counts`, it gets its tokens as its weight, or is refused."""
    objective = counting_tokens(objective) if counts else objective

    def call(module: Any, features: Any, labels: Any, context: Context) -> Objective:
        result = as_objective(objective(module, features, labels, context))
        if counts and result.weight is None and tokens.is_padded(features, labels):
            raise tokens.unknown_weight()
        is_empty = not (tokens.has_labels(features, labels) if result.weight is None else result.weight)
        return Objective(_without_nan(result.loss), weight=result.weight) if is_empty else result

    return call


def _without_nan(loss: torch.Tensor) -> torch.Tensor:
    """Returns a mean over nothing as 0, and has its backward pass give 0 wherever it would give NaN.

    That pass cannot be left out, as other workers wait for it.
    """
    seen = set()
    nodes = [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(lambda gradients, _: tuple(map(_finite, gradients)))
            nodes += [each for each, _ in node.next_functions]
    return _finite(loss)


def _finite(tensor: Any) -> Any:
    is_plain = tensor is not None and tensor.layout is torch.strided
    return tensor.nan_to_num(0, 0, 0) if is_plain else tensor
