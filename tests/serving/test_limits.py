"""No client takes more of the server than its limits allow, or learns where its files are."""

import contextlib
import errno
import http.client
import json
import select
import socket
import threading
import time

import numpy as np
import pytest
import uvicorn

from estimator import DNNClassifier, Estimator, load_export
from estimator.errors import DataError
from estimator.serving import connections, servable, server, versions
from tests.serving.test_server import wait_for

POST = b"POST /v1/models/m:predict HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


class Own(Estimator):
    hook = staticmethod(lambda x: None)

    def build(self, features, context):
        return {"w": np.ones(1)}

    def forward(self, variables, features, context):
        Own.hook(features["x"])
        return {"scores": features["x"] * variables["w"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


@pytest.fixture
def model(tmp_path):
    model = Own(model_dir=tmp_path / "run").fit(np.ones(4), np.ones(4), max_steps=1)
    model.export(tmp_path / "served")
    return model


class Client:
    def __init__(self, port, stack):
        self.port = port
        self.stack = stack

    def send(self, data=b""):
        connection = self.stack.enter_context(socket.create_connection(("127.0.0.1", self.port), timeout=30))
        connection.sendall(data)
        return connection

    def post(self, rows):
        body = json.dumps({"instances": rows}).encode()
        return self.send(POST % len(body) + body)


def answer_on(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read().decode()


def is_dropped(connection):
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


@pytest.fixture
def start(model, tmp_path, monkeypatch):
    """Returns a function that starts a server in a thread, and returns a client of it."""
    running = []
    monkeypatch.setattr(uvicorn.Server, "main_loop", noting(running, uvicorn.Server.main_loop))
    monkeypatch.setattr(uvicorn.Config, "configure_logging", lambda self: None)

    def start(timeout=30):
        arguments = (versions.Versions(tmp_path / "served", model), "m", "127.0.0.1", 0, timeout)
        thread = threading.Thread(target=server.serve, args=arguments, daemon=True)
        thread.start()
        wait_for(lambda: running)
        stack.callback(thread.join)
        stack.callback(setattr, running[0], "should_exit", True)
        return Client(running[0].servers[0].sockets[0].getsockname()[1], stack)

    with contextlib.ExitStack() as stack:
        yield start


def noting(calls, method):
    return lambda self: calls.append(self) or method(self)


def test_a_stalled_client_is_dropped_and_an_idle_one_is_kept(start):
    client = start(timeout=1)
    idle = client.post([1])
    assert answer_on(idle)[0] == 200
    stalled = [client.send(), client.send(b"POST /v1"), client.send(POST % 100 + b"{")]
    assert all(map(is_dropped, stalled))
    idle.sendall(b"GET /v1/models/m HTTP/1.1\r\nHost: x\r\n\r\n")
    assert answer_on(idle)[0] == 200


def test_a_full_server_drops_the_connection_that_has_waited_longest(start, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 3)
    client = start(timeout=600)
    silent = [client.send() for _ in range(3)]
    assert answer_on(client.post([1]))[0] == 200
    assert is_dropped(silent[0])


def test_stalled_uploads_hold_limited_memory_and_let_small_requests_by(start, monkeypatch):
    monkeypatch.setattr(server, "_MAX_HELD_BYTES", 150_000)
    client = start()
    stalled = [client.send(POST % 200_000 + b" " * 140_000) for _ in range(2)]
    assert answer_on(select.select(stalled, [], [], 30)[0][0])[0] == 503
    assert answer_on(client.post([1] * 10_000))[0] == 200
    for each in stalled:
        each.close()
    wait_for(lambda: answer_on(client.post([1] * 30_000))[0] == 200)


def test_work_is_given_up_when_its_time_is_over_or_its_client_has_left(start, monkeypatch):
    client = start(timeout=1)
    seen = []
    go = threading.Event()
    monkeypatch.setattr(Own, "hook", lambda x: seen.append(x[0]) or go.wait(30))
    leaving = client.post([1] * 3000)
    wait_for(lambda: seen)
    leaving.close()
    client.post([2]).close()
    assert answer_on(client.post([3]))[0] == 504
    go.set()
    assert answer_on(client.post([4]))[0] == 200
    assert seen == [1, 4]


@pytest.mark.parametrize(("error", "status", "told"), [(ValueError, 400, "'x'"), (OSError, 500, "OSError")])
def test_a_models_failure_shows_its_path_only_in_the_log(start, monkeypatch, caplog, error, status, told):
    def fail(x):
        raise error("Not in /home/private/words.txt")

    client = start()
    monkeypatch.setattr(Own, "hook", fail)
    found, text = answer_on(client.post([1]))
    assert found == status and told in text
    assert "private" not in text and "private" in caplog.text


def test_an_export_is_tried_again_after_a_passing_error_and_no_status_has_a_path(model, tmp_path, monkeypatch):
    def fail(folder, model):
        raise OSError(errno.EIO, "Input/output error", str(tmp_path))

    served = versions.Versions(tmp_path / "served", model)
    model.fit(np.ones(4), np.ones(4), steps=1).export(tmp_path / "served")
    damaged = model.fit(np.ones(4), np.ones(4), steps=1).export(tmp_path / "served")
    (tmp_path / damaged / "variables.safetensors").write_bytes(b"cut")
    with monkeypatch.context() as patch:
        patch.setattr(versions, "load_export", fail)
        served.refresh()
    assert served.current[0] == 1 and tmp_path.name not in served.ended[2]
    wait_for(lambda: served.refresh() is not None and served.current[0] == 2)
    assert "variables.safetensors has 3 bytes" in served.ended[3] and tmp_path.name not in served.ended[3]
    monkeypatch.setattr(time, "monotonic", lambda: 1e12)
    assert served.refresh() == []  # Damage does not pass.


@pytest.mark.parametrize(
    ("method", "body", "cause"),
    [
        ("predict", {"inputs": {"a": [0] * 100_000, "b": [0] * 100_000}}, "limit is 100 MB"),
        ("classify", {"examples": [{}] * 50_000, "context": {"a": 0, "b": 0}}, "limit is 100 MB"),
        ("predict", {"inputs": {"a": [0, [1, 2]], "b": [0, 0]}}, "'a' has a row of 2 values"),
    ],
)
def test_a_huge_answer_and_a_list_for_a_number_are_refused(tmp_path, method, body, cause):
    a = np.arange(400.0)
    model = DNNClassifier([2], model_dir=tmp_path / "run").fit({"a": a, "b": -a}, a.astype(int) % 100, max_steps=1)
    with pytest.raises(DataError, match=cause):
        servable.Servable(load_export(model.export(tmp_path / "served"))).answer(method, json.dumps(body).encode())
