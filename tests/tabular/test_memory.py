"""Sizes that cannot fit in memory are refused before anything is allocated."""

import numpy as np
import psutil
import pytest

from estimator import DNNClassifier, DNNLinearCombinedClassifier, LinearClassifier, optimizers
from estimator import feature_column as fc
from estimator.errors import ConfigError
from estimator.tabular import memory
from tests.helpers import CONTINUE

X, Y = {"town": np.array(["u", "v"] * 4), "code": np.arange(8)}, np.arange(8) % 2
HUGE = 10**14


def hashed(size):
    return fc.categorical_column_with_hash_bucket("town", size)


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts the process in a control group whose parent allows 200 MiB, with no swap."""
    (tmp_path / "cgroup/job/step").mkdir(parents=True)
    (tmp_path / "cgroup/job/memory.max").write_text(f"{200 << 20}\n")
    (tmp_path / "cgroup/job/step/memory.max").write_text("max\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    no_swap = psutil.swap_memory()._replace(total=0)
    monkeypatch.setattr(psutil, "swap_memory", lambda: no_swap)


@pytest.mark.parametrize(
    ("cls", "settings", "culprit"),
    [
        (LinearClassifier, [[hashed(HUGE)]], "hash_bucket_size of 'town'"),
        (LinearClassifier, [[hashed(10**30)]], "hash_bucket_size of 'town'"),
        (LinearClassifier, [[fc.crossed_column(["town", "code"], HUGE)]], "hash_bucket_size of 'code_X_town'"),
        (LinearClassifier, [[fc.categorical_column_with_identity("code", HUGE)]], "num_buckets of 'code'"),
        (LinearClassifier, [[fc.categorical_column_with_vocabulary_list("town", ["u"], num_oov_buckets=HUGE)]], "oov"),
        (LinearClassifier, [[fc.numeric_column("code", [HUGE, HUGE])]], "shape of 'code'"),
        (DNNClassifier, [[8], [fc.embedding_column(hashed(HUGE), 8)]], "hash_bucket_size of 'town'"),
        (DNNClassifier, [[8], [fc.embedding_column(hashed(10), HUGE)]], "dimension of 'town_embedding'"),
        (DNNClassifier, [[8], [fc.indicator_column(hashed(HUGE))]], "hash_bucket_size of 'town'"),
        (DNNClassifier, [[10**7, 10**7]], "hidden_units"),
        (DNNClassifier, {"hidden_units": [8], "n_classes": HUGE}, "n_classes"),
        (LinearClassifier, {"n_classes": HUGE}, "n_classes"),
        (DNNLinearCombinedClassifier, {"dnn_hidden_units": [HUGE]}, "dnn_hidden_units"),
    ],
)
def test_the_setting_at_fault_is_named_and_nothing_is_written(tmp_path, cls, settings, culprit):
    folder = tmp_path / "run"
    model = cls(**settings, model_dir=folder) if isinstance(settings, dict) else cls(*settings, model_dir=folder)
    with pytest.raises(ConfigError, match=f"GiB of memory.*{culprit}"):
        model.fit(X, Y, max_steps=1)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]


def test_the_optimizers_slots_count_on_a_resumed_run_too(tmp_path, container):
    def fit(folder, optimizer):
        return LinearClassifier([hashed(10**7)], tmp_path / folder, config=CONTINUE, optimizer=optimizer).fit(
            X, Y, steps=1
        )

    assert fit("run", optimizers.SGD()).outcome.step == 1
    for folder in ("new", "run"):
        with pytest.raises(ConfigError, match=r"optimizer's slots.*container or job may use 0\.2 GiB"):
            fit(folder, optimizers.ByPrefix({"": optimizers.SGD(), "linear/town": optimizers.Adam()}))


def test_a_layer_widened_between_runs_is_refused_before_it_is_built(tmp_path):
    DNNClassifier([8], model_dir=tmp_path).fit(X, Y, max_steps=1)
    with pytest.raises(ConfigError, match=r"memory.*hidden_units"):
        DNNClassifier([HUGE], model_dir=tmp_path, config=CONTINUE).fit(X, Y, max_steps=2)


def test_the_estimate_has_the_names_and_shapes_of_the_real_weights(tmp_path):
    model = DNNLinearCombinedClassifier(
        tmp_path,
        n_classes=3,
        linear_feature_columns=["code", hashed(5)],
        dnn_feature_columns=["code", "town", fc.embedding_column(hashed(7), 2)],
        dnn_hidden_units=[6, 4],
    ).fit(X, Y, max_steps=1)
    real = {name: model.get_variable_value(name).shape for name in model.get_variable_names() if "/weight" in name}
    assert {each.name: tuple(size.length for size in each.shape) for each in model._layout().weights()} == real
