import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.numpy

from estimator import RunConfig
from estimator.errors import CheckpointError, Interrupted
from estimator.run import Run
from monitors import ValidationMonitor
from tests.helpers import At, Crash, LeastSquares, crash_at, weights_of
from tests.monitors.scripted import charted_steps, saved_steps
from tests.run.runs import X, Y, train

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]


def earlier_handler(signum, frame):
    raise AssertionError("fit let a signal through")


@pytest.fixture(autouse=True)
def _earlier_handlers_come_back():
    before = [signal.signal(signum, earlier_handler) for signum in SIGNALS]
    yield
    assert [signal.signal(*pair) for pair in zip(SIGNALS, before, strict=True)] == [earlier_handler] * 3


def start_child(script, folder):
    imports = """
import signal, sys, threading, safetensors.numpy
from tests.run.runs import train
from tests.helpers import At
signal.signal(signal.SIGINT, signal.default_int_handler)
"""
    words = [sys.executable, "-c", imports + script, folder]
    return subprocess.Popen(words, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


@pytest.mark.parametrize("signum", SIGNALS)
@pytest.mark.parametrize(("during", "stops_at"), [("step", 7), ("validation", 4), ("save", 11)])
def test_a_signal_saves_at_the_next_step_boundary(tmp_path, monkeypatch, signum, during, stops_at):
    sent, save_file = threading.Event(), safetensors.numpy.save_file
    reached_11 = threading.Event()

    def send(place):
        if place == during and not sent.is_set():
            signal.raise_signal(signum)
            sent.set()

    def validation_input():
        send("validation")
        return [(X, Y)]

    def slow_save(arrays, path, metadata):
        if during == "save" and path.parent.name == "ckpt-00000010":
            reached_11.wait()
            send("save")
        save_file(arrays, path, metadata)

    def run(folder):
        meet_the_save = At(11, lambda: (reached_11.set(), sent.wait()))
        validator = ValidationMonitor(input_fn=validation_input, every_n_steps=4)
        return train(tmp_path / folder, 20, At(7, lambda: send("step")), meet_the_save, validator)

    monkeypatch.setattr(safetensors.numpy, "save_file", slow_save)
    with pytest.raises(KeyboardInterrupt if signum == signal.SIGINT else Interrupted):
        run("broken")

    assert saved_steps(tmp_path / "broken")[-1] == stops_at
    assert Run(tmp_path / "broken").record().ended["reason"] == f"interrupted by {signum.name}"
    assert charted_steps(tmp_path / "broken") == list(range(1, stops_at + 1, 2))
    assert weights_of(run("broken")) == weights_of(run("straight"))
    assert charted_steps(tmp_path / "broken/eval") == [4, 8, 12, 16, 20]


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR1])
def test_a_process_exits_with_128_plus_the_signal(tmp_path, signum):
    with start_child("train(sys.argv[1], 50, At(7, lambda: (print(flush=True), sys.stdin.read())))", tmp_path) as child:
        child.stdout.readline()
        child.send_signal(signum)

    assert (child.returncode, saved_steps(tmp_path)) == (128 + signum, [7])


def test_ctrl_c_says_which_step_is_saved(tmp_path):
    with pytest.raises(KeyboardInterrupt, match="Step 7 is saved"):
        train(tmp_path, 50, At(7, lambda: signal.raise_signal(signal.SIGINT)))


def test_a_second_ctrl_c_leaves_the_step_unfinished_and_unsaved(tmp_path):
    with pytest.raises(KeyboardInterrupt, match=r"^$"):
        train(tmp_path, 50, At(7, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]))

    assert saved_steps(tmp_path) == []


def test_a_second_ctrl_c_does_not_wait_for_a_stalled_disk(tmp_path):
    script = """
safetensors.numpy.save_file = lambda *args: (print(flush=True), threading.Event().wait())
train(sys.argv[1], 50, At(17, lambda: signal.raise_signal(signal.SIGINT)))
"""
    train(tmp_path, 10)
    with start_child(script, tmp_path) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        try:
            assert child.wait(60) == -signal.SIGINT
        finally:
            child.kill()

    assert train(tmp_path, 20).outcome.steps_run == 10


def test_a_save_that_outlives_a_second_ctrl_c_keeps_the_lock_and_the_next_fit_waits_for_it(tmp_path, monkeypatch):
    disk, save_file = threading.Event(), safetensors.numpy.save_file
    monkeypatch.setattr(safetensors.numpy, "save_file", lambda *args: disk.wait() and save_file(*args))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, 50, At(11, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]))
    with pytest.raises(CheckpointError, match="Another trainer"), Run(tmp_path).locked():
        pass
    threading.Timer(0.1, disk.set).start()

    assert train(tmp_path, 20).outcome.steps_run == 10


def test_a_signal_on_the_last_batch_leaves_a_run_that_a_rerun_calls_finished(tmp_path):
    def run():
        model = LeastSquares(tmp_path, RunConfig(tf_random_seed=1))
        model.fit(X, Y, batch_size=8, num_epochs=1, monitors=[At(5, lambda: signal.raise_signal(signal.SIGTERM))])

    with pytest.raises(Interrupted):
        run()
    run()

    assert Run(tmp_path).record().ended == {"step": 5, "reason": "the input is used up", "kind": "end_of_input"}


def test_earlier_handlers_come_back_after_an_error(tmp_path):
    with pytest.raises(Crash):
        train(tmp_path, 5, crash_at(2))

    assert signal.getsignal(signal.SIGTERM) is earlier_handler


def test_fit_works_off_the_main_thread(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train, tmp_path, 5).result().outcome.step == 5


def test_fit_works_inside_an_event_loop_as_in_a_notebook(tmp_path):
    async def cell():
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, 9, At(4, lambda: signal.raise_signal(signal.SIGINT)))
        return train(tmp_path, 9).outcome.steps_run

    assert asyncio.run(cell()) == 5
