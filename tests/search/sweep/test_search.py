"""What the samplers and pruners decide, with scores from a formula in place of training."""

import pytest

from estimator.search.sweep.definition import Definition
from estimator.search.sweep.record import Trial
from estimator.search.sweep.study import Study
from tests.search.sweep import project
from tests.search.sweep.project import RATE

pytestmark = pytest.mark.usefixtures("sweep")


def search(folder, trials, count):
    """Goes on from `trials` as a new run of the command would."""
    study, trials = Study(Definition(folder / "sweep.yaml")), list(trials)
    study.replay(trials)
    while len(trials) < count and (values := study.propose(trials)):
        trials.append(trial := Trial(len(trials), values, "completed"))
        for step in (10, 20, 30):
            trial.curve.append([step, abs(values[RATE] - 0.3) + 1 / step])
            if study.should_prune(trial, trial.curve):
                trial.state = "pruned"
                break
        trial.metrics = {"loss": trial.curve[-1][1]}
        study.tell(trial)
    return trials


@pytest.mark.parametrize(
    "sampler, pruner",
    [
        ("grid", "MedianPruner"),
        ("RandomSampler", "SuccessiveHalvingPruner"),
        ({"type": "TPESampler", "n_startup_trials": 3}, {"type": "HyperbandPruner", "min_resource": 10}),
        ({"type": "NSGAIISampler", "population_size": 3}, {"type": "PercentilePruner", "percentile": 25}),
    ],
)
def test_more_trials_later_are_those_of_one_longer_sweep(tmp_path, sampler, pruner):
    parameters = {RATE: {"low": 0.1, "high": 0.9, "step": 0.05}, "estimator.params.shape": [[1], {"a": None}]}
    project.write(tmp_path, parameters, sampler=sampler, pruner=pruner, trials=16)
    straight = search(tmp_path, [], 16)

    assert search(tmp_path, straight[:8], 16) == straight
    assert {trial.state for trial in straight} == {"completed", "pruned"}


def test_a_sampler_tries_no_values_twice_and_knows_when_none_are_left(tmp_path):
    parameters = {RATE: {"low": 0.1, "high": 0.3, "step": 0.1}, "estimator.accumulate_steps": {"low": 1, "high": 4}}
    project.write(tmp_path, parameters, sampler={"type": "TPESampler", "n_startup_trials": 2}, trials=99)
    trials = search(tmp_path, search(tmp_path, [], 5), 99)

    tried = sorted(tuple(trial.values.values()) for trial in trials)
    assert tried == [(rate, count) for rate in (0.1, 0.2, 0.3) for count in (1, 2, 3, 4)]


def test_a_pruner_inside_another_goes_by_its_name_too(tmp_path):
    pruner = {"type": "PatientPruner", "patience": 1, "wrapped_pruner": {"type": "ThresholdPruner", "upper": 5}}
    project.write(tmp_path, {RATE: [0.1]}, pruner=pruner)
    study = Study(Definition(tmp_path / "sweep.yaml"))
    trial = Trial(0, study.propose([]))
    rising = [[step, float(step)] for step in range(1, 7)]

    assert not study.should_prune(trial, rising[:5])
    assert study.should_prune(trial, rising)
