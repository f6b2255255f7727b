"""The forms that a batch may take, and how its examples are counted."""

import collections
import dataclasses
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from estimator import Objective, RunConfig
from estimator.backends.torch import TorchEstimator
from estimator.data import count_rows
from estimator.errors import DataError
from tests.backends.twins import BACK_ENDS, X, Y
from tests.helpers import weights_of

SEED = RunConfig(tf_random_seed=0)
Pair = collections.namedtuple("Pair", "features labels")


@dataclasses.dataclass(frozen=True)
class Inputs:
    values: object


def chunks(make, size=20):
    return lambda: [make(X[i : i + size], Y[i : i + size], np.arange(i, i + size)) for i in range(0, len(X), size)]


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_every_form_of_batch_trains_to_the_same_weights(tmp_path, back_end):
    base = BACK_ENDS[back_end]()

    class Unwrapping(base.func):
        def forward(self, variables, features, context):
            x = features["x"]
            return super().forward(variables, {"x": x.values if isinstance(x, Inputs) else x}, context)

    forms = {
        "pair": lambda x, y, index: (x, y),
        "index": lambda x, y, index: (x, y, index),
        "labels in a dict": lambda x, y, index: {"x": x, "labels": y},
        "dataclass": lambda x, y, index: Pair(Inputs(x), y),
    }
    results = []
    for name, form in forms.items():
        model = Unwrapping(tmp_path / name, **base.keywords).fit(input_fn=chunks(form))
        results.append((weights_of(model), model.evaluate(input_fn=chunks(form), metrics=["mse"])))
    assert results == results[:1] * len(forms)
    assert results[0][1]["examples"] == len(X)


def test_a_tokenizers_batch_goes_whole_into_a_model_and_its_labels_to_the_metrics(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Classifier(TorchEstimator):
        def build(self, features, context):
            return nn.EmbeddingBag(2, 2, _weight=torch.eye(2))

        def objective(self, module, features, labels, context):
            logits = module(features["input_ids"])
            return Objective(F.cross_entropy(logits, features["labels"]), predictions={"logits": logits})

    batch = transformers.BatchEncoding({"input_ids": [[0], [1], [1], [1]], "labels": [0, 1, 1, 0]}, tensor_type="pt")
    loader = DataLoader([0, 1], collate_fn=lambda _: batch)
    result = Classifier(tmp_path, SEED).fit(loader, max_steps=1).evaluate(loader, metrics=["accuracy"])
    assert (result["accuracy"], result["examples"]) == (0.75, 8)


def test_a_dataclass_may_be_the_whole_batch(tmp_path):
    @dataclasses.dataclass
    class Example:
        values: torch.Tensor
        labels: torch.Tensor

    class Regressor(TorchEstimator):
        def build(self, features, context):
            return nn.Linear(3, 1)

        def forward(self, module, features, context):
            return {"scores": module(features["x"].values)[:, 0]}

        def loss(self, predictions, labels):
            return (predictions["scores"] - labels) ** 2

    input_fn = chunks(lambda x, y, index: Example(torch.tensor(x), torch.tensor(y)))
    result = Regressor(tmp_path, SEED).fit(input_fn=input_fn).evaluate(input_fn=input_fn, metrics=["mse"])
    assert (result["examples"], result["mse"]) == (len(X), pytest.approx(result["loss"]))


@pytest.mark.parametrize(
    "batch",
    [
        (X[:4], Y[:4], np.float32([1, 2, 1, 2])),
        (X[:4], np.tri(4, 3, dtype=int), np.array([0, 1, 1, 0])),
        (X[:4], np.ones((4, 3), int), np.array([0, 1, 1, 0])),
    ],
    ids=["weights", "mask and classes", "mask without padding"],
)
def test_a_third_item_that_is_no_index_is_refused(tmp_path, batch):
    with pytest.raises(DataError, match=r"3 items.*into a dict"):
        BACK_ENDS["numpy"]()(tmp_path).fit(input_fn=lambda: [batch])


def test_an_index_may_repeat_when_sampling_with_replacement(tmp_path):
    rows = TensorDataset(torch.tensor(X), torch.tensor(Y), torch.arange(len(X)))
    assert BACK_ENDS["torch"]()(tmp_path).fit(DataLoader(rows, 4, sampler=[0, 1, 1, 2])).outcome.step == 1


def test_a_last_row_survives_squeeze(tmp_path):
    class Squeezing(TorchEstimator):
        def build(self, features, context):
            return nn.Linear(3, 1)

        def forward(self, module, features, context):
            return {"scores": module(features["x"]).squeeze()}

        def loss(self, predictions, labels):
            return (predictions["scores"] - labels.squeeze()) ** 2

    x, y = X[:9], Y[:9]
    model = Squeezing(tmp_path, SEED).fit(x, y, batch_size=4, num_epochs=1)
    assert model.evaluate(x, y, batch_size=4, metrics=["mse"]) == pytest.approx(model.evaluate(x, y, metrics=["mse"]))
    assert len(list(model.predict(x, batch_size=4))) == 9


def test_a_last_row_that_batch_norm_refuses_gets_a_remedy_that_works(tmp_path):
    rows = TensorDataset(torch.tensor(X[:9]), torch.tensor(Y[:9]))
    with pytest.raises(DataError, match="drop_last=True"):
        BACK_ENDS["torch"]()(tmp_path).fit(DataLoader(rows, 4), max_steps=5)
    assert BACK_ENDS["torch"]()(tmp_path).fit(DataLoader(rows, 4, drop_last=True), max_steps=5).outcome.step == 5


@pytest.mark.parametrize(
    ("features", "labels"),
    [
        ({"tokens": (18,), "offsets": (4,)}, (4,)),
        ({"tokens": (18,), "offsets": (5,)}, (4,)),
        ({"nodes": (30, 8), "edges": (2, 50)}, (4, 12)),
        ({"temperature": (), "x": (4, 3)}, None),
        ({"time_major": (9, 4, 3)}, (4,)),
        ({"time_major": (9, 4, 3)}, (4, 10)),
        ({"tokens": (4, 9)}, (36,)),
        ({"images": (4, 3, 8, 8)}, (3, 5)),
    ],
)
def test_examples_are_counted_whatever_the_first_feature_is(features, labels):
    assert count_rows({name: np.zeros(shape) for name, shape in features.items()}, labels and np.zeros(labels)) == 4


def test_ragged_batches_weigh_by_their_examples_in_accumulation_and_evaluation(tmp_path):
    class Bags(TorchEstimator):
        def build(self, features, context):
            return nn.EmbeddingBag(1, 1, _weight=torch.zeros(1, 1))

        def objective(self, module, features, labels, context):
            return Objective(F.mse_loss(module(features["tokens"], features["offsets"])[:, 0], labels))

    def input_fn():
        for length, label in ((1, 0.0), (9, 2.0)):
            yield {"tokens": np.zeros(2 * length, int), "offsets": np.array([0, length])}, np.full(2, label)

    model = Bags(tmp_path, SEED, optimizer=functools.partial(torch.optim.SGD, lr=0.5), accumulate_steps=2)
    result = model.fit(input_fn=input_fn).evaluate(input_fn=input_fn)
    assert model.get_variable_value("weight").item() == pytest.approx(1)  # The mean of the four labels.
    assert (result["examples"], result["loss"]) == (4, pytest.approx(1))
