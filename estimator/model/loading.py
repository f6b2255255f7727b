"""Between a model and its run: the model's part of a Setup, and the loading of a checkpoint or a warm start."""

import contextlib
import dataclasses
import logging
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from estimator import storage
from estimator.data import InputFn
from estimator.errors import TO_RESTART, ConfigError, EstimatorError, NotFittedError, VariablesChanged, listed
from estimator.model import restoring, warm_start
from estimator.model.attributes.history import History
from estimator.model.model_graph import ModelGraph
from estimator.model.protocol import Model, live_session
from estimator.model.warm_start import Translation
from estimator.run import Progress, Setup
from estimator.run.checkpoints import format, frozen, tree
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile
from estimator.run.readers import open_reader, tensorflow
from estimator.run.setup import code, settings
from estimator.run.setup.changes import MODEL, MODEL_CODE, TYPE
from monitors.announcing import announce

_DUMMY_ROWS = 2  # Batch norm refuses one.
_TYPES = {"bool": "bool", "uint8": "uint8", "int": "int64", "uint": "int64"}  # By how the name of a type begins.
_TYPES |= dict.fromkeys(["object", "<U", "|S", "String"], "object")
_MOST_PROBLEMS = 3

_log = logging.getLogger(__name__)


def setup_of(model: Model, seed: int) -> Setup:
    """Returns the model's settings, its code, and the versions of what it computes with."""
    setup = _with_code(_without_code(model, seed), model)
    for (part, key), (before, after) in model.changed_by_training.items():
        texts = _parts(setup)[part]
        if texts.get(key) == after:
            texts.pop(key, None)
            texts.update({key: before} if before else {})
    return setup


@contextlib.contextmanager
def noting_own_changes(model: Model) -> Iterator[Setup]:
    """Yields `setup_of`. What the block changes of it, as a monitor may, is no edit: that keeps the old values."""
    with code.noting_changes():
        before = setup_of(model, 0)
        try:
            yield before
        finally:
            after = _parts(_without_code(model, 0))
            model.changed_by_training = {
                (part, key): (old.get(key), after[part].get(key))
                for part, old in _parts(before).items()
                for key, _ in old.items() ^ after[part].items()
            }


def _parts(setup: Setup) -> dict[str, Any]:
    return {"settings": setup.settings[MODEL], "contents": setup.contents[MODEL]}


def _without_code(model: Model, seed: int) -> Setup:
    libraries = ("estimator", "numpy", *model.graph.libraries)
    versions = {library: str(sys.modules[library].__version__) for library in libraries}
    given = settings.flatten(settings.arguments_of(model))
    of_run = {key.rpartition(".")[2] for key, _, value in given if _is_of_run(model, key, value)}
    setup = Setup(
        seed,
        settings={MODEL: {key: text for key, text, _ in given} | {TYPE: type(model).__name__}},
        environment=versions | {"Python": "{}.{}".format(*sys.version_info)},
        defaults=model.defaults_of_parent,
        adjustable=(*model.adjustable_settings, *sorted(of_run)),
    )
    large = [(key, value) for key, text, value in given if not text.startswith("[")]  # Else the text has it all.
    return setup.with_contents(MODEL, large)


def _with_code(setup: Setup, model: Model) -> Setup:
    arguments = settings.arguments_of(model)
    overrides = {key: value for key, value in vars(model).items() if callable(getattr(type(model), key, None))}
    folders = {key: value for key, value in vars(model).items() if _is_in_model_dir(model, value)}
    given = {key: value for key, _, value in settings.flatten(arguments)}
    walk = code.Walk({type(model).__name__: type(model)} | overrides | arguments, given | folders, model=model)
    setup = dataclasses.replace(
        setup,
        code={MODEL_CODE: walk.fingerprint()},
        adjustable=(*setup.adjustable, *walk.unread_settings()),
    )
    return setup.with_contents(MODEL, walk.constants)


def _is_in_model_dir(model: Model, value: Any) -> bool:
    is_path = isinstance(value, str) and ("/" in value or settings.is_model_dir(model, value))
    return is_path and Path(os.path.abspath(value)).is_relative_to(str(vars(model).get("model_dir")))


def _is_of_run(model: Model, key: str, value: Any) -> bool:
    """Tells an argument that only says how or where the run is carried out, such as one that goes to its RunConfig."""
    return settings.is_model_dir(model, value) or key.rpartition(".")[2] in vars(model.config)


def state_part(model: Model) -> dict[str, CheckpointFile]:
    """Returns the part of a checkpoint that holds the model's `state_dict`, if it has one."""
    state = model.state_dict()
    return {format.MODEL: CheckpointFile.of(state, f"state of {type(model).__name__}")} if state else {}


def restore_state(model: Model, checkpoint: Checkpoint) -> None:
    if format.MODEL in checkpoint.parts:
        model.load_state_dict(tree.copy(checkpoint.parts[format.MODEL].state()))


def restore_for_inference(model: Model, checkpoint: Checkpoint) -> None:
    """Also restores the attributes, which `transform` may need before anything is built."""
    History.of(model).rewind()
    restore_state(model, checkpoint)
    restoring.load(model, restoring.entries_in(checkpoint))


def is_training(model: Model) -> bool:
    """Tells whether the model's state belongs to a `fit`, so that no checkpoint's may be loaded into it."""
    return model.fit_session is not None or model.fitting_thread not in (None, threading.get_ident())


@contextlib.contextmanager
def keeping_attributes(model: Model) -> Iterator[None]:
    """Inside `fit`, keeps another call of `build` from resetting what training has kept in the model."""
    attributes = dict(vars(model)) if live_session(model) else {}
    try:
        yield
    finally:
        vars(model).update(attributes)


def build_for_inference(model: Model, graph: ModelGraph, features: Any, checkpoint: Checkpoint) -> None:
    """Like `build`. The attributes come last, as the model's `build` may have made or reset some."""
    entries = restoring.entries_in(checkpoint)
    if is_training(model):
        with keeping_attributes(model):
            build(model, graph, features, checkpoint)
        return restoring.load_layers(entries, graph)
    with noting_own_changes(model) if entries else contextlib.nullcontext():
        History.of(model).rewind()
        build(model, graph, features, checkpoint)
        restoring.load(model, entries, graph)


def start_afresh(model: Model, input_fn: InputFn, *, training: bool) -> Translation | None:
    """Has a model with no checkpoint study its training data, if `training`. Returns its warm start, if it has one."""
    refuse_tensorflow_model_dir(model)
    start = model.warm_start_from
    # Opened first, so that a wrong path costs no pass over the data.
    source = open_reader(start.ckpt_to_initialize_from, averaged=True) if start else None
    if training:
        restoring.prepare(model, input_fn)
    return model.translate_warm_start(source, None if training else input_fn) if source else None


def refuse_tensorflow_model_dir(model: Model) -> None:
    """A ported script that keeps its model_dir expects to go on from there, and must not silently start afresh."""
    if model.reads_tensorflow_checkpoints:
        return
    is_suspect = not model.warm_start_from and "checkpoint" in storage.names_in(model.model_dir)
    if is_suspect and tensorflow.latest_in(model.model_dir):
        raise ConfigError(
            f"{model.model_dir} holds TensorFlow's checkpoints, which cannot be resumed. "
            "To go on from their weights, give that folder as warm_start_from, with a new model_dir."
        )


def build(model: Model, graph: ModelGraph, features: Any, source: Checkpoint | Translation | None) -> None:
    """Builds the model into `graph`, with the weights of a checkpoint or of a warm start. Its state must be loaded."""
    is_live = graph is model.graph
    # A `build` may adapt a module that was made outside it. A `fit` notes that along with all else.
    with contextlib.nullcontext() if is_live or is_training(model) else noting_own_changes(model):
        graph.build(model.build, features)
    # The other workers copy what the chief finds, unless each needs slices of its own.
    is_copied = is_live and not (model.config.is_chief or graph.is_sharded)
    if isinstance(source, Checkpoint):
        _load_checkpoint(model, graph, source, is_copied=is_copied)
    else:
        if source and model.warm_start_from and not is_copied:
            built = graph.arrays()
            graph.assign(
                warm_start.initial_values(
                    model.warm_start_from, source, built, graph.takes_any_shape, step=model.step_of_new_run
                )
            )
        if is_live:
            graph.frozen.start(graph.variables, resuming=False)

    if graph.settings.log_device_placement:
        for name, array in graph.arrays().items():
            announce(_log, f"{name}: {array.dtype} {array.shape} on {graph.device_of(name)}")


def feature_types(features: Any) -> dict[str, str]:
    """Returns NumPy's name for the type of each feature that holds integers, booleans or text."""
    types = {}
    for name, value in features.items() if isinstance(features, Mapping) else ():
        dtype = str(getattr(value, "dtype", "")).rpartition(".")[2]
        if found := next((_TYPES[start] for start in _TYPES if dtype.startswith(start)), None):
            types[name] = found
    return types


@contextlib.contextmanager
def dummy_features(progress: Progress) -> Iterator[dict[str, np.ndarray]]:
    """Yields zeros in the form of the run's first batch, and explains the failure of a `build` that needs more."""
    zeros = {
        name: np.zeros((_DUMMY_ROWS, *shape), progress.feature_types.get(name, "float32"))
        for name, shape in progress.feature_shapes.items()
    }
    try:
        yield zeros
    except EstimatorError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"This call has no input, so build was given zeros for the features ({listed(zeros) or 'none'}), and "
            f"failed with: {error}. If it needs more than their shapes, find that in prepare and keep it in state_dict."
        ) from error


def _load_checkpoint(model: Model, graph: ModelGraph, checkpoint: Checkpoint, *, is_copied: bool) -> None:
    is_live = graph is model.graph
    graph.trained_shapes = Progress.of(checkpoint).trained_shapes() or graph.trained_shapes
    if frozen.SECTION not in checkpoint.manifest.sections:
        if is_live:
            graph.frozen.start(graph.variables, resuming=True)
        _load_variables(graph, checkpoint)
        return
    values = graph.arrays() if is_copied else _frozen_values(model, graph, checkpoint)
    _load_variables(graph, frozen.completed(checkpoint, values))
    if is_live:
        graph.frozen.resume(graph.variables, frozen.omitted(checkpoint.manifest))


def _frozen_values(model: Model, graph: ModelGraph, checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Returns what a checkpoint leaves out. The warm start is opened only if `build` does not give it all."""

    def sources() -> Iterator[dict[str, np.ndarray]]:
        built = graph.arrays()
        yield built
        yield graph.frozen.originals(graph.variables)
        if start := model.warm_start_from:
            try:
                source = open_reader(start.ckpt_to_initialize_from, averaged=True)
            except NotFittedError as error:
                raise ConfigError(
                    f"{checkpoint.path} was saved with save_frozen=False, and needs its warm start for the frozen "
                    f"weights. {error} Put it back, or point warm_start_from at where it is now."
                ) from None
            yield warm_start.initial_values(start, Translation(source), built, graph.takes_any_shape, quiet=True)

    values = frozen.recover(checkpoint, sources())
    return {name: array.copy() for name, array in values.items()} if graph.borrows_variables() else values


def _load_variables(graph: ModelGraph, checkpoint: Checkpoint) -> None:
    """Loads a checkpoint into a built graph, unless the model no longer fits it."""
    saved = checkpoint.parts[format.VARIABLES].arrays
    built = graph.shapes()
    misfits = [name for name in saved if name not in built or saved[name].shape != built[name]]
    misfits = [name for name in misfits if not graph.takes_any_shape(name, saved[name])]
    problems = [f"{name!r} is no longer built" for name in misfits if name not in built]
    for name, shape in built.items():
        if name not in saved:
            problems.append(f"{name!r} is not in the checkpoint")
        elif name in misfits:
            problems.append(f"{name!r} was saved with shape {saved[name].shape}, but is built as {shape}")
    if problems:
        more = f"; and {len(problems) - _MOST_PROBLEMS} more" if len(problems) > _MOST_PROBLEMS else ""
        raise VariablesChanged(
            f"The model, as built for this input, does not fit {checkpoint.path or 'its last weights'}: "
            f"{'; '.join(problems[:_MOST_PROBLEMS])}{more}. Check the input. {TO_RESTART}"
        )
    graph.assign(saved)
    assert graph.global_step is not None
    graph.global_step[()] = checkpoint.manifest.step
