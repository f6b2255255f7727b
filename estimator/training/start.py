"""Puts a model, its input and its Step at a checkpoint or at step 0. Training and replaying both begin here."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping

from estimator.data import InputFn
from estimator.data.cursor import peek_or_none
from estimator.distribute import Distribution, signals
from estimator.errors import ConfigError, DataError
from estimator.model.averaging import add_average
from estimator.model.feed import Feed
from estimator.model.graph import get_or_create_global_step
from estimator.model.protocol import Model, inherits
from estimator.model.step import Step, cursor_of
from estimator.model.update import GradientStep, check_virtual, update_of
from estimator.run.checkpoints import format, frozen, tree
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.outcome import Outcome
from estimator.training import broadcast, dummy_batch, epochs
from estimator.training.loader import Loader
from estimator.training.remote_validation import Arguments
from estimator.training.resume import ResumePoint


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """What a `fit` is asked to do. `held_out` is data, by its name in messages, that will be evaluated afterwards."""

    steps: int | None = None
    max_steps: int | None = None
    num_epochs: int | None = 1
    ema_decay: float | None = None
    skip_steps: Collection[int] = ()
    validates_last_step: bool = True
    held_out: Mapping[str, Arguments] = dataclasses.field(default_factory=dict)


class Start:
    """Every worker calls `at`, `open_feed` and `make_step`, in that order. What they open is closed by `resources`."""

    def __init__(
        self,
        model: Model,
        loader: Loader,
        options: FitOptions,
        distribution: Distribution,
        resources: contextlib.ExitStack,
    ) -> None:
        self._model = model
        self._loader = loader
        self._options = options
        self._distribution = distribution
        self._resources = resources

    def at(self, checkpoint: Checkpoint | None, seed: int, previous: Outcome | None) -> ResumePoint:
        """Only the chief's `checkpoint` and `seed` count. See ResumePoint for `previous`."""
        graph = self._model.graph
        distribution = self._distribution
        if graph.is_sharded:
            checkpoint = broadcast.share_checkpoint(checkpoint, distribution, self._model.model_dir)
        else:
            checkpoint = broadcast.send_checkpoint(checkpoint, distribution, graph.is_replicated)
        graph.seed = distribution.broadcast(seed)
        self.resume = resume = ResumePoint(checkpoint, graph.seed, distribution, previous)
        resume.step = resume.step or self._loader.first_step
        get_or_create_global_step(graph)[()] = resume.step
        graph.epoch = resume.info.epoch
        self._resources.enter_context(graph.as_default())
        self._resources.enter_context(graph.running())
        self._resources.enter_context(signals.sparing_loader_workers())
        return resume

    def open_feed(self, input_fn: InputFn, feed_type: type[Feed] = Feed) -> Feed:
        """Gives the model its saved state, or else has it study the data, and returns the input at its start."""
        model = self._model
        resume = self.resume
        distribution = self._distribution
        if resume.checkpoint:
            self._loader.restore_state(resume.checkpoint)
        else:
            self._loader.start_afresh(input_fn, training=True)
            broadcast.copy_from_chief(distribution, model.state_dict, model.load_state_dict)
        feed = feed_type(
            input_fn,
            seed=resume.info.input_seed,
            num_epochs=self._options.num_epochs,
            transform=model.transform,
            before_fetch=model.graph.before_fetch,
            distribution=distribution,
            first_epoch=resume.first_epoch,
            set_epoch=epochs.epoch_setter(resume.info, is_chief=model.config.is_chief),
        )
        self._resources.callback(feed.close)
        return feed

    def make_step(self, feed: Feed) -> Step:
        """Builds the model on the first batch, and returns its Step with the optimizer restored."""
        graph = self._model.graph
        checkpoint = self.resume.checkpoint
        batch = peek_or_none(feed.preview()) or ({}, None)
        if not batch[0] and batch[1] is None:
            raise DataError("The training input has no batches.")
        self._loader.build(graph, features := feed.transform(*batch)[0], checkpoint)
        if not checkpoint or frozen.omitted(checkpoint.manifest):
            broadcast.copy_from_chief(self._distribution, lambda: broadcast.replicated_arrays(graph), graph.assign)
        self.resume.info.features = dict(sorted(graph.trained_shapes, key=str))
        self.resume.info.feature_types = dummy_batch.types_of(features)
        step = self._model.make_step(feed, self._distribution)
        if not isinstance(step, Step):
            raise ConfigError(f"make_step must return a Step, not {type(step).__name__}.")
        if step.distribution.num_replicas != self._distribution.num_replicas:
            raise ConfigError(f"make_step must pass its `distribution` on to {type(step).__name__}.")
        if self._model.config.virtual_workers:
            check_virtual(step, feed)
        step.initialize()
        self._resources.callback(lambda: cursor.close() if (cursor := cursor_of(step)) else None)
        if checkpoint:
            state = checkpoint.parts[format.OPTIMIZER].state()
            # GradientStep copies out of the file's read-only memory, whereas a user's Step may keep what it is given.
            step.load_state_dict(state if inherits(step, GradientStep, "load_state_dict") else tree.copy(state))
        elif self._model.warm_start_from and (update := update_of(step)):
            update.warm_start()
        if (decay := self._options.ema_decay) is not None:
            add_average(step, graph.make_averages(), decay, checkpoint)
        return step
