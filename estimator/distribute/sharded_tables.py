"""Tables whose rows, and the optimizer's state for those, are divided among the parameter servers.

Each server has one range of every table's rows. A step is a fixed exchange: the workers send ids and get rows, average
their gradients as they always do, and wait while the chief has each server apply those of its rows. So servers change
where the arithmetic is done, and not one bit of its result.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from estimator.distribute.rpc import Server, Servers
from estimator.optimizers.base import BoundOptimizer
from estimator.optimizers.gradients import SparseRows, coalesced
from estimator.run.checkpoints import large_arrays

if TYPE_CHECKING:
    from estimator.distribute.group import Group

Bind = Callable[[Mapping[str, np.ndarray]], BoundOptimizer]


class Rows(NamedTuple):
    """The rows of a table that one batch reads, indexed like the whole table. `ids` are sorted and distinct."""

    ids: np.ndarray
    values: np.ndarray

    def __getitem__(self, ids: Any) -> Any:
        return self.values[self.ids.searchsorted(ids)]


class ShardedTable(large_arrays.Remote):
    """A worker's handle on a table, or on one of the optimizer's slots for it. Only the chief's writes count."""

    dtype = np.dtype(np.float32)

    def __init__(self, servers: Servers, name: str, shape: tuple[int, ...], slot: str | None = None) -> None:
        self.shape = shape
        self._servers = servers
        self._name = name
        self._slot = slot
        self.starts = [shape[0] * server // len(servers) for server in range(len(servers) + 1)]

    def slot(self, slot: str) -> "ShardedTable":
        return ShardedTable(self._servers, self._name, self.shape, slot)

    def shard_shape(self, server: int) -> tuple[int, ...]:
        return self.starts[server + 1] - self.starts[server], *self.shape[1:]

    def locate(self, server: int, ids: np.ndarray) -> tuple[slice, np.ndarray]:
        """Returns the slice of the sorted `ids` that `server` holds, and their row numbers within its shard."""
        span = slice(*ids.searchsorted(self.starts[server : server + 2]))
        return span, ids[span] - self.starts[server]

    def blocks(self) -> Iterator[np.ndarray]:
        rows = large_arrays.rows_in_block(self.shape, self.dtype)
        for server in range(len(self._servers)):
            for start in range(0, self.shard_shape(server)[0], rows):
                yield self._servers.ask(server, "read", self._name, self._slot, start, start + rows)

    def fill(self, blocks: Iterable[np.ndarray]) -> None:
        """Replaces the rows from the first on."""
        if self._servers.group.rank != 0:
            return
        position = 0
        for block in blocks:
            for server, (start, stop) in enumerate(itertools.pairwise(self.starts)):
                rows = block[max(0, start - position) : max(0, stop - position)]
                if len(rows):
                    self._servers.ask(server, "write", self._name, self._slot, max(0, position - start), rows)
            position += len(block)

    def __setitem__(self, everything: Any, value: np.ndarray) -> None:
        assert everything is Ellipsis
        self.fill(large_arrays.blocks(value))


def look_up(servers: Servers, tables: Mapping[str, ShardedTable], ids: Mapping[str, np.ndarray]) -> dict[str, Rows]:
    """Fetches the rows that a batch needs of all tables, with one request to each server."""
    distinct = {name: np.unique(ids[name]) for name in tables}
    asked = {
        server: ({name: table.locate(server, distinct[name])[1] for name, table in tables.items()},)
        for server in range(len(servers))
    }
    found = servers.ask_each("look_up", asked)
    return {name: Rows(distinct[name], np.concatenate([rows[name] for rows in found])) for name in tables}


class ShardedOptimizer:
    """A BoundOptimizer for variables of which some are ShardedTables. Its state is that of an ordinary one."""

    def __init__(self, servers: Servers, bind: Bind, variables: Mapping[str, Any]) -> None:
        self._servers = servers
        self._tables = {name: table for name, table in variables.items() if isinstance(table, ShardedTable)}
        # The local optimizer gets each table with zero rows, so its checks, warnings and slots are as in one process.
        empty = {name: np.zeros((0, *table.shape[1:]), table.dtype) for name, table in self._tables.items()}
        self._local = bind({**variables, **empty})
        self._send_from_chief("bind")

    def apply(self, gradients: Mapping[str, Any], step: int) -> None:
        self._local.apply({name: value for name, value in gradients.items() if name not in self._tables}, step)
        if self._servers.group.rank == 0:
            rows = {name: coalesced(gradients[name]) for name in self._tables}
            requests = {server: (self._gradients_for(server, rows), step) for server in range(len(self._servers))}
            self._servers.ask_each("apply", requests)
        self._servers.group.sum(np.zeros(1, np.int32), "update the tables")  # A barrier, against stale reads.

    def state_dict(self) -> dict[str, Any]:
        state = self._local.state_dict()
        for name, table in self._tables.items():
            state["slots"][name] = {slot: table.slot(slot) for slot in state["slots"][name]}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = {name: state["slots"].get(name, {}) for name in self._tables}
        empty = {name: {slot: value[:0] for slot, value in slots.items()} for name, slots in saved.items()}
        self._local.load_state_dict({**state, "slots": {**state["slots"], **empty}})
        ours = self.state_dict()
        for name, slots in saved.items():
            for slot, table in ours["slots"][name].items():
                if slot in slots:
                    table[...] = slots[slot]
        self._send_from_chief("count", ours["updates"])

    def warm_start(self) -> None:
        self._local.warm_start()
        self._send_from_chief("warm_start")

    def _gradients_for(self, server: int, rows: Mapping[str, Any]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        gradients = {}
        for name, table in self._tables.items():
            ids, values = rows[name]
            span, local_ids = table.locate(server, ids)
            gradients[name] = local_ids, values[span]
        return gradients

    def _send_from_chief(self, request: str, *arguments: Any) -> None:
        if self._servers.group.rank == 0:
            self._servers.ask_all(request, *arguments)


class TableServer(Server):
    """A parameter server, which holds one shard of every table. `bind` creates their optimizer."""

    def __init__(self, group: "Group", bind: Bind) -> None:
        super().__init__(group)
        self._bind = bind

    def on_create(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._variables = {name: np.zeros(shape, ShardedTable.dtype) for name, shape in shapes.items()}

    def on_bind(self) -> None:
        self._bound = self._bind(self._variables)

    def on_count(self, updates: int) -> None:
        self._bound.load_state_dict(self._bound.state_dict() | {"updates": updates})

    def on_warm_start(self) -> None:
        self._bound.warm_start()

    def on_look_up(self, local_ids: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: self._variables[name][rows] for name, rows in local_ids.items()}

    def on_apply(self, gradients: Mapping[str, tuple[np.ndarray, np.ndarray]], step: int) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # The workers report a run that diverges.
            self._bound.apply({name: SparseRows(*rows) for name, rows in gradients.items()}, step)

    def on_read(self, name: str, slot: str | None, start: int, stop: int) -> np.ndarray:
        return self._array(name, slot)[start:stop]

    def on_write(self, name: str, slot: str | None, start: int, rows: np.ndarray) -> None:
        self._array(name, slot)[start : start + len(rows)] = rows

    def _array(self, name: str, slot: str | None) -> np.ndarray:
        return self._variables[name] if slot is None else self._bound.state_dict()["slots"][name][slot]
