"""The interface for reading saved weights, in any format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from estimator.errors import unknown_variable
from estimator.run.checkpoints.frozen import Fingerprint

Block = tuple[tuple[slice, ...], np.ndarray]  # An index into a tensor, and the values there.


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class CheckpointReader(ABC):
    """Saved tensors by name.

    Attributes:
        state: The `state_dict` of the model that they belong to, if it is known.
        model_type: The name of that model's class.
        is_from_tensorflow: Whether they have the names of a TensorFlow graph's variables.
        omitted: Those of `tensors` that cannot be read, because `save_frozen=False` left them out.
    """

    path: Path
    tensors: Mapping[str, Tensor]
    state: Mapping[str, Any] = {}
    model_type: str | None = None
    is_from_tensorflow = False
    omitted: Mapping[str, Fingerprint] = {}

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """Returns a whole tensor, which may be read-only."""

    @abstractmethod
    def blocks(self, name: str, rows: int) -> Iterator[Block]:
        """Yields a numeric tensor at most `rows` rows at a time, each block overwriting the last.

        Damage may only show once the last block has been yielded.
        """

    @abstractmethod
    def fingerprint(self) -> str:
        """Returns a checksum of the weights, which is the same wherever they are moved. It need not read them all."""

    def find(self, name: str) -> str | None:
        """Returns the key in `tensors` that `name` stands for."""
        return name if name in self.tensors else None

    def sorts_inputs_by_name(self) -> bool:
        """Tells whether a network from TensorFlow is known to have the input layer of tf.feature_column."""
        return False

    def require(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise unknown_variable(name, list(self.tensors), self.path)
        return found

    def variables(self) -> list[str]:
        """Returns the names of the model's own tensors, without counters and optimizer state."""
        return [name for name in self.tensors if name != "global_step"]
