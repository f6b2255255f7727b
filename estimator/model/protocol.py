"""What training and inference need of a model. Estimator is the implementation that users subclass."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from estimator.data import Batch, InputFn
from estimator.distribute import Distribution
from estimator.model.context import Context, Objective
from estimator.model.model_graph import ModelGraph
from estimator.model.step import Step
from estimator.model.warm_start import Translation
from estimator.model.warm_start.settings import WarmStartSettings
from estimator.run import Progress, Run, Setup
from estimator.run.readers.base import CheckpointReader
from estimator.run_config import RunConfig


class FitSession(Protocol):
    """A model's `fit` that is in progress."""

    @property
    def is_live(self) -> bool:
        """Whether the caller is inside it. Another thread is not, as it would see half-made updates."""

    @property
    def progress(self) -> Progress: ...

    @property
    def setup(self) -> Setup: ...

    def running_for_inference(self) -> AbstractContextManager[None]:
        """Gives the graph in training any moving average as its weights, for the length of a block."""

    def wait_for_saves(self) -> None: ...


class Model(Protocol):
    """See Estimator for what each member means."""

    model_dir: Path
    config: RunConfig
    graph: ModelGraph
    outcome: Any
    weight_column_name: str | None
    warm_start_from: WarmStartSettings | None
    ema_decay: float | None

    stored_run: Run
    has_temporary_dir: bool
    fit_session: Any  # A FitSession, or None.
    fitting_thread: int | None
    calls_of_fit: Any
    loaded_predictor: Any
    resolved_yaml: str | None
    config_read_options: Mapping[str, Any]
    changed_by_training: Mapping[tuple[str, str], tuple[Any, Any]]
    defaults_of_parent: Mapping[str, Any]
    step_of_new_run: int
    infers_columns: bool
    builds_from_batch: bool
    reads_tensorflow_checkpoints: bool

    @property
    def adjustable_settings(self) -> tuple[str, ...]: ...
    @property
    def training_only_settings(self) -> tuple[str, ...]: ...

    def build(self, features: Any, context: Context) -> Any: ...
    def forward(self, variables: Any, features: Any, context: Context) -> Mapping[str, Any]: ...
    def objective(self, variables: Any, features: Any, labels: Any, context: Context) -> Objective: ...
    def default_metrics(self) -> Sequence[str] | Mapping[str, Any]: ...
    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step: ...
    def prepare(self, input_fn: InputFn) -> None: ...
    def transform(self, features: Any, labels: Any) -> Batch: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
    def evaluate(self, *args: Any, **options: Any) -> dict[str, Any]: ...

    def load_predictor(self, checkpoint_path: Any = None) -> Any: ...
    def item_as_batch(self, item: Any) -> Batch: ...
    def options_in_use(self) -> set[str]: ...
    def translate_warm_start(self, source: CheckpointReader, input_fn: InputFn | None) -> Translation: ...
    def export_arguments(self) -> dict[str, Any] | None: ...


def live_session(model: Model) -> Any:
    """Returns the `fit` that the caller is inside, or None."""
    session = model.fit_session
    return session if session and session.is_live else None


def inherits(owner: object, base: type, method: str) -> bool:
    """Tells whether `owner` has `base`'s own version of a method, and not an override."""
    return getattr(getattr(owner, method), "__func__", None) is getattr(base, method)


def is_overridden(owner: object, method: str) -> bool:
    """Tells whether the class that first defined a method has been given another version of it."""
    return sum(method in vars(each) for each in (owner, *type(owner).__mro__)) > 1
