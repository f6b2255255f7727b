"""Runs of three steps in `stored/formats`, one for each part of the format that came after the first release.

They were made as each part was added, by commits before c699bc0. New samples come from make_samples.py.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch import nn

from estimator import (
    BoostedTreesClassifier,
    DNNRegressor,
    Ensemble,
    LinearClassifier,
    LinearRegressor,
    RunConfig,
    load_export,
    read_history,
)
from estimator.backends.torch import TorchEstimator
from tests.helpers import make_rows

STORED = Path(__file__).with_name("stored") / "formats"
X, Y = make_rows(60)
TABLE = {"x": X, "day": (np.datetime64("2024-01-01") + np.arange(60)).astype(str)}


class Net(TorchEstimator):
    def build(self, features, context):
        first = nn.Linear(3, 4).requires_grad_(False)
        nn.init.constant_(first.weight, 0.25), nn.init.constant_(first.bias, 0.5)  # Alike in any version of torch.
        return nn.Sequential(first, nn.Linear(4, 1))

    def forward(self, variables, features, context):
        return {"scores": variables(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


CASES = {  # A function of the usual arguments, and the data.
    "average": (lambda **usual: LinearRegressor(ema_decay=0.1, **usual), X, Y),
    "frozen": (lambda **usual: Net(save_frozen=False, **usual), X, Y),
    "sharded": (lambda **usual: Net(fsdp=True, **usual), X, Y),
    "readings": (lambda **usual: LinearRegressor(infer_dates=True, **usual), TABLE, Y),
    "durations": (LinearRegressor, {"x": X, "wait": np.arange(60).astype("timedelta64[m]")}, Y),
    "threshold": (lambda **usual: LinearClassifier(threshold=0.8, class_weight="balanced", **usual), X, Y > 0),
    "numeric_embeddings": (lambda **usual: DNNRegressor([2], numeric_embeddings=True, **usual), X, Y),
    "trees": (lambda **usual: BoostedTreesClassifier(num_leaves=2, **usual), X, Y > 0),
    "ensemble": (lambda **usual: Ensemble([LinearRegressor()], folds=2, **usual), X, Y),
}


def model_in(name, folder):
    return CASES[name][0](model_dir=folder, config=RunConfig(tf_random_seed=1, save_summary_steps=0))


def predictions(name, model):
    return {key: array[:5].tolist() for key, array in next(model.predict(CASES[name][1], iterate_batches=True)).items()}


def train(name, folder, max_steps=3):
    return model_in(name, folder).fit(*CASES[name][1:], batch_size=20, max_steps=max_steps).outcome.steps_run


@pytest.mark.parametrize("name", CASES)
def test_a_stored_run_predicts_as_it_did_and_trains_on(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    expected, model = json.loads((folder / "predictions.json").read_text()), model_in(name, folder)
    for loaded in (model, load_export(folder / "export", model=model if isinstance(model, Net) else None)):
        for key, values in predictions(name, loaded).items():
            np.testing.assert_allclose(values, expected[key], rtol=1e-5, atol=1e-6)

    run = folder / "0-LinearRegressor/fold-0" if name == "ensemble" else folder
    assert train(name, folder, max_steps=4) == (2 if name == "ensemble" else 1)
    assert [row["step"] for row in read_history(run).to_pylist() if row["name"] == "loss"] == [1, 2, 3, 4]
