"""`estimator serve` answers as TensorFlow Serving would, and goes on answering while its exports change."""

import base64
import contextlib
import gzip
import http.client
import json
import re
import shutil
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from estimator import DNNClassifier, LinearRegressor, load_export
from estimator.cli import main
from tests.helpers import make_rows

X, Y = make_rows(60)
TABLE = {"size": X[:, 0], "place": X[:, 1:], "colour": np.array(["red", "grün", "blue"] * 20, object)}
ROWS = [{"size": 1, "place": [0.5, -1], "colour": "grün"}, {"size": None, "place": [2, 0], "colour": "red"}]
COLUMNS = {name: [row[name] for row in ROWS] for name in TABLE}


@contextlib.contextmanager
def serving(*arguments, cwd=None):
    """Yields a function that takes the end of a path and a body, and returns the status and the JSON."""
    command = [sys.executable, "-m", "estimator", "serve", *map(str, arguments), "--port=0", "--name=m"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=cwd) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"127.0.0.1:(\d+)", line)))

            def ask(path, body=None, encoding="identity"):
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                    content = body if body is None or isinstance(body, bytes) else json.dumps(body)
                    connection.request(
                        "GET" if body is None else "POST", f"/v1/models/{path}", content, {"Content-Encoding": encoding}
                    )
                    response = connection.getresponse()
                    return response.status, json.loads(response.read())

            ask.port = port
            yield ask
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    model = DNNClassifier([4], model_dir=folder / "run").fit(TABLE, np.where(Y > 0, "yes", "no"), max_steps=5)
    columns = {
        "size": np.array([1, np.nan]),
        "place": np.array(COLUMNS["place"]),
        "colour": np.array(COLUMNS["colour"]),
    }
    expected = next(load_export(model.export(folder / "export")).predict(columns, iterate_batches=True))
    with serving(folder / "export") as ask:
        yield ask, {name: array.tolist() for name, array in expected.items()}


def test_rows_columns_and_examples_get_the_exports_own_predictions(classifier):
    ask, expected = classifier
    rows = [dict(zip(expected, values, strict=True)) for values in zip(*expected.values(), strict=True)]
    assert ask("m:predict", {"instances": ROWS}) == (200, {"predictions": rows})
    assert ask("m/versions/1:predict", {"inputs": COLUMNS, "signature_name": "serving_default"}) == (
        200,
        {"outputs": expected},
    )
    binary = COLUMNS | {"colour": [{"b64": base64.b64encode(each.encode()).decode()} for each in COLUMNS["colour"]]}
    assert ask("m:predict", {"inputs": binary | {"size": [1, float("nan")]}}) == (200, {"outputs": expected})

    pairs = [[["no", no], ["yes", yes]] for no, yes in expected["probabilities"]]
    examples = [{"size": [1], "place": [0.5, -1]}, ROWS[1]]
    assert ask("m:classify", {"context": {"colour": "grün"}, "examples": examples}) == (200, {"results": pairs})


def test_status_and_metadata(classifier):
    ask, expected = classifier
    status = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert ask("m") == ask("m/versions/1") == (200, {"model_version_status": [status]})
    metadata = ask("m/metadata")[1]
    signature = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert metadata["model_spec"] == {"name": "m", "signature_name": "", "version": "1"}
    assert signature["inputs"]["colour"]["dtype"] == "DT_STRING"
    assert [dim["size"] for dim in signature["inputs"]["place"]["tensor_shape"]["dim"]] == ["-1", "2"]
    assert signature["outputs"].keys() == expected.keys()


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("other", None, 404, "any versions of model other"),
        ("m/versions/7", None, 404, "version 7"),
        ("m/versions/7:predict", {"instances": ROWS}, 404, "Specific(m, 7)"),
        ("m/labels/stable:predict", {"instances": ROWS}, 400, "label"),
        ("m:predict", None, 400, "Malformed request"),
        ("m:predict", b"{'instances'", 400, "not valid JSON"),
        ("m:predict", b"\xff\xff\xff", 400, "not valid JSON"),
        ("m:predict", [], 400, "JSON object"),
        ("m:predict", {"instances": ROWS, "inputs": COLUMNS}, 400, "not both"),
        ("m:predict", {"instances": []}, 400, "at least one"),
        ("m:predict", {"instances": [1, 2]}, 400, "by its name"),
        ("m:predict", {"instances": [ROWS[0], 3]}, 400, "instance 1"),
        ("m:predict", {"instances": [{"size": 1}]}, 400, "Missing named input"),
        ("m:predict", {"instances": ROWS, "signature_name": "x"}, 400, "'x' not found"),
        ("m:predict", {"inputs": COLUMNS | {"size": [1]}}, 400, "sizes"),
        ("m:predict", {"inputs": COLUMNS | {"size": ["big", 1]}}, 400, "takes numbers"),
        ("m:predict", {"inputs": COLUMNS | {"size": [10**400, 1]}}, 400, "too large"),
        ("m:predict", {"inputs": COLUMNS | {"place": [[1, 2, 3]] * 2}}, 400, "place"),
        ("m:predict", {"inputs": COLUMNS | {"place": [[1, 2], [3]]}}, 400, "place"),
        (
            "m:predict",
            {"inputs": COLUMNS | {"colour": [{"b64": "*"}, "a"]}},
            400,
            "'colour' takes text, but holds invalid base64",
        ),
        ("m:regress", {"examples": ROWS}, 400, "one number"),
        ("m:predict", b'{"a":' + b"[" * 32 + b"]" * 32 + b"}", 400, "32 deep"),
        pytest.param("m:predict", b"[" * 10**6, 400, "32 deep", id="deep"),
    ],
)
def test_a_bad_request_is_told_its_cause(classifier, path, body, status, cause):
    found, content = classifier[0](path, body)
    assert (found, list(content)) == (status, ["error"]) and cause in content["error"]


def test_a_large_request_is_refused_before_it_is_read(classifier):
    with socket.create_connection(("127.0.0.1", classifier[0].port)) as connection:
        connection.sendall(b"POST /v1/models/m:predict HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999\r\n\r\n")
        assert b" 413 " in connection.recv(100)


def test_gzip_is_read_within_the_limit(classifier):
    ask, expected = classifier
    body = gzip.compress(json.dumps({"inputs": COLUMNS}).encode())
    assert ask("m:predict", body, "gzip") == (200, {"outputs": expected})
    assert ask("m:predict", body[:-9], "gzip")[0] == 400
    assert ask("m:predict", gzip.compress(b" " * (17 << 20), 1), "gzip")[0] == 413
    assert ask("m:predict", body, "br")[0] == 415


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_newer_export_is_taken_up_without_a_failed_request_unless_it_is_damaged(tmp_path):
    model, live = LinearRegressor(model_dir=tmp_path / "run"), tmp_path / "live"
    made = [model.fit(X, Y, steps=5).export(tmp_path / "made") for _ in range(3)]
    scores = [[next(load_export(each).predict(X[:1]))["scores"].item()] for each in made]
    shutil.copytree(made[0], live / made[0].name)
    answers, done = [], threading.Event()

    with serving(live) as ask:

        def keep_asking():
            while not done.wait(0.005):
                answers.append(ask("m:predict", {"instances": X[:1].tolist()}))

        def states():
            return {each["version"]: each["state"] for each in ask("m")[1]["model_version_status"]}

        (client := threading.Thread(target=keep_asking)).start()
        try:
            shutil.copytree(made[1], live / made[1].name)
            wait_for(lambda: states() == {"2": "AVAILABLE", "1": "END"})
            shutil.copytree(made[2], tmp_path / "damaged")
            (tmp_path / "damaged/variables.safetensors").write_bytes(b"cut short")
            (tmp_path / "damaged").rename(live / made[2].name)
            wait_for(lambda: states().get("3") == "END")
            assert ask("m:regress", {"examples": [{"x": X[0].tolist()}]}) == (200, {"results": scores[1]})
            shutil.copytree(made[2], live / made[2].name, dirs_exist_ok=True)
            wait_for(lambda: answers[-1] == (200, {"predictions": scores[2]}))
        finally:
            done.set()
            client.join()
    assert all(status == 200 and content["predictions"] in scores for status, content in answers)


SLOW = """
import pathlib, time
from estimator import Estimator

class Slow(Estimator):
    def build(self, features, context):
        return {"w": context.rng.normal(size=3)}

    def forward(self, variables, features, context):
        while (features["x"] == 7).all() and not pathlib.Path("go").exists():
            pathlib.Path("waiting").touch()
            time.sleep(0.01)
        return {"scores": features["x"] @ variables["w"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2

def rows():
    import numpy
    return [(numpy.eye(3), numpy.ones(3))]
"""


def test_a_model_of_your_own_is_served_and_a_slow_request_blocks_no_health_check(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    (tmp_path / "c.yaml").write_text(
        "{model_dir: run, estimator: {type: 'slow.py:Slow'}, train: {input: {type: 'slow.py:rows'}}, export: {}}"
    )
    assert main(["train", str(tmp_path / "c.yaml")]) == 0
    assert main(["serve", str(tmp_path / "run/export")]) == main(["serve", str(tmp_path / "run")]) == 2
    with serving("run/export", "--model=c.yaml", cwd=tmp_path) as ask:
        (slow := threading.Thread(target=ask, args=("m:predict", {"instances": [[7, 7, 7]]}))).start()
        wait_for((tmp_path / "waiting").exists)
        assert ask("m")[0] == 200
        (tmp_path / "go").touch()
        slow.join()
        assert len(ask("m:predict", {"inputs": [[1, 2, 3]] * 2000})[1]["outputs"]) == 2000
        assert [ask("m:predict", {"instances": rows})[0] for rows in ([1, 2, 3], [[1, 2]])] == [400, 400]
