"""The interface through which a back end keeps never-trained variables out of checkpoints."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator.run.checkpoints.frozen import Fingerprint


class FrozenWeights:
    """Follows the variables in training, which each method is given. This one leaves nothing out."""

    def blank(self) -> "FrozenWeights":
        """Returns one with the same settings, for another graph."""
        return self

    def start(self, variables: Any, *, resuming: bool) -> None:
        """Notes the values that `build` and any warm start gave. With `resuming`, a whole checkpoint comes next."""

    def resume(self, variables: Any, omitted: Mapping[str, Fingerprint]) -> None:
        """Takes the place of `start` in a run that goes on from a checkpoint that leaves variables out."""

    def omit(self, variables: Any, *, thorough: bool) -> dict[str, Fingerprint]:
        """Returns what a checkpoint that is taken now leaves out. Only with `thorough` may it read all of that."""
        return {}

    def originals(self, variables: Any) -> dict[str, np.ndarray]:
        """Returns the first values of variables that were left out of a checkpoint and have been trained since."""
        return {}
