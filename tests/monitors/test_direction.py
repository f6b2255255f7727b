"""A watched metric's best value is its highest or its lowest, as the metric says, and is never guessed."""

import numpy as np
import pytest

from estimator import LinearClassifier, RunConfig, metrics
from monitors import EarlyStopping, ValidationMonitor
from monitors.errors import SettingError
from tests.monitors.scripted import Crash

X = np.random.default_rng(0).normal(size=(200, 4))
Y = (X @ [1, 2, -1, 3] > 1).astype(int)


class Scores(EarlyStopping):
    """Notes each value of its metric."""

    def __init__(self, metric):
        super().__init__(metric, patience=99)
        self.values = []

    def evaluation_end(self, step, name, metrics):
        self.values.append(metrics[self.metric])
        return super().evaluation_end(step, name, metrics)


class Renamed(LinearClassifier):
    def default_metrics(self):
        return super().default_metrics() | {"share": "accuracy"}


class ErrorRate(metrics.Accuracy):
    def result(self, total):
        return 1 - super().result(total)


class StatedErrorRate(ErrorRate):
    higher_is_better = False


def is_right(predictions, labels):
    return predictions["classes"] == labels


def fit(folder, *monitors, max_steps=12):
    model = Renamed(model_dir=folder, config=RunConfig(tf_random_seed=1, save_checkpoints_steps=2))
    return model.fit(X, Y, batch_size=4, max_steps=max_steps, monitors=monitors)


def watching(name, given=None, **options):
    return ValidationMonitor(X, Y, every_n_steps=2, metrics=given, early_stopping_metric=name, **options)


@pytest.mark.parametrize(
    ("name", "given", "stated", "best"),
    [
        ("accuracy", None, None, max),
        ("auc_precision_recall", None, None, max),
        ("share", None, None, max),
        ("mae", ["mae"], None, min),
        ("acc", {"acc": "accuracy"}, None, max),
        ("accuracy", {"accuracy": StatedErrorRate()}, None, min),
        ("right", {"right": is_right}, False, max),
    ],
)
def test_both_monitors_find_the_best_value(tmp_path, name, given, stated, best):
    validator = watching(name, given, early_stopping_metric_minimize=stated)
    scores = Scores(name)
    fit(tmp_path, scores, validator)

    assert validator.best_value == scores.best_value == best(scores.values)
    assert min(scores.values) < max(scores.values)


@pytest.mark.parametrize(
    ("name", "given"),
    [("accuracy", {"accuracy": is_right}), ("errors", {"errors": ErrorRate()}), ("logged/level", None)],
)
def test_a_metric_without_a_direction_is_refused_before_the_first_step(tmp_path, name, given):
    with pytest.raises(SettingError, match="early_stopping_metric_minimize=True if less is"):
        fit(tmp_path, Crash(1), watching(name, given))
    with pytest.raises(SettingError, match=r"EarlyStopping watches .* minimize=True if less is"):
        fit(tmp_path, Crash(1), watching("loss", given), EarlyStopping(name, patience=1))


def test_to_state_the_direction_that_was_known_is_no_edit(tmp_path, caplog):
    first = watching("accuracy")
    fit(tmp_path, first)
    second = watching("accuracy", early_stopping_metric_minimize=False)
    fit(tmp_path, second)

    assert second.best_metrics == first.best_metrics
    assert "minimize" not in caplog.text
