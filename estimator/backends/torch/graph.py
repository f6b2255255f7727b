"""The Graph of an `nn.Module`: its variables are the entries of its `state_dict`, under the same names.

Layers and DataLoaders draw from global generators, whose state no checkpoint holds. Instead, those generators are
seeded anew for each call to the model and each read from the input, so no draw depends on an earlier one.
"""

import contextlib
import copy
import functools
import hashlib
import random
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from estimator.backends.torch.convert import lent, map_leaves, to_array, to_device, to_host, to_tensor
from estimator.core.batch_errors import explicit, layout_of
from estimator.core.context import Context, Objective
from estimator.core.feed import Batch
from estimator.core.graph import GLOBAL_STEP
from estimator.core.model_graph import ModelGraph
from estimator.errors import ConfigError

_CPU = torch.device("cpu")


class TorchGraph(ModelGraph):
    """Holds a module as its `variables`.

    Attributes:
        device: Where the module and its batches go.
        precision: The type that `autocast` computes in, if any.
    """

    device = _CPU
    precision: torch.dtype | None = None

    _is_view = False
    _dtype = torch.float32
    _training: bool | None = None
    _names: tuple[str, ...] = ()
    _originals: tuple[weakref.ref[nn.Module], ...] = ()

    def build(self, build: Callable[[Any, Context], Any], features: Any) -> None:
        self.variables, self.state, self.layout = nn.Module(), {}, layout_of(features)
        with self._own_generators():
            context = self.context(training=False, step=0)
            module = build(_convert(lent(features), _CPU, torch.get_default_dtype()), context)
        _check_module(module)
        if self._is_view:  # The module, or part of it, may be the one in training, which must keep its weights.
            self._originals = tuple(map(weakref.ref, module.modules()))
            module = _copy_of(module)
        self.variables, self._training = module.to(self.device), None
        self._names = tuple(module.state_dict())
        floats = (parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
        self._dtype = next(floats, torch.get_default_dtype())
        for name, value in context.state.items():
            self.add(name, value, trainable=False)

    def add(self, name: str, value: Any, *, trainable: bool = True) -> Any:
        if trainable:
            raise ConfigError(f"Make {name!r} a Parameter of the module that build returns.")
        if name in self.names():
            raise ConfigError(f"A variable needs a name of its own, and {name!r} is taken.")
        self.state[name] = torch.as_tensor(value).to(self.device, copy=True)
        return self.state[name]

    def fits(self, build: Callable[[Any, Context], Any], features: Any) -> bool:
        """A trial build may load a whole pretrained model, and layers refuse a wrong shape themselves."""
        return True

    def names(self, *, trainable_only: bool = False) -> list[str]:
        if trainable_only:
            return [name for name, parameter in self._parameters().items() if parameter.requires_grad]
        return [*self._names, *self.state, *([] if self.global_step is None else [GLOBAL_STEP])]

    def array(self, name: str) -> np.ndarray:
        return to_array(self._tensor(name))

    def arrays(self) -> dict[str, np.ndarray]:
        return map_leaves(to_array, self._tensors())

    def read(self, name: str) -> np.ndarray:
        return super().read(name) if name == GLOBAL_STEP else to_host(self._tensor(name))

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        tensors = self.variables.state_dict()
        for name, array in arrays.items():
            if name in self.state:
                self.state[name] = to_tensor(array).to(self.device)
            else:
                tensors[name].copy_(to_tensor(array))  # One at a time, so that memory holds no second model.
        self.variables.load_state_dict(tensors)  # For the modules that have hooks or extra state.

    def device_of(self, name: str) -> str:
        return str(self._tensor(name).device)

    def view(self) -> ModelGraph:
        view = super().view()
        vars(view)["_is_view"] = True
        return view

    def blank(self) -> ModelGraph:
        blank = super().blank()
        vars(blank).update(device=self.device, precision=self.precision)
        return blank

    def context(self, *, training: bool, step: int | None = None, rank: int = 0, piece: int = 0) -> Context:
        """Also puts the module in the right mode and seeds the global generators. `rng` is a `torch.Generator`."""
        step = self.steps_done + training if step is None else step
        if self._training is not training or self.variables.training is not training:
            self.variables.train(training)
            self._training = training
        seed = self.reseed(training, step, rank, piece)
        return Context(
            training=training,
            step=step,
            variables=self.variables,
            state=dict(self.state),
            make_rng=lambda: torch.Generator(self.device).manual_seed(_hash(seed, "rng")),
        )

    def reseed(self, *key: object) -> int:
        """Seeds the global generators from the run's seed and `key`, and returns the number that it used."""
        seed = _hash(self.seed, *key)
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` visits every kind of device, and is slow.
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed >> 32)  # Seeded like torch's, it would draw the same numbers.
        return seed

    def place(self, batch: Batch) -> Batch:
        """Returns a batch as tensors on the device. Floats take the module's type, but labels never a half one."""
        features, labels = batch
        label_type = torch.float64 if self._dtype is torch.float64 else torch.float32
        return _convert(features, self.device, self._dtype), _convert(labels, self.device, label_type)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.precision) if self.precision else contextlib.nullcontext()

    def infer(self, method: Callable[..., Any], features: Any, *labels: Any, piece: int = 0) -> Any:
        batch = self.place((features, labels))
        with torch.no_grad(), self.autocast(), self._originals_barred():
            result = method(self.variables, batch[0], *batch[1], self.context(training=False, piece=piece))
        return Objective(**self.to_host(vars(result))) if isinstance(result, Objective) else self.to_host(result)

    def to_host(self, value: Any) -> Any:
        return map_leaves(to_host, value)

    def before_fetch(self, epoch: int, index: int) -> None:
        self.reseed("input", epoch, index)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._own_generators())
            if threads := self.settings.intra_op_parallelism_threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                stack.enter_context(super().running())
                torch.set_num_threads(threads)
            if self.device.type == "cuda" and (fraction := self.settings.per_process_gpu_memory_fraction) < 1:
                before = torch.cuda.get_per_process_memory_fraction(self.device)
                stack.callback(torch.cuda.set_per_process_memory_fraction, before, self.device)
                torch.cuda.set_per_process_memory_fraction(float(fraction), self.device)
            yield

    def _parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.variables.named_parameters()) if self._names else {}

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {**(self.variables.state_dict() if self._names else {}), **self.state}

    def _tensor(self, name: str) -> torch.Tensor:
        with contextlib.suppress(AttributeError):  # The short way, for monitors that read every variable in turn.
            return self.variables.get_parameter(name)
        return self._tensors()[name]

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """Gives the caller's generators back as they were."""
        python, numpy = random.getstate(), np.random.get_state()
        try:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)

    @contextlib.contextmanager
    def _originals_barred(self) -> Iterator[None]:
        """Catches, on its first batch, a model that would ignore the checkpoint by calling its own `self.net`."""
        thread = threading.current_thread()

        def refuse(module: nn.Module, inputs: Any) -> None:
            if threading.current_thread() is thread:
                raise ConfigError(
                    f"The model calls the {type(module).__name__} that build returned, but the checkpoint's weights "
                    "are in a copy of it. Call `variables`, the first argument of forward and objective."
                )

        with contextlib.ExitStack() as hooks:
            for module in (original() for original in self._originals):
                if module is not None and not isinstance(module, torch.jit.ScriptModule) and module.state_dict():
                    hooks.enter_context(module.register_forward_pre_hook(refuse))
            yield
        self._originals = ()


def _hash(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, key)).encode(), digest_size=8).digest(), "little")


def _convert(part: Any, device: torch.device, dtype: torch.dtype) -> Any:
    if type(part) is torch.Tensor:  # The usual leaf, which on a CPU is usually as it should be.
        ready = part.device == device and (part.dtype is dtype or part.dtype is torch.int64)
        return part if ready else to_device(part, device, dtype)
    if type(part) is dict:
        return explicit({name: _convert(value, device, dtype) for name, value in part.items()})
    return explicit(map_leaves(functools.partial(to_device, device=device, dtype=dtype), part))


def _copy_of(module: nn.Module) -> nn.Module:
    """`weight_norm` and pruning leave a computed weight on their layer, and torch copies no tensor with a history."""
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    computed = {id(each): each.detach() for each in attributes if isinstance(each, torch.Tensor) and not each.is_leaf}
    return copy.deepcopy(module, computed)


def _check_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise ConfigError(f"build must return an nn.Module, not {type(module).__name__}. Put several in a ModuleDict.")
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, torch.Tensor):
            raise ConfigError(f"The module's {name!r} is a {type(value).__name__}, but only tensors can be saved.")
        if nn.parameter.is_lazy(value):
            raise ConfigError(f"The module's {name!r} has no shape yet. In build, call it once on the features.")
        if value.is_complex():
            raise ConfigError(f"The module's {name!r} is complex, which no checkpoint holds. Use torch.view_as_real.")
        if name == GLOBAL_STEP:
            raise ConfigError(f"The name {name!r} is taken by the run's own step counter. Rename the module's.")
