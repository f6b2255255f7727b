"""A script that trains in several phases, under on_change="continue", can be killed and run again."""

import pytest

from estimator import RunConfig
from estimator.optimizers import Adam
from tests.helpers import Crash, Noisy, crash_at, files_in, make_rows, weights_of

A, B, C = make_rows(16, seed=0), make_rows(24, seed=1), make_rows(32, seed=2)
CONFIG = RunConfig(tf_random_seed=0, save_checkpoints_steps=3, on_change="continue")
SCRIPTS = {  # Each phase has its data, its rate and its limit.
    "rates": [(A, 0.1, {"max_steps": 4}), (A, 0.01, {"max_steps": 9}), (A, 0.1, {"max_steps": 12})],
    "data": [(A, 0.1, {"max_steps": 4}), (B, 0.1, {"max_steps": 9}), (A, 0.1, {"max_steps": 12})],
    "rates by epochs": [(A, 0.1, {"num_epochs": 2}), (A, 0.01, {"num_epochs": 4}), (A, 0.1, {"num_epochs": 6})],
    "data by epochs": [(A, 0.1, {"num_epochs": 2}), (B, 0.01, {"num_epochs": 2}), (A, 0.1, {"num_epochs": 1})],
    "longer, then other": [(A, 0.1, {"num_epochs": 1}), (A, 0.1, {"num_epochs": 3}), (B, 0.1, {"max_steps": 12})],
}


def run(folder, phases, is_one_object, *monitors):
    model = Noisy(folder, CONFIG)
    for rows, rate, limit in phases:
        model = model if is_one_object else Noisy(folder, CONFIG)
        model.optimizer = Adam(rate)
        model.fit(*rows, batch_size=8, monitors=monitors, **limit)
    return model


def cases(names, is_one_object):
    return [pytest.param(SCRIPTS[name], is_one_object, id=f"{name}, {is_one_object}") for name in names]


# To new objects, the third phase would be the first one again.
THERE_AND_BACK = pytest.param([(A, 0.1, {"num_epochs": 1}), (C, 0.1, {"num_epochs": 1})] * 2, True, id="there and back")


@pytest.mark.parametrize(("phases", "is_one_object"), [*cases(SCRIPTS, True), *cases(SCRIPTS, False), THERE_AND_BACK])
def test_a_finished_script_changes_nothing(tmp_path, phases, is_one_object):
    first = run(tmp_path, phases, is_one_object)
    before = files_in(tmp_path)

    assert first.outcome.step == run(tmp_path, phases, is_one_object).outcome.step == 12
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("phases", "is_one_object"),
    [
        *cases(["rates", "data by epochs"], True),
        *cases(["data", "rates by epochs", "longer, then other"], False),
        THERE_AND_BACK,
    ],
)
def test_a_script_killed_at_any_step_ends_alike(tmp_path, phases, is_one_object):
    straight = run(tmp_path / "straight", phases, is_one_object)

    for step in range(1, straight.outcome.step + 1):
        with pytest.raises(Crash):
            run(tmp_path / str(step), phases, is_one_object, crash_at(step))
        assert weights_of(run(tmp_path / str(step), phases, is_one_object)) == weights_of(straight), step
