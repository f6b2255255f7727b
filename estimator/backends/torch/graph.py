"""The Graph of an `nn.Module`: its variables are the entries of its `state_dict`, under the same names.

A view, which evaluates other weights than those in training, loads them into a module of its own from `build`. If
`build` has none to give, because it keeps or reuses its module, they are swapped into the one module and out again.
Outside `fit`, the trained module makes way for the new one, so that the device never holds two.
"""

import contextlib
import functools
import gc
import inspect
import logging
import threading
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from estimator.backends.torch import (
    attributes,
    determinism,
    devices,
    dtensors,
    keras_layers,
    keras_layout,
    meta,
    modes,
    module_state,
    non_finite,
    sharing,
    tokens,
    transfers,
)
from estimator.backends.torch.averages import TorchAverages
from estimator.backends.torch.compiling import shapes_of
from estimator.backends.torch.convert import as_views, map_leaves, to_array, to_device, to_host, to_tensor
from estimator.backends.torch.keras_layers import KerasLayers
from estimator.backends.torch.managed_optimizer import ManagedOptimizer
from estimator.backends.torch.module import load_trained_module
from estimator.backends.torch.packing import is_packed, unpack
from estimator.backends.torch.wrappers import own_name, parameter_named, unwrapped
from estimator.data import Batch
from estimator.errors import ConfigError, listed
from estimator.estimator import Estimator
from estimator.inference.weights import LOADING
from estimator.model import generators
from estimator.model.attributes.history import History
from estimator.model.attributes.tracker import Tracker
from estimator.model.checks import checked_features
from estimator.model.context import Context, Objective
from estimator.model.graph import GLOBAL_STEP
from estimator.model.model_graph import Build, ModelGraph
from monitors.announcing import announce

_CPU = torch.device("cpu")
_FULL_PRECISION = contextlib.nullcontext()
_LOCK = threading.RLock()  # Held while a step, a save or a swap uses a module that another thread may share.

_log = logging.getLogger(__name__)


class TorchGraph(ModelGraph):
    """Holds a module as its `variables`.

    Attributes:
        device: Where the module and its batches go.
        precision: The type that `autocast` computes in, if any.
        first_shapes: Those of the features that it was built from.
        keras: The Keras layers in the module.
        optimizers_with_modes: Those of the `fit` under way whose `eval` moves the weights, as schedule-free ones do.
    """

    libraries = ("torch",)
    may_be_held = True
    owns_generators = True  # Dropout and the initial weights come from them.
    device = _CPU
    precision: torch.dtype | None = None
    keras = KerasLayers()

    _dtype = torch.float32
    _training: bool | None = None
    _found_modes: modes.Modes = types.MappingProxyType({})
    _new_run: Path | None = None  # The folder of the `fit` under way, if that has no checkpoint.
    _names: tuple[str, ...] = ()
    _unfilled: Set[str] = frozenset()  # Built on the meta device, and still without values.

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._is_view = self._during_fit = False
        self.optimizers_with_modes: list[ManagedOptimizer] = []
        self._observers: list[nn.Module] = []
        self._shared = types.SimpleNamespace(module=None, is_kept=None)  # With all views: what `build` last gave.
        self._swapped_in: dict[str, np.ndarray] | None = None  # The weights of a view that has no module of its own.

    @property
    def variables(self) -> Any:
        """The module. If it has made way for another, it is loaded again from the latest checkpoint."""
        if self._reload:
            self.variables = self._reload()
        return self._module

    @variables.setter
    def variables(self, module: Any) -> None:
        self._module = module
        self._reload: Callable[[], nn.Module] | None = None

    @property
    def has_module(self) -> bool:
        return isinstance(self._module, nn.Module)

    def create_variables(self, build: Build, features: Any) -> None:
        model = getattr(inspect.unwrap(build), "__self__", None)

        def make() -> nn.Module:
            had_keras = keras_layers.is_imported()
            with self.own_generators(), keras_layers.running(_CPU):
                self.variables = nn.Module()
                self.keras = KerasLayers()
                context = self._context(_CPU, False, 0, 0, 0)  # On the CPU, any device starts from the same weights.
                tensors = _convert(as_views(features), _CPU, torch.get_default_dtype())
                module = build(tensors, context)
                if not had_keras and keras_layout.layers_in(module):
                    return make()  # The import of Keras has drawn from the seeded generators.
                keras_layers.adopt(module, model, tensors, context, self.device)
            if self.defaults.get("module.unwrap", True):
                module = unwrapped(module)
            module_state.adopt(module)
            meta.count_writes(module)
            if sharing.has_been_trained(module) and not self._is_view:
                self._check_trained(module)
            state.update(context.state)
            return module

        self.first_shapes = shapes_of(features)
        shared = self._shared
        state = {}
        if self._during_fit:  # Calling `build` again might rebind the `self.net` that training is using.
            module = shared.module
            state = shared.state
        else:
            if self._is_view and shared.is_kept is None:
                shared.is_kept = sharing.is_kept(make)
            module = make()
            if isinstance(model, Estimator):
                self._make_room(model, module)
            module = self._on_device(module)
            modes.adopt(module, keeps_eval_mode=self.defaults.get("module.keep_eval_mode", True))
            self._found_modes = modes.modes_of(module)
            if not self._is_view or shared.is_kept:
                shared.module = module
                shared.state = state
        self._swapped_in = {} if self._is_view and module is shared.module else None
        self.variables = module
        self.keras = KerasLayers(module)
        self._training = None
        self._names = tuple(module.state_dict())
        self.optimizers_with_modes = []
        self._observers = module_state.observers_in(module)
        floats = (parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
        self._dtype = next(floats, torch.get_default_dtype())
        for name, value in state.items():
            self.add(name, value, trainable=False)

    def _check_trained(self, module: nn.Module) -> None:
        """A new run may go on from another folder's. But one that begins again must not begin where it had got to."""
        trainers = sharing.trainers_of(module) if self._new_run else set()
        if self._new_run in trainers or self.needs_untrained:
            raise ConfigError(
                "build returns layers that were made outside it, and that an earlier run or fold has trained, so this "
                "one cannot start afresh. Make them anew in `build`, or make a new module and a new Estimator: in a "
                "notebook, run their cells again."
            )
        for folder in sorted(trainers):
            announce(_log, f"This run starts from the weights that the run in {folder} has left in the module.")

    @contextlib.contextmanager
    def training_in(self, model_dir: Path, *, is_new_run: bool) -> Iterator[None]:
        self._new_run = model_dir if is_new_run else None
        try:
            yield
        finally:
            self._new_run = None
            if self.has_module:
                sharing.note_trainer(self._module, model_dir)

    def add(self, name: str, value: Any, *, trainable: bool = True) -> Any:
        if trainable:
            raise ConfigError(f"Make {name!r} a Parameter of the module that build returns.")
        if name in self.names():
            raise ConfigError(f"A variable needs a name of its own, and {name!r} is taken.")
        self.state[name] = torch.as_tensor(value).to(self.device, copy=True)
        return self.state[name]

    def fits(self, build: Build, features: Any) -> bool:
        """A trial build may load a whole pretrained model, and layers refuse a wrong shape themselves."""
        return True

    def trainable_names(self) -> list[str]:
        parameters = self.variables.named_parameters() if self._names else ()
        return [own_name(name) for name, each in parameters if each.requires_grad]

    def saved_names(self) -> list[str]:
        return [*self._names, *self.state]

    def array(self, name: str) -> np.ndarray:
        others = set(self.saved_names()) - {name}
        return (self.arrays_except(others) | (self._swapped_in or {}))[name]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        others = self.state | (self._swapped_in or {})
        return module_state.shapes(self.variables) | {name: tuple(value.shape) for name, value in others.items()}

    def arrays(self) -> dict[str, np.ndarray]:
        return self.arrays_except(()) | (self._swapped_in or {})

    def arrays_except(self, names: Collection[str]) -> dict[str, np.ndarray]:
        moved = {name for optimizer in self.optimizers_with_modes for name in optimizer.moved_by_modes()}
        with self._in_eval_mode():
            arrays = module_state.arrays(self.variables, names) if self._names else {}
            if moved:  # The arrays share the parameters' memory, which is about to go back to train mode.
                memory = {parameter_named(self.variables, name).data_ptr() for name in moved}
                arrays |= {name: array.copy() for name, array in arrays.items() if array.ctypes.data in memory}
        return arrays | {name: to_array(value) for name, value in self.state.items() if name not in names}

    def hand_back(self) -> None:
        modes.restore(self._found_modes)
        self._training = None
        self.drop_gradients()

    def drop_gradients(self) -> None:
        for parameter in self._module.parameters() if self.has_module else ():
            parameter.grad = None

    def borrows_variables(self) -> bool:
        return self._swapped_in is not None

    def read(self, name: str) -> np.ndarray:
        with _LOCK:
            return super().read(name) if name == GLOBAL_STEP else to_host(module_state.readable(self._tensor(name)))

    def readable(self, array: np.ndarray) -> np.ndarray:
        return to_array(module_state.readable(unpack(array))) if is_packed(array) else array

    def takes_any_shape(self, name: str, array: np.ndarray) -> bool:
        return name not in self.state and module_state.takes_any_shape(self.variables, name, array)

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._unfilled -= arrays.keys()
        self.state.update({name: to_tensor(arrays[name]).to(self.device) for name in self.state if name in arrays})
        weights = {name: array for name, array in arrays.items() if name not in self.state}
        if self._swapped_in is None:
            module_state.load(self.variables, weights)
            self._names = tuple(self.variables.state_dict())
        else:
            self._swapped_in.update(weights)

    def make_averages(self) -> TorchAverages:
        return TorchAverages(self.variables, self.state, _LOCK)

    def counting_tokens(self, objective: Callable[..., Any]) -> Callable[..., Any]:
        is_users = getattr(objective, "__func__", None) is not Estimator.objective
        return tokens.counting_tokens(objective) if is_users and self.counts_tokens else objective

    def with_layer_losses(self, objective: Callable[..., Any]) -> Callable[..., Any]:
        return self.keras.with_losses(objective)

    def device_of(self, name: str) -> str:
        return str(getattr(self._tensor(name), "device", _CPU))

    def thread_count(self) -> int:
        return self.settings.intra_op_parallelism_threads or torch.get_num_threads()

    def kernel_settings(self) -> dict[str, Any]:
        return determinism.settings_on(self.device)

    @property
    def gpu_generators(self) -> list[torch.Generator]:
        return devices.generators_of(self.device)

    def view(self, *, during_fit: bool = False) -> ModelGraph:
        view = super().view()
        vars(view).update(_is_view=True, _during_fit=during_fit, optimizers_with_modes=[])
        return view

    def named_parts(self) -> dict[str, Any]:
        return attributes.named_parts(self.variables)

    def watch_gradients(self, tracker: Tracker, earlier: Tracker, *, is_own_step: bool) -> Callable[[], None]:
        return attributes.watch_gradients(tracker, earlier, self.variables.parameters() if is_own_step else ())

    def modules_in(self, value: Any) -> list[Any]:
        return sharing.modules_in(value)

    def locked(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _LOCK:
                return function(*args, **kwargs)

        return call

    def blank(self) -> ModelGraph:
        blank = super().blank()
        vars(blank).update(device=self.device, precision=self.precision)
        return blank

    def context(self, *, training: bool, step: int | None = None, rank: int = 0, piece: int = 0) -> Context:
        """Also puts the module in the right mode and seeds the global generators. `rng` is a `torch.Generator`."""
        if self._unfilled:
            raise ConfigError(
                f"build left {listed(sorted(self._unfilled))} on the meta device, and neither a warm start nor a "
                "layer's reset_parameters gives the values that build would. Provide one of those, or build on the CPU."
            )
        return self._context(self.device, training, self.steps_done + training if step is None else step, rank, piece)

    def place(self, batch: Batch) -> Batch:
        """Returns a batch as tensors on the device. Floats take the module's type, but labels never a half one."""
        features, labels = batch
        label_type = torch.float64 if self._dtype is torch.float64 else torch.float32
        return _convert(features, self.device, self._dtype), _convert(labels, self.device, label_type)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.precision) if self.precision else _FULL_PRECISION

    def infer(self, method: Callable[..., Any], features: Any, *labels: Any, batch_index: int = 0) -> Any:
        batch = self.place((features, labels))
        with torch.no_grad(), self.autocast():
            result = method(self.variables, batch[0], *batch[1], self.context(training=False, piece=batch_index))
        return Objective(**self.to_host(vars(result))) if isinstance(result, Objective) else self.to_host(result)

    def call(self, method: Callable[..., Any], batch: Batch, context: Context) -> Any:
        with self.autocast():
            return method(self.variables, *self.place(as_views(batch)), context)

    @contextlib.contextmanager
    def as_worker(self, rank: int) -> Iterator[None]:
        undo = module_state.undo_for(self.variables, saved_only=True)
        state = {name: value.clone() for name, value in self.state.items()}
        try:
            yield
        finally:
            undo()
            self.state.clear()
            self.state.update(state)

    def watching_layers(self) -> contextlib.AbstractContextManager[list[str]]:
        return non_finite.watching(self.variables)

    def to_host(self, value: Any) -> Any:
        return map_leaves(to_host, value)

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Any]:
        """A `fit` runs inside this. It leaves a module that the user keeps with the weights of eval mode."""
        is_outermost = not self.optimizers_with_modes
        try:
            with super().as_default() as graph:
                yield graph
        finally:
            while is_outermost and self.optimizers_with_modes:
                self.optimizers_with_modes.pop().optimizer.eval()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with self._in_eval_mode(), module_state.not_observing(self._observers):
            yield

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._swapped_in is not None:
                stack.enter_context(self._swap(self._swapped_in))
            if self.device.type == "cuda":  # NCCL and pinned memory use the current device, which is per thread.
                stack.enter_context(torch.cuda.device(self.device))
            stack.enter_context(keras_layers.running(self.device))
            if self.deterministic:
                stack.enter_context(determinism.kernels)
            if threads := self.settings.intra_op_parallelism_threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.enter_context(super().running())
            if threads:
                torch.set_num_threads(threads)
            if (fraction := self.settings.per_process_gpu_memory_fraction) < 1:
                stack.enter_context(devices.limiting_memory(self.device, float(fraction)))
            yield

    def _make_room(self, model: Estimator, new: nn.Module) -> None:
        """Lets go of earlier modules before a new one goes to the device. Only `fit` itself may take one from `fit`."""
        live: Any = model.graph
        self._forget_layers()
        with LOADING:
            if live is not self and model.fitting_thread is not None:
                return
            self._shared.module = None
            History.of(model).forget_layers_except(attributes.named_parts(new).values())
            if live is not self and live.has_module and not sharing.have_common_parameters(live.variables, new):
                live.release(functools.partial(load_trained_module, model))
        if transfers.is_accelerator(self.device):
            gc.collect()  # A module or an optimizer may be in a reference cycle.

    def release(self, reload: Callable[[], nn.Module]) -> None:
        """Gives up the module, until `variables` is read again."""
        self._forget_layers()
        self._module = None
        self._reload = reload

    def _forget_layers(self) -> None:
        self.keras = KerasLayers()
        self._found_modes = {}
        self._observers = []

    def _on_device(self, module: nn.Module) -> nn.Module:
        if any(map(dtensors.is_dtensor, module.parameters())):
            raise ConfigError("build returned a module that is sharded. Give the Estimator fsdp=True to train it so.")
        self._materialize(module)
        return module.to(self.device)

    def _materialize(self, module: nn.Module) -> None:
        with self.own_generators():
            self._unfilled = meta.materialize(module, self.device, functools.partial(self.reseed, "layer"))

    def _context(self, device: torch.device, training: bool, step: int, rank: int, piece: int) -> Context:
        if self._training is not training or self.variables.training is not training:
            modes.set_mode(self.variables, training=training)
            self._training = training
        seed = generators.seed_for(self.seed, training, step, rank, piece)
        generators.seed(seed, self.gpu_generators)
        self.keras.begin(seed, training=training)
        return Context(
            training=training,
            step=step,
            epoch=self.epoch if step else 0,
            variables=self.variables,
            state=dict(self.state),
            make_rng=lambda: torch.Generator(device).manual_seed(generators.seed_for(seed, "rng")),
        )

    def _tensor(self, name: str) -> Any:
        if name in self.state:
            return self.state[name]
        with contextlib.suppress(AttributeError):  # The short way, for monitors that read every variable in turn.
            return self.variables.get_parameter(name)
        return self.variables.state_dict()[name]

    @contextlib.contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if optimizers := self.optimizers_with_modes:
                stack.enter_context(_LOCK)
                stack.callback(setattr, self, "optimizers_with_modes", optimizers)
                self.optimizers_with_modes = []  # So that an inner block does nothing.
                for optimizer in optimizers:
                    stack.enter_context(optimizer.evaluating())
            yield

    @contextlib.contextmanager
    def _swap(self, weights: Mapping[str, np.ndarray]) -> Iterator[None]:
        """Puts `weights` into the shared module for the length of a block, and then leaves it as it was."""
        with _LOCK:
            if self._shared.module is not None:
                self.variables = self._shared.module
            module = self.variables
            self.keras = KerasLayers(module)
            found = modes.modes_of(module)
            self._training = None
            before = {name: array.copy() for name, array in module_state.arrays(module).items()}
            try:
                module_state.load(module, weights)
                yield
            finally:
                module_state.load(module, before)
                modes.restore(found)


def _convert(part: Any, device: torch.device, dtype: torch.dtype) -> Any:
    if type(part) is torch.Tensor:  # The usual leaf, which on a CPU is usually as it should be.
        ready = part.device == device and (part.dtype is dtype or part.dtype is torch.int64)
        return part if ready else to_device(part, device, dtype)
    if type(part) is dict:
        return checked_features({name: _convert(value, device, dtype) for name, value in part.items()})
    return checked_features(map_leaves(functools.partial(to_device, device=device, dtype=dtype), part))
