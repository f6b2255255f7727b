"""The run as monitors see it: the implementation of `monitors.Session`. It collects their requests, and saves."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from estimator.data import Cursor, InputFn
from estimator.distribute import Distribution, signals
from estimator.errors import ConfigError, unknown_variable
from estimator.inference import evaluation
from estimator.inference.predictor import Predictor
from estimator.loggers import Logger
from estimator.loggers.images import as_pixels
from estimator.run import Progress
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.recorder import Recorder
from estimator.training import validation_data
from estimator.training.remote_validation import RemoteValidator
from estimator.training.state import TrainState
from monitors.nan_loss import GUARD
from monitors.notebook import shorten_traceback

Function = TypeVar("Function", bound=Callable[..., Any])


class TrainingSession:
    """See `monitors.Session` for what monitors may call.

    Attributes:
        step: The one whose hooks are being called. Before the first, that one.
        pending: Whether anything has been asked for, so that an ordinary step tests one flag.
        stopped_by: Why each monitor has asked to stop, by its state key.
        agreed_signum: The signal that ended the run, whichever worker received it.
        withheld: Whether a monitor has declared the weights unfit to keep.
    """

    def __init__(self, state: TrainState, recorder: Recorder) -> None:
        self.state = state
        self.setup = state.setup
        self.recorder = recorder
        last = state.model.outcome
        is_looping = last is not None and not last.is_cut_short and 0 < last.step == state.first_step
        self.losses = recorder.open_losses(state.first_step, is_looping=is_looping)
        self.highest_loss = self.losses.maximum
        self.wait_for_saves = recorder.writer.wait
        self.is_chief = state.workers.is_chief
        self.saves_on_schedule = state.workers.broadcast(state.monitors.saves_on_schedule)
        self.saved_step = state.first_step
        self.step = state.first_step + 1
        self.total_steps: int | None = None
        self.pending = False
        self.stopped_by: dict[str, str] = {}
        self.agreed_signum: int | None = None
        self.withheld = False
        self.finished = False

        self._model = state.model
        self._graph = state.graph
        self._average = state.average
        self._workers = state.workers
        self._logger = recorder.logger
        self._names = set(state.graph.names())
        self._trainable = state.graph.trainable_names()
        self._thread = threading.current_thread()
        self._save_due = False
        self._pins: set[str] = set()
        self.signum: int | None = None
        self._seconds: dict[str, float] | None = None
        self._provisional: Logger | None = None
        self._remote = RemoteValidator(state) if state.model.config.evaluation_master else None
        self._evaluators = Distribution()  # Who takes part in an evaluation that starts now.
        own = [key for key, each in state.monitors.items() if each.run_on_all_workers]
        shared = set.intersection(*map(set, state.workers.gather(own, "start")))
        self._everywhere = shared if state.workers.num_workers > 1 else set()

    @classmethod
    @contextlib.contextmanager
    def open(cls, state: TrainState, recorder: Recorder) -> Iterator["TrainingSession"]:
        """Within the block, a signal to any worker lets the step finish and save. It is raised for afterwards."""
        session = cls(state, recorder)
        writer = recorder.writer
        state.model.fit_session = session
        try:
            with signals.deferred(session.interrupt), signals.after(state.model.config.seconds_left, session.interrupt):
                yield session
            if session.agreed_signum:  # Another worker received it, or the time is up.
                signals.raise_for(session.agreed_signum)
        except KeyboardInterrupt as interrupt:  # In a notebook, its text is all that the user sees.
            if 0 < session.saved_step == session.global_step and not (writer.busy or writer.failed):
                interrupt.args = (f"Step {session.saved_step} is saved. Call fit again to continue.",)
            shorten_traceback(interrupt)
            raise
        except Exception:
            writer.settle()
            raise
        finally:
            state.model.fit_session = None
            del session.state  # The monitors refer to the session, and must not keep the optimizer alive.
            session._remote = None

    # What monitors may call.

    @property
    def model_dir(self) -> Path:
        return self._model.model_dir

    @property
    def global_step(self) -> int:
        return self._graph.steps_done

    def variable_names(self, *, trainable_only: bool = False) -> list[str]:
        return self._graph.trainable_names() if trainable_only else self._graph.names()

    def variable(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise unknown_variable(name, self.variable_names(), "the model")
        return self._graph.read(name)

    def evaluate(self, x: Any = None, y: Any = None, input_fn: Any = None, **options: Any) -> dict[str, Any]:
        arguments = {"x": x, "y": y, "input_fn": input_fn, **options}
        if self._remote and self._all_take_part and self._remote.takes(arguments):
            return self.report(options.get("name"), self._remote.evaluate(options.get("name")))
        return self._model.evaluate(x, y, input_fn, **options)  # Which calls `validate`.

    def metric_names(self, metrics: Any = None) -> list[str] | None:
        return evaluation.metric_names(self._model, metrics)

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self.is_chief:
            self._logger.scalars(step, values)

    def write_histogram(self, step: int, tag: str, values: np.ndarray) -> None:
        if self.is_chief:
            self._logger.histogram(step, tag, values)

    def write_image(self, step: int, tag: str, image: np.ndarray) -> None:
        if self.is_chief:
            self._logger.image(step, tag, as_pixels(tag, self._graph.to_host(image)))

    def write_text(self, tag: str, text: str) -> None:
        if self.is_chief:
            self._logger.text(self.step, tag, text)

    def request_checkpoint(self, keep_as: str | None = None) -> None:
        if self.finished:
            raise RuntimeError("The last checkpoint is taken before `end`. Request one from `step_end` or `post_step`.")
        if keep_as:
            self._pins.add(keep_as)
        else:
            self._save_due = True
        self.pending = True

    def withhold_checkpoints(self) -> None:
        self.withheld = True

    def profile(self) -> Mapping[str, float]:
        if self._seconds is None:
            self._seconds = collections.defaultdict(float)
        return self._seconds

    # Evaluating the live weights.

    @property
    def is_live(self) -> bool:
        return self._thread is threading.current_thread()

    @property
    def progress(self) -> Progress:
        return self.state.progress

    @contextlib.contextmanager
    def running_for_inference(self) -> Iterator[None]:
        if self._graph.is_sharded and not self._all_take_part:
            raise ConfigError(
                "With fsdp, no worker can run the model in training by itself. Do so in the step or epoch hooks of a "
                "monitor with `run_on_all_workers = True`, where every worker makes the same call."
            )
        average = self._average
        with (
            self._graph.running(),
            self._graph.evaluating(),
            average.averages.swapped_in() if average else contextlib.nullcontext(),
        ):
            yield

    def validate(
        self, predictor: Predictor, input_fn: InputFn, steps: int | None, metrics: Any, name: str | None
    ) -> dict[str, Any]:
        """Evaluates the live weights, with all the workers that are in the same hook."""

        def note_input(cursor: Cursor) -> None:
            if self.is_chief and any(each.name == name for each in self.state.monitors.validators.values()):
                validation_data.note_read(self.progress, name, cursor, steps, self._model)

        results = predictor.evaluate(input_fn, steps, metrics, workers=self._evaluators, on_open=note_input)
        return self.report(name, results)

    def try_out(self, arguments: Mapping[str, Any], title: str) -> None:
        """Raises now what `evaluate(**arguments)` would raise after hours of training. `title` names the data."""
        validation_data.try_out(self._model, arguments, title, alone=self._workers.num_replicas == 1)

    @contextlib.contextmanager
    def evaluating_provisionally(self) -> Iterator[None]:
        """Within it, an evaluation is charted only until training goes on, and neither Step nor monitors hear of it."""
        with self.recorder.provisional_logger(self.global_step) as self._provisional:
            try:
                yield
            finally:
                self._provisional = None

    @property
    def _all_take_part(self) -> bool:
        return self._evaluators.num_workers == self._workers.num_workers

    def report(self, name: str | None, metrics: dict[str, Any]) -> dict[str, Any]:
        """Charts an evaluation of the live weights, and tells the Step and every monitor of it."""
        if self.is_chief:
            self.recorder.run.check_ownership()
            evaluation.log_results(self._provisional or self._logger, name, metrics)
        if self._provisional:
            return metrics
        update = self.state.step.gradient_update
        if name is None and self._all_take_part and update:  # On all workers, or on none.
            update.validation_end(metrics["loss"])
        for key, monitor in self.state.monitors.items():
            if monitor.evaluation_end(self.global_step, name, metrics):
                self.stop(key)
        return metrics

    # What the loop calls.

    def bind_monitors(self, last_step: int | None) -> None:
        """Gives each monitor this session and the model. All workers must call it."""
        cursor = self.state.cursor
        remaining = self._workers.gather(cursor.remaining if cursor else None, "start")
        self.total_steps = last_step
        if None not in remaining:
            batches = max(filter(None, remaining), default=0)
            end = self.global_step + self.state.step.steps_for(batches)
            self.total_steps = end if last_step is None else min(end, last_step)
        monitors = list(self.state.monitors.values())
        for monitor in monitors:
            monitor.check_peers(monitors)
            monitor.session = self
            monitor.set_estimator(self._model)

    def hook(self, key: str, function: Function) -> Function:
        """Prepares a monitor's hook for the loop. If every worker runs that monitor, they share its evaluations."""
        if key not in self._everywhere:
            return self.timed(key, function)

        def shared(*args: Any, **kwargs: Any) -> Any:
            alone = self._evaluators
            self._evaluators = self._workers
            try:
                return function(*args, **kwargs)
            finally:
                self._evaluators = alone

        return self.timed(key, shared)  # type: ignore[return-value]

    def timed(self, phase: str, function: Function) -> Function:
        """Returns `function` itself unless a monitor has asked for a profile."""
        if (seconds := self._seconds) is None:
            return function

        def measured(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                seconds[phase] += time.perf_counter() - start

        return measured  # type: ignore[return-value]

    def fulfil(self, requests: Sequence[str], output: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds the requested variables to a Step's output."""
        missing = [name for name in requests if name not in output and name != GUARD]
        if unknown := [name for name in missing if name not in self._names]:
            raise ConfigError(
                f"A monitor asked for {unknown[0]!r}, which is neither an output ({', '.join(output)}) "
                f"nor a variable ({', '.join(self.variable_names())})."
            )
        variables = {name: self._graph.read(name) for name in missing}
        return collections.ChainMap(variables, output) if variables else output  # type: ignore[arg-type]

    def stop(self, key: str) -> None:
        monitor = self.state.monitors[key]
        self.stopped_by[key] = monitor.stop_reason or f"{type(monitor).__name__} asked to stop"
        self.pending = True

    def interrupt(self, signum: int) -> None:
        self.signum = self.signum or signum
        self.pending = True

    def agree(self) -> bool:
        """Tells whether any worker wants to save or stop. If so, all call `take_requests` at this step."""
        return self._workers.any(self.pending, "finish with the step's monitors")

    def take_requests(self) -> tuple[bool, set[str], int | None]:
        """Returns whether any worker wants a save, the pins, and a signal. A later signal waits for the next step."""
        self.pending = False
        ours = (self._save_due, sorted(self._pins), self.signum, self.stopped_by, self.withheld)
        due, pins, signums, stops, withheld = zip(*self._workers.gather(ours), strict=True)
        self._save_due = False
        self._pins = set()
        self.withheld = any(withheld)
        self.stopped_by = dict(collections.ChainMap(*stops))
        self.agreed_signum = next(filter(None, signums), None)
        return any(due), set().union(*pins), self.agreed_signum

    def take_over(self) -> None:
        self.recorder.take_over(self.state.setup)

    def save(self, *, scheduled: bool, is_last: bool, pins: Collection[str] = ()) -> None:
        """Returns once the state is copied. It is committed in the background."""
        step = self.global_step
        for monitor in self.state.monitors.values():
            monitor.before_save(step)
        self.losses.flush()
        self.state.pins |= dict.fromkeys(pins, step)
        self._graph.locked(self._hand_over)(scheduled, is_last)
        self.saved_step = step
        for key, monitor in self.state.monitors.items():
            if monitor.checkpoint_taken(step, is_last or bool(self.agreed_signum)):
                self.stop(key)

    def copy_of_state(self) -> Checkpoint:
        """Returns a whole checkpoint, for a run whose checkpoints are turned off."""
        self.progress.stopped_by = self.stopped_by
        return self.state.copied(self.state.snapshot(scheduled=False, omitted={}, with_weights=True))

    def _hand_over(self, scheduled: bool, is_last: bool) -> None:
        self.progress.stopped_by = self.stopped_by
        omitted = self._graph.frozen.omit(self._graph.variables, thorough=is_last)
        is_writer = self.is_chief or self._graph.is_sharded
        with self.recorder.writer.taking_snapshot():
            snapshot = self.state.snapshot(scheduled=scheduled, omitted=omitted, with_weights=is_writer)
            if is_writer:
                self.recorder.save(snapshot, self._trainable)
