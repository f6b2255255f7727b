"""The cost of one step that does nothing, with five listeners that do nothing at its start and its end."""

import logging
import tempfile
import time
import warnings

import ignite.engine
import lightning
from common import in_turns, ratio, report

from estimator import Estimator, StandardInputStep
from monitors import BaseMonitor

LISTENERS = 5
BATCH = ({"x": 0}, None)


class Idle(BaseMonitor):
    def step_begin(self, step):
        return []

    def step_end(self, step, output):
        return False


class IdleStep(StandardInputStep):
    def __call__(self, requests=()):
        self.next_batch()
        return {"loss": 0.0}


class IdleModel(Estimator):
    def build(self, features, context):
        return {}

    def make_step(self, dataset_fn, distribution):
        return IdleStep(dataset_fn, distribution)


def bare(steps):
    listeners = [Idle() for _ in range(LISTENERS)]
    for step, _ in enumerate([BATCH] * steps):
        for listener in listeners:
            listener.step_begin(step)
        output = {"loss": 0.0}
        for listener in listeners:
            listener.step_end(step, output)


def ours(steps):
    """The default monitors stay on: NanLoss, SummarySaver, StepCounter and CheckpointSaver."""
    with tempfile.TemporaryDirectory() as folder:
        IdleModel(folder).fit(input_fn=lambda: [BATCH] * steps, monitors=[Idle() for _ in range(LISTENERS)])


def with_ignite(steps):
    engine = ignite.engine.Engine(lambda engine, batch: 0.0)
    for _ in range(LISTENERS):
        engine.add_event_handler(ignite.engine.Events.ITERATION_STARTED, lambda engine: None)
        engine.add_event_handler(ignite.engine.Events.ITERATION_COMPLETED, lambda engine: None)
    engine.run([BATCH] * steps)


class IdleModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        return None

    def configure_optimizers(self):
        return None


class IdleCallback(lightning.Callback):
    def on_train_batch_start(self, *args):
        pass

    def on_train_batch_end(self, *args):
        pass


def with_lightning(steps):
    trainer = lightning.Trainer(
        max_epochs=1,
        callbacks=[IdleCallback() for _ in range(LISTENERS)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(IdleModule(), range(steps))


def per_step(run, steps):
    def measure():
        start = time.perf_counter()
        run(steps)
        return (time.perf_counter() - start) / steps * 1e6

    return measure


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    results = in_turns(
        {
            "bare loop": per_step(bare, 200_000),
            "estimator": per_step(ours, 200_000),
            "Ignite": per_step(with_ignite, 200_000),
            "Lightning": per_step(with_lightning, 10_000),
        }
    )
    report("Loop overhead", "µs a step", results)
    ratio("estimator / Ignite", results["estimator"] / results["Ignite"], at_most=0.6)
    ratio("estimator / Lightning", results["estimator"] / results["Lightning"])
