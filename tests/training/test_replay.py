"""Any step can be taken again, with the bits that it had, and without a trace."""

import math
import pickle
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from estimator import (
    DNNRegressor,
    NanLossDuringTrainingError,
    NotFittedError,
    Objective,
    RunConfig,
    StandardInputStep,
    read_history,
)
from estimator.backends.jax import JaxEstimator
from estimator.backends.torch import TorchEstimator
from estimator.errors import ConfigError
from estimator.optimizers import Adam
from monitors import CaptureVariable, NanLoss, ValidationMonitor
from tests.helpers import At, LeastSquares, Losses, Noisy, files_in, make_rows, weights_of


class Torch(TorchEstimator):
    def build(self, features, context):
        return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, variables, features, context):
        return {"scores": variables(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class Jax(JaxEstimator):
    def build(self, features, context):
        return {"w": jnp.ones(3)}

    def forward(self, variables, features, context):
        import jax

        keep = jax.random.bernoulli(context.rng, 0.8, features["x"].shape) if context.training else 1
        return {"scores": (features["x"] * keep) @ variables["w"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def Canned(**options):
    return DNNRegressor([4], dropout=0.2, **options)


BACK_ENDS = pytest.mark.parametrize("model_type", [Noisy, Canned, Torch, Jax])


def make(model_type, folder, on_change="refuse", **options):
    config = RunConfig(tf_random_seed=3, save_checkpoints_steps=7, keep_checkpoint_max=2, on_change=on_change)
    return model_type(model_dir=folder, config=config, **options)


def recorded(folder):
    return {row["step"]: row["value"] for row in read_history(folder).to_pylist() if row["name"] == "loss"}


@BACK_ENDS
@pytest.mark.parametrize("accumulate_steps", [1, 3])
def test_any_replayed_step_has_the_bits_of_the_recorded_one(tmp_path, model_type, accumulate_steps):
    x, y = make_rows()
    options = {"accumulate_steps": accumulate_steps}
    make(model_type, tmp_path, **options).fit(x, y, batch_size=8, max_steps=24, skip_steps=[5])
    losses, before = recorded(tmp_path), files_in(tmp_path)

    @settings(max_examples=4, derandomize=True, deadline=None)
    @given(st.sampled_from(sorted(losses)))
    def check(step):
        found = make(model_type, tmp_path, **options).replay(step, x, y, batch_size=8)
        assert (found.loss, found.faithful, found.first_non_finite) == (losses[step], True, None)
        assert found.losses.mean() == pytest.approx(found.loss, rel=1e-4)
        assert len(found.batch[1]) == len(found.losses) == 8 * accumulate_steps
        worst = int(found.examples[0]["source"].removeprefix("index "))
        assert found.batch[1][found.losses.argmax()] == y[worst]

    check()
    assert files_in(tmp_path) == before


def test_gradient_norms_are_those_before_clipping(tmp_path):
    x, y = make_rows()
    weights = CaptureVariable("w", every_n=1)
    model = make(LeastSquares, tmp_path, gradient_clip_norm=0.01).fit(x, y, max_steps=9, monitors=[weights])
    expected = np.linalg.norm(2 * x.T @ (x @ weights.values[8] - y) / len(x))
    assert model.replay(9, x, y).gradient_norms == {"w": pytest.approx(expected)}


@BACK_ENDS
def test_a_diverging_run_names_the_row_and_column_in_its_error(tmp_path, model_type):
    x, y = make_rows()
    x[17, 2] = np.inf if model_type is not Canned else x[17, 2]
    y[17] = 1e30 if model_type is Canned else y[17]
    options = {"optimizer": Adam(1e30)} if model_type is Canned else {}
    with pytest.raises(NanLossDuringTrainingError, match="replayed from the start") as caught:
        make(model_type, tmp_path, **options).fit(x, y, batch_size=4, max_steps=20)
    if model_type is not Canned:
        assert "input 'x', column 2, of index 17" in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


class Log(nn.Module):
    def forward(self, x):
        return x.log()


class Root(nn.Module):
    def forward(self, x):
        return (x * 0).abs().sqrt() + x  # Finite, but its gradient is not.


@pytest.mark.parametrize(
    ("layer", "culprit"), [(Log, r"the output of module '3' \(Log\)"), (Root, r"Step 1, [\s\S]*gradient of '2\.")]
)
def test_a_nan_is_blamed_on_the_layer_that_made_it(tmp_path, layer, culprit):
    class Deep(Torch):
        def build(self, features, context):
            return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), layer(), nn.Linear(8, 1))

    with pytest.raises(NanLossDuringTrainingError, match=culprit) as caught:
        make(Deep, tmp_path).fit(*make_rows(), batch_size=8, max_steps=5)
    assert "gradient of '0." not in str(caught.value)


def test_a_slow_replay_or_a_one_shot_input_leaves_only_the_command(tmp_path, monkeypatch):
    x, y = make_rows()
    batches = iter([(x, y), (x, y * np.nan), (x, y)])
    with pytest.raises(NanLossDuringTrainingError, match=r"caused it: model.replay\(2, "):
        make(LeastSquares, tmp_path / "once").fit(input_fn=lambda: batches)
    assert len(list(batches)) == 1
    monkeypatch.setattr("estimator.training.replay.diagnosis.LIMIT_SECS", 0)
    with pytest.raises(NanLossDuringTrainingError, match=r"caused it: model.replay\(1, "):
        make(LeastSquares, tmp_path / "slow").fit(x, y * np.nan, max_steps=3)


@pytest.mark.parametrize("model_type", [Noisy, Torch, Jax])
def test_updates_that_nanloss_withheld_are_withheld_again(tmp_path, model_type):
    x, y = make_rows()
    y[3] = np.nan
    guard = NanLoss(max_skips=9)
    model = make(model_type, tmp_path).fit(x, y, batch_size=8, max_steps=24, monitors=[guard])
    assert model.replay(20, x, y, batch_size=8).faithful
    found = model.replay(guard.skipped_steps[1], x, y, batch_size=8)
    assert found.faithful
    assert found.first_non_finite.startswith("the label of index 3 ")


def test_an_unfaithful_replay_says_from_where_and_why(tmp_path):
    x, y = make_rows()
    make(LeastSquares, tmp_path, optimizer=Adam(0.1)).fit(x, y, batch_size=8, max_steps=10)
    model = make(LeastSquares, tmp_path, "continue", optimizer=Adam(0.01)).fit(x, y, batch_size=8, max_steps=28)
    assert model.replay(25, x, y, batch_size=8).faithful

    early = model.replay(12, x, y, batch_size=8)
    assert (early.faithful, early.first_difference) == (False, 2)
    assert "after step 10" in str(early) and "0.1 -> 0.01" in str(early)
    other = model.replay(25, x, y + 1, batch_size=8)
    assert (other.faithful, other.first_difference) == (False, 22)
    assert "training data changed" in str(other)


def test_after_a_row_is_mended_its_step_still_has_the_same_rows(tmp_path):
    x, y = make_rows()
    model = make(LeastSquares, tmp_path).fit(x, y, batch_size=8, max_steps=28)
    before = model.replay(22, x, y, batch_size=8)
    mended = np.where(y == before.batch[1][0], 0, y)

    after = model.replay(22, x, mended, batch_size=8)

    np.testing.assert_array_equal(after.batch[1], [0, *before.batch[1][1:]])
    assert (after.rebuilt_from, after.faithful, after.first_difference) == (21, False, 22)


def test_a_run_with_no_record_of_losses_is_replayed_with_faithful_unknown(tmp_path):
    x, y = make_rows()
    seen = Losses()
    model = make(Noisy, tmp_path).fit(x, y, batch_size=8, max_steps=9, monitors=[seen])
    shutil.rmtree(tmp_path / "losses")
    found = model.replay(4, x, y, batch_size=8)
    assert (found.faithful, found.loss) == (None, seen.by_step[4])


def test_a_dataloader_and_a_plateau_scheduler_are_replayed(tmp_path):
    x, y = (torch.tensor(each, dtype=torch.float32) for each in make_rows())
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=8, shuffle=True)

    def plateau(optimizer):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)

    validator = ValidationMonitor(x.numpy(), y.numpy(), every_n_steps=2)
    model = make(Torch, tmp_path, scheduler=plateau).fit(loader, max_steps=30, monitors=[validator])
    found = model.replay(13, loader)
    assert found.faithful and found.outputs["learning_rate"] < 1e-4
    assert found.batch[1][found.losses.argmax()] == y[int(found.examples[0]["source"].split()[1])]


def test_an_input_that_was_started_again_by_a_loop_of_fits_is_replayed(tmp_path):
    x, y = make_rows()
    model = make(Noisy, tmp_path)
    for _ in range(5):
        model.fit(x, y, batch_size=8, num_epochs=1)
    assert [model.replay(step, x, y, batch_size=8, num_epochs=1).faithful for step in (6, 13, 25)] == [True] * 3


def test_a_model_with_its_own_objective_gets_each_examples_loss(tmp_path):
    class Own(LeastSquares):
        def objective(self, variables, features, labels, context):
            return Objective(((features["x"] @ variables["w"] - labels) ** 2).mean())

    x, y = make_rows()
    y[11] = 1e4
    found = make(Own, tmp_path).fit(x, y, max_steps=3).replay(2, x, y)
    assert found.examples[0]["source"] == "index 11"
    assert found.losses.mean() == pytest.approx(found.loss)


def test_a_step_of_your_own_gets_its_batch_and_outputs(tmp_path):
    class Nudge(StandardInputStep):
        def __call__(self, requests=()):
            _, labels = self.next_batch()
            self.graph.variables["w"] += labels.mean()
            return {"loss": float(self.graph.variables["w"].sum()), "first": labels[0]}

    class Own(LeastSquares):
        def make_step(self, dataset_fn, distribution):
            return Nudge(dataset_fn, distribution)

    x, y = make_rows()
    found = make(Own, tmp_path).fit(x, y, batch_size=8, max_steps=9).replay(9, x, y, batch_size=8)
    assert (found.faithful, found.losses, found.gradient_norms) == (True, None, {})
    assert found.outputs["first"] == found.batch[1][0]


def test_a_replay_is_safe_beside_the_run_and_leaves_a_kept_module_as_it_was(tmp_path):
    x, y = make_rows()
    net, found = nn.Linear(3, 1), []

    class Kept(Torch):
        def build(self, features, context):
            return net

    beside = At(12, lambda: found.append(make(Noisy, tmp_path / "live").replay(7, x, y, batch_size=8)))
    make(Noisy, tmp_path / "live").fit(x, y, batch_size=8, max_steps=7)
    make(Noisy, tmp_path / "live").fit(x, y, batch_size=8, max_steps=14, monitors=[beside])
    assert found[0].faithful

    model = make(Kept, tmp_path / "kept").fit(x, y, batch_size=8, max_steps=12)
    trained = net.weight.detach().clone()
    assert model.replay(9, x, y, batch_size=8).faithful
    assert torch.equal(net.weight, trained)


def test_a_step_that_was_never_taken_is_refused(tmp_path):
    x, y = make_rows()
    with pytest.raises(NotFittedError, match="no run"):
        make(Noisy, tmp_path).replay(1, x, y)
    model = make(Noisy, tmp_path).fit(x, y, max_steps=3)
    for step, message in [(4, "only step 3"), (0, "1 or more")]:
        with pytest.raises(ConfigError, match=message):
            model.replay(step, x, y)


@BACK_ENDS
def test_a_skipped_step_reads_its_batch_and_changes_nothing(tmp_path, model_type):
    x, y = make_rows()
    good, bad = [(x[:8], y[:8]), (x[8:16], y[8:16]), (x[16:24], y[16:24])], (x[8:16] * 1e30, y[8:16])
    one = make(model_type, tmp_path / "one").fit(input_fn=lambda: good, max_steps=1, skip_steps=[2])
    before, seen = weights_of(one), Losses()
    one.fit(input_fn=lambda: good, max_steps=2, skip_steps=[2], monitors=[seen])
    assert weights_of(one) | {"global_step": 0} == before | {"global_step": 0}
    assert math.isnan(seen.by_step[2])
    one.fit(input_fn=lambda: good, max_steps=3, skip_steps=[2])
    assert sorted(recorded(tmp_path / "one")) == [1, 3]
    if model_type is not Canned:  # It scales its inputs by all the data.
        other = make(model_type, tmp_path / "other").fit(input_fn=lambda: [good[0], bad, good[2]], skip_steps=[2])
        assert weights_of(other) == weights_of(one)


def test_skipping_a_step_that_a_checkpoint_includes_is_refused(tmp_path):
    x, y = make_rows()
    make(Noisy, tmp_path).fit(x, y, max_steps=9, skip_steps=[3])
    before = files_in(tmp_path)
    with pytest.raises(ConfigError, match="--step 5 --save-as"):
        make(Noisy, tmp_path).fit(x, y, max_steps=20, skip_steps=[3, 5])
    assert files_in(tmp_path) == before
    assert make(Noisy, tmp_path).fit(x, y, max_steps=20).replay(6, x, y).faithful
