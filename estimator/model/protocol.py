"""What training, evaluation and export need of a model. Estimator is the implementation that users subclass."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from estimator.data import Batch, InputFn
from estimator.distribute import Distribution
from estimator.metrics import Metric, charts
from estimator.model.context import Context, Objective
from estimator.model.model_graph import ModelGraph
from estimator.model.step import Step
from estimator.model.warm_start import Translation
from estimator.model.warm_start.settings import WarmStartSettings
from estimator.run.checkpoints.format import MODEL, Checkpoint
from estimator.run.readers.base import CheckpointReader
from estimator.run_config import RunConfig


class Model(Protocol):
    """See Estimator for what each member means."""

    model_dir: Path
    config: RunConfig
    graph: ModelGraph
    outcome: Any
    weight_column_name: str | None
    warm_start_from: WarmStartSettings | None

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


class Watch:
    """Sees the features of one input that is being predicted. This one ignores them."""

    def add(self, features: Any) -> None:
        """Gets each batch as it came, once the model has accepted it."""

    def close(self) -> None:
        """Called when no more batches will come, whether or not the input has ended."""


class Schema:
    """What a model knows about its features and labels. A user's model has this empty one, a canned model its own.

    Attributes:
        builds_from_batch: Whether the model's `build` needs features to look at.
        steps_per_validation: How often an Ensemble validates the model. None is once an epoch.
        replay_obstacle: Why the model's steps cannot be replayed, if they cannot.
        read_options: How the YAML config read its input files, so that `estimator predict` reads new ones alike.
    """

    builds_from_batch = True
    steps_per_validation: int | None = None
    replay_obstacle: str | None = None
    read_options: Mapping[str, Any] = {}

    def input_types(self) -> dict[str, Any]:
        """Returns the features that prediction reads, each with the type to ask a table reader for."""
        return {}

    def requires(self) -> tuple[str, ...]:
        """Returns the features of the stored format without which a reader would misread the model's state."""
        return ()

    def input_widths(self) -> dict[str, int]:
        """Returns how many numbers an example has of each feature that is a vector."""
        return {}

    def classes(self) -> list[Any]:
        """Returns a classifier's class for each column of `probabilities`."""
        return []

    def charts(self) -> dict[str, Metric]:
        """Returns what each evaluation works out beside its metrics, such as a confusion matrix."""
        return charts.for_classes(self.classes())

    def threshold(self, checkpoint: Checkpoint | None) -> float | None:
        """Returns the decision threshold for a checkpoint's weights, or with None for those in training, if any."""
        return None

    def describe_data(self) -> dict[str, Any]:
        """Returns what the training data looked like, as `Export.training_data`."""
        return {}

    def watch(self, batches: int | None) -> Watch:
        """Returns what looks for drift in an input of so many batches. None is an unknown number."""
        return Watch()

    def export_state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Returns the model's state as an export of `checkpoint` keeps it."""
        return checkpoint.parts[MODEL].state() if MODEL in checkpoint.parts else {}

    def decode(self, predictions: Mapping[str, Any]) -> Mapping[str, Any]:
        """Turns what `forward` computed into what `predict` yields."""
        return predictions

    def constructor_arguments(self, model: Model) -> dict[str, Any] | None:
        """Returns JSON data from which an export can rebuild `model`, or None if that takes the user's code."""
        return None

    def warm_start(self, model: Model, source: CheckpointReader, input_fn: InputFn | None) -> Translation:
        """Readies `model` to take the weights of `source`. `input_fn` is given only if `prepare` has not run."""
        if input_fn and source.state and any(cls.__name__ in source.owners for cls in type(model).__mro__):
            model.load_state_dict(source.state)
        elif input_fn:
            model.prepare(input_fn)
        return Translation(source)


def inherits(owner: object, base: type, method: str) -> bool:
    """Tells whether `owner` has `base`'s own version of a method, and not an override."""
    return getattr(getattr(owner, method), "__func__", None) is getattr(base, method)


def is_overridden(owner: object, method: str) -> bool:
    """Tells whether the class that first defined a method has been given another version of it."""
    return sum(method in vars(each) for each in (owner, *type(owner).__mro__)) > 1
