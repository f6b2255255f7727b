"""`evaluate` and `predict`: loads the weights into a graph, opens the input, and passes the results on."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.data import InputFn, count_rows
from estimator.data.records import unpack_records
from estimator.distribute import Distribution
from estimator.errors import CheckpointError, ConfigError, DataError, NotFittedError, listed, unknown_variable
from estimator.inference import evaluation
from estimator.metrics import resolve
from estimator.metrics.thresholds import with_threshold
from estimator.model.batch_errors import describe_shape_changes, explaining_batch_errors
from estimator.model.context import Objective
from estimator.model.feed import Feed
from estimator.model.model_graph import ModelGraph
from estimator.model.protocol import Model, Schema
from estimator.run.checkpoints import directory, format, frozen
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.readers import variables_of
from estimator.storage import PathArg
from estimator.training import changes, dummy_batch, remote_validation, tracking
from estimator.training.loader import Loader
from estimator.training.run_info import RunInfo
from estimator.training.weights import WeightFinder

_log = logging.getLogger(__name__)


class Inference:
    """Runs one model outside training, and keeps the last graph that it loaded. `which` is a `checkpoint_path`."""

    def __init__(self, model: Model, schema: Schema, finder: WeightFinder, loader: Loader) -> None:
        self._model = model
        self._schema = schema
        self._finder = finder
        self._loader = loader
        self._cached: tuple[Any, ModelGraph] | None = None
        self._has_mentioned_best = False
        self._has_predicted = False  # With the cached graph, so that repeated calls do not read the pins again.

    def evaluate(
        self, input_fn: InputFn, which: PathArg | None, steps: int | None, metrics: Any, name: str | None
    ) -> dict[str, Any]:
        model = self._model
        session = self._finder.live
        graph_for = self._load(which, input_fn, predicting=False)  # First, as the model's state decides its metrics.
        chosen = resolve(model.default_metrics()) | resolve(metrics) | self._schema.charts()
        graph = model.graph
        workers = session.evaluators if session and which is None else Distribution()
        feed = Feed(input_fn, seed=0, transform=model.transform, before_fetch=graph.before_fetch, distribution=workers)
        own = feed.own_batches(steps or None, dummies=graph.is_sharded)
        with graph.running(), contextlib.closing(feed), contextlib.closing(own):
            if feed.preview().endless and not steps:
                raise ConfigError("The evaluation input repeats for ever. Make it a single pass, or give `steps`.")
            if session and which is None:
                session.note_input(name, feed.preview(), steps)
            batches = own if steps or feed.preview().remaining is not None else evaluation.warn_if_endless(own)
            if workers.num_replicas == 1:  # One of several workers has the live graph, and perhaps no rows.
                first, batches = evaluation.peek(batches)
                graph = graph_for(first[0])
            threshold = self._threshold(graph)
            objective = model.objective if threshold is None else _deciding(model.objective, threshold)
            with self.running(graph):
                results = evaluation.evaluate(graph, objective, batches, chosen, model.weight_column_name, workers)
            if threshold is not None:
                results.setdefault("threshold", threshold)

        if session and which is None:
            session.report(name, results)
        is_writer = model.config.is_chief or model.config.task_type == "evaluator"
        if is_writer and not session and not remote_validation.is_published(which):  # The chief logs those itself.
            self._log_results(name, results)
        return results

    def measure(self, input_fn: InputFn, which: PathArg | None, steps: int | None, metrics: Any) -> dict[str, Any]:
        """Returns the loss and just these metrics, without a threshold. This process works alone, and logs nothing."""
        model = self._model
        graph_for = self._load(which, input_fn, predicting=False)
        feed = Feed(input_fn, seed=0, transform=model.transform)
        with contextlib.closing(feed), contextlib.closing(feed.own_batches(steps or None)) as own:
            if feed.preview().endless and not steps:
                raise ConfigError("The evaluation input repeats for ever. Make it a single pass, or give `steps`.")
            first, batches = evaluation.peek(own)
            with self.running(graph := graph_for(first[0])):
                weights = model.weight_column_name
                return evaluation.evaluate(graph, model.objective, batches, metrics, weights, Distribution())

    def predict(
        self, input_fn: InputFn, which: PathArg | None, outputs: Sequence[str] | None, iterate_batches: bool
    ) -> Iterator[dict[str, Any]]:
        """Finds the weights now, and reads the input only as predictions are asked for."""
        model = self._model
        graph_for = self._load(which, input_fn, predicting=True)
        if which is None and not self._has_predicted:
            self._has_predicted = True
            self.mention_best("predict")
        knows_columns = bool(self._schema.input_types())  # Then it unpacks records by itself.

        def generate() -> Iterator[dict[str, Any]]:
            graph = None
            feed = Feed(input_fn, seed=0)
            with contextlib.closing(self._schema.watch(feed.preview().remaining)) as watch:
                for index, (given, _) in enumerate(feed()):
                    features = copy.copy(given) if knows_columns else unpack_records(given, stack=True)
                    features = model.transform(features, None)[0]  # It may replace some, so it has a copy.
                    graph = graph or graph_for(features)
                    selected = evaluation.select(self._schema.decode(self._infer(graph, features, index)), outputs)
                    watch.add(given)
                    if iterate_batches:
                        yield selected
                    else:
                        yield from evaluation.split_rows(selected, count_rows(features, outputs=selected))

        return generate()

    def features(self, which: PathArg | None) -> list[str]:
        """Returns the features that the model reads, if it is one that knows them."""
        if not self._schema.builds_from_batch:
            self._load(which, list, predicting=True)
        return list(self._schema.input_types())

    def forward(self, features: Any) -> dict[str, Any]:
        """Returns what the model computes for one batch with its latest weights, before the schema decodes it."""
        graph_for = self._load(None, list, predicting=True)
        features = self._model.transform(features, None)[0]
        return dict(self._infer(graph_for(features), features, 0))

    @contextlib.contextmanager
    def running(self, graph: ModelGraph) -> Iterator[None]:
        """Like `graph.running`. If it is the graph in training, it has any moving average as its weights meanwhile."""
        average = live.average if (live := self._finder.live) and graph is live.graph else None
        if live and graph.is_sharded and not live.all_take_part:
            raise ConfigError(
                "With fsdp, no worker can run the model in training by itself. Do so in the step or epoch hooks of a "
                "monitor with `run_on_all_workers = True`, where every worker makes the same call."
            )
        with (
            graph.running(),
            graph.evaluating(),
            average.averages.swapped_in() if average else contextlib.nullcontext(),
        ):
            yield

    def checkpoint(self, which: PathArg | None = None, *, averaged: bool = True) -> Checkpoint:
        """Reads a checkpoint. Before the first checkpoint, a warm start serves."""
        if found := self._find(which, averaged=averaged):
            return found
        if self._schema.builds_from_batch:
            raise NotFittedError(
                f"There is no checkpoint in {self._model.model_dir}, and a warm start needs a batch to build the model "
                "from. Call fit, evaluate or predict first."
            )
        self._loader.start_afresh(list, training=False)
        return self._loader.build_untrained({})

    def restore(self, which: PathArg | None = None) -> Checkpoint:
        """Returns `checkpoint(which)`, and gives the model the state saved in it, unless the model is training."""
        checkpoint = self.checkpoint(which)
        if not self._finder.session:
            self._loader.restore_state(checkpoint)
            self._warn_if_changed(checkpoint, predicting=True)
        return checkpoint

    def whole(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns a checkpoint with the frozen weights that it leaves out. If there are any, that takes a `build`."""
        if not frozen.omitted(checkpoint.manifest):
            return checkpoint
        graph_for = self._load(checkpoint.path, list, predicting=True)
        with dummy_batch.features(RunInfo.of(checkpoint)) as features:
            return frozen.completed(checkpoint, graph_for(features).arrays())

    def variable_names(self) -> list[str]:
        if self._finder.live:
            return self._model.graph.names()
        checkpoint = self.checkpoint(averaged=False)
        return [*variables_of(checkpoint), *frozen.omitted(checkpoint.manifest)]

    def variable(self, name: str) -> np.ndarray:
        """Returns a variable's latest value, with no need for a batch to build from."""
        graph = self._model.graph
        if self._finder.live:
            arrays = graph.arrays() | {"global_step": graph.read("global_step")}
        else:
            checkpoint = self.checkpoint(averaged=False)
            arrays = variables_of(self.whole(checkpoint) if name in frozen.omitted(checkpoint.manifest) else checkpoint)
        if name not in arrays:
            raise unknown_variable(name, self.variable_names(), self._model.model_dir)
        return graph.readable(arrays[name])

    def mention_best(self, method: str) -> None:
        """Says, once, that `method` takes the latest weights although others are pinned as the best."""
        if self._has_mentioned_best or self._finder.session or not self._finder.reads_disk:
            return
        model_dir = self._model.model_dir
        if (pin := directory.best_pin(model_dir)) is None:
            return
        best = directory.pinned_checkpoints(model_dir).get(pin)
        latest = directory.latest_checkpoint(model_dir)
        if best and latest and best != latest:
            self._has_mentioned_best = True
            _log.warning(
                "%s uses the latest weights (%s), but validation found better ones (%s). "
                "Pass checkpoint_path=%r for those, or 'latest' to confirm these.",
                *(method, latest.name, best.name, pin),
            )

    def release(self) -> None:
        """Frees the memory of the last graph."""
        self._cached = None
        self._has_predicted = False

    def _infer(self, graph: ModelGraph, features: Any, batch_index: int) -> Mapping[str, Any]:
        with self.running(graph), explaining_batch_errors(features, graph.trained_shapes):
            predictions = graph.infer(self._model.forward, features, batch_index=batch_index)
        return with_threshold(evaluation.check_predictions(predictions), self._threshold(graph))

    def _threshold(self, graph: ModelGraph) -> float | None:
        return self._schema.threshold(None) if graph is self._model.graph else graph.threshold

    def _find(self, which: PathArg | None, *, averaged: bool = True) -> Checkpoint | None:
        """Returns None if the weights have yet to come from a warm start."""
        if found := self._finder.find(None if which == "latest" else which):
            return format.averaged(found) if averaged else found
        if self._model.warm_start_from and not self._finder.session:
            return self._loader.untrained
        self._loader.refuse_tensorflow_model_dir()
        raise NotFittedError(
            f"There is no checkpoint in {self._model.model_dir}. Train the model first, or check model_dir."
        )

    def _load(self, which: PathArg | None, input_fn: InputFn, *, predicting: bool) -> Callable[[Any], ModelGraph]:
        """Finds the weights now. Returns a function that gives their graph, from the first batch's features."""
        model = self._model
        loader = self._loader
        which = None if which == "latest" else which
        if which is None and self._finder.live:
            return lambda features: model.graph
        version = self._finder.version(which)
        during_fit = self._finder.session is not None
        cached = self._cached[1] if self._cached and self._cached[0] == (version, loader.version) else None
        if cached is None:
            self.release()
            if (found := self._find(which)) is None:
                loader.start_afresh(input_fn, training=False)
            elif not during_fit and self._finder.reads_disk:  # An export has its state already.
                loader.restore_state(found)
                self._warn_if_changed(found, predicting=predicting)
            if found and not during_fit:  # The input's randomness is then what it was in validation.
                model.graph.seed = RunInfo.of(found).seed
        state_version = loader.version

        def graph_for(features: Any) -> ModelGraph:
            with explaining_batch_errors(features, loader.trained_shapes):
                if (graph := cached) is None:
                    checkpoint = found or loader.build_untrained(features)
                    graph = model.graph.view(during_fit=self._finder.session is not None)
                    graph.seed = RunInfo.of(checkpoint).seed
                    graph.epoch = RunInfo.of(checkpoint).epoch
                    graph.threshold = self._schema.threshold(checkpoint)
                    loader.build(graph, features, checkpoint)
                    self._cached = (version, state_version), graph
                elif not graph.fits(model.build, features):
                    misfit = describe_shape_changes(features, graph.trained_shapes) or f"it has {listed(features)}"
                    raise DataError(f"The input does not fit the model's trained variables: {misfit}.")
            return graph

        return graph_for

    def _warn_if_changed(self, checkpoint: Checkpoint, *, predicting: bool) -> None:
        """Weights from another run's folder are expected to have other settings."""
        if checkpoint.path is None or checkpoint.path.parent == self._model.model_dir:
            changes.warn_if_changed(RunInfo.of(checkpoint), self._model, predicting=predicting)

    def _log_results(self, name: str | None, results: dict[str, Any]) -> None:
        try:
            with contextlib.closing(tracking.open_logger(self._model.model_dir, self._model.config)) as logger:
                evaluation.log_results(logger, name, results)
        except CheckpointError as error:  # A read-only model_dir can still be evaluated.
            _log.warning("The evaluation is not in TensorBoard. %s", error)


def _deciding(objective_fn: Callable[..., Objective], threshold: float) -> Callable[..., Objective]:
    def objective(*arguments: Any) -> Objective:
        found = objective_fn(*arguments)
        return dataclasses.replace(found, predictions=with_threshold(found.predictions or {}, threshold))

    return objective
