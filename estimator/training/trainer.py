"""One call of `fit`: takes the model_dir's lock, puts the run back where it was, and hands it to the loop."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from estimator import storage
from estimator.checkpoints import RunRecord, format, latest_checkpoint, tree
from estimator.checkpoints.writer import Writer
from estimator.core.feed import Feed
from estimator.core.graph import get_or_create_global_step
from estimator.core.step import Step, cursor_of
from estimator.data import Cursor
from estimator.distribute import connect, heartbeat, signals
from estimator.errors import CheckpointError, ConfigError, DataError, EndOfInput, failing_to
from estimator.loggers.tensorboard import Summaries
from estimator.training import broadcast, loop, monitor_state, resume
from estimator.training.outcome import USED_UP, Outcome, is_cut_short
from estimator.training.remote_validation import Delegate
from estimator.training.resume import History
from estimator.training.saver import Saver
from estimator.training.session import RunSession
from estimator.training.settings import settings_of
from estimator.training.weights import Weights
from monitors import BaseMonitor, NanLossDuringTrainingError
from monitors.announcing import announce

if TYPE_CHECKING:
    from estimator.estimator import Estimator

_log = logging.getLogger(__name__)


class Training:
    """Holds the parts of one `fit` while they are put together. Use it as a context manager."""

    def __init__(self, model: "Estimator", weights: Weights, monitors: Sequence[BaseMonitor]) -> None:
        self._model, self._weights, self._graph = model, weights, model.graph
        self._record = RunRecord(model.model_dir)
        everyone = monitor_state.assemble(monitors, model.config)
        self._distribution, self._is_chief = connect(model.config), model.config.is_chief
        self._monitors = {key: each for key, each in everyone.items() if self._is_chief or each.run_on_all_workers}
        self._resources = ExitStack()
        self._files = ExitStack()  # What a save in flight still needs: the lock and the summaries.

    def __enter__(self) -> "Training":
        model, distribution = self._model, self._distribution
        with distribution.together(), self._reporting(), ExitStack() as files, ExitStack() as resources:
            checkpoint = seed = None
            if self._is_chief:
                files.enter_context(storage.exclusive(model.model_dir))
                if model.config.cluster_spec or model.config.evaluation_master:
                    files.enter_context(heartbeat.kept(model.model_dir, model.config.cluster_timeout_secs))
                checkpoint = resume.find_checkpoint(model.model_dir, self._weights.unsaved)
                earlier_seed = History.of(checkpoint).seed if checkpoint else self._record.read().get("seed")
                seed = resume.choose_seed(model.config.tf_random_seed, earlier_seed)
            self._checkpoint = checkpoint = broadcast.hand_over(checkpoint, distribution, self._graph.holds)
            self._start = checkpoint.manifest.step if checkpoint else 0
            self._saved = resume.own_state(checkpoint, distribution)
            self._graph.seed = seed = distribution.broadcast(seed or 0)
            self._history = dataclasses.replace(History.of(checkpoint), seed=seed) if checkpoint else History(seed)
            self._writer = Writer(model.model_dir, model.config.keep_checkpoint_max)
            if self._is_chief:
                self._writer.tidy()
            resources.enter_context(self._graph.as_default())
            resources.enter_context(self._graph.running())
            get_or_create_global_step(self._graph)[()] = self._start
            self._resources, self._files = resources.pop_all(), files.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        self._files.callback(self._writer.close)
        try:
            self._resources.close()
        finally:
            if kind is KeyboardInterrupt and self._writer.busy:
                # A second Ctrl-C waits for nothing. If the process lives on, the save ends and then frees the lock.
                threading.Thread(target=self._files.close, daemon=True).start()
            else:
                self._files.close()

    def run(self, input_fn: Callable[[], Any], steps: int | None, max_steps: int | None, num_epochs: int) -> None:
        """Trains if there is anything left to do, and sets the model's `outcome` either way."""
        with self._distribution.together():
            self._run(input_fn, steps, max_steps, num_epochs)

    def _run(self, input_fn: Callable[[], Any], steps: int | None, max_steps: int | None, num_epochs: int) -> None:
        model, history, distribution = self._model, self._history, self._distribution
        last_step = max_steps if steps is None else self._start + steps
        if len(set(limits := distribution.gather(last_step, "start"))) > 1:
            raise ConfigError(f"The workers must all train to the same step, but their last steps are {limits}.")
        monitor_state.restore(self._monitors, self._saved["monitors"])
        if last_step is not None and self._start >= last_step:
            return self._skip(self._standing_stop())

        if self._checkpoint:
            self._weights.restore_state(self._checkpoint)
        else:
            self._weights.prepare(input_fn)
            broadcast.follow_chief(distribution, model.state_dict, model.load_state_dict)
        feed = Feed(
            input_fn,
            seed=history.input_seed,
            num_epochs=num_epochs,
            transform=model.transform,
            before_fetch=self._graph.before_fetch,
            distribution=distribution,
        )
        self._resources.callback(feed.close)
        same_input = self._is_same_input(feed.preview(), adds_steps=steps is not None)
        if same_input and (reason := self._standing_stop()):
            return self._skip(reason)
        if self._checkpoint and not same_input:
            tell = _log.info if model.outcome else self._announce
            tell(f"The input differs from that of step {self._start}. Weights go on; input and monitors start afresh.")
            monitor_state.restore(self._monitors, {})
        history.input = feed.preview().identity

        step = self._make_step(feed)
        if same_input and not self._continue_input(step, feed):
            return self._skip(USED_UP)
        self._note_changes()
        self._train(step, last_step)

    def wrap_up(self) -> None:
        """Lets the monitors act on the final weights, even those of an earlier process that was killed too soon."""
        if self._is_chief and (outcome := self._model.outcome) and outcome.step and not outcome.diverged:
            for monitor in self._monitors.values():
                monitor.after_training(self._model)

    def _is_same_input(self, cursor: Cursor, *, adds_steps: bool) -> bool:
        if self._checkpoint is None or cursor.identity != self._history.input:
            return False
        if cursor.identity is None and adds_steps and self._model.outcome:
            return not self._distribution.any(not resume.starts_alike(cursor, self._saved["input"]))
        return True

    def _note_changes(self) -> None:
        """Says how the settings and the cluster differ from the checkpoint's, and makes today's the run's own."""
        model, history, distribution = self._model, self._history, self._distribution
        owners = {type(model).__name__: model, **self._monitors}
        today = {name: settings_of(owner) for name, owner in owners.items()}
        if self._is_chief:
            resume.note_settings(history, today | {"RunConfig": {"tf_random_seed": str(history.seed)}})
        if self._is_chief and self._start and history.workers != distribution.num_replicas:
            _log.warning(
                "The checkpoint is from %d worker(s), and there are now %d. Training goes on, but will not match an "
                "unbroken run bit for bit.",
                history.workers,
                distribution.num_replicas,
            )
        history.workers = distribution.num_replicas

    def _standing_stop(self) -> str | None:
        return self._distribution.broadcast(monitor_state.standing_stop(self._history, self._monitors, self._start))

    def _make_step(self, feed: Feed) -> Step:
        batch: Any = ({}, None)
        with contextlib.suppress(EndOfInput):
            batch = feed.preview().peek()
        if not batch[0] and batch[1] is None:
            raise DataError("The training input has no batches.")
        self._weights.build(self._graph, feed.transform(*batch)[0], self._checkpoint)
        if not self._checkpoint:
            broadcast.follow_chief(self._distribution, self._held_arrays, self._graph.assign)
        self._history.features = self._history.features or dict(sorted(self._graph.layout or (), key=str))
        step = self._model.make_step(feed, self._distribution)
        if not isinstance(step, Step):
            raise ConfigError(f"make_step must return a Step, not {type(step).__name__}.")
        if step.distribution.num_replicas != self._distribution.num_replicas:
            raise ConfigError(f"make_step must pass its `distribution` on to {type(step).__name__}.")
        step.initialize()
        self._resources.callback(lambda: cursor.close() if (cursor := cursor_of(step)) else None)
        if self._checkpoint:
            state = self._checkpoint.parts[format.OPTIMIZER].state()
            # Our own Steps copy out of the file's read-only memory; a user's may keep what it is given.
            ours = step.load_state_dict.__module__.startswith("estimator.")
            step.load_state_dict(state if ours else tree.copy(state))
        elif self._model.warm_start_from:
            step._adopt_weights()
        return step

    def _held_arrays(self) -> dict[str, Any]:
        return {name: array for name, array in self._graph.arrays().items() if self._graph.holds(name)}

    def _continue_input(self, step: Step, feed: Feed) -> bool:
        """Moves the input to its saved position. A used-up one starts again, unless this is the object's first fit."""
        if (cursor := cursor_of(step)) is None or self._saved["input"] is None:
            return True
        before = self._model.outcome
        # Replaying a foreign input that we saw run out would only confirm that, and might use up a one-shot one.
        if cursor.identity or not before or (before.step, before.reason) != (self._start, USED_UP):
            cursor.load_state_dict(self._saved["input"])
            if self._distribution.any(resume.has_input(cursor), "find its place in the input"):
                return True
            if not before:
                return False
            self._history.passes += 1
            feed.seed = self._history.input_seed
            step.initialize()
        return True

    def _train(self, step: Step, last_step: int | None) -> None:
        model, start = self._model, self._start
        summaries = self._files.enter_context(contextlib.closing(Summaries(model.model_dir, start)))
        pins = self._checkpoint.manifest.pins if self._checkpoint else {}
        self._checkpoint = None  # Lets go of its files.
        saver = Saver(model, step, self._monitors, self._history, pins, self._writer, summaries)
        session = RunSession(model, step, self._monitors, summaries, self._writer)
        if model.config.evaluation_master:
            session.delegate = Delegate(model, self._monitors.values(), saver.weights, self._distribution)
        for monitor in self._monitors.values():
            monitor.check_peers(list(self._monitors.values()))
            monitor.session = session
            monitor.set_estimator(model)
        self._note(seed=self._history.seed, ended=None)
        if start and self._is_chief:
            _log.info("Resuming from step %d.", start)

        self._weights.session = session
        try:
            with signals.deferred(session.interrupt):
                with loop.monitored(session, last_step):
                    reason = loop.run(step, session, saver, last_step)
                    if self._is_unsaved(saver, session.global_step) and not session.withheld:
                        self._weights.unsaved = saver.keep_in_memory(session.stopped_by)
                self._end(session.global_step, reason)
            if session.agreed_signum:  # Another worker received it.
                signals.raise_for(session.agreed_signum)
        except KeyboardInterrupt as interrupt:  # In a notebook, its text is all that the user sees.
            if 0 < saver.saved_step == session.global_step and not (self._writer.busy or self._writer.failed):
                interrupt.args = (f"Step {saver.saved_step} is saved. Call fit again to continue.",)
            raise
        except Exception as error:
            kind = "diverged" if isinstance(error, NanLossDuringTrainingError) else "failed"
            with contextlib.suppress(CheckpointError):  # The first error is the one to report.
                self._end(session.global_step, f"{kind}: {error}")
            raise
        finally:
            self._weights.session = None
            session.monitors = {}  # They refer to it, and that cycle would keep the optimizer and the input alive.

    def _is_unsaved(self, saver: Saver, step: int) -> bool:
        """Tells whether some worker will not find the last step in its model_dir, once the chief has committed it."""
        if self._distribution.num_replicas == 1:
            return saver.saved_step < step
        self._distribution.any(False, "commit the last checkpoint")
        return self._is_out_of_sight(step)

    def _is_out_of_sight(self, step: int) -> bool:
        latest = latest_checkpoint(self._model.model_dir)
        return self._distribution.any(latest is None or format.step_of(latest.name) != step)

    def _announce(self, message: str) -> None:
        if self._is_chief:
            announce(_log, message)

    def _skip(self, reason: str | None) -> None:
        reason = reason or f"reached step {self._start}"
        cure = "raise max_steps"
        if self._history.stopped_by and reason in self._history.stopped_by.values():
            cure = "change or remove the monitor that stopped it"
        elif reason == USED_UP:
            cure = "raise num_epochs"
        self._announce(
            f"Nothing to train at step {self._start} ({reason}). To go on, {cure}. "
            "To start afresh, use another model_dir."
        )
        ended = self._record.read().get("ended")
        noted = ended and ended["step"] == self._start and not is_cut_short(ended["reason"])
        if self._start and not noted:  # The run was cut short after its last save.
            self._note(ended={"step": self._start, "reason": reason})
        if self._checkpoint and self._distribution.num_replicas > 1 and self._is_out_of_sight(self._start):
            whole = broadcast.with_all_variables(self._checkpoint, self._distribution, self._graph.holds)
            if not self._is_chief:
                self._weights.unsaved = whole
        self._model.outcome = Outcome(self._start, 0, reason)

    def _end(self, step: int, reason: str) -> None:
        self._model.outcome = Outcome(step, step - self._start, reason)
        self._note(ended={"step": step, "reason": reason})

    def _note(self, **fields: Any) -> None:
        if self._is_chief:
            with self._reporting():
                self._record.update(**fields)

    def _reporting(self) -> contextlib.AbstractContextManager[None]:
        return failing_to(f"use the model_dir {self._model.model_dir}")
