"""Real clusters on loopback. Tasks are forked from a server that has made the slow imports, so they start at once."""

import contextlib
import dataclasses
import json
import logging
import multiprocessing
import os
import socket
import sys
import traceback

from estimator.distribute import base, liveness
from estimator.training import evaluator

_LIBRARIES = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "flax.nnx",
    "optax",
    "autograd",
    "pandas",
    "pyarrow.csv",
    "pytest",
]
_OURS = ["estimator.tabular.dnn", "estimator.cli.train", "estimator.distribute.data_parallel", "tests.helpers"]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(_LIBRARIES + _OURS)


@dataclasses.dataclass
class Ending:
    status: int
    result: object
    log: str


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def run_cluster(folder, function, *args, absent=(), unlisted=(), timeout=60, **jobs):
    """Calls `function(*args)` in one process per task, as in `worker=2, ps=1`. Returns Endings by "worker0" and so on.

    `function` must be importable, and return what JSON can hold.
    """
    addresses = iter(free_addresses(sum(jobs.values())))
    cluster = {job: [next(addresses) for _ in range(count)] for job, count in jobs.items() if job not in unlisted}
    folder.mkdir(parents=True, exist_ok=True)
    processes = {}
    for job, count in jobs.items():
        for index in range(count):
            if (name := f"{job}{index}") not in absent:
                tf_config = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
                (folder / f"{name}.json").write_text("null")
                processes[name] = _FORKS.Process(target=_task, args=(folder / name, tf_config, function, args))
                processes[name].start()
    try:
        for process in processes.values():
            process.join(timeout)
        endings = {
            name: Ending(process.exitcode, json.loads(_read(folder / name, ".json")), _read(folder / name, ".log"))
            for name, process in processes.items()
        }
    finally:
        for process in processes.values():
            process.kill()
    assert all(ending.status is not None for ending in endings.values()), f"A task hangs: {endings}"
    return endings


def results_of(endings):
    """Returns each task's result, provided that all succeeded."""
    assert all(ending.status == 0 for ending in endings.values()), "\n".join(e.log for e in endings.values())
    return [ending.result for ending in endings.values()]


def _read(stem, suffix):
    return stem.with_suffix(suffix).read_text()


def _hurry():
    """Shortens the waits that no setting reaches. namespaces.py runs with the real ones."""
    for module, name, seconds in [
        (liveness, "HEARTBEAT_SECS", 0.1),
        (liveness, "_SILENCE_SECS", 1.5),
        (base, "_REMINDER_SECS", 1),
        (evaluator, "_POLL_SECS", 0.05),
    ]:
        assert getattr(module, name) > seconds
        setattr(module, name, seconds)
    os.fsync = os.fstat  # As in tests/conftest.py.


def _task(stem, tf_config, function, args):
    os.environ["TF_CONFIG"] = tf_config
    with stem.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 2)
    logging.basicConfig(level=logging.INFO)
    _hurry()
    sys.modules["torch"].set_num_threads(1)  # Idle threads spin, and the tasks outnumber the cores.
    try:
        stem.with_suffix(".json").write_text(json.dumps(function(*args)))
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    finally:
        if group := getattr(sys.modules.get("estimator.distribute.group"), "Group", None):
            group._current and group._current.close()  # A forked process skips atexit.
