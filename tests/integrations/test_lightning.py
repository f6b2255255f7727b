"""LightningEstimator, held against Lightning's own Trainer."""

import copy
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from estimator import RunConfig, load_export, read_history
from estimator.cli import main
from estimator.errors import CheckpointError, ConfigError, SetupChanged
from estimator.integrations.lightning import LightningEstimator
from monitors import CaptureVariable, EarlyStopping, NanLoss, NanLossDuringTrainingError, ValidationMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import Crash, crash_at, weights_of
from tests.integrations import lightning_modules
from tests.integrations.killing import assert_survives_a_kill
from tests.integrations.lightning_modules import GAN, Blobs, Classifier, Points, blobs

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")

CONFIG = RunConfig(tf_random_seed=1, save_checkpoints_steps=1, keep_checkpoint_max=2, save_summary_steps=1)
LOADER = DataLoader(blobs(40), 16)


def seeded(make):
    torch.manual_seed(0)
    return make()


def trainer(**options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(accelerator="cpu", logger=False, num_sanity_val_steps=0, **quiet, **options)


def curves(folder, run=None):
    found = {}
    for row in read_history(folder).to_pylist():
        owner, _, name = row["name"].rpartition("/")
        if owner == (run or ""):
            found.setdefault(name, {})[row["step"]] = row["value"]
    return found


def weights(module):
    return {name: value.tolist() for name, value in module.state_dict().items()}


class Linear(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 1)

    def forward(self, x):
        return self.layer(x)[:, 0]

    def training_step(self, batch, batch_idx):
        return mse_loss(self(batch[0]), batch[1].float())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def linear_with(**members):
    return type("Linear", (Linear,), members)


# Lightning's results.


@pytest.mark.parametrize(
    ("schedule", "ours", "theirs"),
    [
        ("one_cycle", {}, {}),
        ("one_cycle", {"accumulate_steps": 3}, {"accumulate_grad_batches": 3}),
        ("plateau", {"gradient_clip_norm": 0.3}, {"gradient_clip_val": 0.3}),
        ("epochs", {"autocast": "bfloat16"}, {"precision": "bf16-mixed"}),
    ],
)
def test_the_weights_and_scores_are_those_of_lightnings_trainer(tmp_path, schedule, ours, theirs):
    expected = seeded(partial(Classifier, False, schedule))
    module = copy.deepcopy(expected)
    reference = trainer(max_epochs=3, **theirs)
    reference.fit(expected, Blobs(False))

    LightningEstimator(module, tmp_path, **ours).fit(Blobs(False), num_epochs=3)

    assert weights(module) == weights(expected)
    scores = curves(tmp_path, "eval") | curves(tmp_path)
    for name in ("val_loss", "val_accuracy", "best_accuracy", "train_loss_epoch", "train_accuracy"):
        assert scores[name][max(scores[name])] == pytest.approx(reference.callback_metrics[name].item(), rel=1e-5)


def test_manual_optimization_gives_the_weights_of_lightnings_trainer(tmp_path):
    expected = seeded(partial(GAN, False))
    module = copy.deepcopy(expected)
    trainer(max_epochs=3).fit(expected, Points(False))

    LightningEstimator(module, tmp_path).fit(Points(False), num_epochs=3)

    assert weights(module) == weights(expected)


def with_warm_up(self, epoch, batch_idx, optimizer, optimizer_closure):
    for group in optimizer.param_groups:
        group["lr"] = 0.01 * (1 + self.trainer.global_step)
    optimizer.step(closure=optimizer_closure)


def every_other_step(self):
    optimizer = torch.optim.Adam(self.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return [{"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step", "frequency": 2}}]


@pytest.mark.parametrize(
    "members",
    [
        {"optimizer_step": with_warm_up},
        {"configure_optimizers": every_other_step},
        {"configure_optimizers": lambda self: torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)},
        {"configure_gradient_clipping": lambda self, optimizer, *_, **__: self.clip_gradients(optimizer, 0.1, "value")},
        {"on_after_batch_transfer": lambda self, batch, dataloader_idx: [batch[0] * 0.5, batch[1]]},
        {"training_step": lambda self, batch, index: None if index == 1 else Linear.training_step(self, batch, index)},
    ],
)
def test_a_hook_changes_the_weights_as_it_does_in_lightning(tmp_path, members):
    expected = seeded(linear_with(**members))
    trainer(max_epochs=2).fit(expected, LOADER)

    for steps in (2, 6):
        module = seeded(linear_with(**members))
        LightningEstimator(module, tmp_path).fit(LOADER, max_steps=steps)

    assert weights(module) == weights(expected)


def test_hooks_come_in_lightnings_order_with_its_counters(tmp_path):
    names = [name for name in dir(L.LightningModule) if name.startswith(("on_fit", "on_train", "on_validation"))]
    names += ["on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"]
    calls = []

    def noting(name):
        def hook(self, *args, **kwargs):
            counters = () if name in ("on_train_end", "on_fit_end") else (self.current_epoch, self.global_step)
            calls.append((name, *counters))
            return getattr(Linear, name)(self, *args, **kwargs)

        return hook

    make = linear_with(validation_step=lambda self, batch, index: None, **{name: noting(name) for name in names})
    trainer(max_epochs=2, accumulate_grad_batches=2).fit(make(), LOADER, LOADER)
    expected = calls.copy()
    calls.clear()

    LightningEstimator(make(), tmp_path, accumulate_steps=2).fit(LOADER, LOADER, num_epochs=2)

    assert calls == expected


@pytest.mark.parametrize(
    "batch",
    [
        [torch.ones(2, 6)] * 4,
        (torch.ones(2, 6, dtype=torch.float64), torch.ones(2, dtype=torch.int16)),
        {"x": torch.ones(2, 6)},
        {"ids": torch.ones(2, 6), "labels": torch.ones(2), "text": ["a", "b"]},
        [[torch.ones(3), torch.ones(4)], [{"box": torch.ones(1)}, {"box": torch.ones(2)}]],
    ],
)
def test_a_batch_reaches_the_module_as_it_was_made(tmp_path, batch):
    seen = []

    def training_step(self, batch):
        seen.append(repr(batch))
        return self.layer.weight.sum()

    LightningEstimator(linear_with(training_step=training_step), tmp_path).fit(input_fn=lambda: [batch])

    assert seen == [repr(batch)]


class Scale:
    def __init__(self):
        self.factor = 1.0


class Framework(Linear):
    """As libraries build on Lightning: with a `log` of its own, and with objects in its checkpoints."""

    def __init__(self):
        super().__init__()
        self.scale = Scale()
        self.error = MeanMetric()

    def log(self, name, value, **options):
        super().log(f"{self.trainer.state.fn.value}_{self.trainer.state.stage.value}_{name}", value, **options)

    def training_step(self, batch, batch_idx):
        self.scale.factor *= 0.9
        self.log("factor", self.scale.factor)
        return self.scale.factor * super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.error.update(self(batch[0]).abs())
        self.log_dict({"error": self.error, "rows": len(batch[0])})

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = self.scale

    def on_load_checkpoint(self, checkpoint):
        self.scale = checkpoint["scale"]


def test_a_module_with_its_own_log_and_objects_in_its_checkpoints_resumes_to_lightnings_results(tmp_path):
    module = seeded(Framework)
    theirs = trainer(max_steps=6)
    theirs.fit(module, LOADER, LOADER)

    for max_steps in (4, 6):
        model = LightningEstimator(seeded(Framework), tmp_path, CONFIG).fit(LOADER, LOADER, max_steps=max_steps)

    assert weights(model.get_module()) == weights(module)
    logged = curves(tmp_path) | curves(tmp_path, "eval")
    assert len(theirs.callback_metrics) == 3
    for name, value in theirs.callback_metrics.items():
        assert logged[name][6] == pytest.approx(float(value))


def test_a_module_of_pytorch_lightning_trains_on_its_own_loaders(tmp_path):
    import pytorch_lightning

    class Old(pytorch_lightning.LightningModule):
        forward = Linear.forward
        training_step = Linear.training_step
        configure_optimizers = Linear.configure_optimizers

        def setup(self, stage):
            self.layer = nn.Linear(6, 1)

        def train_dataloader(self):
            return LOADER

        val_dataloader = train_dataloader

        def validation_step(self, batch, batch_idx):
            return self.training_step(batch, batch_idx)

    model = LightningEstimator(Old(), tmp_path).fit(num_epochs=3)

    losses = curves(tmp_path, "eval")["loss"]
    assert list(losses) == [3, 6, 9]
    assert losses[9] < losses[3]
    assert model.evaluate()["loss"] == pytest.approx(losses[9])
    assert LightningEstimator(Old(), tmp_path).evaluate()["loss"] == pytest.approx(losses[9])


# Reruns.


class Distilled(Linear):
    """Its start hook changes the weights, and keeps a value that is made of them."""

    def on_train_start(self):
        nn.init.normal_(self.layer.weight)
        self.anchor = self.layer.weight.detach().clone()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["anchor"] = self.anchor

    def on_load_checkpoint(self, checkpoint):
        self.anchor = checkpoint["anchor"]

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + (self.layer.weight - self.anchor).square().sum()


KINDS = {
    "accumulating": (Classifier, Blobs, {"accumulate_steps": 2, "ema_decay": 0.9}),
    "plateau": (partial(Classifier, schedule="plateau"), Blobs, {}),
    "epochs": (partial(Classifier, schedule="epochs"), Blobs, {"autocast": "float16"}),
    "manual": (GAN, Points, {}),
    "start hook": (Distilled, Blobs, {}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, kind, is_kept):
    make, data, options = KINDS[kind]

    def made(folder):
        return LightningEstimator(seeded(make), tmp_path / folder, CONFIG, **options)

    straight = made("straight").fit(data(), num_epochs=3)
    model = made("resumed")
    for step in (3, 4, 6, 8):
        with pytest.raises(Crash):
            model.fit(data(), num_epochs=3, monitors=[crash_at(step)])
        model = model if is_kept else made("resumed")
    model.fit(data(), num_epochs=3)

    assert weights_of(model) == weights_of(straight)
    for name in ("train_loss_epoch", "train_accuracy"):
        assert curves(tmp_path / "resumed").get(name) == curves(tmp_path / "straight").get(name)


@pytest.mark.parametrize("kind", ["plateau", "manual"])
def test_a_replay_is_faithful_across_epochs(tmp_path, kind):
    make, data, options = KINDS[kind]
    LightningEstimator(make, tmp_path, **options).fit(data(), num_epochs=3)

    replay = LightningEstimator(make, tmp_path, **options).replay(13, data())

    assert replay.faithful
    assert replay.rebuilt_from < 11
    assert replay.gradient_norms


def test_another_hyperparameter_is_an_edit(tmp_path):
    LightningEstimator(Classifier(rate=0.1), tmp_path).fit(Blobs(), num_epochs=1)

    with pytest.raises(SetupChanged, match=r"module\.rate"):
        LightningEstimator(Classifier(rate=0.2), tmp_path).fit(Blobs(), num_epochs=1)


def test_another_batch_hook_of_the_data_module_is_an_edit(tmp_path):
    def scaled(factor):
        class Scaled(Blobs):
            def on_after_batch_transfer(self, batch, dataloader_idx):
                return batch[0] * factor, batch[1]

        return Scaled()

    for epochs in (1, 2):
        LightningEstimator(Linear, tmp_path).fit(scaled(0.5), num_epochs=epochs)

    with pytest.raises(SetupChanged, match="on_after_batch_transfer"):
        LightningEstimator(Linear, tmp_path).fit(scaled(2), num_epochs=2)


def test_another_limit_restarts_a_module_that_was_made_outside(tmp_path):
    for epochs in (1, 2):
        model = LightningEstimator(Classifier(), tmp_path, RunConfig(on_change="restart"))
        model.fit(Blobs(), num_epochs=epochs)

    assert model.outcome.steps_run == 10


def test_another_limit_is_an_edit_only_if_the_module_reads_it(tmp_path):
    for epochs in (1, 2):
        model = LightningEstimator(Classifier(schedule="plateau"), tmp_path / "plateau").fit(Blobs(), num_epochs=epochs)
    assert model.outcome.steps_run == 5

    LightningEstimator(Classifier, tmp_path / "cycle").fit(Blobs(), num_epochs=2)
    for limit in ({"max_steps": 5}, {"num_epochs": 3}):
        with pytest.raises(SetupChanged, match="estimated_stepping_batches"):
            LightningEstimator(Classifier, tmp_path / "cycle").fit(Blobs(), **limit)
    model = LightningEstimator(Classifier, tmp_path / "cycle", RunConfig(on_change="continue"))
    assert model.fit(Blobs(), num_epochs=3).outcome.steps_run == 5


def test_a_limit_that_is_read_out_of_sight_still_counts(tmp_path):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1 / getattr(self.trainer, "_".join(["max", "epochs"])))

    make = linear_with(configure_optimizers=configure_optimizers)
    LightningEstimator(make, tmp_path).fit(LOADER, num_epochs=2)

    with pytest.raises(SetupChanged, match="max_epochs"):
        LightningEstimator(make, tmp_path).fit(LOADER, num_epochs=3)


def train(folder, *monitors):
    config = RunConfig(tf_random_seed=1, save_checkpoints_steps=7, save_summary_steps=3)
    model = LightningEstimator(Classifier, folder, config, accumulate_steps=2, ema_decay=0.9)
    return model.fit(Blobs(), num_epochs=7, monitors=monitors).outcome.steps_run


def test_a_killed_run_with_dropout_and_shuffling_ends_in_another_process_as_an_unbroken_one_does(tmp_path):
    assert_survives_a_kill(tmp_path, train, step=17)


def train_each_kind(folder):
    config = RunConfig(tf_random_seed=1)  # Made in the task, as it reads TF_CONFIG.
    make = partial(Classifier, False, "plateau", norm=False)
    for steps in (4, 9):
        model = LightningEstimator(make, folder / "automatic", config, accumulate_steps=2)
        model.fit(Blobs(False), max_steps=steps)
    gan = LightningEstimator(partial(GAN, False), folder / "manual", config).fit(Points(False), num_epochs=2)
    found = [each.get_variable_value(name).ravel() for each in (model, gan) for name in each.get_variable_names()]
    return np.concatenate(found).tolist(), model.evaluate(Blobs(False), stage="validate")["val_accuracy"]


def test_two_workers_give_the_weights_and_curves_of_one_process(tmp_path):
    first, second = results_of(run_cluster(tmp_path, train_each_kind, tmp_path / "two", worker=2))

    alone = train_each_kind(tmp_path / "one")
    assert first == second
    np.testing.assert_allclose(first[0], alone[0], atol=1e-4)
    assert first[1] == pytest.approx(alone[1])
    for run, name in [
        ("eval", "val_loss"),
        ("eval", "val_accuracy"),
        (None, "train_loss_epoch"),
        (None, "train_accuracy"),
    ]:
        two, one = (curves(tmp_path / each / "automatic", run)[name] for each in ("two", "one"))
        assert two == pytest.approx(one, abs=1e-4)


def test_a_yaml_file_trains_evaluates_and_replays(tmp_path, capsys):
    source = lightning_modules.__name__
    (tmp_path / "run.yaml").write_text(f"""
model_dir: run
estimator:
  type: estimator.integrations.lightning:LightningEstimator
  module: {{type: {source}:Classifier, rate: 0.02}}
  accumulate_steps: 2
train: {{input: {{type: {source}:Blobs}}, max_steps: 9}}
eval: {{input: {{type: {source}:Blobs}}}}
""")
    path = str(tmp_path / "run.yaml")

    assert not main(["train", path])
    assert "test_loss" in capsys.readouterr().out
    assert not main(["replay", path, "--step", "8", "--save-as", str(tmp_path / "fork"), "--json"])
    assert '"faithful": true' in capsys.readouterr().out
    assert list(curves(tmp_path / "run", "eval")["val_loss"]) == [3, 6, 9]


def test_a_yaml_file_sets_any_argument_and_stops_by_the_data_modules_validation(tmp_path):
    source = lightning_modules.__name__
    (tmp_path / "run.yaml").write_text(f"""
model_dir: run
estimator:
  type: estimator.integrations.lightning:LightningEstimator
  module: {{type: {source}:Classifier, noisy: false}}
train: {{input: {{type: {source}:Blobs}}, max_steps: 30}}
monitors: [{{type: EarlyStopping, patience: 1, min_delta: 10}}]
""")

    assert not main(["train", str(tmp_path / "run.yaml")])

    assert list(curves(tmp_path / "run", "eval")["val_loss"]) == [5, 10]


# Monitors.


def test_named_validators_take_the_place_of_several_validation_loaders(tmp_path):
    loaders = {"near": LOADER, "far": DataLoader(blobs(8, seed=1), 16)}
    module = linear_with(
        train_dataloader=lambda self: LOADER,
        val_dataloader=lambda self: list(loaders.values()),
        validation_step=lambda self, batch, index, dataloader_idx=0: self.log("rows", len(batch[0]), reduce_fx="sum"),
    )
    monitors = [ValidationMonitor(loader, name=name, every_n_epochs=1) for name, loader in loaders.items()]

    with pytest.raises(ConfigError, match="several loaders from val_dataloader"):
        LightningEstimator(module, tmp_path).fit()
    LightningEstimator(module, tmp_path).fit(monitors=monitors)

    assert [curves(tmp_path, f"eval_{name}")["rows"] for name in loaders] == [{3: 40}, {3: 8}]


def test_examples_are_counted_by_the_batch_size_that_the_module_states(tmp_path):
    def validation_step(self, batch):
        self.log("width", len(batch["time_major"]), batch_size=batch["time_major"].shape[1])

    model = LightningEstimator(linear_with(validation_step=validation_step), tmp_path).fit(LOADER)
    held_out = DataLoader(torch.zeros(10, 7), 4, collate_fn=lambda rows: {"time_major": torch.stack(rows, 1)})

    assert model.evaluate(held_out)["examples"] == 10


def test_monitors_see_the_logged_names(tmp_path):
    capture = CaptureVariable("train_loss", every_n=1)
    stopping = EarlyStopping(metric="val_accuracy", minimize=False, patience=1, min_delta=1)

    model = LightningEstimator(Classifier, tmp_path, CONFIG).fit(Blobs(), num_epochs=5, monitors=[capture, stopping])

    assert model.outcome.step == 10
    assert capture.values == pytest.approx(curves(tmp_path)["loss"])


def test_a_validator_of_your_own_replaces_the_one_by_epoch(tmp_path):
    validator = ValidationMonitor(
        Blobs(), every_n_steps=4, early_stopping_metric="val_loss", early_stopping_metric_minimize=True
    )

    LightningEstimator(Classifier, tmp_path).fit(Blobs(), max_steps=8, monitors=[validator])

    assert list(curves(tmp_path, "eval")["val_loss"]) == [4, 8]


def test_stopping_by_a_loss_that_validation_lacks_is_refused(tmp_path):
    make = linear_with(validation_step=lambda self, batch: self.log("score", 1.0))

    with pytest.raises(ConfigError, match=r"EarlyStopping watches the loss.*score"):
        LightningEstimator(make, tmp_path).fit(LOADER, LOADER, num_epochs=2, monitors=[EarlyStopping(patience=1)])


def test_the_module_can_stop_training_and_write_curves(tmp_path):
    def on_train_epoch_end(self):
        self.logger.experiment.add_scalar("epochs", self.current_epoch + 1, self.global_step)
        self.logger.experiment.add_images("samples", torch.randn(2, 3, 4, 4), self.global_step)
        self.trainer.should_stop = self.current_epoch == 1

    model = LightningEstimator(linear_with(on_train_epoch_end=on_train_epoch_end), tmp_path).fit(LOADER, num_epochs=5)

    assert model.outcome.step == 6
    assert curves(tmp_path)["epochs"] == {3: 1, 6: 2}


def test_a_bad_row_is_named_or_its_update_left_out(tmp_path):
    rows = TensorDataset(*blobs(40).tensors, torch.ones(40, 2))
    rows.tensors[0][20, 1] = torch.nan
    loader = DataLoader(rows, 16)

    with pytest.raises(NanLossDuringTrainingError, match="index 20"):
        LightningEstimator(Linear, tmp_path / "fails").fit(loader)
    guarded = LightningEstimator(Linear, tmp_path / "guarded", CONFIG).fit(loader, monitors=[NanLoss(max_skips=1)])

    assert weights_of(guarded) == weights_of(
        LightningEstimator(Linear, tmp_path / "skips", CONFIG).fit(loader, skip_steps=[2])
    )


# Using the trained model.


def test_evaluate_predict_and_export_give_what_lightning_would(tmp_path):
    model = LightningEstimator(Classifier, tmp_path / "run", ema_decay=0.5).fit(Blobs(), num_epochs=2)
    module = model.get_module()
    x = blobs(24, seed=2).tensors[0]
    expected = module(x).detach().numpy()
    (tested,) = trainer().test(module, Blobs(), verbose=False)

    scores = model.evaluate(Blobs())
    exported = load_export(model.export(tmp_path / "export"), model=LightningEstimator(Classifier))

    assert scores == pytest.approx(tested | {"loss": tested["test_loss"], "examples": 24, "global_step": 10})
    for rows in (model.predict(Blobs()), model.predict(x.numpy()), exported.predict(x.numpy())):
        np.testing.assert_allclose([row["predictions"] for row in rows], expected, atol=1e-6)


def test_predict_step_gets_the_whole_batch(tmp_path):
    make = linear_with(predict_step=lambda self, batch, index: {"label": batch[1], "index": batch[1] * 0 + index})
    model = LightningEstimator(make(), tmp_path).fit(LOADER)

    rows = list(model.predict(LOADER))

    assert [row["label"] for row in rows] == LOADER.dataset.tensors[1].tolist()
    assert [row["index"] for row in rows[::16]] == [0, 1, 2]


class Marker:
    """Unpickling one makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_lightning_checkpoint_starts_a_run_and_none_of_its_code_runs(tmp_path):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = [Marker(tmp_path / "marker"), np.arange(3), {1, 2}]

    source = type("Source", (Classifier,), {"on_save_checkpoint": on_save_checkpoint})()
    reference = trainer(max_epochs=1)
    reference.fit(source, Blobs())
    reference.save_checkpoint(tmp_path / "last.ckpt")
    model = LightningEstimator(Classifier, tmp_path / "run", warm_start_from=tmp_path / "last.ckpt")

    assert weights(model.get_module()) == weights(source)
    assert model.fit(Blobs(), num_epochs=1).get_variable_value("net.1.num_batches_tracked") == 10
    assert not (tmp_path / "marker").exists()


def test_a_damaged_lightning_checkpoint_is_refused(tmp_path):
    torch.save({"state_dict": Linear().state_dict()}, tmp_path / "whole.ckpt")
    (tmp_path / "cut.ckpt").write_bytes((tmp_path / "whole.ckpt").read_bytes()[:-100])

    with pytest.raises(CheckpointError, match=r"cut\.ckpt"):
        LightningEstimator(Linear, tmp_path / "run", warm_start_from=tmp_path / "cut.ckpt").fit(LOADER)


# Refusals.


@pytest.mark.parametrize(
    ("members", "name"),
    [
        ({"on_train_epoch_start": lambda self: self.trainer.fit_loop}, "trainer.fit_loop"),
        ({"on_train_start": lambda self: self.logger.experiment.add_graph(self)}, "logger.experiment.add_graph"),
        ({"on_train_start": lambda self: setattr(self.trainer, "val_check_batch", 1)}, "trainer.val_check_batch"),
        ({"on_fit_start": lambda self: self.add_module("teacher", copy.deepcopy(self.layer))}, "on_fit_start"),
        ({"on_train_batch_start": lambda self, batch, index: -1}, "on_train_batch_start"),
        ({"configure_callbacks": lambda self: [L.Callback()]}, "configure_callbacks"),
        ({"training_epoch_end": lambda self, outputs: None}, "training_epoch_end"),
        ({"training_step": lambda self, dataloader_iter: None}, "dataloader_iter"),
        ({"train_dataloader": lambda self: {"a": LOADER, "b": LOADER}}, "several loaders"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, members, name):
    with pytest.raises(ConfigError, match=f"does not support .*{name}"):
        LightningEstimator(linear_with(**{"train_dataloader": lambda self: LOADER} | members), tmp_path).fit()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"optimizer": torch.optim.Adam}, "optimizer"),
        ({"compile": True}, "compile"),
        ({"accumulate_steps": 2}, "accumulate_steps"),
        ({"config": RunConfig(virtual_workers=2)}, "virtual_workers"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(tmp_path, options, name):
    with pytest.raises(ConfigError, match=name):
        LightningEstimator(GAN, tmp_path, **options).fit(Points())
