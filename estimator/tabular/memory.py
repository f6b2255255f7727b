"""Refuses a model that cannot fit in memory, from its sizes alone and before any of it is allocated."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from estimator.errors import ConfigError
from estimator.optimizers import ByPrefix, Optimizer
from estimator.tabular.columns.base import BucketizedColumn, Column, EmbeddingColumn, NumericColumn, categorical_of
from estimator.tabular.columns.categorical import CrossedColumn, HashedColumn, IdentityColumn, VocabularyColumn

_FLOAT_BYTES = 4
_CLASS_BYTES = 100  # A Python object in a list and in a dict.
_ALWAYS_FITS = 128 << 20
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


class Size(NamedTuple):
    """The length of an axis, and the setting that decides it, if there is one."""

    length: int
    setting: str = ""

    def __str__(self) -> str:
        return f"{self.length:,} ({self.setting})" if self.setting else f"{self.length:,}"


class Allocation(NamedTuple):
    """An array that the model needs, with the bytes that each element takes in all its copies."""

    name: str
    shape: tuple[Size, ...]
    item_bytes: float = _FLOAT_BYTES
    is_table: bool = False

    @property
    def bytes(self) -> float:
        return math.prod(float(size.length) for size in self.shape) * self.item_bytes


class Layout(NamedTuple):
    """What decides the shapes of a model's variables. `layers` is None without a network."""

    linear: Sequence[Column]
    dnn: Sequence[Column]
    layers: Sequence[Size] | None
    outputs: Size
    classes: Size
    inputs_per_number: int = 1

    def weights(self) -> Iterator[Allocation]:
        """Yields the matrices among the variables. Biases are too small to matter."""
        for column in self.linear:
            is_table = not isinstance(column, NumericColumn)
            name = f"linear/{column.name}/{'weights' if is_table else 'weight'}"
            yield Allocation(name, (_size_of(column), self.outputs), is_table=is_table)
        for column in self.dnn:
            if isinstance(column, EmbeddingColumn):
                shape = _size_of(column.categorical_column), _size_of(column)
                yield Allocation(f"dnn/input_from_feature_columns/{column.name}/weights", shape, is_table=True)
        if self.layers is not None:
            scopes = [*(f"hiddenlayer_{index}" for index in range(len(self.layers))), "logits"]
            shapes = itertools.pairwise([self._inputs(), *self.layers, self.outputs])
            yield from (Allocation(f"dnn/{scope}/weights", shape) for scope, shape in zip(scopes, shapes, strict=True))

    def for_training(
        self, optimizer: object, batch_size: int, *, saves: bool, averages: bool, table_share: float
    ) -> Iterator[Allocation]:
        """Yields what a process holds while it trains.

        Args:
            saves: Whether it copies the weights and the optimizer's slots for a checkpoint.
            averages: Whether it keeps a moving average of the weights.
            table_share: How much of each table it holds, as opposed to parameter servers.
        """
        for weights in self.weights():
            copies = (2 if averages else 1) + _count_slots(optimizer, weights.name)
            if saves:
                copies *= 2
            with_gradient = copies * table_share if weights.is_table else copies + 1  # A table's gradient is sparse.
            yield weights._replace(item_bytes=_FLOAT_BYTES * with_gradient)
        yield Allocation("the list of classes", (self.classes,), _CLASS_BYTES)
        rows = Size(batch_size, "batch_size")
        if self.layers is None:
            yield Allocation("a batch's logits", (rows, self.outputs))
        else:
            yield Allocation("a batch's input layer", (rows, self._inputs()))
            for units in (*self.layers, self.outputs):
                yield Allocation("a batch's activations", (rows, units), 3 * _FLOAT_BYTES)

    def _inputs(self) -> Size:
        sizes = [_size_of(column) for column in self.dnn]
        added = (self.inputs_per_number - 1) * sum(c.width for c in self.dnn if isinstance(c, NumericColumn))
        total = sum(size.length for size in sizes)
        widest = max(sizes, default=Size(0))
        return Size(total + added, widest.setting if 2 * widest.length > total else "")


def require(allocations: Sequence[Allocation], purpose: str, *, none_allocated: bool = False) -> None:
    """Raises ConfigError if they exceed all the memory there is. What other programs use just now does not count."""
    needed = sum(each.bytes for each in allocations)
    if needed <= _ALWAYS_FITS:
        return
    limit, source = min(_limits(none_allocated))
    if needed > limit:
        largest = max(allocations, key=lambda each: each.bytes)
        raise ConfigError(
            f"The model needs {_gibibytes(needed)} of memory {purpose}, but {source} {_gibibytes(limit)}. "
            f"Most goes to {largest.name}, of {' x '.join(map(str, largest.shape))} values. "
            "Make that smaller, or use a machine with more memory."
        )


def _size_of(column: Column) -> Size:
    """Returns the width of a numeric or embedding column, and any other's number of ids."""
    if isinstance(column, NumericColumn | EmbeddingColumn):
        setting = "shape" if isinstance(column, NumericColumn) else "dimension"
        return Size(column.width, f"{setting} of {column.name!r}")
    ids = categorical_of(column)
    assert ids
    match ids:
        case HashedColumn() | CrossedColumn():
            setting = "hash_bucket_size"
        case IdentityColumn():
            setting = "num_buckets"
        case BucketizedColumn():
            setting = "shape and boundaries"
        case VocabularyColumn() if ids.num_oov_buckets:
            setting = "vocabulary and num_oov_buckets"
        case _:
            setting = "vocabulary"
    return Size(ids.size, f"{setting} of {ids.name!r}")


def _count_slots(optimizer: object, variable: str) -> int:
    if isinstance(optimizer, ByPrefix):
        prefix = max(filter(variable.startswith, optimizer.optimizers), key=len, default="")
        optimizer = optimizer.optimizers.get(prefix)
    return len(optimizer.slots()) if isinstance(optimizer, Optimizer) else 0  # Training refuses anything else.


def _limits(none_allocated: bool) -> Iterator[tuple[int, str]]:
    """Yields each bound on this process's memory in bytes, with words that lead up to it."""
    import psutil

    swap = psutil.swap_memory().total
    yield psutil.virtual_memory().total + swap, "this machine has"
    for limit in _cgroup_limits():
        yield limit + swap, "this container or job may use"
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        usage = process.memory_info()
        for kind, flag, used in ((psutil.RLIMIT_AS, "-v", usage.vms), (psutil.RLIMIT_DATA, "-d", usage.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                left = limit - used if none_allocated else limit
                yield max(0, left), f"ulimit {flag} leaves"


def _cgroup_limits() -> Iterator[int]:
    """Yields the memory limits of this process's control groups and their ancestors, as Docker and Slurm set them."""
    try:
        groups = [line.split(":", 2)[1:] for line in _OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for controller, group in groups:
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):  # Versions 2 and 1.
            path = PurePosixPath(group.lstrip("/"))
            for folder in (path, *path.parents):
                with contextlib.suppress(OSError, ValueError):  # Not mounted here, or "max".
                    yield int((_CGROUP_ROOT / controller / folder / name).read_text())


def _gibibytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count < 2**60 else f"{count / 2**30:.2g} GiB"
