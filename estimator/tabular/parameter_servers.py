"""Training with parameter servers: ps tasks hold the embedding tables, and workers fetch and update rows of them.

A server gets all that it needs from the chief, so it reads neither the input nor the model_dir. Tables pass through
the chief a block at a time when a run starts, resumes or saves, so checkpoints have the usual format.
"""

import dataclasses
import logging
import signal
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from estimator.backends.numpy.graph import NumpyGraph
from estimator.distribute import sharded_tables, signals
from estimator.distribute.base import require_torch
from estimator.distribute.rpc import Servers
from estimator.distribute.sharded_tables import ShardedOptimizer, ShardedTable, TableServer
from estimator.errors import ConfigError, Interrupted
from estimator.estimator import Estimator
from estimator.model.context import Context
from estimator.model.model_graph import Build, ModelGraph
from estimator.run import Run
from estimator.run.checkpoints import format, large_arrays, tree
from estimator.run.checkpoints.format import MODEL, VARIABLES, Checkpoint, CheckpointFile, Manifest
from estimator.run.outcome import Outcome
from estimator.tabular.layers import embeddings
from estimator.tabular.layers.towers import InitialValues

if TYPE_CHECKING:
    from estimator.distribute.group import Group

_log = logging.getLogger(__name__)


class Hooks(NamedTuple):
    """What the tasks need of a canned model, beyond what every Estimator has."""

    initial_values: Callable[[Context], InitialValues]
    bind_optimizer: Callable[[Any], Any]
    check_memory: Callable[[], None]


def fit(model: Estimator, hooks: Hooks, train: Callable[[], None]) -> None:
    """Runs `fit` on this task: a ps task serves tables, and a worker calls `train` against them."""
    require_torch()
    from estimator.distribute.group import Group

    group = Group.of(model.config.cluster)
    with group.together():
        if model.config.task_type == "ps":
            _ServerTask(group, model, hooks).serve()
        else:
            _work(group, model, hooks, train)


def _work(group: "Group", model: Estimator, hooks: Hooks, train: Callable[[], None]) -> None:
    def interrupt(signum: int) -> None:
        if model.fit_session:
            model.fit_session.interrupt(signum)

    servers = Servers(group, interrupt)
    local = model.graph
    earlier_outcome = model.outcome
    model.graph = _ServedGraph(model, hooks.initial_values, servers)
    try:
        train()
    except (Interrupted, KeyboardInterrupt) as stop:
        if model.outcome is not earlier_outcome:  # All workers stopped at one step, with no request under way.
            _shut_down(servers, model, getattr(stop, "signum", int(signal.SIGINT)))
        raise
    finally:
        local.seed = model.graph.seed
        model.graph = local
    _shut_down(servers, model, None)


def _shut_down(servers: Servers, model: Estimator, signum: int | None) -> None:
    if model.config.is_chief and (outcome := model.outcome):
        finds_weights = servers.ask_all("outcome", outcome.to_json(), outcome.steps_run, signum)
        for server in range(len(servers)):
            if not signum and not finds_weights[server]:
                _send_weights(servers, server, model.stored_run)
    servers.ask_all("end")


def for_batch(variables: Any, features: Any) -> Any:
    """Returns the variables, with each sharded table replaced by the rows of it that this batch reads."""
    if not isinstance(variables, _ServedVariables):
        return variables
    ids = {name: features[name].values for name in variables.sharded}
    return variables | sharded_tables.look_up(variables.servers, variables.sharded, ids)


class _ServedVariables(dict[str, Any]):
    def __init__(self, variables: Mapping[str, Any], servers: Servers) -> None:
        super().__init__(variables)
        self.servers = servers
        self.sharded = {name: table for name, table in variables.items() if isinstance(table, ShardedTable)}


class _ServedGraph(NumpyGraph):
    """Replaces a worker's graph for one `fit`, with the tables sharded over the servers."""

    seeds_calls = False

    def __init__(self, model: Estimator, initial_values: Callable[[Context], InitialValues], servers: Servers) -> None:
        super().__init__(seed=model.graph.seed, settings=model.graph.settings)
        self._model = model
        self._initial_values = initial_values
        self._servers = servers
        self._local = model.graph
        self.global_step = model.graph.global_step
        self.deterministic = model.graph.deterministic

    def is_replicated(self, name: str) -> bool:
        return not embeddings.is_table(name)

    def create_variables(self, build: Build, features: Any) -> None:
        initial = self._initial_values(self.context(training=False, step=0))
        tables = {name: table for name, table in initial.items() if isinstance(table, embeddings.LazyTable)}
        if not tables:
            raise ConfigError(
                f"The cluster has ps tasks, but this {type(self._model).__name__} has no table for them to hold: "
                "it has no embedding, and no categorical column in a linear tower. Take 'ps' out of TF_CONFIG."
            )
        super().create_variables(lambda *_: {name: initial[name] for name in initial if name not in tables}, features)
        sharded = {name: ShardedTable(self._servers, name, table.shape) for name, table in tables.items()}
        dense = self.variables
        self.variables = _ServedVariables(initial | dense | sharded, self._servers)  # In the order of `initial`.
        if self._model.config.is_chief:
            self._servers.ask_all("describe", self._model.state_dict())
            for server in range(len(self._servers)):  # Dense variables go empty, only to match ByPrefix's prefixes.
                shapes = dict.fromkeys(dense, (0,)) | {name: t.shard_shape(server) for name, t in sharded.items()}
                self._servers.ask(server, "create", shapes)
            for name, table in tables.items():
                sharded[name].fill(table.blocks())

    def bind(self, optimizer: Any) -> Any:
        return ShardedOptimizer(self._servers, optimizer.bind, self.variables)

    def read(self, name: str) -> np.ndarray:
        return super().read(name) if self.is_replicated(name) else self.variables[name].copy()

    def view(self, *, during_fit: bool = False) -> ModelGraph:
        return self._local.view()

    def running(self) -> Any:
        return self._local.running()


def _send_weights(servers: Servers, server: int, run: Run) -> None:
    """Sends the final weights to a server that cannot see the model_dir, so that it can predict after `fit`."""
    if not (checkpoint := run.read("latest", (VARIABLES, MODEL))):
        return
    for name, array in checkpoint.parts[VARIABLES].arrays.items():
        for block in large_arrays.blocks(array):
            servers.ask(server, "spool", name, array.shape, block)
    servers.ask(server, "keep", dataclasses.asdict(checkpoint.manifest), checkpoint.parts[MODEL].state())


class _ServerTask(TableServer):
    """A ps task. Its own copy of the model supplies the optimizer, which is code and so cannot be sent."""

    def __init__(self, group: "Group", model: Estimator, hooks: Hooks) -> None:
        super().__init__(group, hooks.bind_optimizer)
        self._model = model
        self._check_memory = hooks.check_memory
        self._spools: dict[str, large_arrays.Spool] = {}
        self._agreed_signum: int | None = None

    def serve(self) -> None:
        _log.info("Serving tables to %d worker(s) until training ends.", self.group.num_workers)
        with signals.deferred(self.interrupt):  # The workers need the tables for their last checkpoint.
            self.run()
        if self._agreed_signum:
            signals.raise_for(self._agreed_signum)

    def on_describe(self, state: Mapping[str, Any]) -> None:
        """Takes the chief's columns, on which the default optimizer depends."""
        self._model.load_state_dict(tree.copy(state))
        self._check_memory()

    def on_outcome(self, outcome: Mapping[str, Any], steps_run: int, signum: int | None) -> bool:
        """Returns whether this task finds the last step in its model_dir."""
        self._model.outcome = Outcome.from_json(outcome, steps_run)
        self._agreed_signum = signum
        latest = self._model.stored_run.latest()
        return latest is not None and format.step_of(latest.name) == outcome["step"]

    def on_spool(self, name: str, shape: tuple[int, ...], block: np.ndarray) -> None:
        if name not in self._spools:
            self._spools[name] = large_arrays.Spool(shape, block.dtype)
        self._spools[name].append(block)

    def on_keep(self, manifest: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        variables = CheckpointFile({name: spool.array() for name, spool in self._spools.items()})
        parts = {VARIABLES: variables, MODEL: CheckpointFile.of(tree.copy(state), "model")}
        self._model.stored_run.unsaved = Checkpoint(Manifest(**manifest), parts)
