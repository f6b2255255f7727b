"""Runs a sweep's trials, some at a time, until there are enough."""

import contextlib
import dataclasses
import logging
import os
import signal
from collections.abc import Iterator, Sequence
from multiprocessing import connection
from pathlib import Path
from typing import Any

from estimator import storage
from estimator.distribute import signals
from estimator.errors import ConfigError, SetupChanged, failing_to, how_to_install
from estimator.run import Run
from estimator.search.sweep import edits, results
from estimator.search.sweep.definition import Definition, Search
from estimator.search.sweep.record import FILE_NAME, Record, Trial
from estimator.search.sweep.trial import LOG_NAME, TrialProcess

_POLL_SECS = 0.05
_MAX_RESTARTS = 2  # Per trial and run. A cause that kills it three times, such as a lack of memory, will persist.
_MAX_INITIAL_FAILURES = 3  # This many failures before any trial has ended suggest that all would fail.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Report:
    trials: list[Trial]  # The best first.
    best_config: Path | None


def run(definition: Definition) -> Report:
    """Does what is left of a sweep. On a signal, the trials save and this raises as `fit` does."""
    if os.name == "nt":
        raise ConfigError("A sweep needs POSIX pipes and signals, which Windows does not have. Run it under WSL.")
    search = _search_for(definition)
    with failing_to(f"run the sweep in {definition.folder}"), storage.exclusive(definition.folder):
        record = edits.settled_record(definition)
        if not storage.is_url(definition.folder):  # With the lock held, any draft is that of a killed sweep.
            for name in (FILE_NAME, results.BEST):
                storage.draft_of(definition.folder / name).unlink(missing_ok=True)
        for trial in record.trials:
            if trial.has_ended and (definition.folder / trial.name).exists():  # The user may have cleared it away.
                results.log_hparams(definition, trial)
        _Runner(definition, record, search).run()
        return Report(results.ranked(definition, record.trials), results.write_best(definition, record.trials))


def _search_for(definition: Definition) -> Search:
    if not (node := definition.sampler or definition.pruner):
        return Search(definition)
    try:
        from estimator.search.sweep.study import Study
    except ModuleNotFoundError as error:
        raise node.error(f"This needs {error.name}. {how_to_install('sweep')}") from error
    return Study(definition)


@dataclasses.dataclass
class _Running:
    trial: Trial
    process: TrialProcess
    restarts: int
    has_reported: bool = False


class _Runner:
    def __init__(self, definition: Definition, record: Record, search: Search) -> None:
        self._definition = definition
        self._record = record
        self._search = search
        outside = [trial for trial in record.trials if trial.values not in definition.space]
        # A value is often removed because its trials fail or take too long. They resume only if it is put back.
        self._out_of_range = [trial for trial in outside if not trial.has_ended]
        self._waiting = [trial for trial in record.trials if not trial.has_ended and trial not in outside]
        self._running: list[_Running] = []
        self._failures = 0
        self._is_interrupted = False
        self._edits: Sequence[object] = ()
        if outside:
            _log.info(
                "%d earlier trial(s) have values outside the current sweep.parameters. They stay in the table, "
                "but are not trained further.",
                len(outside),
            )

    def run(self) -> None:
        upcoming = self._upcoming()
        started = 0
        with signals.deferred(self._interrupt), contextlib.ExitStack() as cleanup:
            cleanup.enter_context(signals.after(self._definition.settings.seconds_left, signal.raise_signal))
            cleanup.callback(self._kill_all)
            while True:
                while self._can_start() and (trial := next(upcoming, None)):
                    if not started:
                        _log.info("Each trial's progress goes to %s.", self._definition.folder / "trial-*" / LOG_NAME)
                    self._start(trial)
                    started += 1
                if not self._running:
                    break
                connection.wait([each.process.connection for each in self._running], _POLL_SECS)
                for running in list(self._running):
                    self._poll(running)
        if started:
            self._refuse_edits()
        if self._all_failing():
            _log.warning("The sweep stops here, as %d trials have failed and none has ended.", self._failures)
        elif any(trial.state == "failed" and trial not in self._out_of_range for trial in self._record.trials):
            _log.warning("Some trials failed. Running the same command again gives them another try.")
        elif not started or (self._has_budget() and self._definition.trials):
            hint = "add values to sweep.parameters" if self._has_budget() else "raise sweep.trials"
            _log.info("There is no trial left to run. To go on, %s.", hint)

    def _upcoming(self) -> Iterator[Trial]:
        """Yields the trials that an earlier run left, and then new ones."""
        trials = self._record.trials
        if self._waiting or self._has_budget():
            self._search.replay(trials)
        yield from self._waiting
        while self._has_budget() and (values := self._search.propose(trials)):
            trials.append(Trial(len(trials), values))
            yield trials[-1]

    def _has_budget(self) -> bool:
        limit = self._definition.trials
        return limit is None or len(self._record.trials) - len(self._out_of_range) < limit

    def _can_start(self) -> bool:
        is_ending = self._is_interrupted or self._edits or self._all_failing()
        return len(self._running) < self._definition.parallel and not is_ending

    def _refuse_edits(self) -> None:
        """A trial sees an edit of what the sweep has read, but swept inputs are read only as they are needed."""
        definition = self._definition
        if len(definition.inputs) > 1 and not self._edits:
            definition.inputs.clear()
            self._edits = edits.find(definition, self._record, [each for each in self._record.trials if each.has_ended])
        if self._edits:
            raise SetupChanged.listing(
                "The sweep stops, as its trials would not be comparable. Since it began:",
                self._edits,
                ["Undo that and run it again, or give --on-change restart. If data is drawn at random, seed it."],
            )

    def _all_failing(self) -> bool:
        return self._failures >= _MAX_INITIAL_FAILURES and not any(trial.has_ended for trial in self._record.trials)

    def _start(self, trial: Trial, restarts: int = 0) -> None:
        definition = self._definition
        folder = self._definition.folder / trial.name
        job: dict[str, Any] = {"config": definition.tree(trial.values, folder), "metric": definition.metric}
        job["defaults"] = self._defaults()
        if setup := definition.setup(trial, self._record.setups.get(trial.name)):
            self._record.setups[trial.name] = setup
            job["setup"] = setup.to_json()
        self._record.save()
        pairs = zip(results.labels(definition), results.describe(definition, trial), strict=True)
        _log.info("%s %s: %s", trial.name, "resumes" if folder.exists() else "starts", ", ".join(map(" ".join, pairs)))
        self._running.append(_Running(trial, TrialProcess(folder, job, definition.parallel), restarts))

    def _defaults(self) -> dict[str, Any]:
        """Returns those that the first trial began with, so that all can be ranked. Its optimizer was its own."""
        setups = (Run(self._definition.folder / trial.name).setup() for trial in self._record.trials)
        first = next((each.defaults for each in setups if each), {})
        return {name: value for name, value in first.items() if name != "optimizer"}

    def _poll(self, running: _Running) -> None:
        process = running.process
        if self._is_interrupted:
            process.stop()
        status = process.poll()  # Read before the pipe, so that a message sent just before exit is not missed.
        if message := process.receive():
            if "curve" in message:
                process.send(self._search.should_prune(running.trial, message["curve"]))
            elif "edits" in message:
                running.has_reported = True
                self._edits = message["edits"]
            else:
                running.has_reported = True
                self._record_result(running, message)
        elif status is not None:
            self._running.remove(running)
            process.close()
            if not (running.has_reported or self._is_interrupted):
                self._restart_or_fail(running, status)

    def _restart_or_fail(self, running: _Running, status: int) -> None:
        how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        if running.restarts < _MAX_RESTARTS:
            _log.warning("%s %s.", running.trial.name, how)
            self._start(running.trial, running.restarts + 1)
        else:
            self._record_result(running, {"problem": f"Its process {how}, also after {_MAX_RESTARTS} restarts."})

    def _record_result(self, running: _Running, message: dict[str, Any]) -> None:
        definition = self._definition
        trial = running.trial
        if "problem" in message and trial.state != "failed":  # Only new failures, so a rerun gets past old ones.
            self._failures += 1
        vars(trial).update(message.get("result", {"state": "failed"}))
        self._record.save()
        self._search.tell(trial)
        if not trial.has_ended:
            _log.warning("%s failed: %s. See %s.", trial.name, message["problem"].rstrip("."), running.process.log)
            return
        score = f": {definition.metric} {trial.metrics[definition.metric]:.4g}" if trial.metrics else ""
        _log.info("%s %s%s", trial.name, trial.state, score)
        results.log_hparams(definition, trial)
        results.write_best(definition, self._record.trials)

    def _interrupt(self, signum: int) -> None:
        self._is_interrupted = True

    def _kill_all(self) -> None:
        with contextlib.ExitStack() as stack:  # Closes them all, even if one fails to upload its log.
            for running in self._running:
                stack.callback(running.process.close)
