"""An Ensemble cross-validates honestly, blends by what it found, and is as safe to rerun as any model."""

import numpy as np
import pytest
import torch
from torch import nn

from estimator import (
    DNNClassifier,
    DNNRegressor,
    Ensemble,
    LinearClassifier,
    LinearRegressor,
    RunConfig,
    load_export,
    load_variable,
)
from estimator.backends.torch import TorchEstimator
from estimator.cli import main
from estimator.errors import ConfigError, DataError
from estimator.optimizers import Adam
from monitors import BaseMonitor, ValidationMonitor
from tests.helpers import Crash, LeastSquares, Noisy, files_in, make_rows


def make(folder, members=None, **options):
    members = members or [LinearRegressor(optimizer=Adam(0.05)), DNNRegressor([16], optimizer=Adam(0.02))]
    config = RunConfig(tf_random_seed=1, save_checkpoints_steps=30)
    return Ensemble(members, **{"folds": 3, "patience": 2} | options, model_dir=folder, config=config)


def scores(model, x):
    return np.array([row["scores"] for row in model.predict(x)])


class Seen(BaseMonitor):
    """Notes the ids that each run trains on."""

    def __init__(self):
        self.ids = {}

    def step_begin(self, step):
        super().step_begin(step)
        return ["batch"]

    def step_end(self, step, output):
        super().step_end(step, output)
        self.ids.setdefault(self.session.model_dir.name, set()).update(output["batch"][0]["id"].tolist())


def test_the_blend_favours_the_better_member_and_its_export_predicts_alike(tmp_path):
    x, _ = make_rows(300)
    y = np.abs(x[:, 0]) + x[:, 1]
    model = make(tmp_path / "run").fit(x, y, batch_size=32, max_steps=300)

    report = model.cross_validation
    linear, network, blend = (report[name]["metrics"]["loss"] for name in ("LinearRegressor", "DNNRegressor", "blend"))
    assert report["DNNRegressor"]["weight"] > 0.8
    assert blend["mean"] <= network["mean"] * 1.001 < linear["mean"] / 3
    assert len(blend["folds"]) == 3 and blend["std"] == pytest.approx(np.std(blend["folds"], ddof=1))
    assert model.evaluate(x, y)["loss"] == pytest.approx(np.mean((scores(model, x) - y) ** 2), rel=1e-4)
    np.testing.assert_array_equal(scores(load_export(model.export(tmp_path / "export")), x), scores(model, x))


def test_one_member_of_your_own_is_cross_validation(tmp_path):
    x, y = make_rows(90)
    model = make(tmp_path / "run", [LeastSquares(optimizer=Adam(0.1))]).fit(x, y, batch_size=10, max_steps=200)
    folds = sorted((tmp_path / "run/0-LeastSquares").iterdir())
    best = [
        next(LeastSquares(model_dir=each).predict(x, checkpoint_path="best", iterate_batches=True)) for each in folds
    ]

    assert list(model.cross_validation) == ["LeastSquares"]
    np.testing.assert_allclose(scores(model, x), np.mean([each["scores"] for each in best], axis=0))
    loaded = load_export(model.export(tmp_path / "export"), model=Ensemble([LeastSquares()]))
    np.testing.assert_array_equal(scores(loaded, x), scores(model, x))


def test_classes_are_named_and_a_class_of_one_row_stops_no_fold(tmp_path):
    x, y = make_rows(120)
    labels = np.where(y > 0, "up", "down").astype(object)
    labels[7] = "odd"
    members = [LinearClassifier(), DNNClassifier([8])]
    model = make(tmp_path, members).fit(x, labels, batch_size=20, max_steps=100)
    found = next(model.predict(x, iterate_batches=True))
    assert (found["classes"] == np.array(["down", "odd", "up"])[found["probabilities"].argmax(axis=1)]).all()
    assert model.cross_validation["blend"]["metrics"]["accuracy"]["mean"] > 0.85
    chances = found["probabilities"][np.arange(120), np.unique(labels, return_inverse=True)[1]]
    assert model.evaluate(x, labels)["loss"] == pytest.approx(-np.log(chances).mean(), rel=1e-4)


@pytest.mark.parametrize("option", ["split_group", "split_time"])
def test_folds_follow_a_group_or_time(tmp_path, option):
    x, y = make_rows(80)
    ids = np.random.default_rng(0).permutation(80)
    key = ids // 10 if option == "split_group" else (np.datetime64("2024-01-01") + ids).astype(str)
    seen = Seen()
    make(tmp_path, [Noisy()], **{option: "key"}).fit({"x": x, "id": ids, "key": key}, y, max_steps=2, monitors=[seen])
    if option == "split_time":
        *scored, one, other = seen.ids.values()
        assert scored == [set(range(end)) for end in (20, 40, 60)]
        assert one | other == set(range(80))
    else:
        held_out = [set(range(80)) - each for each in seen.ids.values()]
        assert sorted(id for each in held_out for id in each) == list(range(80))
        assert all(len(each) == 10 * len({id // 10 for id in each}) for each in held_out)


def test_a_rerun_ends_with_the_same_bits_and_then_changes_no_file(tmp_path):
    x, y = make_rows(90)

    class Crashes(BaseMonitor):
        steps = 0

        def step_end(self, step, output):
            super().step_end(step, output)
            Crashes.steps += 1
            if Crashes.steps % 70 == 0:
                raise Crash

    straight = make(tmp_path / "straight").fit(x, y, batch_size=10, max_steps=80)
    for _ in range(30):
        try:
            resumed = make(tmp_path / "resumed").fit(x, y, batch_size=10, max_steps=80, monitors=[Crashes()])
            break
        except Crash:
            continue
    assert Crashes.steps > 210
    np.testing.assert_array_equal(scores(resumed, x), scores(straight, x))
    assert resumed.cross_validation == straight.cross_validation

    before = files_in(tmp_path / "straight")
    assert make(tmp_path / "straight").fit(x, y, batch_size=10, max_steps=80).outcome.steps_run == 0
    for changed in [{"folds": 4}, {}]:
        with pytest.raises(ConfigError, match="may have been trained on"):
            make(tmp_path / "straight", **changed).fit(x, y if changed else y + 1, batch_size=10, max_steps=99)
    assert files_in(tmp_path / "straight") == before

    longer = make(tmp_path / "longer").fit(x, y, batch_size=10, max_steps=30).fit(x, y, batch_size=10, max_steps=80)
    np.testing.assert_array_equal(scores(longer, x), scores(straight, x))


class Torch(TorchEstimator):
    def build(self, features, context):
        return self.params.get("net") or nn.Linear(3, 1)

    def forward(self, variables, features, context):
        return {"scores": variables(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return torch.square(predictions["scores"] - labels)


def test_a_torch_member_blends_with_a_canned_one_unless_the_folds_would_share_its_module(tmp_path):
    x, y = make_rows(60)
    model = make(tmp_path / "a", [Torch(), LinearRegressor(optimizer=Adam(0.1))]).fit(x, y, max_steps=60)
    assert model.evaluate(x, y)["loss"] < 0.1
    assert load_variable(tmp_path / "a", "blend").sum() == pytest.approx(1)
    with pytest.raises(ConfigError, match="an earlier run or fold has trained"):
        make(tmp_path / "b", [Torch(params={"net": nn.Linear(3, 1)})]).fit(x, y, max_steps=2)


def test_what_cannot_work_is_refused(tmp_path):
    x, y = make_rows()
    for arguments, message in [
        ({"input_fn": lambda: [(x, y)]}, "must be arrays"),
        ({"x": x, "y": y, "steps": 3}, "no steps of its own"),
        ({"x": x, "y": y, "monitors": [ValidationMonitor(x, y)]}, "give it a name"),
    ]:
        with pytest.raises(ConfigError, match=message):
            make(tmp_path).fit(**arguments)
    with pytest.raises(DataError, match="too few different values of 'g'"):
        make(tmp_path, split_group="g").fit({"x": x, "g": y > 0}, y)
    with pytest.raises(ConfigError, match="no output in common"):
        make(tmp_path, [LinearRegressor(), LinearClassifier()]).fit(x, y > 0, max_steps=2)


def test_a_config_trains_reports_exports_and_predicts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savetxt("t.csv", np.column_stack(make_rows(100)), "%.4f", ",", header="a,b,c,y", comments="")
    (tmp_path / "c.yaml").write_text("""
        model_dir: run
        estimator:
          type: Ensemble
          folds: 2
          members: [{type: LinearRegressor}, {type: DNNRegressor, hidden_units: [4]}]
        train: {input: {type: csv, path: t.csv, label: y, batch_size: 10, split: [0, 0.8]}, max_steps: 60}
        eval: {input: {type: csv, path: t.csv, label: y, split: [0.8, 1]}}
        export: {}
    """)
    assert main(["train", "c.yaml"]) == 0
    printed, before = capsys.readouterr().out, files_in(tmp_path / "run")
    assert "±" in printed and "blend" in printed
    assert main(["train", "run/resolved.yaml"]) == 0
    assert (capsys.readouterr().out, files_in(tmp_path / "run")) == (printed, before)
    assert main(["predict", "run/export", "--input", "t.csv", "--output", "p.csv"]) == 0
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 101
    assert main(["inspect", "run"]) == 0
    assert "eval_out_of_fold" in capsys.readouterr().out


def test_the_members_warn_once_between_them_of_what_is_no_date(tmp_path, caplog):
    days = (np.datetime64("2020-01-01") + np.arange(60)).astype(str)
    model = make(tmp_path / "run", [LinearRegressor(infer_dates=True)]).fit({"sold": days}, np.arange(60), max_steps=5)
    scores(load_export(model.export(tmp_path / "served")), {"sold": ["soon"]})
    assert caplog.text.count("which is no date") == 1
