"""Every recorded case in which we deliberately differ from tf.contrib.learn: our result, and why.

A result names only the fields that differ; the rest must still match the recording.
"""

import json
from pathlib import Path

import pytest

REFUSED = {"error": "ValueError"}

# reason -> case -> our result
DIFFERENCES = {
    "A bad setting or TF_CONFIG is a ValueError at construction, as in tf.estimator.": {
        "rc-bad-json": REFUSED,
        "rc-json-list": REFUSED,
        "rc-cluster-no-task": REFUSED,
        "rc-single-node-bad-task": REFUSED,
        "rc-master-arg-skips-checks": REFUSED,
        "rc-secs-and-steps": REFUSED,
        "rc-negative-values": REFUSED,
    },
    "0 seconds does not quietly mean 600.": {"rc-secs-zero": REFUSED},
    "A cluster has exactly one chief, whatever its environment: the chief or master, else worker 0.": {
        "rc-noenv-master": {"is_chief": True},
        "rc-noenv-worker0-beside-master": {"is_chief": False},
        "rc-cloud-no-master": {"is_chief": True},
    },
    "The newer dialect is understood too: its chief trains, and its evaluator need not be listed.": {
        "rc-cloud-chief": {"is_chief": True, "num_worker_replicas": 3},
        "rc-noenv-chief": {"is_chief": True, "num_worker_replicas": 3},
        "rc-noenv-worker0-beside-chief": {"is_chief": False, "num_worker_replicas": 3},
        "rc-evaluator": {"error": None, "is_chief": False, "task_type": "evaluator", "master": ""},
        "rc-evaluator-in-cluster": {"num_worker_replicas": 3},
    },
}


def cases(file_name):
    """Returns a recording's cases as pytest parameters: the input, TensorFlow's result, and where ours differs."""
    ours = {case: result for results in DIFFERENCES.values() for case, result in results.items()}
    recorded = json.loads(Path(__file__).with_name(file_name).read_text())["cases"]
    return [pytest.param(case["input"], case["expected"], ours.get(case["id"], {}), id=case["id"]) for case in recorded]


def overlay(recorded, ours):
    """Returns the result to expect. A listed difference that is none is a fault in the table."""
    assert all(recorded.get(field) != value for field, value in ours.items())
    return {field: value for field, value in (recorded | ours).items() if (field, value) != ("error", None)}
