"""Opens a session on a graph that a `model_fn` has built, with the weights of a checkpoint or with its first ones."""

import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator.backends.tensorflow import tf
from estimator.backends.tensorflow.variables import TEXT, Variables
from estimator.errors import ConfigError, VariablesChanged, listed
from estimator.model.graph import GLOBAL_STEP
from estimator.run.readers.base import CheckpointReader

_ONLY_VALUES = ("Identity", "VarHandleOp", "VariableV2")  # Operations that nobody runs for their effect.

_log = logging.getLogger(__name__)


class Weights(NamedTuple):
    """The arrays of a checkpoint in any format, by name. `source` is what messages call it."""

    names: Collection[str]
    read: Callable[[str], np.ndarray]
    source: str

    @classmethod
    def at_step(cls, arrays: Mapping[str, np.ndarray], step: int, source: str) -> "Weights":
        """Our own variables come without the global step, which TensorFlow has among them."""
        whole = {**arrays, GLOBAL_STEP: np.array(step)}
        return cls(whole, whole.__getitem__, source)

    @classmethod
    def of(cls, reader: CheckpointReader) -> "Weights":
        """TensorFlow's own checkpoints have no suffix for strings."""
        names = {name + TEXT: name for name in reader.tensors} | {name: name for name in reader.tensors}
        return cls(names, lambda name: reader.read(names[name]), str(reader.path))


def saved_variables(saver: Any = None) -> tuple[Any, Variables]:
    """Returns a Saver, by default of everything in the default graph, and what it saves."""
    saver = saver or tf.train.Saver(allow_empty=True, save_relative_paths=True)
    saver.build()
    return saver, Variables(saver)


def open_session(
    scaffold: Any, hooks: Sequence[Any], config: Any, weights: Weights | None, saved: tuple[Any, Variables]
) -> Any:
    """Returns a MonitoredSession on the default graph, which can no longer be changed.

    Of a whole checkpoint no initializer runs, as one may read a warm start that is gone. A checkpoint may lack
    variables that are not trained, such as the slots of another optimizer, which then start afresh.
    """
    saver, variables = saved
    own_saver = scaffold and scaffold.saver
    options: dict[str, Any] = {}
    if weights:
        is_whole = not missing_from(weights, variables) and saver is not own_saver
        options["init_op"] = tf.no_op() if is_whole else None
        options["init_fn"] = lambda scaffold, session: restore(session, variables, weights)
    scaffold = tf.train.Scaffold(saver=own_saver or saver, copy_from_scaffold=scaffold, **options)
    session = tf.train.SingularMonitoredSession(list(hooks), scaffold, config=config)
    raw = session.raw_session()
    raw.run = functools.partial(_run_checked, raw.run, raw.graph)  # The only place that sees what hooks fetch.
    return session


def _run_checked(run: Callable[..., Any], graph: Any, fetches: Any, *args: Any, **options: Any) -> Any:
    """Refuses "loss" for "loss:0", which TensorFlow would answer with None."""
    results = run(fetches, *args, **options)
    for name in _names_in(fetches):
        operation = None if ":" in name else graph.get_operation_by_name(name)
        if operation and operation.type in _ONLY_VALUES and not operation.control_inputs:
            raise ConfigError(f"A hook fetches {name!r}, an operation, which has no value. Fetch '{name}:0' instead.")
    return results


def _names_in(fetches: Any) -> list[str]:
    """`tf.nest` would sort a dict's keys, which here are hooks."""
    if isinstance(fetches, Mapping):
        fetches = list(fetches.values())
    if isinstance(fetches, list | tuple):
        return [name for each in fetches for name in _names_in(each)]
    return [fetches] if isinstance(fetches, str) else []


def missing_from(weights: Weights, variables: Variables) -> list[str]:
    """Returns the variables that must be initialised before `restore`, and refuses any that is trained."""
    missing = [name for name in variables.names if name not in weights.names]
    if lost := trainable_among(missing):
        raise VariablesChanged(f"The model has variables that {weights.source} lacks: {listed(lost)}.")
    if missing:
        _log.warning("%s lacks %s, which start afresh.", weights.source, listed(missing))
    return missing


def restore(session: Any, variables: Variables, weights: Weights) -> None:
    fresh = {name: variables.read(session, name)[name] for name in variables.names if name not in weights.names}
    outlines = {name: array for name, array in variables.outlines().items() if variables.has_fixed_shape(name)}
    variables.write(session, lambda name: fresh[name] if name in fresh else _fitting(weights, name, outlines))


def trainable_among(names: Collection[str]) -> list[str]:
    trainable = {each.op.name.rpartition("/part_")[0] or each.op.name for each in tf.trainable_variables()}
    return [name for name in names if name in trainable]


def _fitting(weights: Weights, name: str, outlines: dict[str, np.ndarray]) -> np.ndarray:
    array = weights.read(name)
    if name in outlines and array.shape != outlines[name].shape:
        raise VariablesChanged(
            f"Variable {name!r} has shape {array.shape} in {weights.source}, but the model builds it as "
            f"{outlines[name].shape}. To train the changed model, use a new model_dir."
        )
    return array
