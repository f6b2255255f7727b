"""Context, which a model's methods get with each call, and Objective, which `objective` returns."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any


class Context:
    """The mode, step, random generator and non-trainable state of one call to a model.

    Attributes:
        training: False while building, evaluating and predicting.
        step: The step being taken, counted from 1. Outside training, the number of steps done.
        epoch: The passes over the input completed before this step, from 0. Outside training, that of the last step.
        variables: The trainable variables, for a `loss_fn`, which gets no others.
        state: Arrays that are saved but not trained. Create them in `build`; assign new values while training.
        logged: What `log` has been given.
    """

    __slots__ = ("_make_rng", "_rng", "epoch", "logged", "state", "step", "training", "variables")

    def __init__(
        self,
        *,
        training: bool,
        step: int,
        variables: Any,
        state: dict[str, Any],
        make_rng: Callable[[], Any],
        epoch: int = 0,
    ) -> None:
        self.epoch = epoch
        self.training = training
        self.step = step
        self.variables = variables
        self.state = state
        self.logged: dict[str, Any] = {}
        self._make_rng = make_rng
        self._rng = None

    @property
    def rng(self) -> Any:
        """A generator derived from the seed, the step and the rank. It has no history, so a rerun draws the same."""
        if self._rng is None:
            self._rng = self._make_rng()
        return self._rng

    def log(self, name: str, value: Any) -> None:
        """Adds a value to a training step's outputs, where monitors see it and TensorBoard charts it.

        An evaluation reports a scalar's mean over the examples, as `logged/<name>`.
        """
        if name == "loss":
            raise ValueError("The output 'loss' is the objective's own. Log this value under another name.")
        self.logged[name] = value


@dataclass
class Objective:
    """The mean loss of a batch.

    Attributes:
        weight: The mean's denominator, by which batches are weighed against each other. With 0, the batch adds nothing.
            None is the number of tokens that torch's cross-entropy has counted, or else of rows.
        predictions: What metrics read during evaluation.
    """

    loss: Any
    _: KW_ONLY
    weight: Any = None
    predictions: Mapping[str, Any] | None = None


def as_objective(result: Any) -> Objective:
    """Lets a model return a bare loss in place of an Objective."""
    return result if isinstance(result, Objective) else Objective(result)
