"""Losses over tokens, of which those with the label -100 do not count."""

import functools

import numpy as np
import pytest

from estimator import Estimator, Objective, RunConfig, optimizers
from estimator.errors import ConfigError
from monitors import NanLossDuringTrainingError

torch = pytest.importorskip("torch")
optax = pytest.importorskip("optax")

from estimator.backends.jax import JaxEstimator  # noqa: E402
from estimator.backends.torch import TorchEstimator  # noqa: E402

SEEDED = RunConfig(tf_random_seed=1)
RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(5, 5)).astype(np.float32)
TOKENS = RNG.integers(5, size=(8, 6))
LABELS = np.where(np.arange(6) < np.array([2, 3, 0, 0, 6, 6, 5, 6])[:, None], RNG.integers(5, size=(8, 6)), -100)


class OnNumpy(Estimator):
    sgd = optimizers.SGD(1.0)

    def build(self, features, context):
        return {"weight": TABLE.copy()}

    def forward(self, variables, features, context):
        return {"logits": variables["weight"][features["x"]]}

    def loss(self, predictions, labels):
        logits = predictions["logits"]
        return np.log(np.exp(logits).sum(axis=-1)) - (logits * (labels[..., None] == np.arange(5))).sum(axis=-1)


class OnJax(JaxEstimator):
    sgd = optax.sgd(1.0)
    build = OnNumpy.build
    forward = OnNumpy.forward

    def loss(self, predictions, labels):
        return optax.softmax_cross_entropy_with_integer_labels(predictions["logits"], labels)


class OnTorch(TorchEstimator):
    sgd = functools.partial(torch.optim.SGD, lr=1)

    def build(self, features, context):
        return torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), freeze=False)

    def forward(self, module, features, context):
        return {"logits": module(features["x"])}

    def loss(self, predictions, labels):
        return torch.nn.functional.cross_entropy(predictions["logits"].transpose(1, 2), labels, reduction="none")


every_back_end = pytest.mark.parametrize("base", [OnNumpy, OnJax, OnTorch])


def by_hand(base, *, gives_weight):
    class ByHand(base):
        def objective(self, variables, features, labels, context):
            counted = labels != -100
            losses = self.loss(self.forward(variables, features, context), labels * counted)
            return Objective((losses * counted).sum() / counted.sum(), weight=counted.sum() if gives_weight else None)

    return ByHand


def expected(tokens=TOKENS, labels=LABELS):
    """The loss of all the rows, and the weights after one step on them."""
    table = torch.tensor(TABLE, requires_grad=True)
    loss = torch.nn.functional.cross_entropy(table[tokens].transpose(1, 2), torch.tensor(labels))
    loss.backward()
    return loss.item(), TABLE - table.grad.numpy()


def batches(size, features=TOKENS, labels=LABELS):
    return lambda: [({"x": features[i : i + size]}, labels[i : i + size]) for i in range(0, 8, size)]


def assert_as_one_batch(kind, folder, source, weights, config=SEEDED, **options):
    model = kind(folder, config, optimizer=kind.sgd, accumulate_steps=4, **options).fit(input_fn=source(2), max_steps=1)
    np.testing.assert_allclose(model.get_variable_value("weight"), weights, atol=1e-6)
    assert model.evaluate(input_fn=source(2))["loss"] == pytest.approx(model.evaluate(input_fn=source(8))["loss"])


@every_back_end
def test_loss_may_return_one_value_for_each_token(tmp_path, base):
    assert_as_one_batch(base, tmp_path, batches, expected()[1])


def test_losses_for_each_token_may_be_shifted_flat_and_weighted(tmp_path):
    class Causal(OnTorch):
        def loss(self, predictions, labels):
            return super().loss({"logits": predictions["logits"][:, :-1]}, labels[:, 1:]).flatten()

    weights = np.float32([1, 1, 1, 1, 0, 0, 2, 0])
    model = Causal(tmp_path, SEEDED, optimizer=Causal.sgd, weight_column_name="w")
    model.fit({"x": TOKENS, "w": weights}, LABELS, max_steps=1)
    rows = [0, 1, 6, 6]
    np.testing.assert_allclose(
        model.get_variable_value("weight"), expected(TOKENS[rows, :-1], LABELS[rows, 1:])[1], atol=1e-6
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@every_back_end
def test_a_microbatch_with_no_labelled_token_adds_nothing(tmp_path, base):
    assert_as_one_batch(by_hand(base, gives_weight=True), tmp_path, batches, expected()[1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@every_back_end
def test_an_unknown_number_of_tokens_is_refused_only_where_it_matters(tmp_path, base):
    kind = by_hand(base, gives_weight=False)
    model = kind(tmp_path / "a", SEEDED, optimizer=kind.sgd)
    model.fit(input_fn=lambda: [batches(2)()[1], *batches(8)()])  # The first has no labelled token.
    np.testing.assert_allclose(model.get_variable_value("weight"), expected()[1], atol=1e-6)
    assert model.evaluate(TOKENS, LABELS)["loss"] < expected()[0]
    with pytest.raises(ConfigError, match="weight="):
        model.evaluate(TOKENS, LABELS, batch_size=4)
    with pytest.raises(ConfigError, match="weight="):
        kind(tmp_path / "b", SEEDED, accumulate_steps=2).fit(input_fn=batches(4), max_steps=1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@every_back_end
def test_a_real_nan_beside_an_empty_microbatch_is_caught(tmp_path, base):
    class Broken(by_hand(base, gives_weight=True)):
        def loss(self, predictions, labels):
            return super().loss(predictions, labels) * np.nan

    with pytest.raises(NanLossDuringTrainingError):
        Broken(tmp_path, SEEDED, accumulate_steps=4).fit(input_fn=batches(2), max_steps=1)


def test_several_cross_entropies_over_the_same_tokens_need_no_weight(tmp_path):
    class TwoHeads(OnTorch):
        def objective(self, module, features, labels, context):
            logits = module(features["x"]).transpose(1, 2)
            return Objective(sum(share * torch.nn.functional.cross_entropy(logits, labels) for share in (0.7, 0.3)))

    assert_as_one_batch(TwoHeads, tmp_path, batches, expected()[1])


class LanguageModel(OnTorch):
    """It finds its labels among the features, shifts them, and does not say how many there are."""

    def objective(self, module, features, labels, context):
        logits = module(features["x"])[:, :-1]
        return Objective(torch.nn.functional.cross_entropy(logits.flatten(0, 1), features["labels"][:, 1:].flatten()))


@pytest.mark.parametrize("options", [{}, {"compile": "aot_eager"}], ids=str)
def test_torchs_cross_entropy_is_weighed_by_the_tokens_in_its_mean(tmp_path, options):
    def source(size):
        return lambda: [(features | {"labels": labels}, None) for features, labels in batches(size)()]

    assert_as_one_batch(LanguageModel, tmp_path, source, expected(TOKENS[:, :-1], LABELS[:, 1:])[1], **options)


def test_virtual_workers_are_weighed_by_their_tokens(tmp_path):
    model = LanguageModel(tmp_path, SEEDED.replace(virtual_workers=4), optimizer=OnTorch.sgd)
    model.fit({"x": TOKENS, "labels": LABELS}, batch_size=8, max_steps=1)
    np.testing.assert_allclose(
        model.get_variable_value("weight"), expected(TOKENS[:, :-1], LABELS[:, 1:])[1], atol=1e-6
    )
