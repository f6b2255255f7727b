"""What `estimator.compat` stored stays usable through our own API, which needs no TensorFlow.

In expected.json, "script" has what the tf.estimator script got, under TensorFlow's names.
"""

import contextlib
import json
import re
import subprocess
import sys
import urllib.request

import pandas as pd
import pytest

from estimator import DNNLinearCombinedClassifier, RunConfig
from estimator import feature_column as fc
from tests.release import samples
from tests.release.samples import assert_agrees

SAMPLE = "c699bc0/compat"
each_state = pytest.mark.parametrize("state", ["half", "finished"])


def ported_model():
    """Returns the script's model under our own names."""
    town = fc.categorical_column_with_vocabulary_list("town", ["Oslo", "Lima", "Pune"])
    return DNNLinearCombinedClassifier(
        "run",
        linear_feature_columns=[town],
        dnn_feature_columns=[fc.numeric_column("a"), fc.numeric_column("b"), fc.embedding_column(town, 2)],
        dnn_hidden_units=[4],
        config=RunConfig(tf_random_seed=3),
    )


def read(path):
    table = pd.read_csv(path)
    return table[["a", "b", "town"]], (table["verdict"] == "fraud").astype(int)


@contextlib.contextmanager
def serving(folder):
    """Yields the URL of the model."""
    command = [sys.executable, "-m", "estimator", "serve", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            urls = (re.search(r"http://127\.0\.0\.1:\S+", line) for line in server.stdout)
            yield next(filter(None, urls))[0]
        finally:
            server.kill()


@each_state
def test_its_variables_can_be_read(unpack, state):
    expected = unpack(SAMPLE, state)[state]

    assert_agrees(samples.stored_variables("run"), expected["variables"])


@each_state
def test_its_run_predicts_and_evaluates(unpack, state):
    expected = unpack(SAMPLE, state)[state]["script"]
    x, y = read("test.csv")
    model = ported_model()

    scores = model.evaluate(x, y)

    assert_agrees(samples.by_output(model.predict(x))["probabilities"], expected["predictions"]["probabilities"])
    assert_agrees(scores["loss"], expected["scores"]["average_loss"])
    assert_agrees(scores["accuracy"], expected["scores"]["accuracy"])
    assert scores["global_step"] == expected["scores"]["global_step"]


def test_its_export_predicts(unpack):
    expected = unpack(SAMPLE, "finished")["finished"]["export/v000001"]

    assert_agrees(samples.observe_export("export", read("test.csv")[0]), expected)


def test_its_export_is_served_with_tensorflows_signatures(unpack):
    expected = unpack(SAMPLE, "finished")["finished"]["script"]["predictions"]["probabilities"]
    request = {"signature_name": "classification", "examples": read("test.csv")[0].to_dict("records")}
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    with serving("export") as url, client.open(f"{url}:classify", json.dumps(request).encode(), timeout=30) as reply:
        results = json.load(reply)["results"]

    assert_agrees([[probability for _, probability in row] for row in results], expected)
