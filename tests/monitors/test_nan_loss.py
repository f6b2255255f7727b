import pickle

import autograd.numpy as anp
import numpy as np
import pytest

from estimator import Estimator, NanLossDuringTrainingError, RunConfig, optimizers
from monitors import NanLoss, ValidationMonitor
from tests.monitors.scripted import Scripted, saved_steps

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Root(Estimator):
    """At x = 0 its loss is finite and its gradient is not."""

    def build(self, features, context):
        return {"w": np.ones(())}

    def forward(self, variables, features, context):
        return {"scores": anp.sqrt(variables["w"] * features["x"])}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def train(model_dir, xs, *monitors, **limits):
    model = Root(model_dir, RunConfig(save_checkpoints_steps=2), optimizer=optimizers.Adam(0.1))
    batches = [({"x": np.array([x], float)}, np.array([2.0])) for x in xs]
    return model.fit(input_fn=lambda: batches, monitors=monitors, **limits)


@pytest.mark.parametrize(("poison", "culprit"), [(np.nan, "input 'x'"), (np.inf, "input 'x'"), (0, "gradient of 'w'")])
def test_divergence_on_a_save_step_is_named_and_becomes_neither_latest_nor_best(tmp_path, poison, culprit):
    validation = ValidationMonitor(x=np.ones(1), y=np.full(1, 2.0), every_n_steps=2)

    with pytest.raises(NanLossDuringTrainingError, match=f"step 4.*{culprit}") as caught:
        train(tmp_path, [1, 1, 1, poison, 1], validation)

    assert caught.value.step == 4
    assert saved_steps(tmp_path) == [2]
    assert np.isfinite(Root(tmp_path).get_variable_value("w"))


def test_weights_that_go_bad_between_checks_are_not_saved(tmp_path):
    with pytest.raises(NanLossDuringTrainingError, match="'w'"):
        train(tmp_path, [1, 1, np.nan, 1], NanLoss(every_n_steps=100))

    assert saved_steps(tmp_path) == [2]


def test_a_skipped_batch_leaves_no_trace_in_the_weights(tmp_path, caplog):
    skipping = train(tmp_path / "skipping", [1, np.nan, 2, 0, 3], monitor := NanLoss(max_skips=2))

    assert skipping.get_variable_value("w") == train(tmp_path / "clean", [1, 2, 3]).get_variable_value("w")
    assert monitor.skipped_steps == [2, 4]
    assert "Skipped step 2 (1 of 2)" in caplog.text


def test_skips_run_out_across_restarts(tmp_path):
    xs = [1, np.nan, 1, np.nan, 1, np.nan]
    train(tmp_path, xs, NanLoss(max_skips=2), max_steps=3)

    with pytest.raises(NanLossDuringTrainingError, match=r"step 6.*all 2 skips are used up"):
        train(tmp_path, xs, NanLoss(max_skips=2))


def test_stopping_instead_keeps_the_last_good_weights_and_stays_stopped(tmp_path):
    for _ in range(2):
        model = train(tmp_path / "stopped", [1, 2, np.nan, 3], NanLoss(fail_on_nan_loss=False))

        assert (model.outcome.step, model.outcome.diverged) == (3, True)
    assert Root(model.model_dir).get_variable_value("w") == train(tmp_path / "clean", [1, 2]).get_variable_value("w")


def test_a_step_that_cannot_withhold_an_update_is_not_pretended_to(tmp_path):
    with pytest.raises(NanLossDuringTrainingError, match="cannot be skipped"):
        Scripted(tmp_path, lambda step: {"loss": np.nan}).train(NanLoss(max_skips=5), max_steps=3)


def test_a_step_of_ones_own_that_spoils_the_weights_stops_without_saving_them(tmp_path):
    def script(step):
        if step == 3:
            model.graph.variables["layer/weights"][1] = np.nan
            return {"loss": np.nan}

    model = Scripted(tmp_path, script, save_checkpoints_steps=1)
    model.train(NanLoss(fail_on_nan_loss=False), max_steps=5)

    assert "variable 'layer/weights'" in model.outcome.reason
    assert saved_steps(tmp_path) == [1, 2]


def test_the_error_keeps_the_original_text_and_crosses_processes():
    error = pickle.loads(pickle.dumps(NanLossDuringTrainingError(3, "the loss is nan")))

    assert isinstance(error, RuntimeError)
    assert str(error) == "NaN loss during training. At step 3, the loss is nan."
    assert str(NanLossDuringTrainingError()) == "NaN loss during training."
