"""The run as monitors see it: the implementation of `monitors.Session`. It collects their requests for the loop."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from estimator.data import Cursor
from estimator.distribute import Distribution
from estimator.distribute.virtual import count_workers
from estimator.errors import ConfigError, unknown_variable
from estimator.inference.evaluation import log_results
from estimator.loggers import Logger
from estimator.loggers.images import as_pixels
from estimator.metrics import TorchMetric, resolve
from estimator.model.averaging import average_of
from estimator.model.protocol import Model, is_overridden
from estimator.model.step import Step
from estimator.model.update import update_of
from estimator.run.checkpoints.writer import Writer
from estimator.run.losses import LossRecorder
from estimator.training import held_out
from estimator.training.remote_validation import RemoteValidator, validations
from estimator.training.run_info import RunInfo
from monitors import BaseMonitor
from monitors.nan_loss import GUARD
from monitors.session import BOOKKEEPING

Function = TypeVar("Function", bound=Callable[..., Any])


def metric_names(model: Model, metrics: Any) -> list[str] | None:
    """Returns the keys that a prepared model's `evaluate` would give, or None if only evaluating can tell."""
    if is_overridden(model, "evaluate"):
        return None
    chosen = resolve(model.default_metrics()) | resolve(metrics)
    if any(isinstance(metric, TorchMetric) for metric in chosen.values()):  # It may give a dict or a vector.
        return None
    return ["loss", *chosen, *BOOKKEEPING]


class RunSession:
    """See `monitors.Session` for what monitors may call. The attributes are the loop's."""

    def __init__(
        self,
        model: Model,
        step: Step,
        monitors: Mapping[str, BaseMonitor],
        info: RunInfo,
        logger: Logger,
        writer: Writer,
        losses: LossRecorder,
    ) -> None:
        self.losses = losses
        self.highest_loss = losses.maximum
        self.monitors = monitors
        self.wait_for_saves = writer.wait
        self.info = info
        self.step = model.graph.steps_done + 1  # The one whose hooks are being called. Before the first, that one.
        self.thread = threading.current_thread()
        self.pending = False  # Whether anything below has changed, so that an ordinary step tests one flag.
        self.save_due = False
        self.pins: set[str] = set()
        self.stopped_by: dict[str, str] = {}
        self.signum: int | None = None
        self.agreed_signum: int | None = None  # The one that ended the run, whichever worker received it.
        self.withheld = self.finished = False
        self.total_steps: int | None = None
        self.skip_steps = info.skip_steps
        self._model = model
        self.graph = model.graph
        self._step = step
        self._logger = logger
        self._names = set(self.graph.names())
        self.average = average_of(step)
        self._distribution = step.distribution
        self.is_chief = step.distribution.is_chief
        self.remote: RemoteValidator | None = None
        self.evaluators = Distribution()  # Who takes part in an evaluation that starts now.
        everyone = step.distribution.gather([key for key, each in monitors.items() if each.run_on_all_workers], "start")
        self._everywhere = set.intersection(*map(set, everyone)) if count_workers(step.distribution) > 1 else set()
        self._seconds: dict[str, float] | None = None
        self._provisional: Logger | None = None

    @property
    def model_dir(self) -> Path:
        return self._model.model_dir

    @property
    def global_step(self) -> int:
        return self.graph.steps_done

    @property
    def all_take_part(self) -> bool:
        return count_workers(self.evaluators) == count_workers(self._distribution)

    def variable_names(self, *, trainable_only: bool = False) -> list[str]:
        return self.graph.trainable_names() if trainable_only else self.graph.names()

    def variable(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise unknown_variable(name, self.variable_names(), "the model")
        return self.graph.read(name)

    def evaluate(self, x: Any = None, y: Any = None, input_fn: Any = None, **options: Any) -> dict[str, Any]:
        arguments = {"x": x, "y": y, "input_fn": input_fn, **options}
        if self.remote and self.all_take_part and self.remote.takes(arguments):
            results = self.remote.evaluate(options.get("name"))
            self.report(options.get("name"), results)
            return results
        return self._model.evaluate(x, y, input_fn, **options)  # Which calls `report`.

    def metric_names(self, metrics: Any = None) -> list[str] | None:
        return metric_names(self._model, metrics)

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self.is_chief:
            self._logger.scalars(step, values)

    def write_histogram(self, step: int, tag: str, values: np.ndarray) -> None:
        if self.is_chief:
            self._logger.histogram(step, tag, values)

    def write_image(self, step: int, tag: str, image: np.ndarray) -> None:
        if self.is_chief:
            self._logger.image(step, tag, as_pixels(tag, self.graph.to_host(image)))

    def write_text(self, tag: str, text: str) -> None:
        if self.is_chief:
            self._logger.text(self.step, tag, text)

    def request_checkpoint(self, keep_as: str | None = None) -> None:
        if self.finished:
            raise RuntimeError("The last checkpoint is taken before `end`. Request one from `step_end` or `post_step`.")
        if keep_as:
            self.pins.add(keep_as)
        else:
            self.save_due = True
        self.pending = True

    def withhold_checkpoints(self) -> None:
        self.withheld = True

    def profile(self) -> Mapping[str, float]:
        if self._seconds is None:
            self._seconds = collections.defaultdict(float)
        return self._seconds

    def note_input(self, name: str | None, cursor: Cursor, steps: int | None) -> None:
        if self.is_chief and name in validations(self.monitors.values()):
            held_out.note_read(self.info, name, cursor, steps)

    @contextlib.contextmanager
    def evaluating_provisionally(self, logger: Logger) -> Iterator[None]:
        """Within it, an evaluation goes to `logger`, and neither the Step nor any monitor hears of it."""
        self._provisional = logger
        try:
            yield
        finally:
            self._provisional = None

    def report(self, name: str | None, metrics: Mapping[str, Any]) -> None:
        """Charts an evaluation of the live weights and tells the Step and every monitor of it."""
        if self.is_chief:
            log_results(self._provisional or self._logger, name, metrics)
        if self._provisional:
            return
        if name is None and self.all_take_part and (update := update_of(self._step)):  # On all workers, or on none.
            update.validation_end(metrics["loss"])
        for key, monitor in self.monitors.items():
            if monitor.evaluation_end(self.global_step, name, metrics):
                self.stop(key)

    def stop(self, key: str) -> None:
        monitor = self.monitors[key]
        self.stopped_by[key] = monitor.stop_reason or f"{type(monitor).__name__} asked to stop"
        self.pending = True

    def interrupt(self, signum: int) -> None:
        self.signum = self.signum or signum
        self.pending = True

    def agree(self) -> bool:
        """Tells whether any worker wants to save or stop. If so, all call `take_requests` at this step."""
        return self._distribution.any(self.pending, "finish with the step's monitors")

    def take_requests(self) -> tuple[bool, set[str], int | None]:
        """Returns whether any worker wants a save, the pins, and a signal. A later signal waits for the next step."""
        self.pending = False
        ours = (self.save_due, sorted(self.pins), self.signum, self.stopped_by, self.withheld)
        due, pins, signums, stops, withheld = zip(*self._distribution.gather(ours), strict=True)
        self.save_due = False
        self.pins = set()
        self.withheld = any(withheld)
        self.stopped_by = dict(collections.ChainMap(*stops))
        self.agreed_signum = next(filter(None, signums), None)
        return any(due), set().union(*pins), self.agreed_signum

    def hook(self, key: str, function: Function) -> Function:
        """Prepares a monitor's hook for the loop. If every worker runs that monitor, they share its evaluations."""
        if key not in self._everywhere:
            return self.timed(key, function)

        def shared(*args: Any, **kwargs: Any) -> Any:
            alone = self.evaluators
            self.evaluators = self._distribution
            try:
                return function(*args, **kwargs)
            finally:
                self.evaluators = alone

        return self.timed(key, shared)  # type: ignore[return-value]

    def fulfil(self, requests: Sequence[str], output: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds the requested variables to a Step's output."""
        missing = [name for name in requests if name not in output and name != GUARD]
        if unknown := [name for name in missing if name not in self._names]:
            raise ConfigError(
                f"A monitor asked for {unknown[0]!r}, which is neither an output ({', '.join(output)}) "
                f"nor a variable ({', '.join(self.variable_names())})."
            )
        variables = {name: self.graph.read(name) for name in missing}
        return collections.ChainMap(variables, output) if variables else output  # type: ignore[arg-type]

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
