"""What the search for changed attributes adds to the save of a model that has none.

The model has many small layers, which is the worst case. `python benchmarks/attributes.py FOLDER` also times the
release whose source is in that folder.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import in_turns, ratio, report


def time_saves():
    """Prints how long the loop is blocked by a save, and how long it takes until the commit."""
    import numpy as np
    from torch import nn

    from estimator import RunConfig
    from estimator.backends.torch import TorchEstimator
    from monitors import BaseMonitor

    class Deep(TorchEstimator):
        def build(self, features, context):
            return nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128) for _ in range(32)))

        def forward(self, module, features, context):
            return {"scores": module(features["x"]).mean(1)}

        def loss(self, predictions, labels):
            return (predictions["scores"] - labels) ** 2

    times = []

    class Stopwatch(BaseMonitor):
        transient = ("asked",)
        asked = None

        def step_begin(self, step):
            if self.asked:
                blocked = time.perf_counter() - self.asked
                while not (self.session.model_dir / f"ckpt-{step - 1:08d}" / "manifest.json").exists():
                    time.sleep(0.001)
                times.append((blocked, time.perf_counter() - self.asked))

        def post_step(self, step, session):
            session.request_checkpoint()
            self.asked = time.perf_counter()

    with tempfile.TemporaryDirectory() as folder:
        model = Deep(folder, RunConfig(keep_checkpoint_max=1, save_summary_steps=None), device="cpu")
        model.fit(np.zeros((2, 64), np.float32), np.zeros(2, np.float32), max_steps=30, monitors=[Stopwatch()])
    print(*(1000 * statistics.median(each) for each in zip(*times, strict=True)))


def main():
    sources = {"ours": Path(__file__).parents[1]}
    if sys.argv[1:]:
        sources["the other release"] = Path(sys.argv[1])
    committed = {name: [] for name in sources}

    def contestant(name):
        def measure():
            command = [sys.executable, "-c", "import attributes; attributes.time_saves()"]
            env = os.environ | {"PYTHONPATH": str(sources[name].resolve())}
            blocked, whole = map(float, subprocess.check_output(command, cwd=Path(__file__).parent, env=env).split())
            committed[name].append(whole)
            return blocked

        return measure

    blocked = in_turns({name: contestant(name) for name in sources}, rounds=3)
    whole = {name: statistics.median(times) for name, times in committed.items()}
    for title, results in [("The loop is blocked", blocked), ("Until the commit", whole)]:
        report(title, "ms", results)
        if len(results) > 1:
            ratio("ours / the other release", results["ours"] / results["the other release"], at_most=1.1)


if __name__ == "__main__":
    main()
