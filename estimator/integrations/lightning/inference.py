"""Validation, testing and prediction through a LightningModule's own steps and hooks."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from estimator.backends.torch import modes
from estimator.data import Batch
from estimator.distribute import Distribution
from estimator.errors import ConfigError, DataError, listed
from estimator.inference.predictor import Predictor
from estimator.inference.weights import LiveWeights
from estimator.integrations.lightning.driver import Driver
from estimator.integrations.lightning.inspection import takes
from estimator.integrations.lightning.trainer import Plan
from estimator.model.attributes.history import no_edits
from estimator.model.feed import Feed

_PREFIXES = {"validate": "validation", "test": "test", "predict": "predict"}
_LOSS = re.compile(r"((val|valid|validation|test|eval)[\W_])?loss([\W_](val|valid|validation|test|eval))?", re.I)


class Results(dict[str, Any]):
    lacks_loss = False


@dataclasses.dataclass(frozen=True, eq=False)
class LightningPredictor(Predictor):
    model: Any
    plan: Plan = dataclasses.field(default_factory=lambda: Plan("validate"))

    def score(self, graph: Any, batches: Iterable[Batch], metrics: Mapping[str, Any], workers: Distribution) -> Results:
        refuse_metrics(metrics)
        return evaluate(self._driver(graph, workers), graph, batches)

    def _predict_batches(self, feed: Feed) -> Any:
        """The weights are in place only while a hook runs, as the caller may do anything between two batches."""
        model = self.model
        graph: Any = None
        for index, (given, labels) in enumerate(feed()):
            with no_edits(model):
                batch = model.transform(self._unpacked(given), labels)
                graph = graph or self.weights.graph_for(batch[0])
                with self.weights.running(graph):
                    if not index:
                        driver = self._driver(graph, Distribution())
                    with _inferring(driver):
                        if not index:
                            _begin(driver)
                        predictions = graph.to_host(predict_batch(driver, graph, batch, index))
            yield given, batch[0], predictions
        if graph:
            with no_edits(model), self.weights.running(graph), _inferring(driver):
                driver.call("on_predict_epoch_end")
                _end(driver)

    def _driver(self, graph: Any, workers: Distribution) -> Driver:
        model = self.model
        stage = self.plan.stage
        if isinstance(self.weights, LiveWeights):
            return model.live_update.driver.for_evaluation(stage, workers)
        driver = Driver(model, graph.variables, stage, self.plan)
        driver.epoch = graph.epoch
        driver.global_step = graph.steps_done
        if not model.fit_session:  # The module may be the one in training.
            driver.set_up(stage)
        return driver


def refuse_metrics(metrics: Any) -> None:
    if metrics:
        raise ConfigError(
            f"A LightningModule computes its own metrics, so it cannot be given {listed(list(map(str, metrics)))}. "
            "Log them in validation_step or test_step.",
            argument="metrics",
        )


def evaluate(driver: Driver, graph: Any, batches: Iterable[Batch]) -> Results:
    """Returns what the module logs by epoch over all the workers' batches, with a `loss`."""
    prefix = _PREFIXES[driver.stage]
    step = driver.own(f"{prefix}_step")
    if not step:
        raise ConfigError(f"{type(driver.module).__name__} has no {prefix}_step, so it cannot be evaluated.")
    takes_index = takes(step, 2)
    logbook = driver.logbook
    examples = 0
    returned = []  # The losses that the step returns, each with the size of its batch.
    with _inferring(driver):
        _begin(driver)
        for index, batch in enumerate(batches):
            graph.reseed(False, graph.steps_done, driver.workers.rank, index)
            item = driver.take(batch)
            logbook.stated_size = None
            driver.call(f"on_{prefix}_batch_start", item, index)
            with graph.autocast():
                outputs = step(item, index) if takes_index else step(item)
            driver.call(f"on_{prefix}_batch_end", outputs, item, index)
            size = logbook.stated_size or logbook.weight  # The first tensor may be of a graph's nodes, or time-major.
            examples += size
            if (loss := _loss_in(outputs)) is not None:
                returned.append((loss, size))
        logbook.weight = 1
        logbook.sum_up()
        graph.reseed("evaluation end", graph.steps_done)
        driver.call(f"on_{prefix}_epoch_end")
        logged = logbook.end_epoch()
        _end(driver)

    own = examples, sum(float(loss) * size for loss, size in returned), sum(size for _, size in returned)
    examples, total, weight = map(sum, zip(*driver.workers.gather(own, "finish evaluating"), strict=True))
    if not examples:
        raise DataError("The input has no examples.")
    plain_names = [name.removesuffix("_epoch") for name in logged]
    logged = {name: logbook.latest[name] for name in plain_names if name in logbook.latest} | logged
    mean = _loss_among(logged)
    if mean is None and weight:
        mean = total / weight
    results = Results({"loss": math.nan if mean is None else mean} | logged)
    results |= {"global_step": graph.steps_done, "examples": examples}
    results.lacks_loss = mean is None
    return results


def predict_batch(driver: Driver, graph: Any, batch: Batch, index: int) -> dict[str, Any]:
    """Without a `predict_step`, the module's `forward` gets the features."""
    graph.reseed(False, graph.steps_done, 0, index)
    step = driver.own("predict_step")
    item = driver.take(batch)
    driver.call("on_predict_batch_start", item, index)
    with graph.autocast():
        if step:
            outputs = step(item, index) if takes(step, 2) else step(item)
        else:
            is_labelled = type(item) is list and (batch[1] is not None or len(item) == 1)
            outputs = driver.module(item[0] if is_labelled else item)
    driver.call("on_predict_batch_end", outputs, item, index)
    if isinstance(outputs, Mapping):
        return dict(outputs)
    if isinstance(outputs, tuple):
        names = getattr(outputs, "_fields", [f"predictions_{place}" for place in range(len(outputs))])
        return dict(zip(names, outputs, strict=True))
    return {"predictions": outputs}


@contextlib.contextmanager
def _inferring(driver: Driver) -> Iterator[None]:
    """Afterwards each layer is in the mode that it was in, which a training hook may have chosen."""
    prefix = _PREFIXES[driver.stage]
    found = modes.modes_of(driver.module)
    try:
        with driver.attached(), torch.no_grad():
            if driver.optimization:
                driver.call("on_validation_model_zero_grad")
            getattr(driver.module, f"on_{prefix}_model_eval")()
            yield
    finally:
        modes.restore(found)
    with driver.attached():
        driver.call(f"on_{prefix}_model_train")


def _begin(driver: Driver) -> None:
    prefix = _PREFIXES[driver.stage]
    driver.graph.reseed("evaluation start", driver.global_step)
    driver.call(f"on_{prefix}_start")
    driver.call(f"on_{prefix}_epoch_start")


def _end(driver: Driver) -> None:
    driver.call(f"on_{_PREFIXES[driver.stage]}_end")
    if not (driver.optimization or driver.model.fit_session):
        driver.tear_down()


def _loss_in(outputs: Any) -> torch.Tensor | None:
    if isinstance(outputs, Mapping):
        outputs = _loss_among(outputs)
    return outputs if isinstance(outputs, torch.Tensor) and outputs.numel() == 1 else None


def _loss_among(values: Mapping[str, Any]) -> Any:
    """Returns the value that is named such as "loss", "val_loss" or "loss/test"."""
    return next((value for name, value in values.items() if _LOSS.fullmatch(str(name))), None)
