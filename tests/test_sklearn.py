import logging
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from estimator import (
    BoostedTreesClassifier,
    Dataset,
    DNNClassifier,
    DNNRegressor,
    Ensemble,
    SKCompat,
    list_checkpoints,
    load_export,
)
from estimator.optimizers import Adam
from monitors import ValidationMonitor
from tests.helpers import LeastSquares, files_in, make_rows

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Unlike a weight, a repeated row changes batches and scaling.",
    "check_sample_weight_equivalence_on_sparse_data": "Likewise.",
}
X, SCORES = make_rows(90)
LABELS = np.where(SCORES > 0, "up", "down")


@pytest.mark.parametrize("kind", [DNNClassifier, DNNRegressor])
def test_it_passes_the_checks_of_scikit_learn(kind):
    wrapped = SKCompat(kind([16], optimizer=Adam(0.1)), max_steps=30, batch_size=None)

    results = check_estimator(wrapped, expected_failed_checks=EXPECTED_FAILURES, on_fail=None, on_skip=None)

    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}
    assert {result["check_name"] for result in results if result["status"] == "xfail"} == set(EXPECTED_FAILURES)


def test_a_grid_search_over_a_pipeline_varies_the_model_and_leaves_no_folder(tmp_path, monkeypatch):
    pipeline = make_pipeline(StandardScaler(), SKCompat(DNNClassifier([4]), max_steps=40, random_state=0))
    grid = {"skcompat__estimator__hidden_units": [[8]], "skcompat__estimator__optimizer": [Adam(1e-9), Adam(0.05)]}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, LABELS)

    assert search.best_params_["skcompat__estimator__optimizer"] == Adam(0.05)
    assert search.best_estimator_[-1].estimator.hidden_units == [8]
    assert search.score(X, LABELS) > 0.9
    assert list(tmp_path.iterdir()) == []


def test_each_fit_starts_afresh_and_leaves_the_model_dir_as_it_was(tmp_path):
    model = DNNClassifier([4], model_dir=tmp_path).fit(X, LABELS, max_steps=3)
    before, wrapped = files_in(tmp_path), SKCompat(model, max_steps=20, random_state=1)

    once = clone(wrapped).fit(X, LABELS).predict_proba(X)
    again = wrapped.fit(X[:, :2], SCORES > 1).fit(X, LABELS).predict_proba(X)

    np.testing.assert_array_equal(once, again)
    assert before.items() <= files_in(tmp_path).items()
    assert [len(list_checkpoints(run)) for run in tmp_path.glob("fit-*")] == [1, 1, 1]


def test_a_pickle_of_a_model_on_a_table_predicts_the_same_in_another_process():
    table = pd.DataFrame(X, columns=["a", "b", "c"]).assign(kind=LABELS)
    wrapped = SKCompat(DNNRegressor([4]), max_steps=10).fit(table, SCORES)
    code = "import pickle, sys; model, x = pickle.load(sys.stdin.buffer); print(model.predict(x).tolist())"

    expected = wrapped.predict(table).tolist()
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps((wrapped, table)), capture_output=True)

    assert done.stdout.decode().strip() == str(expected), done.stderr.decode()


def test_a_sparse_matrix_gives_what_its_dense_form_does():
    matrix, y = TfidfVectorizer().fit_transform(["warm bright room", "cold dark room"] * 10), [1, 0] * 10
    wrapped = SKCompat(DNNClassifier([8]), max_steps=20, random_state=0)

    expected = wrapped.fit(matrix.toarray(), y).predict_proba(matrix.toarray())

    np.testing.assert_array_equal(wrapped.fit(matrix, y).predict_proba(matrix.tocsc()), expected)
    assert wrapped.score(matrix, y) == 1


@pytest.mark.parametrize("labels", [LABELS, np.where(SCORES > 0, 1, 2)], ids=["text", "from 1"])
@pytest.mark.parametrize("form", ["arrays", "Dataset"])
def test_validation_data_has_the_labels_of_y(labels, form):
    class Recording(ValidationMonitor):
        def end(self, session=None):
            super().end(session)
            accuracies.append(self.best_metrics["accuracy"])

    accuracies, table = [], pd.DataFrame(X, columns=["a", "b", "c"])
    data = {"x": table, "y": labels} if form == "arrays" else {"input_fn": Dataset.from_arrays(table, labels).batch(32)}
    wrapped = SKCompat(DNNClassifier([8]), max_steps=60, monitors=[Recording(**data, every_n_steps=60)], random_state=0)

    wrapped.fit(table, labels, sample_weight=np.ones(len(table)))

    assert accuracies == [pytest.approx(wrapped.score(table, labels))] and accuracies[0] > 0.9


def test_a_model_of_ones_own_has_to_name_its_task():
    model = LeastSquares(optimizer=Adam(0.1))

    with pytest.raises(ValueError, match="task must be 'classification' or 'regression'"):
        SKCompat(model).fit(X, SCORES)
    assert SKCompat(model, max_steps=100, task="regression").fit(X, SCORES).score(X, SCORES) > 0.95


def test_a_misspelt_parameter_is_refused():
    with pytest.raises(ValueError, match="no argument 'hidden'"):
        SKCompat(DNNClassifier([4])).set_params(estimator__hidden=[2])


def test_importing_the_package_does_not_import_scikit_learn():
    code = "import sys; from estimator import *; sys.exit('sklearn' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("kind", "y"), [(DNNClassifier, LABELS), (DNNRegressor, SCORES)])
def test_an_ensemble_has_the_task_of_its_members(kind, y):
    wrapped = SKCompat(Ensemble([kind([8], optimizer=Adam(0.05))], folds=2), max_steps=30, random_state=0)
    assert wrapped.fit(X, y).score(X, y) > 0.7


def test_trees_with_default_settings_stop_before_they_overfit():
    x = np.random.default_rng(0).normal(size=(1600, 4))
    y = np.random.default_rng(1).random(1600) < 1 / (1 + np.exp(-x[:, 0]))

    wrapped = SKCompat(BoostedTreesClassifier(), random_state=0).fit(x[:600], y[:600])

    assert log_loss(y[600:], wrapped.predict_proba(x[600:])) < 0.65  # The class shares have 0.69.


@pytest.mark.parametrize(
    ("model", "max_steps"),
    [
        (BoostedTreesClassifier(), 30),
        (Ensemble([BoostedTreesClassifier(), DNNClassifier([4])], folds=2), 30),
        (Ensemble(folds=2), 30),
    ],
    ids=["trees", "members", "recipe"],
)
def test_it_takes_weights_and_gaps_and_its_export_names_the_classes(tmp_path, model, max_steps):
    x = np.where(np.arange(90)[:, None] % 7 == 0, np.nan, X)
    wrapped = SKCompat(model, max_steps=max_steps, random_state=0)

    plain = clone(wrapped).fit(x, LABELS).predict_proba(x)
    wrapped = pickle.loads(pickle.dumps(wrapped.fit(x, LABELS, sample_weight=np.where(LABELS == "up", 20, 1))))

    assert wrapped.predict_proba(x)[:, 1].mean() > plain[:, 1].mean() + 0.1
    exported = list(load_export(wrapped.export(tmp_path)).predict(x))
    assert [each["classes"] for each in exported] == wrapped.predict(x).tolist()
    np.testing.assert_allclose([each["probabilities"] for each in exported], wrapped.predict_proba(x))


def test_an_ensemble_without_members_takes_its_task_from_each_y():
    wrapped = SKCompat(Ensemble(folds=2), max_steps=2)

    assert is_classifier(wrapped.fit(X, LABELS))
    assert is_regressor(wrapped.fit(X, SCORES))
    assert is_regressor(wrapped.set_params(task="regression").fit(X, np.sign(SCORES)))


def test_a_search_describes_the_same_columns_only_once(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])  # As in a script.
    x = pd.DataFrame({"only_here": np.linspace(0, 1, 20)})

    GridSearchCV(SKCompat(DNNRegressor([2]), max_steps=1), {"batch_size": [4, 8]}, cv=2).fit(x, x["only_here"])

    assert capsys.readouterr().err.count("'only_here': numbers") == 1
