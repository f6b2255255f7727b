"""Assigning to a constructor's argument afterwards takes effect or is refused. It is never only recorded."""

import numpy as np
import pytest
from sklearn.base import clone

from estimator import BoostedTreesRegressor, DNNClassifier, Ensemble, LinearClassifier, RunConfig
from estimator.backends.torch import TorchEstimator
from estimator.errors import ConfigError
from estimator.optimizers import SGD
from estimator.sklearn import SKCompat
from tests.helpers import LeastSquares, make_rows, weights_of

X, Y = make_rows()
CLASSES = (Y > 0).astype(int)
SEEDED = RunConfig(tf_random_seed=3)


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (
            lambda: DNNClassifier([4]),
            {"dropout": 0.5, "hidden_units": [8], "label_keys": [1, 0], "class_weight": "balanced"},
        ),
        (BoostedTreesRegressor, {"objective": "poisson", "quantile": 0.9, "weight_column_name": "weight"}),
        (lambda: Ensemble([LinearClassifier()]), {"members": [DNNClassifier([4])], "task": "regression"}),
        (TorchEstimator, {"autocast": "bfloat16", "device": "cuda", "save_frozen": False, "fsdp": True}),
        (LeastSquares, {"model_dir": "elsewhere", "config": SEEDED, "warm_start_from": "earlier"}),
    ],
)
def test_an_argument_that_the_model_was_made_from_cannot_be_changed(make, changes):
    model = make()
    for name, value in changes.items():
        with pytest.raises(ConfigError, match=f"Make a new model, and give {name} to"):
            setattr(model, name, value)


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
    assert clone(SKCompat(assigned)).get_params()[f"estimator__{name}"] == value


def test_a_threshold_applies_to_the_trained_weights():
    model = LinearClassifier().fit(X, CLASSES, max_steps=2)
    for threshold, expected in [(0.0, {1}), (1.0, {0}), (None, {0, 1})]:
        model.threshold = threshold
        assert set(model.predict_classes(X)) == expected


def test_a_subclass_may_repeat_an_argument_and_use_a_free_name_but_not_change_the_network(tmp_path):
    class Mine(DNNClassifier):
        def __init__(self, model_dir, units, dropout=None):
            super().__init__(list(units), model_dir=model_dir)
            self.model_dir = model_dir
            self.hidden_units = units
            self.dropout = dropout
            self.threshold = 7

    model = Mine(str(tmp_path), (4,)).fit(X, CLASSES, max_steps=2)

    assert np.isfinite(model.evaluate(X, CLASSES)["loss"])
    with pytest.raises(ConfigError, match="dropout"):
        Mine(tmp_path, (4,), dropout=0.5)


def test_a_dict_that_is_changed_after_the_model_is_made_is_not_its_setting(tmp_path):
    weights = {0: 1, 1: 2}
    model = LinearClassifier(model_dir=tmp_path, class_weight=weights)
    weights[1] = 3
    model.fit(X, CLASSES, max_steps=2)

    again = LinearClassifier(model_dir=tmp_path, class_weight={0: 1, 1: 2})
    assert again.fit(X, CLASSES, max_steps=3).outcome.steps_run == 1


def test_a_config_for_the_same_folder_and_machine_takes_effect(tmp_path):
    model = LeastSquares(tmp_path).fit(X, Y, max_steps=2)
    model.config = model.config.replace(on_change="restart")

    assert model.fit(X, -Y, max_steps=2).outcome.steps_run == 2
