"""The Estimator that runs a `model_fn`. Each call builds a graph of its own, as tf.estimator's did."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from estimator import combinations, storage
from estimator.backends.tensorflow import checkpoints, hooks, inference, inputs, sessions, tf
from estimator.backends.tensorflow.call import INPUT_BEGAN, TrainCall
from estimator.backends.tensorflow.graph import TensorFlowGraph
from estimator.backends.tensorflow.sessions import Weights
from estimator.backends.tensorflow.spec import EstimatorSpec, ModeKeys, call_with_known, checked, refuse_keras_3
from estimator.distribute import Distribution
from estimator.errors import ConfigError, NotFittedError
from estimator.estimator import Estimator
from estimator.model import generators
from estimator.model.context import Context
from estimator.model.graph import GLOBAL_STEP
from estimator.model.protocol import live_session
from estimator.model.step import Step
from estimator.run import Ending, Outcome
from estimator.run.checkpoints import format
from estimator.run.readers import open_reader
from estimator.run_config import RunConfig
from estimator.training.request import FitRequest
from monitors import BaseMonitor, CheckpointSaver

_NO_LIMIT = sys.maxsize // 2  # As `steps`, since a call without a limit adds to the run as one with `steps` does.
_TAKEN_FOR_ARRAY = re.compile(r"Cannot convert a symbolic tf\.Tensor|looking for numpy-related methods")


class ModelFnEstimator(Estimator):
    """Set its attributes, and `session_config`, after construction. They are no settings of a run.

    Attributes:
        run_config: What `model_fn` and `input_fn` get as `config`.
        params_by_mode: What they get in place of `params`, in these modes.
        warm_start: Called in a graph that has no checkpoint to start from, to change its initializers.
        version: The major version of TensorFlow whose shapes and control flow the graph has.
    """

    _graph_type = TensorFlowGraph
    reads_tensorflow_checkpoints = True
    transient = ("_call",)

    run_config: Any = None
    params_by_mode: Mapping[str, Any] = {}
    session_config: Any = None
    warm_start: Callable[[], None] | None = None
    version = 1

    def __init__(self, model_fn: Callable[..., Any], model_dir: Any, config: RunConfig, params: Any = None) -> None:
        super().__init__(model_dir, config)
        self.model_fn = model_fn
        self.params = {} if params is None else params  # Which need not be a dict.

    def options_in_use(self) -> set[str]:
        return super().options_in_use() | {combinations.MODEL_FN}

    # Graphs.

    @contextlib.contextmanager
    def new_graph(self, seed: int | None = None) -> Iterator[Any]:
        """Makes a graph with a global step the default. Without a `seed`, it has the run's."""
        if seed is None:
            seed = self.config.tf_random_seed
        if seed is None:
            seed = self.stored_run.record().seed or 0
        with tf.Graph().as_default() as graph:
            graph.seed = seed
            tf.train.create_global_step()
            yield graph

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Gives the user's functions the behaviour of their version of TensorFlow, and seeded global generators."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(_refusing_numpy())
            undo.enter_context(self.graph.own_generators())
            undo.enter_context(tf.variable_creator_scope(refuse_keras_3))
            if self.graph.owns_generators:
                generators.seed(generators.seed_for(tf.get_default_graph().seed), ())
            if self.version == 1 and isinstance(tf.TensorShape([1])[0], int):
                tf.disable_v2_tensorshape()
                undo.callback(tf.enable_v2_tensorshape)
            if self.version == 1 and tf.control_flow_v2_enabled():
                tf.disable_control_flow_v2()
                undo.callback(tf.enable_control_flow_v2)
            yield

    def call_input_fn(self, input_fn: Callable[..., Any], mode: str) -> tuple[Any, Any, list[Any]]:
        if not callable(input_fn):
            raise ConfigError(f"input_fn must be a function, as in `lambda: dataset`, not {type(input_fn).__name__}.")
        params = self.params_by_mode.get(mode, self.params)
        call = functools.partial(call_with_known, input_fn, mode=mode, params=params, config=self.run_config)
        with self.building(), tf.device("/cpu:0"):
            return inputs.build_input(call)

    def call_model_fn(self, features: Any, labels: Any, mode: str) -> EstimatorSpec:
        with self.building():
            given = {"features": features, "labels": labels, "mode": mode}
            params = self.params_by_mode.get(mode, self.params)
            return checked(call_with_known(self.model_fn, **given, params=params, config=self.run_config), mode)

    def find_weights(self, checkpoint_path: Any = None) -> Weights | None:
        """Returns those at this path, or else the live ones, the run's latest, or the latest that TensorFlow left."""
        if live_session(self) and checkpoint_path is None:
            return Weights.at_step(self.graph.arrays(), self.graph.steps_done, "The model in training")
        if checkpoint_path in (None, "latest") and (latest := self.stored_run.read("latest", (format.VARIABLES,))):
            return Weights.at_step(latest.parts[format.VARIABLES].arrays, latest.manifest.step, str(latest.path))
        if checkpoint_path is None:
            return self._tensorflows_weights()
        path = self.stored_run.pins().get(checkpoint_path) or storage.resolve(checkpoint_path)
        return Weights.of(open_reader(path))

    def open_session(self, scaffold: Any, given_hooks: Sequence[Any], weights: Weights | None) -> Any:
        """Returns a MonitoredSession for inference. Without weights, the graph itself must load some, or need none."""
        if weights is None:
            if self.warm_start:
                self.warm_start()
            loads = any(each.type == "RestoreV2" for each in tf.get_default_graph().get_operations())
            if tf.trainable_variables() and not (loads or self.warm_start or (scaffold and scaffold.init_fn)):
                raise NotFittedError(f"There is no checkpoint in {self.model_dir}. Train first, or check model_dir.")
        saved = sessions.saved_variables(scaffold and scaffold.saver)
        return sessions.open_session(scaffold, given_hooks, self.config_proto(), weights, saved)

    def _tensorflows_weights(self) -> Weights | None:
        theirs = checkpoints.trained_by_tensorflow(self.model_dir)
        return Weights.of(open_reader(theirs[-1])) if theirs else None

    def config_proto(self) -> Any:
        config = tf.ConfigProto(allow_soft_placement=True)
        if self.session_config is not None:
            config.CopyFrom(self.session_config)
        if self.graph.deterministic:  # Operations that the graph does not order would race, even on one other thread.
            config.inter_op_parallelism_threads = -1
        if threads := self.graph.settings.intra_op_parallelism_threads:
            config.intra_op_parallelism_threads = threads
        return config

    # Inference.

    def evaluate(  # type: ignore[override]
        self,
        x: None = None,
        y: None = None,
        input_fn: Any = None,
        *,
        steps: int | None = None,
        metrics: Mapping[str, Callable[..., Any]] | None = None,
        name: str | None = None,
        checkpoint_path: Any = None,
        hooks: Sequence[Any] = (),
        metric_fns: Sequence[Callable[..., Any]] = (),
        batch_size: None = None,
    ) -> dict[str, Any]:
        """Each of `metrics` takes the features, the labels and the predictions, and returns what `tf.metrics` do.

        Each of `metric_fns` takes them by name, and returns a dict of such.
        """
        if any(each is not None for each in (x, y, batch_size)):
            raise ConfigError("A model_fn is evaluated on an input_fn, and not on x, y and batch_size.")
        weights = self.find_weights(checkpoint_path)
        with self.new_graph() as graph:
            features, labels, starters = self.call_input_fn(input_fn, ModeKeys.EVAL)
            cardinalities = [] if steps or hooks else inputs.cardinalities_in(graph)
            limit = steps if inputs.reads_batches(graph) or (hooks and steps) else 1
            reads = inputs.reads_in(graph)  # So that the input ends even if no metric depends on it.
            spec = self.call_model_fn(features, labels, ModeKeys.EVAL)
            with self.building():
                more = {key: make(features, labels, spec.predictions) for key, make in (metrics or {}).items()}
                for metric_fn in metric_fns:
                    more |= metric_fn(features=features, labels=labels, predictions=spec.predictions)
                values, updates = inference.metric_ops(spec.loss, {**(spec.eval_metric_ops or {}), **more})
            values[GLOBAL_STEP] = tf.train.get_global_step()
            with self.open_session(spec.scaffold, [*starters, *hooks, *(spec.evaluation_hooks or ())], weights) as run:
                if inputs.is_endless(run.raw_session(), cardinalities) and not spec.evaluation_hooks:
                    raise ConfigError("The evaluation input repeats for ever. Make it a single pass, or give `steps`.")
                results = inference.evaluate(run, values, [updates, reads], limit)
        numbers = {key: value.item() for key, value in results.items() if isinstance(value, np.number)}
        if session := live_session(self):
            session.report(name, numbers)
        else:
            self._log_results(name, numbers)
        return results

    def predict_batches(
        self, input_fn: Any, keys: Any, given_hooks: Sequence[Any], checkpoint_path: Any
    ) -> Iterator[Any]:
        weights = self.find_weights(checkpoint_path)
        with self.new_graph() as graph:
            features, _, starters = self.call_input_fn(input_fn, ModeKeys.PREDICT)
            draws = any(each.type.startswith(("Random", "PyFunc", "Placeholder")) for each in graph.get_operations())
            limit = None if inputs.reads_batches(graph) or draws else 1
            spec = self.call_model_fn(features, None, ModeKeys.PREDICT)
            fetches = inference.select(spec.predictions, keys)
            session = self.open_session(
                spec.scaffold, [*starters, *given_hooks, *(spec.prediction_hooks or ())], weights
            )
        with session:  # Outside the graph's block, which would stay the caller's default between two batches.
            yield from inference.batches(session, fetches, limit)

    # Training.

    def train(
        self, input_fn: Any, given: Sequence[Any], steps: int | None, max_steps: int | None, listeners: Sequence[Any]
    ) -> None:
        """`given` are hooks and monitors. The other arguments are those of tf.estimator."""
        combinations.check(self.options_in_use())
        given, savers = hooks.without_savers(given, self.model_dir)
        given += [CheckpointSaver(*each.interval) for each in savers]
        listeners = [*(listener for each in savers for listener in each.listeners), *listeners]
        first = self._tensorflows_weights()
        self.step_of_new_run = int(first.read(GLOBAL_STEP)) if first and GLOBAL_STEP in first.names else 0
        step = self.stored_run.saved_step() or self.step_of_new_run
        ended = self.stored_run.outcome()
        is_new_process = self.outcome is None and step > self.step_of_new_run
        was_cut_short = step > self.step_of_new_run and (ended is None or ended.is_cut_short)
        was_stopped = max_steps and ended and ended.ending is Ending.STOPPED
        if is_new_process and (was_cut_short or was_stopped):  # A kill may have come before they heard of that save.
            checkpoints.sync(self.stored_run)
            if hooks.tell_of_save(listeners, None, step):
                return
        if max_steps and self.step_of_new_run >= max_steps:
            return

        with contextlib.ExitStack() as resources:
            call = TrainCall(self, resources, input_fn, self._input_beginning(step, was_cut_short, max_steps))
            self._call = call
            resources.callback(delattr, self, "_call")
            own = [each for each in given if not isinstance(each, BaseMonitor)]
            driver = hooks.Hooks([type(each).__name__ for each in own], max_steps)
            driver.open_session = functools.partial(call.start, own, first, was_cut_short)
            driver.listeners = listeners
            driver.model_savers = call.savers
            monitors = [driver, *(each for each in given if isinstance(each, BaseMonitor))]
            steps = None if max_steps else steps or _NO_LIMIT
            self.run_fit(FitRequest(call, monitors, steps, max_steps, repeats_itself=True))
            if session := cast(TensorFlowGraph, self.graph).session:
                if not driver.has_told:
                    hooks.tell_of_save(listeners, session, self.graph.steps_done)
                for listener in listeners:
                    listener.end(session, self.graph.steps_done)

    def previous_outcome(self) -> Outcome | None:
        """Returns how this program's last `train` ended. Each execution of a notebook's cell is a program."""
        return self.outcome if self.calls_of_fit == self.calls_of_fit.in_this_cell() else None

    def _input_beginning(self, step: int, was_cut_short: bool, max_steps: int | None) -> int:
        """Returns the step at which the input is to have started: now, or when the saved position's did."""
        part = format.rank_part(0)
        latest = self.stored_run.read("latest", (part,))
        position = (latest.parts[part].state()["input"] if latest and part in latest.parts else None) or {}
        began = position.get("began", step)
        if was_cut_short:
            return self.stored_run.record().notes.get(INPUT_BEGAN, began)
        previous = self.previous_outcome()
        is_used_up = previous is not None and previous.ending is Ending.END_OF_INPUT
        return began if position.get("endless") or (max_steps and not is_used_up) else step

    def build(self, features: Any, context: Context) -> Any:
        return self._call.build_model()

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        return self._call.make_step(dataset_fn)


@contextlib.contextmanager
def _refusing_numpy() -> Iterator[None]:
    """Adds the way out to TensorFlow's errors for a tensor that is used as an array."""
    try:
        yield
    except (NotImplementedError, AttributeError) as error:
        if not _TAKEN_FOR_ARRAY.search(str(error)):
            raise
        raise ConfigError(
            "NumPy cannot compute with a tensor of a TensorFlow graph, which has no values yet. Use TensorFlow's "
            "operations on it, or call your function through tf.numpy_function."
        ) from error
