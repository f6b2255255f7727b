"""What a run's ending means never depends on the words in its reason."""

import json

import pytest

from estimator import Dataset, Experiment
from monitors import BaseMonitor
from tests.helpers import LeastSquares, files_in, make_rows

ROWS = Dataset.from_arrays(*make_rows()).batch(8)


class Stops(BaseMonitor):
    def __init__(self, reason):
        self.reason = reason

    def step_end(self, step, output):
        super().step_end(step, output)
        self.stop_reason = self.reason
        return step == 3


def experiment(folder, reason):
    options = {"train_steps": 9, "train_monitors": [Stops(reason)], "continuous_eval_throttle_secs": 0}
    return Experiment(LeastSquares(folder), ROWS.repeat(), ROWS, **options)


def has_ended(run):
    """An evaluator that follows a finished run ends after one round."""
    rounds = iter([True, True, False])
    run.continuous_eval(continuous_eval_predicate_fn=lambda metrics: next(rounds))
    return len(list(rounds)) == 2


@pytest.mark.parametrize(
    "reason",
    ["failed to improve for 5 evaluations", "interrupted by boredom", "diverged: in style", "reached a plateau"],
)
def test_a_monitors_stop_is_a_finished_run_whatever_it_says(tmp_path, reason):
    first = experiment(tmp_path, reason)
    metrics, _ = first.train_and_evaluate()
    before = files_in(tmp_path)

    assert metrics["global_step"] == 3 and not first.estimator.outcome.diverged
    assert experiment(tmp_path, reason).train().outcome.reason == reason and files_in(tmp_path) == before
    assert has_ended(first)


@pytest.mark.parametrize(
    ("reason", "is_over"),
    [
        ("failed to improve", True),
        ("failed: no space", False),
        ("interrupted by SIGTERM", False),
        ("reached step 3", False),
    ],
)
def test_the_first_releases_ending_is_read_from_its_text(tmp_path, reason, is_over):
    (run := experiment(tmp_path, "")).train()
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(
        json.dumps({"estimator_format": 1, "seed": record["seed"], "ended": {"step": 3, "reason": reason}})
    )

    assert has_ended(run) is is_over
