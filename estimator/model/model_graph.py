"""The Graph of an Estimator: all that the framework does to a model's variables. Each back end implements it."""

import contextlib
import copy
import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from estimator.data import Batch
from estimator.model import generators
from estimator.model.attributes.tracker import Tracker
from estimator.model.averaging import Averages
from estimator.model.checks import FeatureShapes, checked_features, feature_shapes
from estimator.model.context import Context
from estimator.model.graph import GLOBAL_STEP, Graph
from estimator.run.checkpoints.frozen import Fingerprint
from estimator.run_config import RuntimeSettings

Build = Callable[[Any, Context], Any]  # A model's `build` method.


class FrozenWeights:
    """Keeps never-trained variables out of checkpoints. Each method gets the live ones. This leaves none out."""

    def blank(self) -> "FrozenWeights":
        """Returns one with the same settings, for another graph."""
        return self

    def start(self, variables: Any, *, resuming: bool) -> None:
        """Notes the values that `build` and any warm start gave. With `resuming`, a whole checkpoint comes next."""

    def resume(self, variables: Any, omitted: Mapping[str, Fingerprint]) -> None:
        """Takes the place of `start` in a run that goes on from a checkpoint that leaves variables out."""

    def omit(self, variables: Any, *, thorough: bool) -> dict[str, Fingerprint]:
        """Returns what a checkpoint that is taken now leaves out. Only with `thorough` may it read all of that."""
        return {}

    def originals(self, variables: Any) -> dict[str, np.ndarray]:
        """Returns the first values of variables that were left out of a checkpoint and have been trained since."""
        return {}


class ModelGraph(Graph, ABC):
    """Only the members that it inherits from Graph are public.

    Attributes:
        trained_shapes: The shapes of the features with which the run began, for error messages.
        frozen: Decides which variables a checkpoint leaves out.
        libraries: Those beside NumPy that it computes with. A run records their versions.
        can_set_threads: Whether their number can still be changed once the library has computed anything.
        needs_untrained: Whether `build` must refuse a module that was made outside it and has been trained since.
        deterministic: RunConfig's setting, as it holds for this run.
        defaults: Those of the run, if it began with others than today's. See `Setup.defaults`.
        seeds_calls: Whether each call to the model seeds the global generators. A canned model does not draw from them.
    """

    libraries: tuple[str, ...] = ()
    can_set_threads = True
    needs_untrained = False
    deterministic = True
    defaults: Mapping[str, Any] = {}
    seeds_calls = True

    def __init__(self, *, seed: int = 0, settings: RuntimeSettings | None = None) -> None:
        super().__init__(seed=seed)
        self.settings = settings or RuntimeSettings(False, 0, 0, 1)
        self.trained_shapes: FeatureShapes = frozenset()
        self.frozen = FrozenWeights()
        self._fitting_shapes: set[FeatureShapes] = set()

    @abstractmethod
    def create_variables(self, build: Build, features: Any) -> None:
        """Fills the empty `variables` and `state` from what `build` gives."""

    @abstractmethod
    def trainable_names(self) -> list[str]: ...

    @abstractmethod
    def saved_names(self) -> list[str]:
        """Returns the names of all variables that a checkpoint holds, trainable or not."""

    @abstractmethod
    def array(self, name: str) -> np.ndarray:
        """Returns a variable on the host, without a copy where that is possible."""

    @abstractmethod
    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Copies in values for some or all of the variables. The caller has checked names and shapes."""

    @abstractmethod
    def infer(self, method: Callable[..., Any], features: Any, *labels: Any, batch_index: int = 0) -> Any:
        """Returns `method(variables, features, *labels, context)` outside training, with its arrays on the host."""

    @abstractmethod
    def make_averages(self) -> Averages:
        """Returns an empty set of moving averages for the variables as they are now built."""

    def call(self, method: Callable[..., Any], batch: Batch, context: Context) -> Any:
        """Returns `method(variables, features, labels, context)`, run as in training but never compiled."""
        return method(context.variables, checked_features(batch[0]), batch[1], context)

    @property
    def counts_tokens(self) -> bool:
        """Whether an Objective with no weight goes by its tokens, and not by its rows."""
        return self.defaults.get("counts_tokens", True)

    def counting_tokens(self, objective: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a model's `objective`, so that it has its tokens as its weight if the back end can see them."""
        return objective

    def with_layer_losses(self, objective: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a model's `objective` for training, so that it includes any penalties that its layers declare."""
        return objective

    def as_worker(self, rank: int) -> contextlib.AbstractContextManager[None]:
        """Gives the model that worker's random streams for a block, and then undoes what its forward passes changed."""
        return contextlib.nullcontext()

    def watching_layers(self) -> contextlib.AbstractContextManager[list[str]]:
        """Gives a list that, after the block, names the layer that first made NaN or infinity, if that can be seen."""
        return contextlib.nullcontext([])

    def build(self, build: Build, features: Any) -> None:
        """Replaces the variables with those that a model's `build` returns."""
        # New dicts, so that earlier views keep the old ones.
        self.variables = {}
        self.state = {}
        self.trained_shapes = feature_shapes(features)
        self._fitting_shapes = {self.trained_shapes}
        with self.own_generators() if self.seeds_calls else contextlib.nullcontext():
            self.create_variables(build, features)

    def fits(self, build: Build, features: Any) -> bool:
        """Tells whether `build` would give variables of the present shapes for these features too."""
        if (shapes := feature_shapes(features)) not in self._fitting_shapes:
            trial = self.view()
            trial.build(build, features)
            if trial.shapes() == self.shapes():
                self._fitting_shapes.add(shapes)
        return shapes in self._fitting_shapes

    def names(self) -> list[str]:
        return [*self.saved_names(), *([] if self.global_step is None else [GLOBAL_STEP])]

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: self.array(name) for name in self.saved_names()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns those of `arrays`. A back end with a device fetches no values for it."""
        return {name: np.shape(array) for name, array in self.arrays().items()}

    def arrays_except(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """Like `arrays`, for the graph in training. A back end that leaves variables out does not fetch those."""
        return {name: array for name, array in self.arrays().items() if name not in names}

    @property
    def may_be_held(self) -> bool:
        """Whether `build` may return a module that the user holds, and so expects to find trained after `fit`."""
        return False

    def training_in(self, model_dir: Path, *, is_new_run: bool) -> contextlib.AbstractContextManager[None]:
        """A `fit` runs inside this, so that a later run can tell which one has trained such a module."""
        return contextlib.nullcontext()

    def hand_back(self) -> None:
        """Gives the weights to such a module, if training works on copies, and the modes that it came in."""

    @property
    def has_module(self) -> bool:
        """Whether it is built, and training would change in place an object that the user may hold."""
        return False

    def drop_gradients(self) -> None:
        """Frees those that the last step has left on the variables."""

    def borrows_variables(self) -> bool:
        """Tells whether this is a view that swaps its weights into variables that others use too."""
        return False

    def read(self, name: str) -> np.ndarray:
        """Returns a copy of a variable's present value."""
        return np.array(self.global_step if name == GLOBAL_STEP else self.array(name))

    def readable(self, array: np.ndarray) -> np.ndarray:
        """Returns the value of a variable that a checkpoint holds as `array`, which a back end may have encoded."""
        return array

    def takes_any_shape(self, name: str, array: np.ndarray) -> bool:
        """Tells whether `assign` is the judge of a saved array that is not built, or is built in another shape."""
        return False

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Holds the weights in the form in which they are evaluated, and keeps evaluation from changing them."""
        return contextlib.nullcontext()

    @property
    def is_sharded(self) -> bool:
        """Whether each worker in training holds a Slice of the variables, so that all must run the model together."""
        return False

    def is_replicated(self, name: str) -> bool:
        """Tells whether every worker holds this variable's values, as opposed to parameter servers."""
        return True

    def device_of(self, name: str) -> str:
        return "cpu"

    def thread_count(self) -> int | None:
        """Returns how many threads it computes with, or None if that changes no result. It searches for no pool."""
        return self.settings.intra_op_parallelism_threads or limited_cores(
            "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"
        )

    def kernel_settings(self) -> dict[str, Any]:
        """Returns the device and the flags that choose its kernels, for a run to record. Call it while `running`."""
        return {"deterministic": self.deterministic}

    def view(self, *, during_fit: bool = False) -> "ModelGraph":
        """Returns a graph to load other weights into. Building it leaves this one as it is, and the reverse."""
        view = copy.copy(self)
        view.global_step = np.array(self.steps_done, np.int64)
        return view

    def blank(self) -> "ModelGraph":
        """Returns a graph that is set up like this one, and has no variables."""
        blank = type(self)(settings=self.settings)
        blank.deterministic = self.deterministic
        blank.defaults = self.defaults
        blank.frozen = self.frozen.blank()
        return blank

    def named_parts(self) -> dict[str, Any]:
        """Returns the layers and variables that training changes in place, to which attributes may refer."""
        variables = self.variables if type(self.variables) is dict else {}
        arrays = {name: each for name, each in variables.items() if isinstance(each, np.ndarray)}
        return {"": variables, **arrays} if arrays else {}

    def watch_gradients(self, tracker: Tracker, earlier: Tracker, *, is_own_step: bool) -> Callable[[], None]:
        """Returns a function that refuses the parameters among a tracker's values that nothing trains."""
        return lambda: None

    def modules_in(self, value: Any) -> list[Any]:
        """Returns the user's modules that `value` refers to, and their parameters. A copy of it must share them."""
        return []

    def locked(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that uses the live weights, so that no other thread swaps them out meanwhile."""
        return function

    def to_host(self, value: Any) -> Any:
        """Returns part of a batch with NumPy arrays in place of the back end's own."""
        return value

    def context(self, *, training: bool, step: int | None = None, rank: int = 0, piece: int = 0) -> Context:
        context = super().context(training=training, step=step, rank=rank, piece=piece)
        if self.seeds_calls:
            self.reseed(training, context.step, rank, piece)
        return context

    def before_fetch(self, epoch: int, index: int) -> None:
        """Called before each read that may run the user's code, from an input that is not a Dataset."""
        self.reseed("input", epoch, index)

    def before_evaluation_fetch(self, epoch: int, index: int) -> None:
        """Like `before_fetch`. An input that draws its examples gives the same to every run, and none of training's."""
        if self.owns_generators:
            generators.seed(generators.seed_for("evaluation", epoch, index), self.gpu_generators)

    @property
    def owns_generators(self) -> bool:
        """Whether the global generators follow the run's seed while the model runs, or are left to the caller."""
        return self.deterministic

    @property
    def gpu_generators(self) -> Sequence[Any]:
        """The global ones of the GPUs that torch computes on."""
        return ()

    def reseed(self, *key: object) -> None:
        """Seeds the global generators from the run's seed and `key`, so that no draw depends on an earlier one."""
        if self.owns_generators:
            generators.seed(generators.seed_for(self.seed, *key), self.gpu_generators)

    def own_generators(self) -> contextlib.AbstractContextManager[None]:
        """Gives the caller's generators back as they were, after a block that may `reseed`."""
        return generators.kept(self.gpu_generators) if self.owns_generators else contextlib.nullcontext()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Applies the run-time settings while the model computes, and restores the process's own afterwards."""
        with contextlib.ExitStack() as stack:
            if self.seeds_calls:
                stack.enter_context(self.own_generators())
            if threads := self.settings.intra_op_parallelism_threads:
                stack.enter_context(_thread_pools(len(sys.modules)).limit(limits=threads))
            yield


def limited_cores(*variables: str) -> int:
    """Returns the number of cores that this process may use, or else the first limit in these environment variables."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    values = (os.environ.get(name, "") for name in variables)
    return min(cores, next((int(value) for value in values if value.isdecimal() and int(value)), cores))


@functools.lru_cache(maxsize=1)
def _thread_pools(modules: int) -> Any:
    """Searching the loaded libraries is slow, so it is repeated only once an import may have brought another."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
