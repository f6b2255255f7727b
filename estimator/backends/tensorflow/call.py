"""The graph of one call of `train`, which grows as `fit` asks for the input, the model, the Step and the session."""

import contextlib
from collections.abc import Callable
from typing import Any

from estimator.backends.tensorflow import hooks, inputs, sessions, tf
from estimator.backends.tensorflow.randomness import Draws
from estimator.backends.tensorflow.sessions import Weights
from estimator.backends.tensorflow.spec import ModeKeys
from estimator.backends.tensorflow.step import SessionStep, step_after
from estimator.model import generators

INPUT_BEGAN = "input_began"  # A note of the run: the step at which the last call's input started from its beginning.


class TrainCall:
    """It is also the `input_fn` that `fit` gets. `model` is a ModelFnEstimator."""

    def __init__(self, model: Any, resources: contextlib.ExitStack, input_fn: Any, began: int) -> None:
        self._model = model
        self._resources = resources
        self._input_fn = input_fn
        self._began = began
        self.savers: list[hooks.CheckpointSaverHook] = []

    def __call__(self) -> Any:
        return self

    def open_cursor(self) -> inputs.GraphCursor:
        """An input that starts again gets another seed, so that it is shuffled in another way."""
        model = self._model
        seed = model.graph.seed
        self._began = min(self._began, model.graph.steps_done)  # A restart has gone back.
        with model.new_graph(generators.seed_for(seed, self._began) % 2**31 if self._began else seed) as self._graph:
            self._draws = Draws(self._graph, seed)
            with self._draws.replacing():
                self._features, self._labels, self._starters = model.call_input_fn(self._input_fn, ModeKeys.TRAIN)
            cursor = inputs.GraphCursor(self._input_fn, (self._features, self._labels), self._began)
        self._graph.seed = seed
        return cursor

    def build_model(self) -> Any:
        model = self._model
        self._resources.enter_context(self._graph.as_default())  # Hooks and listeners expect it.
        with self._draws.replacing():
            self._spec = model.call_model_fn(self._features, self._labels, ModeKeys.TRAIN)
        own = [*(self._spec.training_hooks or ()), *(self._spec.training_chief_hooks or ())]
        own, self.savers[:] = hooks.without_savers(own, model.model_dir)
        self._spec = self._spec._replace(training_hooks=own, training_chief_hooks=None)
        self._step_after = step_after(self._spec.train_op)
        if model.warm_start and not model.graph.steps_done:
            model.warm_start()
        return sessions.saved_variables()

    def make_step(self, dataset_fn: Callable[[], Any]) -> SessionStep:
        self._step = SessionStep(dataset_fn, self._spec, self._step_after, self._draws)
        return self._step

    def start(self, given: list[Any], first: Weights | None, was_cut_short: bool) -> Any:
        """Returns the MonitoredSession."""
        model = self._model
        if model.graph.steps_done > model.step_of_new_run:
            model.stored_run.keep_note(INPUT_BEGAN, self._began)
        every = model.config.save_summary_steps
        charts = [hooks.Summaries(model.fit_session, every)] if every and tf.get_collection("summaries") else []
        config = model.config_proto()
        self._step.start(self._resources, [*self._starters, *given, *charts], config, first, was_cut_short)
        return self._step.session
