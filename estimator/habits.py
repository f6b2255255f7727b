"""Errors for TensorFlow's habits on our own classes. Each stays the error that Python raises, and adds the way out."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

PAGE = "docs/migration.md"

_OWN_MODEL = "subclass estimator.Estimator with build, forward and loss (docs/models.md)"
_LEAVE_OUT = "leave it out, as there is no graph or session"


def _table(entries: dict[str, str]) -> dict[str, str]:
    return {name: instead for names, instead in entries.items() for name in names.split()}


_NAMES = _table(
    {
        "train": "use fit(input_fn=..., max_steps=..., monitors=...)",
        "export_saved_model export_savedmodel": "use export(export_dir)",
        "latest_checkpoint": "use estimator.latest_checkpoint(model.model_dir)",
        "eval_dir": "use estimator.read_history(model.model_dir)",
        "model_fn EstimatorSpec ModelFnOps": _OWN_MODEL,
        "ModeKeys": "use context.training",
        "train_and_evaluate TrainSpec EvalSpec": "use estimator.Experiment(...).train_and_evaluate()",
        "BestExporter LatestExporter FinalExporter": "use model.export(...), or Experiment(export_dir=...)",
        "inputs numpy_input_fn pandas_input_fn": "pass x and y, or use estimator.Dataset.from_arrays(x, y)",
        "SessionRunHook": "subclass monitors.BaseMonitor",
        "MetricSpec": "pass a name, a function or an estimator.metrics.Metric in metrics=",
        "from_tensor_slices from_tensors": "use Dataset.from_arrays(x, y)",
        "from_generator": "let input_fn return the generator of (features, labels) batches",
        "TFRecordDataset": "use estimator.read_batch_record_features",
        "make_one_shot_iterator make_initializable_iterator": "return the Dataset itself from input_fn",
        "take skip filter": "select the rows first, or use a reader's split=, or steps=",
        "cache": "leave it out",
        "padded_batch": "use batch(size), with a SparseTensor for rows of unequal length",
        "make_parse_example_spec": "write a dict of estimator.FixedLenFeature and VarLenFeature",
        "input_layer linear_model weighted_categorical_column shared_embedding_columns": _OWN_MODEL,
        "GradientDescentOptimizer MomentumOptimizer": "use estimator.optimizers.SGD",
        **{f"{name}Optimizer": f"use estimator.optimizers.{name}" for name in ("Adam", "Adagrad", "Ftrl", "RMSProp")},
    }
)
_ARGUMENTS = _table(
    {
        "model_fn batch_norm sparse_combiner linear_sparse_combiner initializer max_norm trainable": _OWN_MODEL,
        "hooks saving_listeners": "give monitors= to fit (docs/monitors.md)",
        "predict_keys": "use outputs=",
        "yield_single_examples": "use iterate_batches=True for whole batches",
        "as_iterable": "leave it out, as predictions are always yielded",
        "weight_column": "use weight_column_name=",
        "label_vocabulary": "use label_keys=",
        "loss_reduction": "leave it out, as the loss is the mean over examples",
        "enable_centered_bias": "leave it out, as the output bias does its job",
        "embedding_lr_multipliers": "use optimizer=estimator.optimizers.ByPrefix(...)",
        "feature_engineering_fn normalizer_fn": "apply the function with Dataset.map, or use standardize=True",
        "dtype": "leave it out, as a column takes the type of its data",
        "buffer_size reshuffle_each_iteration": "use shuffle() or shuffle(seed=...), which shuffles each whole epoch",
        "num_parallel_calls": "use num_threads=",
        "log_step_count_steps": "use save_summary_steps=, or monitors.PrintTensor",
        "train_distribute eval_distribute": "describe the cluster in TF_CONFIG (docs/clusters.md)",
        "partitioner input_layer_partitioner input_layer_min_slice_size session_config device_fn feed_fn": _LEAVE_OUT,
    }
)
_NO_POSITIONAL = {"Dataset.shuffle": "buffer_size"}  # What the first one was in TensorFlow.


def advice(problem: str, instead: str) -> str:
    return (
        f"{problem}. Here, {instead}. To run a TensorFlow script as it is, `import estimator.compat as tf`. See {PAGE}."
    )


def no_attribute(owner: str, name: str) -> NoReturn:
    """Raises AttributeError. `owner` is as in Python's message, such as "module 'estimator'"."""
    problem = f"{owner} has no attribute {name!r}"
    raise AttributeError(advice(problem, _NAMES[name]) if name in _NAMES else problem)


def is_habit(name: str) -> bool:
    return name in _NAMES


def check_arguments(function: Callable[..., Any], owner: str, given: Iterable[str]) -> None:
    """Raises TypeError for a keyword of TensorFlow's that `function` does not take."""
    if suspects := [name for name in given if name in _ARGUMENTS]:
        parameters = inspect.signature(function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if not takes_any and (name := next((name for name in suspects if name not in parameters), None)):
            raise TypeError(advice(f"{owner}() got an unexpected keyword argument {name!r}", _ARGUMENTS[name]))


def explained(function: Function) -> Function:
    """Applies `check_arguments` to each call."""
    owner = function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check_arguments(function, owner, kwargs)
        if len(args) > 1 and owner in _NO_POSITIONAL:
            raise TypeError(advice(f"{owner}() takes no positional argument", _ARGUMENTS[_NO_POSITIONAL[owner]]))
        return function(*args, **kwargs)

    return checked  # type: ignore[return-value]


def explained_init(cls: Class) -> Class:
    """Like `explained`, for the constructor of a dataclass."""
    cls.__init__ = explained(cls.__init__)  # type: ignore[misc]
    return cls
