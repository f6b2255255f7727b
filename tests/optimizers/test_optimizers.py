import copy

import numpy as np
import pytest
import torch

from estimator.errors import CheckpointError, ConfigError
from estimator.optimizers import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    ByPrefix,
    Ftrl,
    RMSProp,
    SparseRows,
    clip_by_global_norm,
    global_norm,
)

TORCH_TWINS = [
    (SGD(0.1), "SGD", {}),
    (SGD(0.1, momentum=0.9), "SGD", {"momentum": 0.9}),
    (SGD(0.1, momentum=0.9, nesterov=True), "SGD", {"momentum": 0.9, "nesterov": True}),
    (Adam(0.1, 0.8, 0.9, 1e-2), "Adam", {"betas": (0.8, 0.9), "eps": 1e-2}),
    (AdamW(0.1, weight_decay=0.3), "AdamW", {"weight_decay": 0.3}),
    (Adagrad(0.1), "Adagrad", {"initial_accumulator_value": 0.1, "eps": 0}),
    (RMSProp(0.1), "RMSprop", {"alpha": 0.9}),
    (RMSProp(0.1, momentum=0.5, epsilon=1e-2), "RMSprop", {"alpha": 0.9, "momentum": 0.5, "eps": 1e-2}),
]
OPTIMIZERS = [ours for ours, _, _ in TORCH_TWINS] + [Ftrl(l1=0.1, l2=0.1)]


def train(optimizer, weights, gradients):
    weights = np.array(weights)
    updater = optimizer.bind({"w": weights})
    for step, gradient in enumerate(gradients, 1):
        updater.apply({"w": gradient}, step)
    return weights


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(("shape", "dtype"), [((), "float64"), ((0, 2), "float32"), ((201, 170), "float32")])
@pytest.mark.parametrize(("ours", "name", "arguments"), TORCH_TWINS)
def test_matches_torch(ours, name, arguments, shape, dtype, rng):
    start, *gradients = rng.normal(size=(8, *shape)).astype(dtype)
    parameter = torch.tensor(start, requires_grad=True)
    theirs = getattr(torch.optim, name)([parameter], lr=0.1, **arguments)
    for gradient in gradients:
        parameter.grad = torch.tensor(gradient)
        theirs.step()

    tolerance = 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(train(ours, start, gradients), parameter.detach().numpy(), rtol=0, atol=tolerance)


def test_ftrl_matches_tensorflow():
    gradients = [[1.0, -2.0, 0.1], [0.5, 0.3, -0.2], [-0.2, 1.5, 0.3]]
    recorded = [0.04870096270648199, -0.7019934981840292, 0.0]  # From TensorFlow 2.22's ResourceApplyFtrl.

    np.testing.assert_allclose(train(Ftrl(0.2, l1=0.25, l2=0.5), [0.5, -1.0, 0.0], gradients), recorded, rtol=1e-12)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_sparse_rows_add_up_and_leave_the_other_rows_alone(optimizer, rng):
    start, values = rng.normal(size=(4, 2)), rng.normal(size=(5, 3, 2))
    sparse = train(optimizer, start, [SparseRows(np.array([3, 1, 3]), rows) for rows in values])
    dense = train(optimizer, start[[1, 3]], [[rows[1], rows[0] + rows[2]] for rows in values])

    np.testing.assert_array_equal(sparse[[1, 3]], dense)
    np.testing.assert_array_equal(sparse[[0, 2]], start[[0, 2]])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_restored_state_continues_bit_for_bit(optimizer, rng):
    start, *gradients = rng.normal(size=(131, 3)).astype(np.float32)
    weights = start.copy()
    updater = optimizer.bind({"w": weights})
    for step, gradient in enumerate(gradients, 1):
        if step == 50:
            state, updater = copy.deepcopy(updater.state_dict()), optimizer.bind({"w": weights})
            updater.load_state_dict(state)
        updater.apply({"w": gradient}, step)

    np.testing.assert_array_equal(weights, train(optimizer, start, gradients))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_gradient_may_be_read_only_strided_and_of_another_dtype(optimizer, rng):
    start, gradient = np.ones((2, 3), np.float32), rng.normal(size=(3, 2)).T
    gradient.flags.writeable = False

    expected = train(optimizer, start, [np.ascontiguousarray(gradient, np.float32)])
    np.testing.assert_array_equal(train(optimizer, start, [gradient]), expected)


def test_another_optimizer_starts_its_slots_afresh_and_says_so(caplog):
    weights = np.zeros(2)
    updater = Adam(0.1).bind({"w": weights})
    updater.load_state_dict(SGD(momentum=0.9).bind({"w": weights}).state_dict() | {"updates": 500})
    updater.apply({"w": np.ones(2)}, 501)

    np.testing.assert_array_equal(weights, train(Adam(0.1), np.zeros(2), [np.ones(2)]))
    assert "Slots dropped: velocity" in caplog.text


def test_slots_of_another_shape_are_refused():
    with pytest.raises(CheckpointError, match=r"shape \(1,\).*shape \(2,\)"):
        Adam().bind({"w": np.zeros(2)}).load_state_dict(Adam().bind({"w": np.zeros(1)}).state_dict())


@pytest.mark.parametrize(
    "bad", [{"b": np.ones(3)}, {"c": np.ones(2)}, {"b": SparseRows([2], [1.0])}, {"b": SparseRows([-1], [1.0])}]
)
def test_a_gradient_that_does_not_fit_changes_no_variable(bad):
    variables = {"a": np.zeros(2), "b": np.zeros(2)}

    with pytest.raises(ValueError, match="gradient"):
        SGD().bind(variables).apply({"a": np.ones(2)} | bad, 1)
    assert not variables["a"].any()


def test_a_schedule_is_asked_for_each_step():
    assert train(SGD(lambda step: 10**step), 0.0, [1.0, 2.0]) == -210


def test_the_longest_prefix_chooses_the_optimizer():
    variables = {name: np.zeros(()) for name in ["dnn/a", "dnn/logits/a", "linear"]}
    optimizer = ByPrefix({"": SGD(1), "dnn/logits": SGD(3), "dnn/": SGD(2)})
    optimizer.bind(variables).apply(dict.fromkeys(variables, -1.0), 1)

    assert list(variables.values()) == [2, 3, 1]
    assert optimizer.rates_by_tag(1) == {"learning_rate": 1, "learning_rate/dnn": 2, "learning_rate/dnn/logits": 3}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Adam("1e-3"), "Adam's learning_rate"),
        (lambda: Adam(beta2=1), "beta2.*below 1"),
        (lambda: SGD(nesterov=True), "without momentum"),
        (lambda: SGD(lambda step: -1).rate(3), "rate -1.0 at step 3"),
        (lambda: SGD().bind({"w": np.zeros(2, int)}), "'w' has dtype int"),
        (lambda: SGD().bind({"w": np.zeros((2, 3)).T}), "not C-contiguous"),
        (lambda: ByPrefix({"a": SGD()}).bind({"b": np.zeros(1)}), "none of ByPrefix's prefixes"),
        (lambda: ByPrefix({"": SGD(), "a": SGD()}).bind({"b": np.zeros(1)}), "none of the variables"),
        (lambda: clip_by_global_norm({}, 0), "above 0"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()


@pytest.mark.parametrize("max_norm", [0.5, 100])
def test_clipping_matches_torch(max_norm, rng):
    gradients = {"a": rng.normal(size=(3, 2)), "b": rng.normal(size=4)}
    parameters = [torch.tensor(gradient) for gradient in gradients.values()]
    for parameter in parameters:
        parameter.grad = parameter.clone()
    norm = torch.nn.utils.clip_grad_norm_(parameters, max_norm)

    for clipped, parameter in zip(clip_by_global_norm(gradients, max_norm).values(), parameters, strict=True):
        np.testing.assert_allclose(clipped, parameter.grad.numpy(), rtol=1e-5)
    assert global_norm(gradients) == pytest.approx(norm.item())


def test_the_norm_adds_repeated_rows_first_and_survives_huge_entries():
    assert global_norm({"a": SparseRows([0, 0], [1.0, 2.0]), "b": np.array(4.0)}) == 5
    assert global_norm({"a": np.float32([3e30, 4e30])}) == pytest.approx(5e30)


def test_clipping_does_not_spread_infinity():
    assert clip_by_global_norm({"a": np.array(np.inf), "b": np.array(2.0)}, 1) == {"a": np.inf, "b": 2}
