import pytest
import torch
from torch.optim import lr_scheduler

from estimator.errors import ConfigError
from estimator.schedules import Cosine, Exponential, Piecewise, Warmup


@pytest.mark.parametrize(
    ("ours", "scheduler", "arguments"),
    [
        (Cosine(2, 11, final=0.5), lr_scheduler.CosineAnnealingLR, {"T_max": 11, "eta_min": 0.5}),
        (Exponential(2, 2, 0.25), lr_scheduler.ExponentialLR, {"gamma": 0.5}),
        (Exponential(2, 3, 0.5, staircase=True), lr_scheduler.StepLR, {"step_size": 3, "gamma": 0.5}),
        (Piecewise([3, 7], [2, 1, 0.5]), lr_scheduler.MultiStepLR, {"milestones": [3, 7], "gamma": 0.5}),
        (Warmup(4, 2), lr_scheduler.LinearLR, {"start_factor": 0.25, "total_iters": 3}),
    ],
)
def test_matches_torch(ours, scheduler, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2)
    theirs = scheduler(optimizer, **arguments)
    for step in range(1, 13):
        assert [ours(step)] == pytest.approx(theirs.get_last_lr())
        optimizer.step()
        theirs.step()


def test_a_schedule_starts_when_its_warmup_ends_and_stays_at_its_final_rate():
    assert list(map(Warmup(2, Cosine(4, 2)), range(1, 8))) == pytest.approx([2, 4, 4, 2, 0, 0, 0])
    assert Warmup(0, 3)(1) == 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Cosine(1, 0), "Cosine's steps"),
        (lambda: Warmup(10, -1), "Warmup's then"),
        (lambda: Exponential(1, 10, 0), "factor.*above 0"),
        (lambda: Piecewise([5, 5], [1, 2, 3]), "must increase"),
        (lambda: Piecewise([5], [1]), "one more value"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()
