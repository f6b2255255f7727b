"""Unless a reader is told otherwise, training shuffles and repeats up to its limit, and all else is one pass."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from estimator import (
    Ensemble,
    FixedLenFeature,
    LinearRegressor,
    RunConfig,
    TextLineReader,
    TFRecordWriter,
    load_experiment,
    read_batch_examples,
    read_batch_record_features,
    read_csv,
    read_excel,
    read_jsonl,
    read_parquet,
)
from estimator.errors import ConfigError, SetupChanged
from monitors import StopAtStep, ValidationMonitor

VALUES = np.arange(30) / 10
TABLE = pd.DataFrame({"a": VALUES, "y": VALUES})
BATCH = 8
EPOCH = 4  # Steps.


def csv(**options):
    TABLE.to_csv("rows.csv", index=False)
    return read_csv("rows.csv", label="y", batch_size=BATCH, **options)


def parquet(**options):
    TABLE.to_parquet("rows.parquet")
    return read_parquet("rows.parquet", label="y", batch_size=BATCH, **options)


def jsonl(**options):
    TABLE.to_json("rows.jsonl", orient="records", lines=True)
    return read_jsonl("rows.jsonl", label="y", batch_size=BATCH, **options)


def excel(**options):
    TABLE.to_excel("rows.xlsx", index=False)
    return read_excel("rows.xlsx", label="y", batch_size=BATCH, **options)


def tfrecord(shuffle=None, **options):
    with TFRecordWriter("rows.tfrecord") as writer:
        for value in VALUES:
            writer.write({"a": value, "y": value})
    features = dict.fromkeys("ay", FixedLenFeature([], "float32"))
    return read_batch_record_features("rows.tfrecord", BATCH, features, shuffle, label="y", **options)


def parse(line):
    return {"a": float(line)}, float(line)


def text(shuffle=None, **options):
    np.savetxt("rows.txt", VALUES)
    return read_batch_examples("rows.txt", BATCH, TextLineReader, shuffle, parse_fn=parse, **options)


every_reader = pytest.mark.parametrize("read", [csv, parquet, jsonl, excel, tfrecord, text])
both_kinds = pytest.mark.parametrize("read", [csv, tfrecord])


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def regressor(folder="run"):
    return LinearRegressor(model_dir=folder, config=RunConfig(tf_random_seed=1))


def weights(model):
    return {name: model.get_variable_value(name).tolist() for name in model.get_variable_names()}


def unchanged(features, labels):
    return features, labels


@every_reader
def test_one_dataset_serves_training_evaluation_and_prediction(read):
    rows = read()
    model = regressor().fit(input_fn=lambda: rows.map(unchanged), max_steps=10)
    told = regressor("told").fit(input_fn=read(shuffle=True, num_epochs=None), max_steps=10)

    assert model.outcome.step == 10
    assert weights(model) == weights(told)
    assert model.evaluate(input_fn=rows)["examples"] == len(VALUES)
    expected = list(model.predict_scores({"a": VALUES}))
    np.testing.assert_allclose(list(model.predict_scores(input_fn=rows)), expected, atol=1e-5)


@both_kinds
@pytest.mark.parametrize("num_epochs", [None, 1, 3])
def test_without_a_last_step_training_makes_its_epochs_shuffled(read, num_epochs):
    model = regressor().fit(input_fn=read(), num_epochs=num_epochs)
    told = regressor("told").fit(input_fn=read(shuffle=True, num_epochs=num_epochs or 1))

    assert model.outcome.step == EPOCH * (num_epochs or 1)
    assert weights(model) == weights(told)
    assert model.replay(model.outcome.step, input_fn=read(), num_epochs=num_epochs).faithful


@both_kinds
def test_what_the_caller_says_holds(read):
    ordered = regressor("ordered").fit(input_fn=read(shuffle=False), max_steps=6)
    assert ordered.outcome.step == 6
    np.testing.assert_allclose(ordered.replay(1, input_fn=read(shuffle=False)).batch[0]["a"], VALUES[:BATCH])

    assert regressor("once").fit(input_fn=read(num_epochs=1), max_steps=50).outcome.step == EPOCH
    assert regressor("twice").fit(input_fn=read().repeat(2), max_steps=50).outcome.step == 2 * EPOCH
    assert regressor("fit").fit(input_fn=read(), num_epochs=1, max_steps=50).outcome.step == EPOCH


def test_a_monitor_that_stops_is_a_limit():
    rows = csv()
    assert regressor("step").fit(input_fn=rows, monitors=[StopAtStep(last_step=9)]).outcome.step == 9

    watching = ValidationMonitor(input_fn=rows, every_n_steps=2)
    assert regressor("watched").fit(input_fn=rows, monitors=[watching]).outcome.step == EPOCH

    stopping = ValidationMonitor({"a": VALUES}, -VALUES, every_n_steps=2, early_stopping_rounds=10)
    assert regressor("early").fit(input_fn=rows, monitors=[stopping]).outcome.stopped_by


@both_kinds
def test_a_repeating_run_resumes_and_replays_and_spelling_out_its_defaults_is_no_edit(read):
    regressor().fit(input_fn=read(), max_steps=6)
    resumed = regressor().fit(input_fn=read(shuffle=True, num_epochs=None), max_steps=11)

    assert weights(resumed) == weights(regressor("straight").fit(input_fn=read(), max_steps=11))
    assert resumed.replay(10, input_fn=read()).faithful
    with pytest.raises(SetupChanged, match="shuffle"):
        regressor().fit(input_fn=read(shuffle=False), max_steps=12)


@both_kinds
def test_predictions_of_a_shuffled_input_are_refused(read):
    rows = read(shuffle=True)
    model = regressor().fit(input_fn=rows)
    with pytest.raises(ConfigError, match="is shuffled, so predictions would not line up"):
        next(model.predict(input_fn=rows))


def test_predictions_of_a_shuffling_loader_come_with_a_warning(caplog):
    data = pytest.importorskip("torch.utils.data")
    model = regressor().fit(input_fn=csv())
    next(model.predict(data.DataLoader([{"a": each} for each in VALUES], BATCH, shuffle=True)))
    assert "not in the order of its dataset" in caplog.text


def test_an_ensemble_shuffles_and_repeats():
    def predictions(folder, rows):
        model = Ensemble([LinearRegressor()], folds=2, model_dir=folder, config=RunConfig(tf_random_seed=1))
        model.fit(input_fn=rows, max_steps=7)
        assert model.outcome.step == 2 * 7
        return [each["scores"] for each in model.predict({"a": VALUES})]

    assert predictions("run", csv()) == predictions("told", csv(shuffle=True, num_epochs=None))


@pytest.mark.parametrize(("max_steps", "steps"), [("null", EPOCH), (9, 9)])
def test_a_config_trains_as_python_does(max_steps, steps):
    expected = regressor("python").fit(input_fn=csv(shuffle=True, num_epochs=None), max_steps=steps)
    Path("config.yaml").write_text(
        "model_dir: run\nrun_config: {tf_random_seed: 1}\nestimator: {type: LinearRegressor}\n"
        f"train: {{input: {{type: csv, path: rows.csv, label: y, batch_size: {BATCH}}}, max_steps: {max_steps}}}\n"
    )
    assert weights(load_experiment("config.yaml").train()) == weights(expected)
    assert load_experiment("run/resolved.yaml").train().outcome.steps_run == 0


def test_a_record_reader_may_be_given_more_epochs_and_threads():
    regressor().fit(input_fn=tfrecord(num_epochs=1))
    more = tfrecord(num_epochs=2, reader_num_threads=2, parser_num_threads=2)
    assert regressor().fit(input_fn=more).outcome.step == 2 * EPOCH


def test_another_size_of_the_shuffles_blocks_is_an_edit():
    regressor().fit(input_fn=tfrecord(), max_steps=2)
    with pytest.raises(SetupChanged, match="shuffle_blocks"):
        regressor().fit(input_fn=tfrecord(read_batch_size=4), max_steps=4)
