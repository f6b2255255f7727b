"""Secrets stay out of what is stored and printed. All of these are made up."""

import json
from pathlib import Path

import pytest
import yaml

from estimator import load_experiment
from estimator.cli import main
from estimator.run import Setup
from estimator.run.upgrade import upgrade

CODE = """
import os
import numpy as np
from estimator import Dataset, Estimator

open("imported", "w").close()

class Line(Estimator):
    def build(self, features, context):
        return {"w": np.zeros(1)}

    def forward(self, variables, features, context):
        return {"scores": features["x"] * variables["w"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2

def rows(source: str, password: str = "made-up-default"):
    def input_fn():
        assert source and password
        yield from Dataset.from_arrays(np.ones(16), np.ones(16)).batch(8)

    return input_fn
"""
CONFIG = """
model_dir: run
run_config: {tf_random_seed: 1}
estimator: {type: own.py:Line, params: {api_token: made-up-token}}
train: {input: {type: own.py:rows, source: "postgresql://reader:made-up-password@db/sales"}, max_steps: 2}
eval: {input: {type: own.py:rows, source: here}}
export: {}
"""


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(CODE)
    Path("job.yaml").write_text(CONFIG)


def files_with_secrets():
    return [path for path in Path("run").rglob("*") if path.is_file() and b"made-up" in path.read_bytes()]


def test_secrets_are_not_stored_and_new_ones_are_no_edit(capsys):
    secrets = {
        "HF_TOKEN": "made-up",
        "db_password": "<made-up>",
        "mirror": "db://me@corp:made-up?@host/a",
        "apiKey": "made-up",
        "key": "sk-made-up-" + "aB3" * 16,
        "flags": ["hf_" + "aB" * 17 + " ghp_" + "aB3" * 12],
        "aws_secret_access_key": "made-up",
        "headers": {"Authorization": "Basic made-up", "X-Api-Key": "made-up"},
        "pairs": [["Authorization", "Basic made-up"], ["X-Api-Key", "made-up"]],
        "words": ["fetch", "--token", "made-up", "--quiet"],
        "command": "fetch --password made-up --quiet",
        "secret_key_base": "made-up",
        "credentials": {"pass": "made-up"},
        "auth": ["me", "made-up"],
        "dsn": "host=db password=made-up user=me",
        "urls": ["https://made-up@host/a", "https://host/a?v=1&X-Amz-Signature=made-up", "db://me:a/@made-up@host"],
    }
    given = [f"estimator.params={json.dumps(secrets)}", "train.input.password=made-up"]
    assert main(["train", "job.yaml", *given]) == 0
    renewed = [each.replace("made-up", "made-up-anew") for each in given]
    assert main(["train", "job.yaml", *renewed, "train.max_steps=4"]) == 0
    assert main(["evaluate", "job.yaml", *given, "estimator.params.HF_TOKEN=null"]) == 0
    assert files_with_secrets() == []
    assert "aBa" not in Path("run/resolved.yaml").read_text()
    assert "made-up" not in str(capsys.readouterr())


def test_settings_that_only_look_like_secrets_are_kept(capsys):
    params = {"tokenizer": "bert", "max_tokens": 4096, "pad_token": "PAD", "key": "age", "use_auth_token": True}
    params |= {
        "vocabulary": {"token": 1234, "secret": 5},
        "types": {"password": "str"},
        "page": "http://host:80/@a?v=1",
    }
    params["name"] = "sk-learn-baseline"
    params["part"] = "table/token=a/rows"
    given = f"estimator.params={json.dumps(params)}"
    assert main(["train", "job.yaml", given]) == 0
    assert yaml.safe_load(Path("run/resolved.yaml").read_text())["estimator"]["params"] == params
    assert main(["train", "job.yaml", given, "estimator.params.pad_token=NONE"]) == 2
    assert "params.pad_token: PAD -> NONE" in capsys.readouterr().err


def test_a_command_asks_for_the_secrets_that_it_needs(capsys):
    assert main(["train", "job.yaml"]) == 0
    token = "estimator.params.api_token=made-up"
    assert main(["evaluate", "run/resolved.yaml"]) == 2
    assert "estimator.params.api_token=VALUE" in capsys.readouterr().err
    assert main(["evaluate", "run/resolved.yaml", token]) == 0
    assert main(["train", "run/resolved.yaml", token]) == 2
    assert "train.input.source=VALUE" in capsys.readouterr().err
    given = [token, "train.input.source=postgresql://reader:made-up@db/sales"]
    assert main(["train", "run/resolved.yaml", *given]) == 0
    assert main(["replay", "run", "--step", "2", "--save-as", "fork", *given]) == 0
    assert "made-up" not in str(capsys.readouterr())


@pytest.mark.parametrize("override", ["train.api_key=made-up", "train={input: 1, token: made-up}"])
def test_an_error_does_not_quote_a_secret(override, capsys):
    assert main(["train", "job.yaml", override]) == 2
    assert "made-up" not in capsys.readouterr().err


def test_a_secret_that_an_older_release_stored_is_dropped_as_it_is_read():
    note = {"step": 1, "kind": "setting", "text": "Changed in the model: params.token: None -> made-up"}
    run = {"seed": 1, "setup": {"the model": {"params.token": "made-up"}}, "history": [note]}
    setup = upgrade("record", {"run": run}, 2)["setup"]
    assert "made-up" not in json.dumps(setup)
    assert Setup.from_json(setup).diff(Setup(1, {"model": {"params.token": "None"}})) == []


def test_a_sweep_stores_no_secret_and_takes_a_new_one():
    sweep = "sweep={parameters: {estimator.params.store: [{token: made-up, name: a}]}}"
    assert main(["sweep", "job.yaml", sweep]) == 0
    renewed = [sweep.replace("made-up", "made-up-anew"), "train.input.source=postgresql://reader:new@db/sales"]
    assert main(["sweep", "job.yaml", *renewed]) == 0
    assert files_with_secrets() == []


def test_inspect_runs_none_of_a_configs_code():
    load_experiment("job.yaml").train()
    Path("imported").unlink()
    Path("other.py").write_text(CODE)
    Path("job.yaml").write_text(CONFIG.replace("own.py", "other.py"))
    assert main(["inspect", "job.yaml"]) == 0
    assert not Path("imported").exists()
