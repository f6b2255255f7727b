"""What monitors and evaluations can see on every back end: gradient norms, batches, images and logged values."""

import functools
import io

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from estimator import Estimator, LinearRegressor, RunConfig, optimizers
from estimator.backends.torch import TorchEstimator
from estimator.optimizers.gradients import SparseRows
from monitors import BaseMonitor, EveryN, SummarySaver, ValidationMonitor
from tests.backends.twins import BACK_ENDS, X, Y, initial
from tests.helpers import Crash, LeastSquares, crash_at, weights_of

SEED = RunConfig(tf_random_seed=0)


class Asking(BaseMonitor):
    def __init__(self, *names):
        super().__init__()
        self.names, self.seen = names, []

    def step_begin(self, step):
        super().step_begin(step)
        return self.names

    def step_end(self, step, output):
        super().step_end(step, output)
        self.seen.append({name: output[name] for name in self.names})


def first_norms(model, x, y, **options):
    """Returns the first step's norms by variable, and its `grad_norm`."""
    make_step, found, asking = model.make_step, [], Asking("grad_norm")

    def spying(*arguments):
        update = (step := make_step(*arguments)).gradient_update
        apply = update.apply
        update.apply = lambda: (found.append(update.gradient_norms()), apply())
        return step

    model.make_step = spying
    model.fit(x, y, max_steps=1, monitors=[asking], **options)
    return found[0], asking.seen[0]["grad_norm"]


@pytest.fixture(params=BACK_ENDS)
def twin(request):
    return BACK_ENDS[request.param]()


def test_gradient_norms_are_accumulated_and_unclipped(tmp_path, twin):
    options = {"batch_size": 8}
    reference = BACK_ENDS["numpy"]()(tmp_path / "plain", optimizer=optimizers.SGD(1.0), accumulate_steps=2)
    before = Asking(*(names := ["hidden.weight", "norm.weight", "norm.bias", "output.weight"]))
    reference.fit(X, Y, max_steps=1, monitors=[before], **options)
    expected = {name: np.linalg.norm(before.seen[0][name] - initial()[name]) for name in names}

    norms, total = first_norms(twin(tmp_path / "twin", accumulate_steps=2, gradient_clip_norm=0.01), X, Y, **options)

    assert norms == pytest.approx(expected, 1e-4)
    assert total == pytest.approx(np.linalg.norm(list(expected.values())), 1e-4)


IDS, ONES = np.array([1, 1, 1, 2]), np.ones(4, np.float32)
TABLE_NORM = np.hypot(3 / 4, 1 / 4)  # The three rows for id 1 add up before they are squared.


class Lookup(TorchEstimator):
    sparse = True

    def build(self, features, context):
        return nn.Embedding(3, 1, sparse=self.sparse)

    def forward(self, module, features, context):
        return {"scores": module(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return predictions["scores"] * labels


def test_sparse_gradients_have_the_norm_of_dense_ones(tmp_path):
    class Table(Estimator):
        def build(self, features, context):
            return {"weight": np.zeros((3, 1))}

        def gradients(self, variables, features, labels, context):
            return 0.0, {"weight": SparseRows(features["x"], np.full((4, 1), 1 / 4))}

    on_torch = Lookup(tmp_path / "torch", SEED, optimizer=functools.partial(torch.optim.SGD, lr=0.1))
    for model in Table(tmp_path / "numpy", SEED), on_torch:
        assert first_norms(model, IDS, ONES)[0] == {"weight": pytest.approx(TABLE_NORM)}


def test_the_loss_scale_of_float16_is_not_in_the_norms(tmp_path):
    model = Lookup(tmp_path, SEED, autocast="float16")
    model.sparse = False
    assert first_norms(model, IDS, ONES)[1] == pytest.approx(TABLE_NORM, 1e-3)


def test_a_canned_model_has_a_norm_for_each_variable(tmp_path):
    model = LinearRegressor(model_dir=tmp_path, config=SEED)
    norms, total = first_norms(model, {"size": X[:, 0], "town": np.array(["Oslo", "Bergen"] * 20)}, Y)
    assert len(norms) > 1 and set(norms) <= set(model.get_variable_names()) and total > 0


def test_monitors_get_the_batch_without_changing_the_run(tmp_path, twin):
    batches = [({"x": X[start : start + 10]}, Y[start : start + 10]) for start in range(0, 40, 10)]
    asking = Asking("batch", "microbatches")
    monitors = [asking, SummarySaver("grad_norm", save_steps=1)]

    watched = twin(tmp_path / "watched", accumulate_steps=2).fit(input_fn=lambda: batches, monitors=monitors)
    plain = twin(tmp_path / "plain", accumulate_steps=2).fit(input_fn=lambda: batches)

    np.testing.assert_equal([seen["microbatches"] for seen in asking.seen], [batches[:2], batches[2:]])
    np.testing.assert_equal([seen["batch"] for seen in asking.seen], batches[1::2])
    assert weights_of(watched) == weights_of(plain)
    assert [point.step for point in EventAccumulator(str(tmp_path / "watched")).Reload().Scalars("grad_norm")] == [1, 2]


def test_a_models_own_names_come_first(tmp_path):
    class Own(LeastSquares):
        def forward(self, variables, features, context):
            context.log("grad_norm", 7)
            return super().forward(variables, features, context)

        def build(self, features, context):
            context.state["batch"] = np.array(3)
            return super().build(features, context)

    Own(tmp_path, SEED).fit(X, Y, max_steps=1, monitors=[asking := Asking("grad_norm", "batch")])
    assert asking.seen == [{"grad_norm": 7, "batch": 3}]


def logging_twin(twin, folder):
    class Logging(twin.func):
        def forward(self, variables, features, context):
            context.log("level", features["x"].mean())
            context.log("constant", 2)
            context.log("per_row", features["x"][:, 0].squeeze())  # A scalar in a last batch of one row.
            return super().forward(variables, features, context)

    return Logging(folder, **twin.keywords)


def test_an_evaluation_reports_the_means_of_logged_scalars(tmp_path, twin):
    validation = ValidationMonitor(
        X, Y, batch_size=13, every_n_steps=1, early_stopping_metric="logged/level", early_stopping_metric_minimize=True
    )
    model = logging_twin(twin, tmp_path).fit(X, Y, max_steps=1, monitors=[validation])

    logged = {name: value for name, value in model.evaluate(X, Y, batch_size=13).items() if "logged" in name}
    assert logged == pytest.approx({"logged/level": X.mean(), "logged/constant": 2}, abs=1e-6)
    assert validation.best_value == logged["logged/level"]


def test_watching_a_name_that_is_never_logged_is_an_error(tmp_path):
    validation = ValidationMonitor(
        X, Y, every_n_steps=1, early_stopping_metric="logged/levle", early_stopping_metric_minimize=True
    )
    with pytest.raises(ValueError, match=r"'logged/levle'.*logged/level"):
        logging_twin(BACK_ENDS["numpy"](), tmp_path).fit(X, Y, max_steps=1, monitors=[validation])


class Showing(EveryN):
    def __init__(self, image):
        super().__init__(every_n_steps=1)
        self.image = image

    def every_n_step_end(self, step, output):
        self.session.write_image(step, "sample", self.image)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_tensorboard_shows_each_image_once_across_a_crash(tmp_path, channels):
    pixels = np.random.default_rng(0).integers(256, size=(5, 7, channels), dtype=np.uint8)
    config = RunConfig(tf_random_seed=0, save_checkpoints_steps=2)
    with pytest.raises(Crash):
        LeastSquares(tmp_path, config).fit(X, Y, max_steps=4, monitors=[Showing(pixels), crash_at(3)])
    LeastSquares(tmp_path, config).fit(X, Y, max_steps=4, monitors=[Showing(pixels / 255)])

    images = EventAccumulator(str(tmp_path), {"images": 0}).Reload().Images("sample")
    assert [(each.step, each.height, each.width) for each in images] == [(step, 5, 7) for step in (1, 2, 3, 4)]
    for each in images:
        np.testing.assert_array_equal(np.atleast_3d(Image.open(io.BytesIO(each.encoded_image_string))), pixels)


@pytest.mark.parametrize(
    ("image", "message"),
    [(np.zeros((3, 8, 8)), "move them last"), (np.full((2, 2, 3), 200.0), "from 0 to 1"), (np.eye(2) * np.nan, "nan")],
)
def test_an_image_that_would_be_shown_wrongly_is_refused(tmp_path, image, message):
    with pytest.raises(ValueError, match=message):
        LeastSquares(tmp_path, SEED).fit(X, Y, max_steps=1, monitors=[Showing(image)])
