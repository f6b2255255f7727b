"""Two one-thread workers beside one, and beside hand-written DistributedDataParallel, on loopback.

The network is 784-256-128-100-10 with Adam, which has 1 MB of gradients. Large global batches make it
compute-bound; one of 128 shows what is left when it is not. The last table is the exchange alone.
"""

import functools
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time

import numpy as np
from common import in_turns, ratio, report
from stopwatch import Stopwatch

WIDTHS, ROWS, WARM_UP = [784, 256, 128, 100, 10], 16384, 5
STEPS = {16384: 30, 4096: 150, 128: 400}


def data():
    rng = np.random.default_rng(0)
    return rng.random((ROWS, WIDTHS[0]), np.float32), rng.integers(10, size=ROWS)


def speed_of(make_model, batch):
    with tempfile.TemporaryDirectory() as folder:
        stopwatch = Stopwatch(WARM_UP, STEPS[batch])
        make_model(folder).fit(*data(), batch_size=batch, max_steps=WARM_UP + STEPS[batch], monitors=[stopwatch])
    return batch * stopwatch.steps_per_second() if os.environ["RANK"] == "0" else None


def with_numpy(batch):
    from estimator import DNNClassifier, feature_column, optimizers

    columns = [feature_column.numeric_column("x", shape=WIDTHS[:1], standardize=False)]
    make_model = functools.partial(DNNClassifier, WIDTHS[1:-1], columns, n_classes=10, optimizer=optimizers.Adam())
    return speed_of(make_model, batch)


def with_torch(batch):
    from torch_network import Network

    return speed_of(functools.partial(Network, device="cpu"), batch)


def by_hand(batch):
    import torch
    from torch_network import network

    torch.distributed.init_process_group("gloo")
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model = torch.nn.parallel.DistributedDataParallel(network())
    optimizer, (x, y), rng = torch.optim.Adam(model.parameters()), data(), np.random.default_rng(0)
    batches = (rows[rank::size] for _ in itertools.count() for rows in rng.permutation(ROWS).reshape(-1, batch))
    for count in (WARM_UP, STEPS[batch]):
        start = time.perf_counter()
        for rows in itertools.islice(batches, count):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(torch.from_numpy(x[rows])), torch.from_numpy(y[rows])).backward()
            optimizer.step()
    speed = STEPS[batch] * batch / (time.perf_counter() - start)
    torch.distributed.destroy_process_group()
    return speed


def all_reduce(size):
    import torch

    torch.distributed.init_process_group("gloo")
    tensor, start = torch.zeros(size // 4), time.perf_counter()
    for _ in range(300):
        torch.distributed.all_reduce(tensor)
    milliseconds = (time.perf_counter() - start) / 300 * 1000
    torch.distributed.destroy_process_group()
    return milliseconds


def launch(function, argument, workers, script=__file__):
    """Returns the chief's figure."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(workers)}
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, script, function.__name__, str(argument)]
    tasks = [
        subprocess.Popen(command, env=os.environ | place | one_thread | {"RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(workers)
    ]
    chief, *_ = [task.communicate()[0] for task in tasks]
    return float(chief)


def main():
    contestants = {
        "DNNClassifier, one worker": (with_numpy, 1),
        "DNNClassifier, two workers": (with_numpy, 2),
        "TorchEstimator, one worker": (with_torch, 1),
        "TorchEstimator, two workers": (with_torch, 2),
        "hand-written DDP, two workers": (by_hand, 2),
    }
    for batch in STEPS:
        speed = in_turns({name: functools.partial(launch, f, batch, n) for name, (f, n) in contestants.items()})
        report(f"A global batch of {batch}", "examples/s", speed)
        scaling, beside_ddp = (1.6, 0.9) if batch > 128 else (None, None)
        for model in ("DNNClassifier", "TorchEstimator"):
            gain = speed[f"{model}, two workers"] / speed[f"{model}, one worker"]
            ratio(f"{model}, two workers / one", gain, at_least=scaling)
        share = speed["TorchEstimator, two workers"] / speed["hand-written DDP, two workers"]
        ratio("TorchEstimator / hand-written DDP", share, at_least=beside_ddp)
    sizes = {"4 bytes": 4, "1 MB": 10**6}
    report(
        "One all-reduce", "ms", in_turns({n: functools.partial(launch, all_reduce, s, 2) for n, s in sizes.items()}, 3)
    )


if __name__ == "__main__":
    print(globals()[sys.argv[1]](int(sys.argv[2]))) if sys.argv[1:] else main()
