"""Gradients of NumPy code, through the autograd package. Imported on first use: canned models never need it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from autograd import make_vjp
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.tracer import getval, isbox

from estimator.errors import ConfigError
from estimator.model.context import Context, Objective, as_objective

_UNTRACEABLE = (
    "The model passes a variable to a plain numpy function, such as numpy.dot, that cannot be differentiated. "
    "Write `import autograd.numpy as np`, or use operators such as @."
)


class _Variable(ArrayBox):
    """A traced variable that refuses to become an array of objects, on which NumPy is thousands of times slower."""

    __slots__ = ()

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise ConfigError(_UNTRACEABLE)


_Variable.register(_Variable)


def differentiate(loss_fn: Callable[[Context], Any], context: Context) -> tuple[Objective, dict[str, np.ndarray]]:
    """Returns the objective that `loss_fn` computes from `context.variables`, and its gradient for each of them."""
    variables = context.variables
    objectives = []

    def traced(boxes: Any) -> Any:
        traces = (_Variable(box._value, box._trace, box._node) for box in boxes)  # noqa: SLF001
        context.variables = dict(zip(variables, traces, strict=True))
        objective = as_objective(loss_fn(context))
        objectives.append(objective)
        if any(getattr(value, "dtype", None) == np.object_ and _holds_traces(value) for value in _outputs(objective)):
            raise ConfigError(_UNTRACEABLE)
        if np.ndim(getval(objective.loss)):
            raise ConfigError(f"An objective's loss is one number, but this one has shape {objective.loss.shape}.")
        if not isbox(objective.loss):
            raise ConfigError("The loss does not depend on any variable, so there is nothing to train.")
        return objective.loss

    try:
        pull_back, loss = make_vjp(traced)(tuple(variables.values()))
    except (TypeError, ValueError) as error:
        if "ArrayBox" in str(error) or "setting an array element with a sequence" in str(error):
            raise ConfigError(f"{_UNTRACEABLE} NumPy said: {error}") from error
        raise
    finally:
        context.variables = variables
    for values in (context.state, context.logged):
        values.update({name: getval(value) for name, value in values.items()})
    gradients = dict(zip(variables, pull_back(np.ones_like(loss)), strict=True))
    return Objective(loss, weight=getval(objectives[0].weight)), gradients


def _outputs(objective: Objective) -> list[Any]:
    return [objective.loss, *(objective.predictions or {}).values()]


def _holds_traces(array: np.ndarray) -> bool:
    return bool(array.size) and isbox(array.flat[0])
