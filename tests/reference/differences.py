"""Every recorded case in which we deliberately differ from tf.contrib.learn: our result, and why.

A result names only the fields that differ; the rest must still match the recording. A number picks one of a case's
fits, and a function derives our value from the recorded one. Two differences touch nearly every case of a file, and
so stand apart, at the end.
"""

import json
from pathlib import Path

import pytest

REFUSED = {"error": "ValueError"}
NOTHING_RUNS = {"steps_run": 0, "last_checkpoint": None, "trace": []}
DIVERGED = {"error": "NanLossDuringTrainingError"}
ONE_TWO_THREE = {"indices": [[0, 0], [0, 1], [0, 2]], "values": [1, 2, 3], "dense_shape": [1, 3]}


def steps(*numbers, name="m", active=()):
    """Returns the trace of a whole fit that takes these steps."""
    trace = [[name, "set_estimator"], [name, "begin", None]]
    for step in numbers:
        for hook in "step_begin", "step_end", "post_step":
            trace += [[name, hook, step]] + [[name, f"every_n_{hook}", step]] * (step in active)
    return [*trace, [name, "end"]]


def evaluated(*numbers):
    return [{"step": step, "checkpoint_step": step} for step in numbers]


def without_last(trace):
    return trace[:-1]


def in_contrib_terms(recorded):
    """Renames tf.estimator's variables and metrics. Its `loss` is a sum, and `average_loss` what we call loss."""
    names = {
        "linear/linear_model/bias_weights": "linear/bias_weight",
        "linear/linear_model/k/weights": "linear/k/weights",
        "linear/linear_model/x/weights": "linear/x/weight",
        "average_loss": "loss",
        "accuracy_baseline": "accuracy/baseline_label_mean",
        "label/mean": "labels/actual_label_mean",
        "prediction/mean": "labels/prediction_mean",
        "precision": "precision/positive_threshold_0.500000_mean",
        "recall": "recall/positive_threshold_0.500000_mean",
    }
    return {names.get(name, name): value for name, value in recorded.items() if name != "loss"}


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
    "A limit of 0 trains nothing, and a negative one is refused.": {
        "mon-steps-zero": {0: NOTHING_RUNS},
        "mon-max-steps-zero": {0: NOTHING_RUNS},
        "mon-steps-negative": {0: NOTHING_RUNS | REFUSED},
    },
    "No step begins without a batch, and an input with none at all is an error.": {
        "mon-input-exhausted": {0: {"trace": steps(1, 2, 3)}},
        "mon-input-exhausted-no-limit": {0: {"trace": steps(1, 2, 3, 4, active=[1, 3])}},
        "mon-input-empty": {0: NOTHING_RUNS | REFUSED},
    },
    "EveryN keeps its rhythm across restarts and adds no call at the end, so that 5 + 5 steps equal 10.": {
        "mon-every3-first1": {0: {"trace": without_last}},
        "mon-every4-first3": {0: {"trace": without_last}},
        "mon-every100-max-steps": {0: {"trace": without_last}},
        "mon-every3-reused": {0: {"trace": without_last}},
        "mon-every3-resumed": {0: {"trace": without_last}, 1: {"trace": steps(6, 7, 8, 9, 10, active=[7, 10])}},
    },
    "A run that was stopped stays stopped.": {
        "mon-stop-last-step": {1: NOTHING_RUNS | {"last_checkpoint": 3}},
    },
    "num_steps counts from the start of each fit, whether or not the monitor is new.": {
        "mon-stop-reused": {1: {"steps_run": 3, "last_checkpoint": 6, "trace": steps(4, 5, 6)}},
    },
    "The loop advances the global step, by one; a model cannot.": {
        "mon-increment-two": {0: {"steps_run": 5, "last_checkpoint": 5, "trace": steps(1, 2, 3, 4, 5)}},
    },
    "The best is tracked without early stopping too, is never NaN, and survives a restart.": {
        "mon-val-rounds-none": {0: {"best_step": 1, "best_value": 3}},
        "mon-val-nan-first": {
            0: {
                "steps_run": 5,
                "last_checkpoint": 5,
                "evaluations": evaluated(1, 2, 3, 4, 5),
                "early_stopped": False,
                "best_step": 5,
                "best_value": 0.5,
            }
        },
        "mon-val-resumed": {
            1: {"steps_run": 2, "last_checkpoint": 5, "evaluations": evaluated(4, 5), "best_step": 2, "best_value": 1}
        },
    },
    "Validation reads the live weights whenever it is due, and waits for no checkpoint or timer.": {
        "mon-val-stale-checkpoint": {
            0: {"evaluations": evaluated(2, 4, 6, 8, 10, 12), "best_step": 12, "best_value": 4}
        },
        "mon-val-default-checkpointing": {0: {"evaluations": evaluated(2, 4, 6, 8), "best_step": 8, "best_value": 6}},
        "mon-val-check-interval": {
            0: {"steps_run": 2, "last_checkpoint": 2, "evaluations": evaluated(1, 2), "early_stopped": True}
        },
    },
    "A metric that does not exist is refused before the first step.": {
        "mon-val-missing-metric": {0: {"steps_run": 0, "evaluations": [], "last_checkpoint": None}},
    },
    "A step that raises goes no further and is not saved, but `end` is still called.": {
        "mon-nan-is-checkpointed": {0: {"last_checkpoint": 2}},
        "mon-nan-builtin": {0: {"trace": lambda trace: [*trace[:-1], ["m", "end"]]}},
        "mon-nan-loss": {0: {"trace": lambda trace: [*trace, ["a", "end"]]}},
    },
    "A NanLoss of one's own replaces the default, so fail_on_nan_loss=False is obeyed.": {
        "mon-nan-loss-no-fail": {0: {"error": None, "last_checkpoint": 2, "trace": steps(1, 2, name="a")}},
    },
    "An infinite loss is divergence too.": {
        "mon-inf-loss": {0: DIVERGED | {"steps_run": 2, "last_checkpoint": None}},
    },
    "Bad settings fail at construction, not in fit.": {"rot-secs-and-steps": REFUSED},
    "Saves fall on multiples of the interval, wherever a run restarts.": {
        "rot-restart-keep-3": {1: {"saved": [9, 12, 14], "on_disk": [9, 12, 14]}},
        "rot-restart-keep-1": {1: {"saved": [4, 6]}},
        "rot-restart-keep-none": {1: {"saved": [6, 8, 9], "on_disk": [2, 4, 5, 6, 8, 9]}},
    },
    "A lowered limit takes effect, on the checkpoints of earlier runs too.": {
        "rot-restart-lower-keep": {1: {"on_disk": [8, 9]}},
        "rot-restart-none-then-2": {1: {"on_disk": [7, 8]}},
    },
    "Hours of training add up across restarts, so short runs keep their milestones too.": {
        "rot-hours-restart": {1: {"on_disk": [4, 7, 10, 11, 12]}},
        "rot-hours-short-runs": {1: {"on_disk": [4, 6]}, 2: {"on_disk": [4, 8, 9]}},
    },
    "Damage is reported as soon as it is seen, before the sound records near it are handed out.": {
        "tfr-bad-data-crc": {"records_hex": []},
        "tfr-cut-data": {"records_hex": []},
        "tfr-ex-cut-file": {"batches": []},
    },
    "Numbers may come in any mix of packed and unpacked runs, as protobuf allows.": {
        "tfr-two-packed-runs": {"n": ONE_TWO_THREE},
        "tfr-unpacked-then-packed": {"error": None, "n": ONE_TWO_THREE},
    },
    "An old row or column may be used more than once.": {
        "remap-m-dup-rows": {"error": None, "matrix": [[20, 21, 22], [20, 21, 22]]},
        "remap-m-dup-cols": {"error": None, "matrix": [[12, 12]]},
    },
    "A column past the end is refused, not left as uninitialised memory.": {"remap-m-col-out-of-range": REFUSED},
    "Every pattern in a list must match a file.": {"tfr-ex-list-one-missing": {"batches": [], "end": "ValueError"}},
    "auc_precision_recall is the average precision, here (1 + 1 + 1 + 4/5) / 4, with no line drawn between points.": {
        "can-linear-binary": {"metrics": lambda metrics: metrics | {"auc_precision_recall": 0.95}},
    },
    "Names and shapes are tf.contrib.learn's, not tf.estimator's. The numbers agree, but for the average precision.": {
        "can-core-linear": {
            "variable_shapes": in_contrib_terms,
            "variables": in_contrib_terms,
            "prediction_shapes": {"logits": [6, 1], "logistic": [6, 1], "probabilities": [6, 2], "classes": [6]},
            "predictions": lambda recorded: (
                {key: recorded[key] for key in ("logits", "logistic", "probabilities")}
                | {"classes": [row[0] for row in recorded["class_ids"]]}
            ),
            "metric_keys": lambda keys: list(in_contrib_terms(dict.fromkeys(keys))),
            "metrics": lambda metrics: in_contrib_terms(metrics) | {"auc_precision_recall": 0.95},
        },
    },
}


def with_last_step(trace, last_step):
    """`begin` is told the step at which the fit will end. The original always passes None."""
    return [[*call[:2], last_step] if call[1] == "begin" else call for call in trace]


def without_opening_save(fit, first_step):
    """Nothing is saved before a step is taken. The original saves step 0, or the restored step again."""
    ours = {
        "saved": [step for step in fit.get("saved", ()) if step != first_step],
        "on_disk": [step for step in fit.get("on_disk", ()) if step],
        "last_checkpoint": fit.get("last_checkpoint") or None,
    }
    return {field: ours.get(field, value) for field, value in fit.items()}


def cases(file_name):
    """Returns a recording's cases as pytest parameters: the input, TensorFlow's result, and where ours differs."""
    ours = {case: result for results in DIFFERENCES.values() for case, result in results.items()}
    recorded = json.loads((Path(__file__).parent / file_name).read_text())["cases"]
    return [pytest.param(case["input"], case["expected"], ours.get(case["id"], {}), id=case["id"]) for case in recorded]


def overlay(recorded, ours):
    """Returns the result to expect."""
    ours = {field: value(recorded[field]) if callable(value) else value for field, value in ours.items()}
    expected = {field: value for field, value in (recorded | ours).items() if (field, value) != ("error", None)}
    assert not ours or expected != recorded, "The table lists a difference that is none."
    return expected
