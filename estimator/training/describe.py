"""Adds to a model's Setup what only training has: the input, the warm start, the limits and the environment."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from estimator import storage
from estimator.data import Cursor, InputFn
from estimator.errors import EstimatorError
from estimator.model.protocol import Model
from estimator.run import Setup
from estimator.run.readers import open_reader
from estimator.run.setup import Data, code, files, settings
from estimator.run.setup.changes import FIT, INPUT, INPUT_CODE, KERNELS, MODEL, RUN_CONFIG, WARM_START
from estimator.run.setup.values import is_array
from estimator.training.request import FitRequest


def with_settings(setup: Setup, owner: str, values: Mapping[str, Any]) -> Setup:
    texts = {**setup.settings.get(owner, {}), **settings.describe(values)}
    return dataclasses.replace(setup, settings={**setup.settings, owner: texts})


def with_input(setup: Setup, cursor: Cursor, input_fn: InputFn, monitors: Iterable[object] = ()) -> Setup:
    """If the input has no checksum, as a generator has none, `input_fn` and the arrays that it reads stand in."""
    functions = cursor.functions()
    options = functions | cursor.settings()
    if cursor.checksum is None:
        functions = functions | {"input_fn": input_fn}
    told = {key: value for key, _, value in settings.flatten(options) if not is_array(value)}
    walk = code.Walk(functions, told, monitors=monitors)
    fingerprint = walk.fingerprint()
    setup = setup.with_contents(INPUT, walk.constants)
    contents = {**setup.contents[INPUT], **files.listed_in(walk.lists, walk.constants)}
    sample = cursor.split.sample if cursor.split else {}
    first_batch: dict[str, Any] | None = {} if functions and not walk.reads_state else None
    return dataclasses.replace(
        with_settings(setup, INPUT, options),
        code={**setup.code, INPUT_CODE: fingerprint},
        contents={**setup.contents, INPUT: contents},
        data=Data(cursor.identity, cursor.checksum, cursor.description, sample, first_batch),
    )


def with_run(setup: Setup, model: Model, request: FitRequest, workers: int) -> Setup:
    setup = with_settings(setup, RUN_CONFIG, model.config.recorded_settings())
    setup = with_settings(setup, FIT, {"max_steps": request.max_steps, "num_epochs": request.passes})
    if request.deciding:
        setup = with_settings(setup, INPUT, request.deciding)
    kernels = {KERNELS + key: str(value) for key, value in model.graph.kernel_settings().items()}
    environment = {**setup.environment, **kernels, "workers": str(workers)}
    if threads := model.graph.thread_count():
        environment["threads"] = str(threads)
    return dataclasses.replace(setup, environment=environment)


def with_warm_start(setup: Setup, model: Model, saved: Setup, prefix: str = "") -> Setup:
    """A source is known by its content, so it may move. One that is gone, if it is named alike, is the one used."""
    key = prefix + WARM_START
    if not (start := model.warm_start_from):
        return with_settings(setup, MODEL, {key: None})
    source = "this run"
    path = storage.resolve(start.ckpt_to_initialize_from)
    if not model.stored_run.holds(path):
        try:
            source = f"weights #{open_reader(path, verify=False, averaged=True).fingerprint()}"
        except EstimatorError:
            if saved.source_names.get(key, path.name) != path.name:
                raise
            recorded = saved.settings.get(MODEL, {}).get(key, "None")
            source = "weights that cannot be read" if recorded == "None" else recorded
    options = {f"{key}.{name}": value for name, value in vars(start).items() if name != "ckpt_to_initialize_from"}
    setup = setup.with_contents(MODEL, [(name, value) for name, _, value in settings.flatten(options)])
    setup = dataclasses.replace(setup, source_names={**setup.source_names, key: path.name})
    return with_settings(setup, MODEL, {key: source} | options)
