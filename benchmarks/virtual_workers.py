"""Four virtual workers on two one-thread processes, beside two plain workers, with the networks of cluster.py.

A global batch of 16384 makes them compute-bound. One of 128 shows what is left when they are not.
"""

import functools
import sys

from cluster import WIDTHS, launch, speed_of
from common import in_turns, ratio, report


def with_numpy(batch, virtual_workers):
    from estimator import DNNClassifier, RunConfig, feature_column, optimizers

    columns = [feature_column.numeric_column("x", shape=WIDTHS[:1], standardize=False)]
    config = RunConfig(virtual_workers=virtual_workers)
    options = {"n_classes": 10, "optimizer": optimizers.Adam(), "config": config}
    return speed_of(lambda folder: DNNClassifier(WIDTHS[1:-1], columns, model_dir=folder, **options), batch)


def with_torch(batch, virtual_workers):
    from torch_network import Network

    from estimator import RunConfig

    return speed_of(functools.partial(Network, config=RunConfig(virtual_workers=virtual_workers), device="cpu"), batch)


def main():
    models = {"DNNClassifier": with_numpy, "TorchEstimator": with_torch}
    for batch in (16384, 128):
        contestants = {
            f"{model}, {kind}": functools.partial(launch, function, f"{batch},{count}", 2, __file__)
            for model, function in models.items()
            for kind, count in (("plain", 0), ("virtual", 4))
        }
        speed = in_turns(contestants, 3)
        report(f"Two processes, a global batch of {batch}", "examples/s", speed)
        for model in models:
            share = speed[f"{model}, virtual"] / speed[f"{model}, plain"]
            ratio(f"{model}, four virtual workers / two plain", share, at_least=0.8 if batch > 128 else None)


if __name__ == "__main__":
    if sys.argv[1:]:
        batch, count = map(int, sys.argv[2].split(","))
        print(globals()[sys.argv[1]](batch, count or None))
    else:
        main()
