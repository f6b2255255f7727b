import json
import re

import numpy as np
import pandas as pd
import pytest

from estimator import BoostedTreesRegressor, DNNRegressor, Ensemble, LinearRegressor, load_export
from estimator import feature_column as fc
from estimator.serving.servable import Servable


def trips(count, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "minutes": rng.lognormal(3, 1, count),
            "share": rng.uniform(0, 1, count),
            "tip": np.where(rng.random(count) < 0.3, np.nan, rng.exponential(2, count)),
            "town": rng.choice(["Lima", "Oslo", "Pune"], count),
            "rider": [f"r{each}" for each in rng.integers(0, 3000, count)],
        }
    )


TRAIN, NEW = trips(2000, 0), trips(600, 1)
DRIFTS = {
    "seconds": ("minutes", NEW.minutes * 60, "another scale"),
    "hours": ("minutes", NEW.minutes / 60, "another scale"),
    "percent": ("share", NEW.share * 100, "another scale"),
    "shouting": ("town", NEW.town.str.upper(), "unseen categories"),
    "new ids": ("rider", "x" + NEW.rider, "unseen categories"),
    "no numbers": ("share", NEW.share.where(NEW.index % 10 == 0), "missing"),
    "no text": ("town", None, "missing"),
}
DECLARED = [
    *(fc.numeric_column(key, default_value=0.0) for key in ("minutes", "tip")),
    fc.bucketized_column("share", [0.5]),
    fc.categorical_column_with_hash_bucket("town", 50),
]
MODELS = {
    "dnn": lambda **options: DNNRegressor([4], **options),
    "declared": lambda **options: LinearRegressor(DECLARED, **options),
    "ensemble": lambda **options: Ensemble([LinearRegressor(), BoostedTreesRegressor()], folds=2, **options),
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    model = MODELS[request.param](model_dir=root / "run").fit(TRAIN, TRAIN.share, batch_size=64, max_steps=2)
    return model.export(root / "export")


def drifted(caplog):
    return re.findall(r"Feature '(\w+)' has drifted", caplog.text)


def serve(export, table):
    servable = Servable(export)
    for row in json.loads(table.to_json(orient="records")):
        servable.answer("predict", json.dumps({"instances": [row]}).encode())


@pytest.mark.parametrize("case", DRIFTS)
def test_a_column_that_has_drifted_draws_one_warning(folder, caplog, case):
    name, values, message = DRIFTS[case]
    export = load_export(folder)

    list(export.predict(NEW))
    for batch_size in (50, None):
        list(export.predict(NEW.assign(**{name: values}), batch_size=batch_size))

    assert drifted(caplog) == [name] * (name in export.columns)
    assert message in caplog.text or name not in export.columns


def test_held_out_sorted_and_single_rows_draw_no_warning(folder, caplog):
    export = load_export(folder)
    for name in NEW:
        for ascending in (True, False):
            table = NEW.sort_values(name, ascending=ascending, na_position="first")
            list(export.predict(table, batch_size=200, iterate_batches=True))
            list(export.predict(table.head(40), iterate_batches=True))
    list(load_export(folder).predict(NEW.head(5).assign(town="Kyiv", minutes=1e6, share=None)))
    assert drifted(caplog) == []


@pytest.mark.parametrize("folder", ["dnn"], indirect=True)
def test_a_server_judges_single_rows_together(folder, caplog):
    export = load_export(folder)

    for name in ("share", "tip"):
        serve(export, NEW.sort_values(name, na_position="first").head(200))
    assert drifted(caplog) == []
    serve(export, NEW.head(150).assign(minutes=NEW.minutes * 60, town="Kyiv"))
    assert sorted(drifted(caplog)) == ["minutes", "town"]


def test_records_and_small_batches_are_judged_together(folder, caplog):
    export = load_export(folder)
    records = NEW.head(150).assign(minutes=NEW.minutes * 60, town=None).to_dict("records")

    for start in range(0, len(records), 3):
        list(export.predict(records[start]))
        list(export.predict(records[start + 1 : start + 3]))

    assert sorted(drifted(caplog)) == ["minutes", "town"]


def test_an_export_lists_its_columns_and_describes_its_training_data(folder):
    export = load_export(folder)
    columns = export.training_data["columns"]

    assert export.columns == list(columns) and set(NEW) - {"rider"} <= set(export.columns)
    assert (export.classes, export.threshold) == ([], None)
    assert (columns["town"]["type"], columns["minutes"]["type"]) == ("category", "number")
    assert columns["tip"]["missing"] == pytest.approx(0.3, abs=0.04)
    assert columns["minutes"]["median"] == pytest.approx(TRAIN.minutes.median(), rel=0.1)


def test_a_matrix_names_the_index_that_has_drifted(tmp_path, caplog):
    x = np.random.default_rng(0).normal(size=(300, 3))
    model = LinearRegressor(model_dir=tmp_path).fit(x, x[:, 0], max_steps=1)

    next(model.predict(x * [1, 1000, 1]))

    assert drifted(caplog) == ["x"] and "at index 1" in caplog.text
