"""The Step of a `model_fn`: it runs the `train_op`, among the hooks, until TensorFlow's global step has moved."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.backends.tensorflow import nodes, sessions, tf
from estimator.backends.tensorflow.graph import TensorFlowGraph
from estimator.backends.tensorflow.hooks import HookAttributes
from estimator.backends.tensorflow.inputs import GraphCursor
from estimator.backends.tensorflow.randomness import Draws, stateful_draws
from estimator.backends.tensorflow.spec import EstimatorSpec
from estimator.errors import EndOfInput, listed
from estimator.model.graph import GLOBAL_STEP
from estimator.model.step import StandardInputStep

_READS = ("Identity", "ReadVariableOp", "VarIsInitializedOp", "IsVariableInitialized")

_log = logging.getLogger(__name__)


def step_after(train_op: Any) -> Any:
    """Returns the global step once `train_op` has run. If nothing in the graph would move it, this does."""
    step = tf.train.get_global_step()
    users = [
        each for each in step.op.outputs[0].consumers() if each.type not in _READS and each is not step.initializer
    ]
    with tf.control_dependencies(tf.nest.flatten(train_op)):
        return step.read_value() if users else step.assign_add(1)


class SessionStep(StandardInputStep):
    """A `train_op` may move the global step by two, or only now and then, so a step is any number of runs.

    Attributes:
        session: The MonitoredSession, once `start` has opened it.
    """

    graph: TensorFlowGraph
    input_cursor: GraphCursor
    session: Any = None

    def __init__(self, dataset_fn: Callable[[], Any], spec: EstimatorSpec, step: Any, draws: Draws) -> None:
        super().__init__(dataset_fn)
        self._spec = spec
        self._fetches = {"loss": spec.loss, GLOBAL_STEP: step}
        self._first_counters = [np.array(first) for _, first in draws.counters]
        self._counters = [tf.raw_ops.ReadVariableOp(resource=each, dtype=tf.int64) for each, _ in draws.counters]
        self._given_counters = [tf.placeholder(tf.int64, [3]) for _ in draws.counters]
        self._set_counters = [
            tf.raw_ops.AssignVariableOp(resource=counter, value=given)
            for (counter, _), given in zip(draws.counters, self._given_counters, strict=True)
        ]
        self._state: dict[str, Any] = {GLOBAL_STEP: self.graph.steps_done, "loss": 0.0, "counters": [], "hooks": {}}

    def start(
        self, resources: contextlib.ExitStack, hooks: Sequence[Any], config: Any, first: Any, resumes: bool
    ) -> None:
        """Opens the session. `first` are the Weights of a new run, if any, and `resumes` means a call was cut short."""
        graph = self.graph
        spec = self._spec
        self._name_inexact()
        weights = first
        if graph.assigned is not None:
            weights = sessions.Weights.at_step(graph.assigned, self._state[GLOBAL_STEP], "The checkpoint")
        hooks = [*hooks, *(spec.training_hooks or ()), *(spec.training_chief_hooks or ())]
        graph.reseed("input", self.input_cursor.began)
        self.session = resources.enter_context(
            sessions.open_session(spec.scaffold, hooks, config, weights, graph.variables)
        )
        graph.session = self.session.raw_session()
        graph.assigned = None
        resources.callback(setattr, graph, "session", None)

        counters = [*self._state["counters"], *self._first_counters[len(self._state["counters"]) :]]
        graph.session.run(self._set_counters, dict(zip(self._given_counters, counters, strict=False)))
        self.input_cursor.start(graph.session)
        self._hooks = HookAttributes(hooks)
        if resumes:
            self._hooks.load(self._state["hooks"])

    def __call__(self, requests: Sequence[str] = ()) -> Mapping[str, Any]:
        state = self._state
        fetches = self._fetches | self._tensors_named(requests) if requests else self._fetches
        outputs: dict[str, Any] = {}
        while state[GLOBAL_STEP] <= self.graph.steps_done:
            if self.session.should_stop():
                raise EndOfInput
            try:
                outputs = self.session.run(fetches)
            except (tf.errors.OutOfRangeError, StopIteration):
                raise EndOfInput from None
            self.input_cursor.count_batch()
            state[GLOBAL_STEP] = int(outputs.pop(GLOBAL_STEP))
            state["loss"] = float(outputs["loss"])
        return outputs | {"loss": state["loss"]}

    def state_dict(self) -> dict[str, Any]:
        if not self.graph.session:
            return self._state
        return self._state | {"counters": self.graph.session.run(self._counters), "hooks": self._hooks.changed()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = dict(state)

    def _tensors_named(self, names: Sequence[str]) -> dict[str, Any]:
        """Returns those that monitors have asked for. The loop reads variables, and refuses what nothing has."""
        found = {}
        for name in set(names).difference(self._fetches, self.graph.names()):
            with contextlib.suppress(KeyError, ValueError):
                found[name] = self._spec.loss.graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
        return found

    def _name_inexact(self) -> None:
        model = nodes.with_functions(nodes.ancestors(each.op for each in self._fetches.values()))
        causes = stateful_draws([*self.input_cursor.nodes, *model])
        if tf.get_collection(tf.GraphKeys.QUEUE_RUNNERS):
            causes.append("the input's queues, which start again")
        if tf.config.get_visible_devices("GPU"):
            causes.append("the GPU's kernels, unless you call tf.config.experimental.enable_op_determinism()")
        if causes:
            _log.warning(
                "If this run is resumed, it will not equal an unbroken one, because of %s. tf.data and the stateless "
                "operations of tf.random resume exactly.",
                listed(list(dict.fromkeys(causes))),
            )
