import logging

import numpy as np
import pandas as pd
import pytest

import estimator as E
from estimator import DNNClassifier
from estimator import feature_column as fc
from estimator.errors import ConfigError, DataError
from tests.helpers import CONTINUE, Crash, crash_at, weights_of

SEEDED = E.RunConfig(tf_random_seed=0)
DAYS, LATER = pd.date_range("2019-01-01", periods=400), pd.date_range("2031-03-01", periods=60)
RNG = np.random.default_rng(0)


def reviews(verdicts):
    filler = ["the", "room", "was", "and", "a", "view", "very", "staff", "quite", "hotel"]
    return [f"{' '.join(RNG.choice(filler, 5))} {verdict}" for verdict in verdicts]


X = pd.DataFrame({"sold": DAYS, "review": reviews(RNG.choice(["lovely", "awful"], 400)), "size": RNG.normal(size=400)})
Y = (DAYS.day_of_week > 4) + 2.0 * X["review"].str.endswith("lovely").to_numpy()
BOTH = {"infer_dates": True, "infer_text": True}
NEITHER = dict.fromkeys(BOTH, False)


def linear(folder, x, y=Y, **options):
    return E.LinearRegressor(model_dir=folder, config=SEEDED, **options).fit(x, y, max_steps=2)


def scores(model, x):
    return [row["scores"] for row in model.predict(x)]


@pytest.mark.parametrize("make", [E.LinearClassifier, lambda **options: E.DNNClassifier([16], **options)])
def test_calendar_parts_carry_over_to_later_dates_and_words_to_new_sentences(tmp_path, make):
    model = make(model_dir=tmp_path / "dates", config=SEEDED)
    model.fit({"sold": DAYS}, DAYS.day_of_week > 4, batch_size=64, max_steps=300)
    assert model.evaluate({"sold": LATER}, LATER.day_of_week > 4)["accuracy"] == 1

    model = make(model_dir=tmp_path / "text", config=SEEDED)
    model.fit(X[["review"]], Y > 1, batch_size=64, max_steps=150)
    assert list(model.predict_classes({"review": ["Simply LOVELY!", "An awful, awful night"]})) == [True, False]


def test_text_without_spaces_has_words_too(tmp_path):
    texts = [f"第{number}号房间的服务{'很好' if number % 2 else '太差'}" for number in range(40)]
    model = E.LinearClassifier(model_dir=tmp_path, infer_text=True).fit({"a": texts}, [0, 1] * 20, max_steps=50)
    assert list(model.predict_classes({"a": ["早餐很好", "早餐太差"]})) == [1, 0]


@pytest.mark.parametrize(
    "spelling",
    [
        *(
            "%Y-%m-%d",
            "%Y/%m/%d",
            "%d/%m/%Y",
            "%m/%d/%Y",
            "%d.%m.%y",
            "%d-%b-%y",
            "%B %d, %Y",
            "%A, %d %B %Y",
            "%Y%m%d",
        ),
        *("%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%d 00:00+05:30", "%m/%d/%Y %I:%M %p", "%a, %d %b %Y %H:%M:%S GMT"),
    ],
)
def test_dates_mean_the_same_in_the_usual_spellings(tmp_path, spelling, caplog):
    pd.DataFrame({"sold": DAYS.strftime(spelling)}).to_csv(tmp_path / "a.csv", index=False)
    x, _ = next(iter(E.read_csv(tmp_path / "a.csv", batch_size=400)))
    model = linear(tmp_path / "text", x, infer_dates=True)
    expected = scores(linear(tmp_path / "dates", X[["sold"]], infer_dates=True), X)
    assert scores(model, x) == scores(model, X) == expected and not caplog.text


def test_an_ambiguous_order_of_day_and_month_is_refused_unless_the_data_is_monthly(tmp_path, caplog):
    with pytest.raises(DataError, match="no date shows whether the day or the month comes first"):
        linear(tmp_path / "week", {"sold": ["01/03/2020", "02/03/2020"]}, [0, 1])
    model = linear(tmp_path / "a", {"sold": ["02/01/2020", "03/01/2020"]}, [0, 1])
    assert "day and month are ambiguous, as in '02/01/2020'. The model reads the month first" in caplog.text
    with pytest.raises(DataError, match="'25/12/2020', whose order of day and month is not month first"):
        scores(model, {"sold": "25/12/2020"})
    with pytest.raises(DataError, match="'01/02/2020', whose order of day and month is ambiguous"):
        scores(linear(tmp_path / "b", X, infer_dates=True), X.assign(sold="01/02/2020"))

    linear(tmp_path / "c", {"sold": ["25/12/2020", "12/25/2020"]}, [0, 1], infer_dates=True)
    assert "with the day first and with the month first" in caplog.text


def test_a_warm_start_settles_an_order_that_the_new_data_leaves_open(tmp_path):
    x = pd.DataFrame({"sold": DAYS.strftime("%d/%m/%Y")})
    source = linear(tmp_path / "source", x, infer_dates=True)
    options = {"infer_dates": True, "warm_start_from": tmp_path / "source", "optimizer": E.optimizers.SGD(1e-12)}
    assert scores(linear(tmp_path / "tuned", x[31:40], Y[31:40], **options), x) == pytest.approx(scores(source, x))


def test_a_stray_word_among_dates_is_missing_and_reported(tmp_path, caplog):
    model = linear(tmp_path, {"sold": ["unknown", *DAYS[1:].strftime("%Y-%m-%d")]}, infer_dates=True)
    assert "holds 'unknown', which is no date" in caplog.text
    assert scores(model, {"sold": "unknown"}) == scores(model, {"sold": None})


@pytest.mark.parametrize("sold", [DAYS, DAYS.tz_localize("Europe/Oslo"), DAYS.strftime("%d/%m/%Y"), DAYS.to_period()])
def test_without_the_options_training_goes_on_without_dates_and_text(tmp_path, sold, caplog):
    model = linear(tmp_path, X.assign(sold=sold), **NEITHER)
    assert len(scores(model, X[["size"]])) == 400
    assert "'sold' looks like an id" in caplog.text and "'review' looks like an id" in caplog.text


def test_the_readings_survive_a_crash_an_export_and_a_warm_start(tmp_path, caplog):
    def make(folder, **options):
        config = SEEDED.replace(save_checkpoints_steps=5, save_checkpoints_secs=None)
        return E.DNNLinearCombinedRegressor(tmp_path / folder, dnn_hidden_units=[4], config=config, **options)

    def train(folder, *monitors):
        return make(folder, **BOTH).fit(X, Y, batch_size=32, max_steps=12, monitors=monitors)

    with pytest.raises(Crash):
        train("resumed", crash_at(7))
    model = train("straight")
    assert weights_of(train("resumed")) == weights_of(model)

    expected, export = scores(model, X), model.export(tmp_path / "export")
    with caplog.at_level(logging.INFO):
        assert scores(E.load_export(export), X) == scores(make("straight"), X) == expected
    assert "hanged" not in caplog.text


def test_named_features_are_read_so_beside_given_columns(tmp_path):
    columns = ["sold", "review", fc.numeric_column("size")]
    expected = scores(linear(tmp_path / "run", X, feature_columns=columns, **BOTH), X)
    assert scores(E.LinearRegressor(columns, tmp_path / "run", **BOTH), X) == expected
    assert scores(E.LinearRegressor(columns, tmp_path / "warm", warm_start_from=tmp_path / "run"), X) == expected


def test_an_option_that_could_have_no_effect_is_refused(tmp_path):
    linear(tmp_path, X, **NEITHER)
    with pytest.raises(ConfigError, match="infer_dates is set, but the saved model's columns were inferred without"):
        E.LinearRegressor(model_dir=tmp_path, config=CONTINUE, infer_dates=True).fit(X, Y, max_steps=3)
    with pytest.raises(ConfigError, match="infer_text acts on inferred columns"):
        E.LinearRegressor([fc.numeric_column("size")], infer_text=True)


def test_the_options_work_from_yaml(tmp_path, caplog):
    X.assign(y=Y).to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "job.yaml").write_text(
        "model_dir: run\nestimator: {type: LinearRegressor, infer_dates: true, infer_text: true}\n"
        "train: {input: {type: csv, path: a.csv, label: y}, max_steps: 2}\n"
    )
    with caplog.at_level(logging.INFO):
        E.load_experiment(tmp_path / "job.yaml").train()
    assert "'review': hashed words" in caplog.text and "the date's weekday" in caplog.text


def test_a_warm_start_on_more_rows_keeps_the_table_of_words(tmp_path):
    def train(rows, **options):
        x = {"note": np.array([f"one of many {row}" for row in range(rows)])}
        model = DNNClassifier(hidden_units=[2], **options).fit(x, np.arange(rows) % 2, max_steps=1)
        return model.get_variable_value("dnn/input_from_feature_columns/note:words_embedding/weights")

    assert train(400, model_dir=tmp_path).shape == train(900, warm_start_from=tmp_path).shape == (1200, 16)
