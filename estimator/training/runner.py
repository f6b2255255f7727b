"""Joins a model to the parts that train it and run it. Estimator's methods check their arguments and then come here."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from estimator import storage
from estimator.data import InputFn
from estimator.errors import ConfigError
from estimator.model.feed import Rewindable
from estimator.model.protocol import Model, Schema
from estimator.run.checkpoints import exports
from estimator.run.checkpoints.format import Checkpoint
from estimator.run_config import RunConfig, cluster_of
from estimator.storage import PathArg
from estimator.training import export
from estimator.training.evaluator import Evaluator
from estimator.training.inference import Inference
from estimator.training.loader import Loader
from estimator.training.remote_validation import Arguments
from estimator.training.replay.diagnosis import diagnose
from estimator.training.replay.replayer import Replayer
from estimator.training.replay.result import Replay
from estimator.training.start import FitOptions
from estimator.training.trainer import Trainer
from estimator.training.weights import WeightFinder
from monitors import BaseMonitor, NanLossDuringTrainingError

_log = logging.getLogger(__name__)


class ParameterServers:
    """How a model trains in a cluster with `ps` tasks. This one cannot; the canned models have one that can."""

    def unsupported_reason(self) -> str | None:
        return "they hold only the tables of the canned models"

    def fit(self, runner: "Runner", train: Callable[[], None]) -> None:
        """Runs `fit` on this task: a ps task serves tables, and a worker calls `train`."""
        raise NotImplementedError


class Runner:
    """Each model has one. `is_temporary` says that the user gave no model_dir."""

    stops_by_itself = False

    def __init__(self, model: Model, schema: Schema, *, is_temporary: bool, ema_decay: float | None) -> None:
        self.schema = schema
        self.servers = ParameterServers()
        self.ema_decay = ema_decay
        self._model = model
        self.is_temporary = is_temporary
        self._options = FitOptions()
        self.forget_weights()

    def forget_weights(self) -> None:
        self.finder = WeightFinder(self._model)
        self.loader = Loader(self._model, self.schema)
        self.inference = Inference(self._model, self.schema, self.finder, self.loader)

    @contextlib.contextmanager
    def fitting_with(self, **options: Any) -> Iterator[None]:
        """Sets FitOptions that `fit` has no argument for, for callers that go through a subclass's own `fit`."""
        before = self._options
        self._options = dataclasses.replace(self._options, **options)
        try:
            yield
        finally:
            self._options = before

    def fit(self, monitors: Sequence[BaseMonitor], input_fn: Rewindable, **arguments: Any) -> None:
        options = dataclasses.replace(self._options, ema_decay=self.ema_decay, **arguments)

        def train() -> None:
            self._make_temporary_folder()
            self.inference.release()
            Trainer(self._model, self.finder, self.loader, monitors, options).fit(input_fn)

        started = time.monotonic()
        try:
            self.servers.fit(self, train) if self._uses_servers() else train()
        except NanLossDuringTrainingError as error:
            if error.step and self._model.outcome and self._model.outcome.diverged:
                error.diagnosis = self._diagnose(error.step, time.monotonic() - started, input_fn, options)
            raise
        if (outcome := self._model.outcome) and outcome.diverged and outcome.steps_run and self._model.config.is_chief:
            _log.warning("%s", self._diagnose(outcome.step, time.monotonic() - started, input_fn, options))

    def replay(
        self,
        step: int,
        input_fn: InputFn,
        num_epochs: int | None,
        *,
        of: Path | None = None,
        deadline: float | None = None,
    ) -> Replay:
        """See Replayer for `deadline`. `of` is the run whose record counts, if this model's own is a fork of it."""
        self.check_replayable()
        if self.finder.session:
            raise ConfigError("This Estimator is training. Make another with the same model_dir, and replay with that.")
        self.inference.release()
        options = FitOptions(num_epochs=num_epochs)  # A moving average has no part in a step.
        return Replayer(self._model, self.loader, options, of or self._model.model_dir, deadline).replay(step, input_fn)

    def check_replayable(self) -> None:
        if obstacle := self.schema.replay_obstacle:
            raise ConfigError(f"{type(self._model).__name__} cannot be replayed: {obstacle}.")

    def evaluator(self, monitors: Sequence[BaseMonitor], held_out: Arguments | None = None) -> Evaluator:
        if self.is_temporary:
            raise ConfigError("An evaluator needs a model_dir, the same as the chief's.")
        self._uses_servers()
        return Evaluator(self._model, monitors, held_out)

    def export_content(self, checkpoint_path: PathArg | None = None) -> Checkpoint:
        checkpoint = self.inference.whole(self.inference.restore(checkpoint_path))
        return export.from_checkpoint(self._model, self.schema, checkpoint)

    def load_export(self, content: Checkpoint) -> None:
        """Makes an export's weights the model's only ones."""
        self.schema.read_options = content.manifest.sections[exports.SECTION]["reading"]
        self.finder.unsaved = export.to_checkpoint(content)
        self.finder.reads_disk = False
        self.inference.restore()

    def move_to(self, config: RunConfig) -> None:
        """Gives a model that has not run another config, and that config's model_dir."""
        self._model.config = config
        self._model.model_dir = storage.resolve(config.model_dir or "")
        self.is_temporary = False
        self._model.graph.settings = config.tf_config

    def _make_temporary_folder(self) -> None:
        if self.is_temporary:
            self._model.model_dir.mkdir(mode=0o700, parents=True, exist_ok=True)  # Its parent is open to all users.

    def _diagnose(self, step: int, seconds: float, input_fn: Rewindable, options: FitOptions) -> str:
        def replay(step: int, deadline: float) -> Replay:
            return self.replay(step, input_fn.repeatable(), options.num_epochs, deadline=deadline)

        is_alone = len(cluster_of(self._model.config).members) < 2  # A cluster's tasks have parted by now.
        return diagnose(self._model, step, seconds, replay if is_alone else None)

    def _uses_servers(self) -> bool:
        """Raises if the model cannot. Each task checks before it joins the others, so that none waits in vain."""
        if self._model.config.num_ps_replicas and (reason := self.servers.unsupported_reason()):
            raise ConfigError(
                f"The cluster has ps tasks, but {type(self._model).__name__} cannot use them: {reason}. "
                "Take 'ps' out of TF_CONFIG, or list those tasks as workers."
            )
        if self._model.config.num_ps_replicas and self.ema_decay is not None:
            raise ConfigError(
                "ema_decay cannot average the tables that parameter servers hold. "
                "Remove it, or take 'ps' out of TF_CONFIG."
            )
        return bool(self._model.config.num_ps_replicas)
