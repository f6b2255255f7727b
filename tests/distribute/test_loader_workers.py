"""Signals to a whole process group, as torchrun, systemd, Slurm and a terminal send them, with DataLoader workers."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1

import pytest

from estimator import RunConfig, latest_checkpoint
from monitors import ValidationMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import At, weights_of

torch = pytest.importorskip("torch")

from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

from tests.distribute.torch_models import Regressor  # noqa: E402

X = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
ROWS = TensorDataset(X, X.sum(1))


def regressor(folder):
    return Regressor(folder, RunConfig(tf_random_seed=1), device="cpu")


def signal_the_group(signum):
    """Sends it from outside, since torch's workers exit quietly on a SIGTERM from their parent."""
    assert os.getpgrp() == os.getpid()
    program = f"import os; os.killpg({os.getpid()}, {int(signum)})"
    subprocess.run([sys.executable, "-S", "-c", program], start_new_session=True, check=True)
    time.sleep(0.1)  # For a worker to die, if it is going to.


def train_until_signalled(folder, signum, kind):
    """The validation that follows the signal needs its workers, which have only just been started."""
    os.setsid()
    multiprocessing.set_forkserver_preload([])  # `run_cluster` has listed more than a worker needs.
    signal.signal(SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    loader_type = DataLoader
    if kind == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader as loader_type
    loader = loader_type(
        ROWS, 8, num_workers=2, persistent_workers="persistent" in kind, multiprocessing_context="fork"
    )
    if kind == "persistent, started earlier":
        next(iter(loader))

    armed = []

    def held_out():
        method = kind if armed and kind in ("spawn", "forkserver") else "fork"
        batches = iter(DataLoader(ROWS, 8, num_workers=1, multiprocessing_context=method))
        if armed:
            signal_the_group(armed.pop())
        yield from batches

    input_fn = (lambda: (batch for batch in loader)) if kind == "in a generator" else lambda: loader
    arm = At(2, lambda: armed.append(signum))
    validation = ValidationMonitor(input_fn=held_out, every_n_steps=3)
    try:
        regressor(folder).fit(input_fn=input_fn, max_steps=8, monitors=[arm, validation])
    except KeyboardInterrupt:
        sys.exit(128 + SIGINT)


@pytest.mark.parametrize(
    ("signum", "kind"),
    [
        (SIGTERM, "plain"),
        (SIGINT, "plain"),
        (SIGUSR1, "in a generator"),
        (SIGTERM, "persistent"),
        (SIGINT, "persistent, started earlier"),
        (SIGTERM, "stateful"),
        (SIGUSR1, "spawn"),
        (SIGTERM, "forkserver"),
    ],
)
def test_a_signal_to_the_whole_group_saves(tmp_path, signum, kind):
    (ending,) = run_cluster(tmp_path, train_until_signalled, tmp_path / "run", signum, kind, chief=1).values()

    assert ending.status == 128 + signum, ending.log
    assert latest_checkpoint(tmp_path / "run").name == "ckpt-00000003"
    assert "Traceback" not in ending.log


def train_with_old_workers(folder):
    """Returns the weights after a fit that replaces the workers, and after the same epochs without any such thing."""

    def loader():
        generator = torch.Generator().manual_seed(0)
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        next(iter(used := DataLoader(ROWS, 8, shuffle=True, generator=generator, **options)))
        return used

    replaced, batches = loader(), list(loader())
    models = [
        regressor(folder / "a").fit(input_fn=lambda: (batch for batch in replaced)),
        regressor(folder / "b").fit(input_fn=lambda: batches),
    ]
    return [repr(weights_of(model)) for model in models]


def test_replacing_persistent_workers_leaves_the_shuffle_as_it_was(tmp_path):
    ((replaced, expected),) = results_of(run_cluster(tmp_path, train_with_old_workers, tmp_path, chief=1))

    assert replaced == expected


def stop_a_program(worker_id):
    program = subprocess.Popen(["sleep", "30"])
    program.terminate()
    program.wait(10)


def terminate_a_worker(folder):
    loader = DataLoader(ROWS, 8, num_workers=1, worker_init_fn=stop_a_program, multiprocessing_context="fork")
    workers = []

    def terminate():
        workers.extend(multiprocessing.active_children())
        workers[0].terminate()
        workers[0].join(10)

    regressor(folder).fit(input_fn=lambda: loader, max_steps=2, monitors=[At(2, terminate)])
    return [worker.exitcode for worker in workers], sorted(signal.pthread_sigmask(signal.SIG_BLOCK, []))


def test_a_worker_and_the_programs_that_it_runs_can_still_be_terminated(tmp_path):
    assert results_of(run_cluster(tmp_path, terminate_a_worker, tmp_path / "run", chief=1)) == [[[0], []]]


def kill_a_worker(folder):
    loader = DataLoader(ROWS, 8, num_workers=1, multiprocessing_context="fork")
    kill = At(1, lambda: os.kill(multiprocessing.active_children()[0].pid, SIGKILL))
    regressor(folder).fit(input_fn=lambda: loader, monitors=[kill])


def test_a_worker_that_is_killed_still_fails_the_run(tmp_path):
    (ending,) = run_cluster(tmp_path, kill_a_worker, tmp_path / "run", chief=1).values()

    assert ending.status == 1
    assert "DataLoader worker" in ending.log
