"""A canned model's settings and torch's options that are assigned afterwards take effect, or `fit` refuses them."""

import numpy as np
import pytest

from estimator import BoostedTreesRegressor, DNNClassifier, LinearClassifier, RunConfig
from estimator.backends.torch import TorchEstimator
from estimator.errors import ConfigError
from estimator.optimizers import SGD
from tests.helpers import make_rows, weights_of

X, Y = make_rows()
CLASSES = (Y > 0).astype(int)
SEEDED = RunConfig(tf_random_seed=3)


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (
            lambda: DNNClassifier([4]),
            {"dropout": 0.5, "hidden_units": [8], "label_keys": [1, 0], "class_weight": "balanced", "threshold": 0.3},
        ),
        (BoostedTreesRegressor, {"objective": "poisson", "quantile": 0.9, "weight_column_name": "weight"}),
        (TorchEstimator, {"autocast": "bfloat16", "save_frozen": False, "fsdp": True}),
    ],
)
def test_an_argument_that_the_model_was_made_from_cannot_be_changed(make, changes):
    for name, value in changes.items():
        model = make()
        setattr(model, name, value)

        with pytest.raises(ConfigError, match=name):
            model.fit(X, CLASSES, max_steps=2)
        assert not model.model_dir.exists()


def test_nor_can_it_be_changed_in_place():
    model = DNNClassifier([4])
    model.hidden_units.append(8)

    with pytest.raises(ConfigError, match="give hidden_units to its constructor"):
        model.fit(X, CLASSES, max_steps=2)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (LinearClassifier, "optimizer", SGD(0.5)),
        (LinearClassifier, "gradient_clip_norm", 0.01),
        (BoostedTreesRegressor, "learning_rate", 0.5),
    ],
)
def test_any_other_takes_effect(kind, name, value):
    def trained(model):
        return weights_of(model.fit(X, CLASSES, max_steps=2))

    assigned = kind(config=SEEDED)
    setattr(assigned, name, value)

    assert trained(assigned) == trained(kind(config=SEEDED, **{name: value})) != trained(kind(config=SEEDED))


def test_a_subclass_may_use_such_a_name_for_something_else(tmp_path):
    class Mine(DNNClassifier):
        def __init__(self, model_dir):
            super().__init__([4], model_dir=model_dir)
            self.threshold = 7

    assert np.isfinite(Mine(tmp_path).fit(X, CLASSES, max_steps=2).evaluate(X, CLASSES)["loss"])
