"""The trees of a boosted model, kept in LightGBM's text format, and the Graph that saves and loads them.

A forest is a list of rounds, each with one tree for each logit. The first round is constant, and holds the logits from
which boosting starts. Logits are always summed round by round from zero, so that training's running scores,
validation's and a prediction from a checkpoint agree to the last bit.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from estimator.errors import ConfigError, needs_extra
from estimator.model.averaging import Averages
from estimator.model.model_graph import Build, ModelGraph

VARIABLE = "trees/model"

_END = b"end of trees\n"
_TREE_HEADING = re.compile(rb"\nTree=\d+\n")
# Half of a tree's text is statistics that no prediction reads.
_STATISTICS = re.compile(rb"\n(?:split_gain|leaf_weight|leaf_count|internal_\w+|is_linear|shrinkage)=[^\n]*")
_MIN_ROWS_FOR_THREADS = 64
_MAX_TREES_AT_ONCE = 256


def import_lightgbm() -> Any:
    with needs_extra("trees"):
        import lightgbm
    return lightgbm


@dataclasses.dataclass
class _RunningScores:
    matrix: np.ndarray  # Held, so that no other array takes its id.
    logits: np.ndarray
    trees: int = 0


class Forest:
    """Maps rows of `inputs` numbers to `outputs` logits.

    Attributes:
        new_trees: While it grows, returns a LightGBM model of the trees grown since the last call, or "". Formatting
            them has a fixed cost, so they are fetched only when needed.
    """

    def __init__(self, inputs: int, outputs: int, threads: int) -> None:
        self._inputs = inputs
        self._outputs = outputs
        self._threads = threads
        self.new_trees: Callable[[], str] | None = None
        self._trees: list[bytes] = []
        self._predictor: Any = None
        self._running: dict[int, _RunningScores] = {}

    @property
    def is_empty(self) -> bool:
        return not self._trees

    def start_from(self, logits: np.ndarray) -> None:
        self._append(b"".join(b"\nTree=0\nnum_leaves=1\nnum_cat=0\nleaf_value=%r\n" % each for each in logits.tolist()))

    def to_array(self) -> np.ndarray:
        """Returns the bytes of a model file that LightGBM can load."""
        self._fetch()
        return np.frombuffer(self._model_of(self._trees, self._outputs), np.uint8)

    def load(self, array: np.ndarray) -> None:
        self._trees = []
        self._running = {}
        self._append(array.tobytes())

    def keep_scores(self, matrix: np.ndarray) -> None:
        """From now on, `logits` of this very array runs only the trees that are new since it last did."""
        self._running[id(matrix)] = _RunningScores(matrix, np.zeros((len(matrix), self._outputs)))

    def stop_growing(self) -> None:
        """Lets go of the training data and of the running scores."""
        self._fetch()
        self.new_trees = None
        self._running = {}

    def logits(self, matrix: np.ndarray) -> np.ndarray:
        """Returns float64 of shape [rows, outputs]."""
        self._fetch()
        if running := self._running.get(id(matrix)):
            return self._caught_up(running)
        if self._predictor is None:
            self._predictor = self._booster_of(self._trees, self._outputs)
        return self._predict(self._predictor, matrix)

    def _caught_up(self, running: _RunningScores) -> np.ndarray:
        at_once = max(1, _MAX_TREES_AT_ONCE // self._outputs) * self._outputs
        while trees := self._trees[running.trees : running.trees + at_once]:
            # As a model with an output for each tree, so that we choose the order of the sum.
            values = self._predict(self._booster_of(trees, len(trees)), running.matrix)
            for start in range(0, len(trees), self._outputs):
                running.logits += values[:, start : start + self._outputs]
            running.trees += len(trees)
        return running.logits.copy()

    def _predict(self, booster: Any, matrix: np.ndarray) -> np.ndarray:
        if not len(matrix):
            return np.empty((0, booster.num_model_per_iteration()))
        threads = self._threads if len(matrix) >= _MIN_ROWS_FOR_THREADS else 1
        logits: np.ndarray = booster.predict(matrix, raw_score=True, num_threads=threads)
        return logits.reshape(len(matrix), -1)

    def _fetch(self) -> None:
        if self.new_trees and (model := self.new_trees()):
            self._append(_STATISTICS.sub(b"", model.encode()))

    def _append(self, model: bytes) -> None:
        bodies = _TREE_HEADING.split(model.partition(_END)[0])[1:]
        self._trees += [b"Tree=%d\n%s\n\n" % (n, body.strip()) for n, body in enumerate(bodies, len(self._trees))]
        self._predictor = None

    def _booster_of(self, trees: list[bytes], outputs: int) -> Any:
        return import_lightgbm().Booster(model_str=self._model_of(trees, outputs).decode())

    def _model_of(self, trees: list[bytes], outputs: int) -> bytes:
        header = (
            f"tree\nversion=v4\nnum_class={outputs}\nnum_tree_per_iteration={outputs}\nlabel_index=0\n"
            f"max_feature_idx={self._inputs - 1}\n"
            f"feature_names={' '.join(f'Column_{index}' for index in range(self._inputs))}\n"
            f"feature_infos={' '.join(['none'] * self._inputs)}\n\n"
        )
        return b"".join([header.encode(), *trees, _END])


class ForestGraph(ModelGraph):
    """Its `variables` are a Forest, which a checkpoint holds as one array of bytes that grows with each step."""

    libraries = ("lightgbm",)
    seeds_calls = False

    def thread_count(self) -> None:
        return None  # It changes no tree.

    def create_variables(self, build: Build, features: Any) -> None:
        self.variables = build(features, self.context(training=False, step=0))

    def fits(self, build: Build, features: Any) -> bool:
        return True  # The columns decide the forest's shape, and have checked the features.

    def trainable_names(self) -> list[str]:
        return []

    def saved_names(self) -> list[str]:
        return [VARIABLE]

    def array(self, name: str) -> np.ndarray:
        forest: Forest = self.variables
        return forest.to_array()

    def takes_any_shape(self, name: str, array: np.ndarray) -> bool:
        return name == VARIABLE

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.variables.load(arrays[VARIABLE])

    def infer(self, method: Callable[..., Any], features: Any, *labels: Any, batch_index: int = 0) -> Any:
        return method(self.variables, features, *labels, self.context(training=False, piece=batch_index))

    def make_averages(self) -> Averages:
        raise ConfigError("Trees have no weights to average. Remove ema_decay.")
