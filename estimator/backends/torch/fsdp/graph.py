"""The Graph of a TorchEstimator with `fsdp`.

Only the graph that several workers train is sharded. Any other, such as the one that `evaluate` loads a checkpoint
into, has an ordinary module and needs no other process.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from estimator.backends.torch import dtensors
from estimator.backends.torch.convert import to_array, to_host
from estimator.backends.torch.fsdp import allocator, root
from estimator.backends.torch.fsdp.peers import Peers
from estimator.backends.torch.graph import TorchGraph
from estimator.data import Batch
from estimator.distribute.cluster import Cluster
from estimator.distribute.group import Group
from estimator.errors import ConfigError
from estimator.model.context import Context
from estimator.model.graph import GLOBAL_STEP
from estimator.model.model_graph import Build, ModelGraph
from estimator.run.checkpoints.slices import Slice


class ShardedGraph(TorchGraph):
    """Its `arrays` has a Slice for each sharded parameter.

    Attributes:
        root: While the module is sharded, what every call to the model must go through.
        has_update: Whether the Step in training knows that.
    """

    cluster = Cluster()
    choose_blocks: Callable[[nn.Module], Sequence[nn.Module]]
    root: Any = None
    has_update = False

    _fit: contextlib.ExitStack | None = None
    _is_evaluating = False
    _has_lost_values = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._original = self  # A view is a shallow copy.

    @property
    def is_sharded(self) -> bool:
        return self._original is self and len(self.cluster.workers) > 1

    def blank(self) -> ModelGraph:
        blank: Any = super().blank()
        blank.cluster = self.cluster
        blank.choose_blocks = self.choose_blocks
        return blank

    def view(self, *, during_fit: bool = False) -> ModelGraph:
        if during_fit and self.is_sharded:
            raise ConfigError(
                "With fsdp, a checkpoint cannot be loaded for evaluate or predict while fit is running. "
                "Leave out checkpoint_path, or use get_module(checkpoint_path), or an evaluator task."
            )
        return super().view(during_fit=during_fit)

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Any]:
        with super().as_default() as graph, contextlib.ExitStack() as fit:
            if self.is_sharded and self._fit is None:
                self._fit = fit
                fit.callback(self._end_fit)
            yield graph

    def create_variables(self, build: Build, features: Any) -> None:
        self.root = None
        self._has_lost_values = False
        if self.is_sharded and self._fit:
            super().create_variables(build, features)
            group = Group.of(self.cluster)
            self._peers = Peers(group, list(self.variables.parameters()))
            self._fit.enter_context(self._peers.serving())
            return self.barrier("build the model")

        @functools.wraps(build)
        def build_whole(features: Any, context: Context) -> Any:
            with root.process_group():
                module = build(features, context)
                if isinstance(module, nn.Module):
                    self._has_lost_values |= root.unshard(module)
                return module

        super().create_variables(build_whole, features)
        if self._has_lost_values:  # A module that `build` reuses has no values to go back to, so it keeps these.
            self._swapped_in = None

    def barrier(self, purpose: str) -> None:
        """Must follow every change to the slices, so that Peers never serves one that is out of date."""
        Group.of(self.cluster).sum(np.zeros(1, np.int32), purpose)

    def arrays_except(self, names: Collection[str]) -> dict[str, np.ndarray]:
        arrays = super().arrays_except(names)
        for name, array in arrays.items():
            if isinstance(array, Slice):
                array.fetch = functools.partial(self._whole_array, name)
        return arrays

    def array(self, name: str) -> np.ndarray:
        return np.asarray(super().array(name))

    def read(self, name: str) -> np.ndarray:
        is_sliced = name != GLOBAL_STEP and dtensors.is_dtensor(self._tensor(name))
        return to_host(self._whole(name)) if is_sliced else super().read(name)

    def context(self, *, training: bool, step: int | None = None, rank: int = 0, piece: int = 0) -> Context:
        if self.root and training and not self.has_update:
            raise ConfigError("fsdp cannot shard a Step of your own. Remove fsdp, or use the default make_step.")
        return super().context(training=training, step=step, rank=rank, piece=piece)

    def infer(self, method: Callable[..., Any], features: Any, *labels: Any, batch_index: int = 0) -> Any:
        return super().infer(self._gathering(method), features, *labels, batch_index=batch_index)

    def call(self, method: Callable[..., Any], batch: Batch, context: Context) -> Any:
        return super().call(self._gathering(method), batch, context)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """All workers enter it together, and may swap in their slices of a moving average."""
        with super().evaluating(), contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_is_evaluating", self._is_evaluating)
            self._is_evaluating = True
            if self.root:
                self.barrier("begin evaluating")
            yield
        if self.root:
            self.barrier("finish evaluating")

    def _end_fit(self) -> None:
        self._fit = None
        vars(self).pop("_peers", None)  # It holds the parameters.
        self.root = None
        self.has_update = False

    def _on_device(self, module: nn.Module) -> nn.Module:
        if not (self.is_sharded and self._fit):
            return super()._on_device(module)
        if self.device.type == "cpu":
            allocator.return_freed_buffers()
        self.root = root.shard(module, self.choose_blocks, self.device, Group.of(self.cluster))
        self._materialize(module)
        return module

    def _gathering(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a call to the model that no backward pass follows."""
        if not self.root:
            return method

        def call(*args: Any) -> Any:
            results: list[Any] = []
            with Group.of(self.cluster).waiting("run the model"):
                self.root(lambda: results.append(method(*args)))
            self.root.reset_iter_state()  # Or the root's parameters would stay whole, and miss the next change.
            return results[0]

        return call

    def _whole(self, name: str) -> torch.Tensor:
        parameter = self._tensor(name)
        return (
            parameter.detach().full_tensor() if self._is_evaluating or not self.root else self._peers.whole(parameter)
        )

    def _whole_array(self, name: str) -> np.ndarray:
        return to_array(self._whole(name))
