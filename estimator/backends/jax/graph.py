"""The Graph of a JAX model: its pytree as named arrays on the device, and jitted inference."""

import collections
import contextlib
import dataclasses
import functools
import glob
import hashlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized  # Every public way to ask would start them.

from estimator.backends.jax import sharding, trees
from estimator.backends.jax.averages import JaxAverages
from estimator.backends.jax.constants import Constants
from estimator.backends.jax.convert import for_jit
from estimator.backends.jax.held import HeldModules
from estimator.backends.jax.trees import Arrays, Structure
from estimator.data import Batch
from estimator.distribute.cluster import Cluster
from estimator.distribute.gpus import local_rank
from estimator.errors import ConfigError
from estimator.estimator import Estimator
from estimator.inference.weights import LOADING
from estimator.model.context import Context, Objective
from estimator.model.model_graph import Build, ModelGraph, limited_cores
from estimator.model.step import Step
from estimator.run_config import RuntimeSettings

_DETERMINISTIC_OPS = "xla_gpu_deterministic_ops"

_log = logging.getLogger(__name__)


class JaxGraph(ModelGraph):
    """A training step donates the arrays and puts new ones in the same dicts, so hold on to the dicts only.

    Attributes:
        untrained: The arrays that are not `trained`: integers, PRNG keys, and Flax NNX's non-parameters.
        evaluation_weights: Returns what stands in for `trained` outside training, if the optimizer has such weights.
        constants: What the model's jitted functions have read, which all views share.
    """

    libraries = ("jax", "optax")
    can_set_threads = False
    evaluation_weights: Callable[[], Arrays] | None = None

    def __init__(self, *, seed: int = 0, settings: RuntimeSettings | None = None) -> None:
        super().__init__(seed=seed, settings=settings)
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._held = HeldModules()
        self.constants = Constants()
        _configure(self.settings)

    @property
    def trained(self) -> Arrays:
        """The leaves of the model's pytree that get gradients. If they have left the device, they come back."""
        if self._offloaded:
            self.trained = {name: jax.device_put(each.copy(), place) for name, (each, place) in self._offloaded.items()}
        return self._trained

    @trained.setter
    def trained(self, arrays: Arrays) -> None:
        self._trained = arrays
        self._offloaded: dict[str, tuple[np.ndarray, Any]] = {}

    def offload(self) -> None:
        """Frees the device of the trained weights, and of what is left of the optimizer. Call it only outside `fit`."""
        self.evaluation_weights = None
        self.constants.forget("step")
        arrays = self._trained
        if arrays and not any(each.is_deleted() for each in arrays.values()):  # A step that failed may have taken them.
            self._offloaded = {
                name: (np.array(each), each.sharding if each.committed else None) for name, each in arrays.items()
            }
            self._trained = {}

    @property
    def variables(self) -> Any:
        """The model's pytree, in train mode. A Step of your own assigns the updated one."""
        return self.structure.join(self.trained | self.untrained, training=True)

    @variables.setter
    def variables(self, tree: Any) -> None:
        structure, self.trained, self.untrained = Structure.split(tree)
        self.structure = dataclasses.replace(
            structure, keeps_eval_mode=self.defaults.get("module.keep_eval_mode", True)
        )

    def copy_for_inference(self) -> Any:
        """Returns the model's pytree in eval mode, with arrays that no step will donate."""
        arrays = {name: trees.owned(array) for name, array in (self.trained | self.untrained).items()}
        return self.structure.join(arrays, training=False)

    def add(self, name: str, value: Any, *, trainable: bool = True) -> np.ndarray:
        raise ConfigError(f"JAX arrays cannot change in place. Return {name!r} from `build`, or put it in its state.")

    def create_variables(self, build: Build, features: Any) -> None:
        model = getattr(build, "__self__", None)
        with LOADING:
            if isinstance(model, Estimator) and model.graph is not self and model.fitting_thread is None:
                cast(JaxGraph, model.graph).offload()  # So that a model which fills half the device can be evaluated.
        self._compiled = {}
        self.evaluation_weights = None
        context = self.context(training=False, step=0)
        self.variables = tree = build(jax.device_put(for_jit(features, copy=True)), context)
        self._held = HeldModules(tree)
        for name, array in self._held.first_values().items():
            (self.trained if name in self.trained else self.untrained)[name] = array
        if isinstance(tree, getattr(sys.modules.get("keras"), "Layer", ())) and not self.trained:
            raise ConfigError(
                "build returns a Keras model, which is no pytree. Train it in a TorchEstimator, and set the "
                "environment variable KERAS_BACKEND=torch before keras is imported."
            )
        if not self.trained:
            raise ConfigError("build must return a pytree with at least one array of floating-point numbers.")
        self.state = jax.tree.map_with_path(_state_array, context.state)
        parts = (self.trained, self.untrained, self.state)
        for part in parts:
            part.update(sharding.replicated_beside(part, parts))
        if repeated := [name for name, count in collections.Counter(self.names()).items() if count > 1]:
            raise ConfigError(f"The name {repeated[0]!r} is taken twice among the variables and the state. Rename one.")

    @property
    def may_be_held(self) -> bool:
        return "flax.nnx" in sys.modules

    def hand_back(self) -> None:
        self._held.fill(self._evaluated() | self.untrained)

    def trainable_names(self) -> list[str]:
        return list(self.trained)

    def saved_names(self) -> list[str]:
        state = [trees.path_name(path) for path, _ in jax.tree.leaves_with_path(self.state)]
        return [*self.trained, *self.untrained, *state]

    def array(self, name: str) -> np.ndarray:
        return trees.stored(self._on_device(name))

    def arrays(self) -> dict[str, np.ndarray]:
        return trees.all_stored(self._all())

    def shapes(self) -> dict[str, tuple[int, ...]]:
        arrays = self._all().items()
        return {name: (jax.random.key_data(each) if trees.is_key(each) else each).shape for name, each in arrays}

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        def choose(path: Any, old: jax.Array) -> jax.Array:
            name = trees.path_name(path)
            return trees.restored(arrays[name], old) if name in arrays else old

        for part in (self.trained, self.untrained, self.state):
            part.update(jax.tree.map_with_path(choose, part))

    def make_averages(self) -> JaxAverages:
        return JaxAverages((self.trained, self.untrained, self.state), self._evaluated)

    def thread_count(self) -> int:
        return self.settings.intra_op_parallelism_threads or limited_cores("PJRT_NPROC")

    def kernel_settings(self) -> dict[str, Any]:
        return super().kernel_settings() | {
            "device": jax.local_devices()[0].device_kind,
            "matmul precision": jax.config.jax_default_matmul_precision,  # type: ignore[attr-defined]
        }

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Like `jax.jit`, with the run's kernels, and compiled anew when one of the `constants` changes."""

        def traced(*args: Any) -> Any:
            with self.own_generators():
                self.reseed("trace")  # A draw from them is a constant, which must be the same in every process.
                return function(*args)

        if self.deterministic:  # XLA_FLAGS is read only once, which may have been before the run.
            options["compiler_options"] = {_DETERMINISTIC_OPS: True}
        return self.constants.checked(jax.jit(traced, **options))

    def locked(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A Step of the user's own compiles by itself, so it is followed from the jitted functions that it holds."""
        step = getattr(function, "__self__", None)
        if not isinstance(step, Step):
            return function
        members = [*vars(step).values(), *vars(type(step)).values()]
        jitted = [each for each in members if isinstance(each, jax.stages.Wrapped)]
        self.constants.follow("step", (step, *jitted) if jitted else ())
        return self.constants.checked(function) if jitted else function

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """If JAX starts within the block, the flag also reaches what a Step of the user's own compiles."""
        with super().running(), contextlib.ExitStack() as undo:
            flags = os.environ.get("XLA_FLAGS", "")
            if self.deterministic and _DETERMINISTIC_OPS not in flags:
                if flags:
                    undo.callback(os.environ.update, XLA_FLAGS=flags)
                undo.callback(os.environ.pop, "XLA_FLAGS", None)
                os.environ["XLA_FLAGS"] = f"{flags} --{_DETERMINISTIC_OPS}=true".strip()
            yield

    def device_of(self, name: str) -> str:
        return ", ".join(sorted(map(str, self._on_device(name).devices())))

    def rng_and_step(self, *, training: bool, step: int | None = None, rank: int = 0, index: int = 0) -> np.ndarray:
        """Returns a call's PRNG key, step and epoch as one small array, so that none is compiled in."""
        if step is None:
            step = self.steps_done + 1 if training else self.steps_done
        key = hashlib.blake2b(b"%d %d %d %d %d" % (self.seed, training, step, rank, index), digest_size=8).digest()
        epoch = self.epoch if step else 0
        return np.frombuffer(key + step.to_bytes(4, "little") + epoch.to_bytes(4, "little"), "<u4")

    def context(self, *, training: bool, step: int | None = None, rank: int = 0, piece: int = 0) -> Context:
        rng_and_step = self.rng_and_step(training=training, step=step, rank=rank, index=piece)
        variables = self.structure.join(self.trained | self.untrained, training=training)
        context = context_for(rng_and_step, variables, self.state, training=training)
        context.step = int(context.step)
        context.epoch = int(context.epoch)
        self.reseed(training, context.step, rank, piece)
        return context

    def infer(self, method: Callable[..., Any], features: Any, *labels: Any, batch_index: int = 0) -> Any:
        if method not in self._compiled:
            self.constants.follow(getattr(method, "__name__", None), method)
            self._compiled[method] = self.jit(functools.partial(_infer, method, self.structure))
        batch = for_jit((features, *labels))
        rng_and_step = self.rng_and_step(training=False, index=batch_index)
        results = self._compiled[method](self.trained | self.untrained, self.state, batch, rng_and_step)
        objective, result = jax.tree.map(trees.readable, results)
        result = dict(result) if isinstance(result, Mapping) else result
        return Objective(objective[0], weight=objective[1], predictions=result) if objective else result

    def call(self, method: Callable[..., Any], batch: Batch, context: Context) -> Any:
        result = method(context.variables, *jax.device_put(for_jit(tuple(batch))), context)
        self.untrained.update(self.structure.changes(context.variables, self.untrained))  # As a torch module would.
        return result

    @contextlib.contextmanager
    def as_worker(self, rank: int) -> Iterator[None]:
        before = dict(self.untrained)
        self.untrained.update(streams_of(rank, self.structure, before))
        try:
            yield
        finally:
            self.untrained.update(before)

    def to_host(self, value: Any) -> Any:
        return jax.tree.map(lambda leaf: np.asarray(leaf) if hasattr(leaf, "__array__") else leaf, value)

    def _evaluated(self) -> Arrays:
        if not self.evaluation_weights or any(array.is_deleted() for array in self.trained.values()):
            return self.trained  # A step that failed may have taken them.
        return self.evaluation_weights()

    def _on_device(self, name: str) -> jax.Array:
        return self.trained[name] if name in self.trained else self._all()[name]

    def _all(self) -> Arrays:
        return self.trained | self.untrained | trees.by_name(self.state)


def streams_of(rank: int, structure: Structure, untrained: Arrays) -> Arrays:
    """Returns a worker's own keys for Flax NNX's streams. With the chief's, all would draw the same dropout masks."""
    return {name: jax.random.fold_in(untrained[name], ~np.uint32(rank)) for name in structure.streams if rank}


def context_for(rng_and_step: Any, variables: Any, state: dict[str, Any], *, training: bool) -> Context:
    """Returns the Context for an array from `rng_and_step`, inside jit or outside."""
    return Context(
        training=training,
        step=rng_and_step[2].astype(np.int32),
        epoch=rng_and_step[3].astype(np.int32),
        variables=variables,
        state=jax.tree.map(lambda leaf: leaf, state),  # New containers, which the model may change.
        make_rng=lambda: jax.random.wrap_key_data(rng_and_step[:2], impl="threefry2x32"),
    )


def _infer(
    method: Callable[..., Any], structure: Structure, arrays: Arrays, state: Any, batch: Any, rng_and_step: Any
) -> tuple[Any, Any]:
    context = context_for(rng_and_step, structure.join(arrays, training=False), state, training=False)
    result = method(context.variables, *batch, context)
    objective = None
    if isinstance(result, Objective):
        objective = (result.loss, result.weight)
        result = result.predictions
    return objective, collections.OrderedDict(result) if isinstance(result, Mapping) else result  # jit sorts a dict.


def _state_array(path: Any, leaf: Any) -> jax.Array:
    name = trees.path_name(path)
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
        raise ConfigError(f"context.state holds pytrees of arrays, but {name!r} is a {type(leaf).__name__}.")
    array = trees.owned(leaf)
    trees.check_storable(name, array)
    return array


def claim_gpu(cluster: Cluster) -> None:
    """Shows JAX only this worker's GPU, or each worker would claim them all. Asking JAX to count would start it."""
    is_chosen = jax.config.read("jax_cuda_visible_devices") != "all"
    if is_chosen or backends_are_initialized() or (rank := local_rank(cluster)) is None:
        return
    shown = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(glob.glob("/dev/nvidia[0-9]*")) if shown is None else len(shown.split(","))
    jax.config.update("jax_cuda_visible_devices", str(rank % count if count else rank))


def _configure(settings: RuntimeSettings) -> None:
    """Passes on the settings that JAX reads from the environment, once in a process, when it first computes."""
    if threads := settings.intra_op_parallelism_threads:
        _request("num_cores", "PJRT_NPROC", threads)
    fraction = settings.per_process_gpu_memory_fraction
    if fraction < 1 and not (backends_are_initialized() and jax.default_backend() == "cpu"):
        older = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses to have both names set.
        _request("gpu_memory_fraction", older if os.environ.get(older) else "XLA_CLIENT_MEM_FRACTION", fraction)


def _request(setting: str, variable: str, value: float) -> None:
    if not backends_are_initialized():
        os.environ[variable] = str(value)
    elif os.environ.get(variable) != str(value):
        _log.warning(
            "%s=%s comes too late for JAX, which has already started in this process. "
            "Create the estimator before any JAX array, or start Python with %s=%s.%s",
            setting,
            value,
            variable,
            value,
            " (virtual_workers implies num_cores=1.)" if (setting, value) == ("num_cores", 1) else "",
        )
