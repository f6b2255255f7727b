"""Saving and restoring 512 MiB of variables, beside other libraries and the limits of the machine.

Ours goes through the public `fit`: a Step that does nothing, and a monitor that asks for a save after each step.
"""

import logging
import os
import shutil
import statistics
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import torch
import torch.distributed.checkpoint as dcp
from common import in_turns, ratio, report

from estimator import Estimator, RunConfig, Step
from estimator.run.checkpoints import directory
from monitors import BaseMonitor

MIB = 2**20
STATE = {f"layer{i}": np.random.default_rng(i).random(4 * MIB, np.float32) for i in range(32)}
TENSORS = {name: torch.from_numpy(array) for name, array in STATE.items()}
BUFFERS = {name: array.copy() for name, array in STATE.items()}
SAVES = 4  # The first of them allocates buffers, and is left out for every contestant.


class IdleStep(Step):
    def __call__(self, requests=()):
        return {"loss": 0.0}


class Holder(Estimator):
    def build(self, features, context):
        return STATE

    def make_step(self, dataset_fn, distribution):
        return IdleStep(distribution)


class Stopwatch(BaseMonitor):
    """Times each save: until the loop moves on, and until the checkpoint is committed."""

    def __init__(self):
        self.times, self._asked = [], None

    def step_begin(self, step):
        if self._asked:
            blocked = time.perf_counter() - self._asked
            while not (self.session.model_dir / f"ckpt-{step - 1:08d}" / "manifest.json").exists():
                time.sleep(0.002)
            self.times.append((blocked, time.perf_counter() - self._asked))
            time.sleep(0.5)  # Lets rotation finish, as the training between two real saves would.
        return []

    def post_step(self, step, session):
        session.request_checkpoint()
        self._asked = time.perf_counter()


def fit(folder, steps, *monitors):
    config = RunConfig(keep_checkpoint_max=1, save_summary_steps=None, save_checkpoints_secs=None)
    Holder(folder, config).fit(np.zeros((1, 1)), steps=steps, monitors=monitors)


def ours(folder):
    fit(folder, SAVES + 1, stopwatch := Stopwatch())
    return stopwatch.times


def repeatedly(start_save):
    """Makes a contestant of a function that starts a save and returns how to wait for it."""

    def contestant(folder):
        times = []
        for number in range(SAVES):
            start = time.perf_counter()
            wait = start_save(folder / str(number))
            blocked = time.perf_counter() - start
            wait()
            times.append((blocked, time.perf_counter() - start))
        return times

    return contestant


def memcpy(path):
    for name, array in STATE.items():
        np.copyto(BUFFERS[name], array)
    return lambda: None


def write_durably(path, write):
    with path.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    return lambda: None


def raw_write(path):
    return write_durably(path, lambda file: file.writelines(array.data for array in STATE.values()))


def torch_save(path):
    return write_durably(path, lambda file: torch.save(TENSORS, file))


def with_dcp(folder):
    """With its default staging: the option that reuses buffers needs a GPU."""
    return repeatedly(lambda path: dcp.async_save(TENSORS, checkpoint_id=path).result)(folder)


def with_orbax(folder):
    with ocp.StandardCheckpointer() as checkpointer:
        return repeatedly(lambda path: checkpointer.save(path, STATE) or checkpointer.wait_until_finished)(folder)


def our_restore(graph, folder):
    """Finds the newest checkpoint, verifies every byte, and copies it into variables that exist."""
    graph.assign(directory.read_newest(folder)[0].parts["variables"].arrays)


def raw_read(path):
    with path.open("rb", buffering=0) as file:
        for buffer in BUFFERS.values():
            file.readinto(buffer.data)


def timed(function, *args, **kwargs):
    def measure():
        start = time.perf_counter()
        function(*args, **kwargs)
        return time.perf_counter() - start

    return measure


def peak_mib(function, *args):
    tracemalloc.start()
    function(*args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / MIB


def main(root):
    savers = {
        "memcpy": repeatedly(memcpy),
        "raw write with fsync": repeatedly(raw_write),
        "estimator": ours,
        "torch.save with fsync": repeatedly(torch_save),
        "torch.distributed.checkpoint": with_dcp,
        "Orbax": with_orbax,
    }
    times = {name: [] for name in savers}
    for _ in range(3):
        for name, saver in savers.items():
            shutil.rmtree(root / name, ignore_errors=True)
            (root / name).mkdir()
            os.sync()
            times[name] += saver(root / name)[1:]
    blocked, durable = ({name: statistics.median(t[i] for t in times[name]) for name in times} for i in (0, 1))
    report("The loop is blocked", "s", {name: blocked[name] for name in blocked if "raw" not in name})
    ratio("estimator / memcpy", blocked["estimator"] / blocked["memcpy"], at_most=1.3)
    report("Until the save is durable", "s", {name: durable[name] for name in durable if name != "memcpy"})
    ratio("estimator / raw write", durable["estimator"] / durable["raw write with fsync"], at_most=1.3)

    targets = {name: torch.from_numpy(array) for name, array in BUFFERS.items()}
    graph = Holder(root / "estimator").graph
    for name, array in STATE.items():
        graph.add(name, array)
    restores = in_turns(
        {
            "raw read": timed(raw_read, root / "raw write with fsync" / "1"),
            "estimator, verified": timed(our_restore, graph, root / "estimator"),
            "torch.load": timed(torch.load, root / "torch.save with fsync" / "1"),
            "torch.distributed.checkpoint": timed(
                dcp.load, targets, checkpoint_id=root / "torch.distributed.checkpoint" / "1"
            ),
            "Orbax": timed(ocp.StandardCheckpointer().restore, root / "Orbax" / "1", STATE),
        }
    )
    report("Restoring, from the page cache", "s", restores)
    ratio("estimator / raw read", restores["estimator, verified"] / restores["raw read"], at_most=2)

    variables = sum(array.nbytes for array in STATE.values()) / MIB
    extra = peak_mib(fit, root / "memory", SAVES, Stopwatch()) - variables
    report("Memory allocated beyond the variables", "MiB", {"estimator": extra})
    ratio("estimator / one copy", round(extra / variables, 2), at_most=1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(dir=".") as scratch:  # /tmp may be in memory, where fsync is free.
        main(Path(scratch).absolute())
