"""The data that a run is validated on: checked before the first step, and recognised by a rerun.

Progress.validation has a record for each validator, by its name: the `checksum` of its data, how many `reads` gave that
checksum, and whether it is `stable`, so that another checksum means other data. A function that returns different
batches each time by design never gets a stable record, and is called only to validate. Its `code`
fingerprints the metric that is watched, any `map`, and what a DataLoader or a function reads. The last two are also
known by their `first_batch`.
"""

import collections
import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

from estimator.data import Cursor, Dataset, InputFn, as_input_fn, sketch
from estimator.data.checksum import derive, is_same
from estimator.data.cursor import DatasetCursor, peek_or_none
from estimator.data.dataset import split_as_recorded
from estimator.data.iterables import IterableCursor
from estimator.data.loaders import LoaderInput, user_parts
from estimator.distribute import Distribution
from estimator.errors import ConfigError, DataError
from estimator.inference import evaluation
from estimator.metrics import Metric, TorchMetric, accumulation, resolve
from estimator.model.feed import Feed
from estimator.model.protocol import Model, is_overridden
from estimator.run import Progress
from estimator.run.leakage import refuse_trained_rows
from estimator.run.setup import code, files, settings
from estimator.run.setup.bytecode import digest
from estimator.training import first_batch
from estimator.training.monitor_set import MonitorSet
from monitors import ValidationMonitor

Arguments = Mapping[str, Any]  # Those of `evaluate`.

_ENOUGH_READS = 2
_UNREAD: dict[str, Any] = {"checksum": None, "reads": 0, "stable": False}


def checksum_of(cursor: Cursor, steps: int | None) -> str | None:
    """Stands for the rows that an evaluation reads. If `steps` cuts it short, batch size and order decide them too."""
    if not (cursor.checksum and steps) or (cursor.remaining is not None and cursor.remaining <= steps):
        return cursor.checksum
    settings = cursor.settings()
    settings.pop("shuffle_blocks", None)  # Stored checksums are without it.
    batching = sorted(settings.items()) if isinstance(cursor, DatasetCursor) else ""
    return derive(lambda whole: f"{whole[0]}{batching}[:{steps}]", [cursor.checksum])


def find_changed(progress: Progress, monitors: MonitorSet, model: Model) -> dict[str | None, str]:
    """Records today's data in `progress`. Returns a description of each validator's that is not the checkpoint's."""
    changed = {}
    records = {}
    for validator in monitors.validators.values():
        name = validator.name
        arguments = validator.evaluation_arguments()
        before = progress.validation.get(name or "", _UNREAD)
        record = dict(before)
        input_fn = _input_fn(arguments)
        reader = _reader(input_fn, monitors)
        has_first_batch = before.get("first_batch") and before["reads"] >= _ENOUGH_READS and not reader.reads_state
        functions = _functions_behind(validator, model)
        read = _keyed(reader.fingerprint()) | files.listed_in(reader.lists, reader.constants)

        as_recorded = split_as_recorded(input_fn, model.graph.defaults)
        feed = Feed(as_recorded, seed=0, before_fetch=model.graph.before_evaluation_fetch, as_batch=model.item_as_batch)
        with contextlib.closing(feed):
            if isinstance(input_fn, Dataset) or before["stable"]:
                cursor = feed.preview()
                checksum = checksum_of(cursor, arguments["steps"])
                record |= {"checksum": checksum, "reads": _ENOUGH_READS, "stable": checksum is not None}
                if before["stable"] and not is_same(before["checksum"], checksum):
                    changed[name] = cursor.description
                if _is_checksummed_whole(cursor):
                    read = {}
            if has_first_batch:
                context = _context(feed.preview(), model)
                record["first_batch"] = first_batch.read(feed, context, before["first_batch"])
                if sketch.differ(before["first_batch"], record["first_batch"]):
                    changed.setdefault(name, "with another first batch")

        record["code"] = now = read | functions
        if edited := [key for key, old in before.get("code", {}).items() if not is_same(old, now.get(key, old))]:
            changed.setdefault(name, f"with an edit in {edited[0]}")
        records[name or ""] = record
    progress.validation |= records
    return changed


def note_read(progress: Progress, name: str | None, cursor: Cursor, steps: int | None, model: Model) -> None:
    """Learns from a validation what an `input_fn` returns, and whether it returns the same each time."""
    record = progress.validation.get(name or "", _UNREAD)
    if record["reads"] < _ENOUGH_READS:
        checksum = checksum_of(cursor, steps)
        stable = record["checksum"] == checksum if record["reads"] else isinstance(cursor, DatasetCursor)
        first = None
        if isinstance(cursor, IterableCursor) and not _is_checksummed_whole(cursor):  # A shared one needs all workers.
            first = sketch.of(peek_or_none(cursor), _context(cursor, model))
        progress.validation[name or ""] = record | {
            "checksum": checksum,
            "reads": record["reads"] + 1,
            "stable": stable and checksum is not None,
            "first_batch": None if sketch.differ(record.get("first_batch"), first) else first,
        }


def try_out(model: Model, arguments: Arguments, title: str, *, alone: bool) -> None:
    """Raises now what `evaluate(**arguments)` would raise after hours of training. `title` names the data.

    Every batch goes through the model's `transform`. The first also goes through its `objective` and the metrics, if
    this process is `alone`. Only arrays and Datasets are read, since reading anything else may use it up.
    """
    evaluation.check_name(arguments.get("name"))
    metrics = {} if is_overridden(model, "evaluate") else resolve(arguments.get("metrics"))
    if dataset := _dataset(arguments):
        try:
            with model.graph.own_generators():
                _evaluate_first_batch(model, dataset, arguments["steps"], metrics, alone=alone)
        except (ConfigError, DataError) as error:
            raise type(error)(f"In {title}: {error}") from error


def _evaluate_first_batch(
    model: Model, dataset: InputFn, steps: int | None, metrics: Mapping[str, Any], *, alone: bool
) -> None:
    feed = Feed(split_as_recorded(dataset, model.graph.defaults), seed=0, transform=model.transform)
    with contextlib.closing(feed), contextlib.closing(feed()) as everything:
        evaluation.refuse_endless(feed.preview(), steps)
        refuse_trained_rows(model.fit_session.setup, feed.preview())
        batches = itertools.islice(everything, steps or None)
        first = list(itertools.islice(batches, 1))  # A worker's shard may be empty.
        if is_overridden(model, "transform"):
            collections.deque(batches, maxlen=0)
    if alone:
        trials = {name: _OneBatch(metric) for name, metric in metrics.items()}
        with model.graph.evaluating():
            evaluation.evaluate(model.graph, model.objective, first, trials, model.weight_column_name, Distribution())


def _functions_behind(validator: ValidationMonitor, model: Model) -> dict[str, str]:
    """Fingerprints what decides the watched score beside the rows: the metric, and any `map` of the data."""
    name = validator.early_stopping_metric
    dataset = _dataset(validator.evaluation_arguments())
    functions: dict[str, Any] = dataset.spec.functions() if dataset else {}
    if isinstance(validator.metrics, Mapping) and name in validator.metrics:
        functions[name] = validator.metrics[name]
    described = settings.describe(functions)
    if name != "loss" and name not in functions:
        functions["default_metrics"] = type(model).default_metrics
    return described | _keyed(code.fingerprint(functions))


def _keyed(fingerprint: dict[str, str]) -> dict[str, str]:
    """Keeps apart the digests of different compilers."""
    compiler = fingerprint.pop(code.INTERPRETER, "")
    return {f"{key} ({compiler})": text for key, text in fingerprint.items()}


def _reader(input_fn: InputFn, monitors: MonitorSet) -> code.Walk:
    """Follows what makes the batches, unless that is a Dataset."""
    parts = {} if isinstance(input_fn, Dataset) else {"input_fn": input_fn}
    if isinstance(input_fn, LoaderInput):
        parts = user_parts(input_fn.loader)
    return code.Walk(parts, monitors=list(monitors.values()))


def _is_checksummed_whole(cursor: Cursor) -> bool:
    return bool(cursor.checksum) and not cursor.functions()


def _context(cursor: Cursor, model: Model) -> str:
    return digest(repr([model.graph.seed, cursor.settings(), cursor.state_dict()]))


def _dataset(arguments: Arguments) -> Dataset | None:
    """Returns an evaluation's input if it is known without calling a function of the user's."""
    return input_fn if isinstance(input_fn := _input_fn(arguments), Dataset) else None


def _input_fn(arguments: Arguments) -> InputFn:
    x, y, batch_size = (arguments.get(key) for key in ("x", "y", "batch_size"))
    return as_input_fn(x, y, arguments["input_fn"], batch_size=batch_size, training=False)


class _OneBatch(Metric):
    """Shows a metric one batch and asks for no result, which may be undefined for so few rows."""

    def __init__(self, metric: Metric | TorchMetric) -> None:
        self._metric = metric

    def summarize(self, predictions: Any, labels: Any, weights: Any) -> float:
        accumulation.start(self._metric).add(predictions, labels, weights)
        return 0.0

    def result(self, total: float) -> float:
        return total
