"""`ema_decay`, on every back end."""

import functools
import json

import numpy as np
import pytest

import estimator
from estimator import latest_checkpoint, load_experiment, load_export, load_variable
from estimator.errors import ConfigError
from monitors import BaseMonitor, NanLoss, ValidationMonitor
from tests.backends.twins import BACK_ENDS, X, Y, initial, on_numpy
from tests.helpers import CONTINUE

DECAY = 0.6
CLOSE = {"rtol": 1e-5, "atol": 1e-6}


@pytest.fixture(params=BACK_ENDS)
def twin(request):
    pytest.importorskip(request.param)
    return BACK_ENDS[request.param]()


class Recorder(BaseMonitor):
    """Keeps some variables as they are after each step."""

    transient = ("steps",)

    def __init__(self, names):
        super().__init__()
        self.names, self.steps = list(names), []

    def post_step(self, step, session):
        self.steps.append({name: session.variable(name) for name in self.names})


def average(start, steps, decay=DECAY):
    for weights in steps:
        start = {
            name: decay * np.float64(value) + (1 - decay) * np.float64(weights[name]) for name, value in start.items()
        }
    return start


def corrected(steps):
    """The average with no share left for a start."""
    sums = average(dict.fromkeys(steps[0], 0), steps)
    return {name: value / (1 - DECAY ** len(steps)) for name, value in sums.items()}


def assert_exports(model, expected, **options):
    export = model.export(model.model_dir.parent / "exports", **options)
    for name, value in expected.items():
        np.testing.assert_allclose(load_variable(export, name), value, err_msg=name, **CLOSE)
    return export


def manifest(folder):
    return json.loads((latest_checkpoint(folder) / "manifest.json").read_text())


def scores(model):
    return [row["scores"] for row in model.predict(X)]


def test_inference_uses_the_average_and_training_the_weights(tmp_path, twin):
    recorder, validation = Recorder([*initial(), "norm.running_mean"]), ValidationMonitor(X, Y, every_n_steps=4)
    model = twin(tmp_path / "a", ema_decay=DECAY).fit(X, Y, batch_size=8, max_steps=8, monitors=[recorder, validation])
    plain = twin(tmp_path / "plain").fit(X, Y, batch_size=8, max_steps=8)
    for name in plain.get_variable_names():
        np.testing.assert_array_equal(model.get_variable_value(name), plain.get_variable_value(name))
        np.testing.assert_array_equal(load_variable(model.model_dir, name), plain.get_variable_value(name))

    export = assert_exports(model, corrected(recorder.steps) | {"norm.num_batches_tracked": 8})
    served = scores(load_export(export, model=twin(None)))
    assert served == scores(model) == scores(twin(tmp_path / "warm", warm_start_from=model.model_dir)) != scores(plain)
    assert model.evaluate(X, Y)["loss"] == pytest.approx(np.mean((np.array(served) - Y) ** 2))
    assert model.evaluate(X, Y, checkpoint_path="best")["loss"] == validation.best_value
    assert not (export / "average.safetensors").exists()


def test_the_average_resumes_exactly(tmp_path, twin):
    def train(folder, steps):
        return twin(tmp_path / folder, dropout=0.3, ema_decay=DECAY).fit(X, Y, batch_size=8, max_steps=steps)

    train("resumed", 3)
    assert scores(train("resumed", 7)) == scores(train("straight", 7))
    assert len({str(manifest(tmp_path / run)["files"]["average.safetensors"]) for run in ("resumed", "straight")}) == 1


def test_a_skipped_step_does_not_move_the_average(tmp_path, twin):
    batches = [({"x": X}, Y), ({"x": X * np.nan}, Y), ({"x": X}, Y)]
    recorder = Recorder(initial())
    model = twin(tmp_path / "a", ema_decay=DECAY)
    model.fit(input_fn=lambda: batches, monitors=[NanLoss(max_skips=1), recorder])
    assert_exports(model, corrected(recorder.steps[::2]))


def test_it_can_be_switched_on_and_off_in_mid_run(tmp_path):
    def train(steps, monitors=(), **options):
        model = on_numpy()(tmp_path / "a", config=CONTINUE, **options)
        model.fit(X, Y, batch_size=8, max_steps=steps, monitors=monitors)
        return model, {name: model.get_variable_value(name) for name in initial()}

    train(3)
    recorder = Recorder(initial())
    assert_exports(train(6, [recorder], ema_decay=DECAY)[0], corrected(recorder.steps))
    assert_exports(*train(9))
    assert "average" not in manifest(tmp_path / "a")["sections"]


def test_a_monitor_predicts_with_the_average_and_reads_the_weights(tmp_path):
    class Sampling(BaseMonitor):
        def post_step(self, step, session):
            self.scores, self.weight = scores(model), model.get_variable_value("norm.bias")

    model, monitor = on_numpy()(tmp_path, ema_decay=DECAY), Sampling()
    model.fit(X, Y, max_steps=6, monitors=[monitor])
    assert monitor.scores == scores(model)
    np.testing.assert_array_equal(monitor.weight, model.get_variable_value("norm.bias"))


def test_a_mask_of_infinities_and_a_buffer_that_grows_keep_their_latest_values(tmp_path, twin):
    grows = twin.func.__name__ != "OnJax"

    class Masked(twin.func):
        def build(self, features, context):
            context.state["mask"] = np.float32([0, -np.inf])
            context.state["seen"] = np.zeros(1, np.float32)
            return super().build(features, context)

        def forward(self, variables, features, context):
            if context.training and grows:
                context.state["seen"] = np.ones(context.step, np.float32)
            return super().forward(variables, features, context)

    model = Masked(tmp_path / "a", ema_decay=DECAY).fit(X, Y, max_steps=3)
    assert_exports(model, {"mask": [0, -np.inf], "seen": model.get_variable_value("seen")})


@pytest.mark.parametrize("decay", [1, -0.1, float("nan"), "0.9", True])
def test_a_decay_outside_zero_to_one_is_refused(decay):
    with pytest.raises(ConfigError, match="ema_decay"):
        estimator.LinearRegressor(ema_decay=decay)


def test_a_step_of_ones_own_is_refused(tmp_path):
    class Own(on_numpy().func):
        def make_step(self, dataset_fn, distribution):
            return estimator.Step(distribution)

    with pytest.raises(ConfigError, match=r"Step of your own.*ema_decay"):
        Own(tmp_path, ema_decay=DECAY).fit(X, Y, max_steps=1)


def test_parameter_servers_are_refused(tmp_path, monkeypatch):
    cluster = {"chief": ["localhost:1"], "ps": ["localhost:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "chief", "index": 0}}))
    with pytest.raises(ConfigError, match=r"ema_decay.*ps tasks"):
        estimator.LinearRegressor(model_dir=tmp_path, ema_decay=DECAY).fit(X, Y, max_steps=1)


def test_a_canned_model_averages_from_yaml_and_passes_the_average_to_a_warm_start(tmp_path):
    (tmp_path / "rows.csv").write_text("kind,size,y\n" + "".join(f"k{i % 3},{i},{i % 3 + i / 9}\n" for i in range(24)))
    (tmp_path / "run.yaml").write_text(
        "model_dir: run\n"
        "estimator: {type: DNNRegressor, hidden_units: [4], ema_decay: 0.6}\n"
        "train: {input: {type: csv, path: rows.csv, label: y}, max_steps: 8}\n"
    )
    load_experiment(tmp_path / "run.yaml").train()
    model = estimator.DNNRegressor([4], model_dir=tmp_path / "run", ema_decay=0.6)
    name, rows = "dnn/logits/weights", {"kind": np.array(["k0", "k1"]), "size": np.array([1, 2])}
    exported = load_variable(model.export(tmp_path / "exports"), name)
    assert not np.array_equal(exported, model.get_variable_value(name))
    warm = estimator.DNNRegressor([4], warm_start_from=tmp_path / "run")
    assert list(warm.predict_scores(rows)) == list(model.predict_scores(rows))
    remapped = estimator.load_and_remap_matrix(tmp_path / "run", name, range(4), [], [], 4, 1)
    np.testing.assert_array_equal(remapped, exported)


def test_a_canned_model_validates_with_the_average_that_it_saves(tmp_path):
    rows, labels = {"kind": np.array(["a", "b", "c"] * 8), "size": np.arange(24.0)}, np.arange(24) % 2
    validation = ValidationMonitor(rows, labels, every_n_steps=6)
    model = estimator.DNNLinearCombinedClassifier(model_dir=tmp_path, dnn_hidden_units=[4], ema_decay=DECAY)
    model.fit(rows, labels, batch_size=2, max_steps=6, monitors=[validation])
    assert model.evaluate(rows, labels)["loss"] == validation.best_value


def torch_model(make, folder, **options):
    torch = pytest.importorskip("torch")

    class Made(BACK_ENDS["torch"]().func):
        def build(self, features, context):
            return make(torch.nn)

    return Made(folder, optimizer=functools.partial(torch.optim.SGD, lr=0.05), **options)


def test_tied_and_unfrozen_parameters_are_averaged(tmp_path):
    def make(nn):
        layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1).requires_grad_(False))
        layers[1].weight = layers[0].weight
        return layers

    class Unfreezing(Recorder):
        def step_begin(self, step):
            if step == 1:
                self.post_step(0, self.session)
            model.graph.variables[2].requires_grad_(step > 2)
            return super().step_begin(step)

    model, recorder = (
        torch_model(make, tmp_path / "a", ema_decay=DECAY),
        Unfreezing(["0.weight", "1.weight", "2.weight"]),
    )
    model.fit(X, Y, max_steps=6, monitors=[recorder])
    assert not np.array_equal(recorder.steps[0]["2.weight"], recorder.steps[-1]["2.weight"])
    assert_exports(model, corrected(recorder.steps[1:]))


def test_get_module_has_the_average_during_and_after_training(tmp_path):
    class Asking(Recorder):
        def step_begin(self, step):
            if step == 1:
                self.post_step(0, self.session)
            return super().step_begin(step)

        def end(self, session=None):
            self.module = model.get_module()

    model, recorder = torch_model(lambda nn: nn.Linear(3, 1), tmp_path, ema_decay=DECAY), Asking(["weight"])
    model.fit(X, Y, max_steps=4, monitors=[recorder])
    expected = corrected(recorder.steps[1:])["weight"]
    for module in (recorder.module, model.get_module()):
        np.testing.assert_allclose(module.weight.detach(), expected, **CLOSE)


def test_a_step_that_loss_scaling_skips_does_not_count(tmp_path):
    model = torch_model(lambda nn: nn.Linear(3, 1), tmp_path, ema_decay=DECAY, autocast="float16")
    recorder = Recorder(["weight"])
    model.fit(X, Y, max_steps=12, monitors=[recorder])
    updates = len({step["weight"].tobytes() for step in recorder.steps}) - 1  # The first steps overflow.
    assert 0 < updates < 11
    assert manifest(tmp_path)["sections"]["average"]["empty_share"] == pytest.approx(DECAY**updates)


def test_half_precision_weights_are_averaged_in_float32(tmp_path):
    jnp, optax = pytest.importorskip("jax.numpy"), pytest.importorskip("optax")

    class Falling(BACK_ENDS["jax"]().func):
        def build(self, features, context):
            return {"w": jnp.ones((), jnp.bfloat16)}

        def objective(self, variables, features, labels, context):
            return variables["w"] ** 2 * (context.step > 1)

    model = Falling(tmp_path / "a", optimizer=optax.sgd(0.5), ema_decay=0.999).fit(X, Y, max_steps=50)
    exported = load_variable(model.export(tmp_path / "exports"), "w")
    assert (model.get_variable_value("w"), exported.dtype) == (0, jnp.bfloat16)
    assert exported == jnp.bfloat16(0.001 * 0.999**49 / (1 - 0.999**50))
