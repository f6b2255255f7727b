"""The options for reading a file to predict on, taken from a config's inputs and saved with the model and exports."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from estimator.config import annotations, checks, document, names, plan
from estimator.config.plan import Block
from estimator.data import InputFn, formats
from estimator.data.tfrecord import inputs as record_inputs
from estimator.errors import ConfigError, suggest
from estimator.inference.predictor import Predictor


def of(inputs: Sequence[Block]) -> dict[str, Any]:
    """Returns the first input's options and, under "records", those of the first TFRecord or text input."""
    options = {}
    if records := [each for each in inputs if each.factory in (record_inputs.tfrecord, record_inputs.text)]:
        options["records"] = record_inputs.described(plan.build(records[0].arguments))
    for first in inputs[:1]:
        kept = (formats.format_read_by(first.factory) or formats.Format()).kept_options
        options |= {name: plan.build(first.arguments[name]) for name in kept if name in first.arguments}
    return options


def own_reader(inputs: Sequence[Block], path: Path) -> Callable[[], InputFn] | None:
    """Returns a function that builds an input over `path`, if the config has a record input or a custom one."""
    for block in inputs:
        if block.factory is record_inputs.text or (
            block.factory is record_inputs.tfrecord and not formats.table_format(path)
        ):
            return functools.partial(block.build, **record_inputs.for_prediction(path, plan.build(block.arguments)))
    if not inputs or inputs[0].factory in names.INPUTS.values() or "path" not in inputs[0].arguments:
        return None
    takes_path = isinstance(plan.build(inputs[0].arguments["path"]), Path)
    return functools.partial(inputs[0].build, path=path if takes_path else str(path))


def parse(assignments: Sequence[str], parameters: Mapping[str, annotations.Parameter], refusal: str) -> dict[str, Any]:
    """Returns the checked value of each `key=value`. `refusal` opens the error for a key that is no parameter."""
    root = document.Node({}, (), "the command line", Path.cwd())
    for assignment in assignments:
        document.override(root, assignment)
    for name, node in root.entries.items():
        if name not in parameters:
            raise node.error(f"{refusal} {suggest(name, parameters)}")
    return {name: plan.build(checks.check(node, parameters[name].annotation)) for name, node in root.entries.items()}


def override(predictor: Predictor, assignments: Sequence[str]) -> None:
    """Checks and applies `key=value` options of the table readers, and a TFRecord file's `compression`."""
    readers = [(each, annotations.parameters(each.read)[0]) for each in formats.FORMATS.values() if each.read]
    parameters = {name: parameter for _, found in reversed(readers) for name, parameter in found.items()}
    unneeded = ("batch_size", "columns", "exclude") if predictor.metadata.input_types else ()  # It knows its columns.
    kept = [name for each, _ in readers for name in each.kept_options if name not in unneeded]
    known = {name: parameters[name] for name in [*kept, "compression"]}
    options = dict(predictor.model.config_read_options)
    for name, value in parse(assignments, known, "An export takes only options for reading its input.").items():
        if name != "compression":
            options[name] = value
        elif options.get("records"):
            options["records"] = options["records"] | {name: value}
        else:
            raise ConfigError("compression is for an export that reads TFRecord. A table's is told by its suffix.")
    predictor.model.config_read_options = options
