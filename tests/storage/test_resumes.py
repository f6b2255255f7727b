import pytest

from estimator.run import Run, losses, resumes
from tests.helpers import At, Crash, crash_at
from tests.run.runs import train

RUN = "flaky://bucket/run"


def test_a_resume_in_a_store_checks_itself_and_drops_the_old_losses_at_once(flaky):
    steps = []
    with pytest.raises(Crash):
        train(RUN, 40, crash_at(27))
    train(RUN, 40, At(21, lambda: steps.extend(losses.read(Run(RUN).path).steps)))

    assert max(steps) == 20
    assert resumes.verdicts(Run(RUN)) == [{"step": 20, "verified": True}]
