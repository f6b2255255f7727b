"""Makes a graph's random operations resumable, by replacing them with their stateless forms while it is built.

A stateful operation keeps its place in a kernel, which no checkpoint can reach. Here each operation of the model takes
its seed from a counter of its own, which is saved, and each one in `Dataset.map` from a seed that is zipped to the
element, which the iterator saves. TensorFlow has no public seam for this, so the functions behind `tf.raw_ops` are
swapped for as long as the graph is being built. Whatever is left stateful is found by `stateful_draws`.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from estimator.backends.tensorflow import tf
from estimator.model.generators import seed_for

_STATELESS = {
    "random_uniform": tf.raw_ops.StatelessRandomUniform,
    "random_uniform_int": tf.raw_ops.StatelessRandomUniformInt,
    "random_standard_normal": tf.raw_ops.StatelessRandomNormal,
    "truncated_normal": tf.raw_ops.StatelessTruncatedNormal,
    "multinomial": tf.raw_ops.StatelessMultinomial,
    "random_shuffle": tf.raw_ops.StatelessShuffle,
}
_BASE = 64
_RANDOM_OPS = sys.modules[tf.raw_ops.RandomUniform.__module__]
_STATEFUL_PREFIXES = ("Random", "SampleDistorted", "Multinomial", "TruncatedNormal", "ParameterizedTruncated")


class Draws:
    """The random operations of one graph.

    Attributes:
        counters: For each operation of the model, its variable and that variable's first value.
    """

    def __init__(self, graph: Any, seed: int) -> None:
        self.counters: list[tuple[Any, list[int]]] = []
        self._graph = graph
        self._seed = seed
        self._numbers = itertools.count()
        self._element_seeds: dict[Any, Any] = {}  # By the graph of each function that is being mapped.
        self._mapped_draws = 0

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, stateless in _STATELESS.items():
                draw = functools.partial(self._draw, getattr(_RANDOM_OPS, name), stateless)
                stack.enter_context(mock.patch.object(_RANDOM_OPS, name, draw))
            for kind in (tf.data.Dataset, tf.compat.v2.data.Dataset):
                stack.enter_context(mock.patch.object(kind, "map", self._seeding(kind.map)))
            yield

    def _draw(self, stateful: Any, stateless: Any, *args: Any, seed: int = 0, seed2: int = 0, **options: Any) -> Any:
        # Operations that were given one seed must draw alike, as when an image and its mask are flipped.
        key = seed_for(self._seed, seed, seed2) if seed or seed2 else seed_for(self._seed, next(self._numbers))
        place = self._place(key >> 1)
        if place is None:
            return stateful(*args, seed=seed, seed2=seed2, **options)
        arguments = dict(zip(stateful.__code__.co_varnames, args, strict=False)) | options
        return stateless(**arguments, seed=place)

    def _place(self, key: int) -> Any:
        """Returns the seed of the next draw, or None if the operation has to stay as it is."""
        graph = tf.get_default_graph()
        while type(graph).__name__ == "CondBranchFuncGraph":
            graph = graph.outer_graph
        if graph in self._element_seeds:
            self._mapped_draws += 1
            return tf.stack([tf.cast(self._element_seeds[graph], tf.int64), tf.constant(key, tf.int64)])
        while type(graph).__name__ in ("CondBranchFuncGraph", "WhileBodyFuncGraph"):
            graph = graph.outer_graph
        if graph is not self._graph or "Initializer" in graph.get_name_scope():
            return None
        with tf.init_scope():  # Not a tf.Variable, which a Lambda layer would refuse.
            name = f"random_counter_{len(self.counters)}"
            counter = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name=name)
        self.counters.append((counter, [0, key, 0]))
        return tf.raw_ops.RngReadAndSkip(resource=counter, alg=1, delta=1)[:2]

    def _seeding(self, plain_map: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `Dataset.map`. A function is traced a second time, with a seed for each element, only if it draws."""

        def map_with_seeds(dataset: Any, map_func: Any, *args: Any, **options: Any) -> Any:
            if tf.get_default_graph() is not self._graph:  # As in `interleave`, where each file would draw alike.
                return plain_map(dataset, map_func, *args, **options)

            def function(seed: Any, element: Any) -> Any:
                self._enter_mapped(seed)
                return map_func(*element) if type(element) is tuple else map_func(element)

            def unseeded(*parts: Any) -> Any:
                return function(np.int64(0), parts)

            before = self._mapped_draws
            mapped = plain_map(dataset, unseeded, *args, **options)
            if self._mapped_draws == before:
                return mapped
            kind = tf.data.Dataset if isinstance(dataset, tf.data.Dataset) else tf.compat.v2.data.Dataset
            return plain_map(kind.zip((_element_seeds(kind), dataset)), function, *args, **options)

        return map_with_seeds

    @tf.autograph.experimental.do_not_convert
    def _enter_mapped(self, seed: Any) -> None:
        graph = tf.get_default_graph()
        graph.seed = None  # With one, operations at the same place in two functions would draw alike.
        self._element_seeds[graph] = seed


def _element_seeds(kind: Any) -> Any:
    """Returns endless seeds that are others in each epoch. `Dataset.random` could, but not in a one-shot iterator."""

    @tf.autograph.experimental.do_not_convert
    def count_from(digits: Any) -> Any:
        first = tf.reduce_sum(digits[:10] * _BASE ** np.arange(10))
        return kind.range(first, first + 2**40)

    return kind.range(_BASE).shuffle(_BASE, seed=1).batch(_BASE).flat_map(count_from).repeat()


def stateful_draws(nodes: list[Any]) -> list[str]:
    """Names those of these NodeDefs that draw from a state of their own."""
    drawing = (node for node in nodes if node.op.startswith(_STATEFUL_PREFIXES) or "CandidateSampler" in node.op)
    return [f"{node.name} ({node.op})" for node in drawing if "Dataset" not in node.op and "Queue" not in node.op]
