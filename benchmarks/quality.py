"""How good the shipped configs are: python benchmarks/quality.py [--validation] [NAME ...]

Each run trains on part of its training file, and its ValidationMonitor picks the step on the rest. Settings are chosen
with --validation, which prints that rest's figures and never evaluates the test file. Without it, the chosen step is
evaluated on the test file, once. The penguins' settings are not tuned, so their held-out fifth serves only as a test.
"""

import argparse
import tempfile
from pathlib import Path

from estimator.config import Config
from monitors import ValidationMonitor

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
INFERRED = ["estimator={type: DNNLinearCombinedClassifier, dnn_hidden_units: [64, 32]}"]

# A name, its config and overrides, and the least that each metric should be.
RUNS = {
    "census": ("census.yaml", [], {"accuracy": 0.865, "auc": 0.92}),
    "census-inferred": ("census.yaml", INFERRED, {"accuracy": 0.855, "auc": None}),
    "fashion-mnist": ("fashion_mnist.yaml", [], {"accuracy": 0.8833}),
    "digits": ("digits.yaml", [], {"accuracy": 0.96}),
    "penguins": ("penguins.yaml", [], {"accuracy": None}),
    "penguin-mass": ("penguin_mass.yaml", [], {"mae": None}),
}


def measure(name, validation):
    file, overrides, targets = RUNS[name]
    with tempfile.TemporaryDirectory() as folder:
        experiment = Config(CONFIGS / file, [f"model_dir={folder}", *overrides]).experiment()
        validators = [monitor for monitor in experiment.train_monitors if isinstance(monitor, ValidationMonitor)]
        if validation:
            if not validators:
                return
            experiment.eval_input_fn = validators[0].input_fn
        metrics, _ = experiment.train_and_evaluate()
    part = "validation" if validation else "test"
    print(f"\n{name}, {metrics['examples']:,} {part} rows, step {metrics['global_step']}")
    for metric, least in targets.items():
        verdict = f"target >= {least}: {'met' if metrics[metric] >= least else 'MISSED'}" if least else ""
        print(f"  {metric:<12}{metrics[metric]:>10.4f}  {'' if validation else verdict}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(RUNS)}; all by default")
    arguments = parser.parse_args()
    for name in arguments.names or RUNS:
        measure(name, arguments.validation)
