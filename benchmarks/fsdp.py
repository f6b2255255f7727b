"""`fsdp=True` beside hand-written FSDP2, on 48 layers of 1024 x 1024 with AdamW, and one-thread workers on loopback.

Speed is that of steps without a save. Memory is the highest peak of any worker's resident set above its size before
the model is built, in a run that also saves: ours in the background, and the other with torch.distributed.checkpoint.
Ours runs as it comes. By default glibc keeps so many of FSDP's buffers that sharding saves nothing, so the hand-written
loop runs both so and with MALLOC_MMAP_THRESHOLD_, under which glibc gives them back, as it does for us.
A shard is a worker's part of the weights and of Adam's two moments, which a background save must copy.
"""

import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from common import in_turns, ratio, report
from stopwatch import Stopwatch

LAYERS, WIDTH, BATCH, WARM_UP, STEPS = 48, 1024, 64, 2, 8
SAVES = (WARM_UP + STEPS + 1, WARM_UP + STEPS + 3)
LAST_STEP = SAVES[-1] + 2  # So that training goes on beside a save.
ROUNDS, WORKERS = 3, 2


def network():
    from torch import nn

    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)))


def mebibytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def with_estimator(folder, x, stopwatch, begin, fsdp=True):
    import torch

    from estimator import RunConfig
    from estimator.backends.torch import TorchEstimator
    from monitors import BaseMonitor

    class Model(TorchEstimator):
        def build(self, features, context):
            begin()
            return network()

        def forward(self, module, features, context):
            return {"scores": module(features["x"])}

        def loss(self, predictions, labels):
            return (predictions["scores"] - labels).square().mean(1)

    class Saves(BaseMonitor):
        def post_step(self, step, session):
            if step in SAVES:
                session.request_checkpoint()

    model = Model(folder, RunConfig(tf_random_seed=0), optimizer=torch.optim.AdamW, device="cpu", fsdp=fsdp)
    model.fit(x.numpy(), x.numpy(), batch_size=BATCH, max_steps=LAST_STEP, monitors=[stopwatch, Saves()])


def with_ddp(*arguments):
    with_estimator(*arguments, fsdp=False)


def by_hand(folder, x, stopwatch, begin):
    import torch
    from torch.distributed import checkpoint
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    begin()
    mesh, model = init_device_mesh("cpu", (size,)), network()
    for each in (*model, model):
        fully_shard(each, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, LAST_STEP + 1):
        batch = x[torch.randint(len(x), (BATCH,))][rank::size]
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        stopwatch.note(step)
        if step in (*SAVES, LAST_STEP):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            checkpoint.save(state, checkpoint_id=f"{folder}/{step}")
    torch.distributed.destroy_process_group()


def worker(function, folder):
    import torch
    import torch._dynamo  # Every optimizer imports it, which is no part of a model's memory.
    import torch.distributed.fsdp

    stopwatch, base = Stopwatch(WARM_UP, STEPS), []
    function(
        folder,
        torch.randn(1024, WIDTH, generator=torch.Generator().manual_seed(0)),
        stopwatch,
        lambda: base.append(mebibytes("VmRSS")),
    )
    return stopwatch.steps_per_second() if stopwatch.times else None, mebibytes("VmHWM") - base[0]


def launch(function, **settings):
    """Returns the chief's steps a second, and the highest peak."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(WORKERS)}
    env = os.environ | place | settings | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    with tempfile.TemporaryDirectory() as folder:
        start = functools.partial(subprocess.Popen, [sys.executable, __file__, function.__name__, folder])
        tasks = [start(env=env | {"RANK": str(rank)}, stdout=subprocess.PIPE) for rank in range(WORKERS)]
        speeds, peaks = zip(*(json.loads(task.communicate()[0]) for task in tasks), strict=True)
    return speeds[0], max(peaks)


def main():
    ours, theirs = "TorchEstimator(fsdp=True)", "hand-written FSDP2"
    untuned = "hand-written FSDP2, glibc's defaults"
    contestants = {
        ours: functools.partial(launch, with_estimator),
        theirs: functools.partial(launch, by_hand, MALLOC_MMAP_THRESHOLD_="1048576"),
        untuned: functools.partial(launch, by_hand),
    }
    peak = {}

    def speed_of(name):
        steps_per_second, peak[name] = contestants[name]()
        return steps_per_second

    speed = in_turns({name: functools.partial(speed_of, name) for name in contestants}, ROUNDS)
    report(f"Speed on {WORKERS} workers", "steps/s", speed)
    ratio("ours / hand-written", speed[ours] / speed[theirs], at_least=0.9)
    ratio("ours / hand-written with glibc's defaults", speed[ours] / speed[untuned], at_least=0.9)
    peak["TorchEstimator, not sharded"] = launch(with_ddp)[1]
    shard = 3 * LAYERS * (WIDTH + 1) * WIDTH * 4 / WORKERS / 2**20
    report(f"A worker's peak memory on {WORKERS} workers", "MiB", peak | {"one shard": shard})
    ratio("ours / (hand-written + one shard)", peak[ours] / (peak[theirs] + shard), at_most=1)


if __name__ == "__main__":
    print(json.dumps(worker(globals()[sys.argv[1]], sys.argv[2]))) if sys.argv[1:] else main()
