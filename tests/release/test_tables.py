"""Tables that a new run reads better than the first release did are read as before by that release's runs."""

import decimal
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import estimator
from tests.release.test_first_release import ROOT, release  # noqa: F401

PROGRAM = """
import json, logging, sys
import pandas as pd
import estimator

logging.basicConfig(level=logging.INFO)
folder, steps, results = sys.argv[1], int(sys.argv[2]), {}
frame = pd.read_parquet("table.parquet").astype({"shop": "category", "price": float})
frame["fee"] = [None, *pd.read_parquet("table.parquet")["price"][1:]]
for name, table in {
    "csv": estimator.read_csv("table.csv", label="y", batch_size=7, num_epochs=None),
    "parquet": estimator.read_parquet("table.parquet", label="price", batch_size=7, num_epochs=None),
    "pandas": estimator.Dataset.from_arrays(frame.drop(columns="y"), frame["y"]).batch(7).repeat(),
}.items():
    model = estimator.LinearRegressor(model_dir=f"{folder}/{name}", config=estimator.RunConfig(tf_random_seed=0))
    export = estimator.load_export(model.fit(input_fn=table, max_steps=steps).export(f"{folder}/{name}-export"))
    results[name] = [float(row["scores"]) for row in export.predict(next(iter(table))[0])]
print(json.dumps(results))
"""


def python(code, folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(code)}
    return subprocess.run(
        [sys.executable, "-c", *arguments], env=environment, cwd=folder, capture_output=True, text=True
    )


@pytest.fixture
def frame(tmp_path):
    prices = [decimal.Decimal(1_000_001 + 1001 * n).scaleb(-3) for n in range(40)]
    frame = pd.DataFrame({"member": ["TRUE", "FALSE"] * 20, "shop": np.arange(40) % 4, "price": prices})
    frame = frame.assign(day=pd.to_datetime(["2020-01-31", "2020-02-01"] * 20), y=np.arange(40) % 3.0)
    frame.to_csv(tmp_path / "table.csv", index=False)
    frame.to_parquet(tmp_path / "table.parquet")
    return frame


def test_released_runs_go_on_as_before_and_a_warm_start_keeps_their_weights(tmp_path, release, frame):  # noqa: F811
    assert not python(release, tmp_path, PROGRAM, "then", "4").returncode
    shutil.copytree(tmp_path / "then", tmp_path / "now")

    then, now = python(release, tmp_path, PROGRAM, "then", "8"), python(ROOT, tmp_path, PROGRAM, "now", "8")

    assert json.loads(now.stdout) == {name: pytest.approx(each) for name, each in json.loads(then.stdout).items()}
    assert not re.search("chang|differs|WARNING", now.stderr), now.stderr

    x = frame.astype({"shop": "category", "day": str}).drop(columns="y")
    still = estimator.optimizers.SGD(1e-12)
    tuned = estimator.LinearRegressor(None, tmp_path / "tuned", optimizer=still, warm_start_from=tmp_path / "then/csv")
    tuned.fit(x, frame["y"], max_steps=1)
    assert list(tuned.predict_scores(x[:7])) == pytest.approx(json.loads(then.stdout)["csv"])


def test_the_first_release_refuses_only_the_exports_that_it_would_misread(tmp_path, release, frame):  # noqa: F811
    tables = {"truths": frame[["member"]], "dates": frame[["day"]], "text": frame[["day"]].astype(str)}
    for name, x in tables.items():
        estimator.LinearRegressor(model_dir=tmp_path / name).fit(x, frame["y"], max_steps=1).export(tmp_path / "out")
    program = (
        "import estimator\nfor n in 1, 2, 3:\n try: print(type(estimator.load_export(f'out/v00000{n}')).__name__)\n"
        " except estimator.errors.CheckpointError as error: print(str(error).split('. ')[-1])"
    )
    assert python(release, tmp_path, program).stdout.splitlines() == [*["Upgrade estimator-kit."] * 2, "Export"]
