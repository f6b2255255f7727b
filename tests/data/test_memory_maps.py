import os
import sys
import tracemalloc

import numpy as np
import pytest

from estimator import Dataset, Ensemble, LinearRegressor, RunConfig
from estimator.data import checksum, open_cursor
from estimator.errors import SetupChanged
from monitors import ValidationMonitor
from tests.helpers import LeastSquares

CONFIG = RunConfig(tf_random_seed=1)
UNSAMPLED = 3  # A row between the first two stretches of the sample.
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells which file is mapped.")


@pytest.fixture
def path(tmp_path, monkeypatch):
    """An old file that counts as large."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(checksum, "_LARGE_MAP_BYTES", 1000)
    monkeypatch.setattr(checksum, "_WINDOW_BYTES", 16)
    return saved(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(1000, 2)))


def saved(path, array):
    np.save(path, array)
    os.utime(path, (0, 0))
    return path


def edit(path):
    x = np.load(path)
    x[UNSAMPLED] += 1
    saved(path, x)


def checksum_of(x, y=None):
    return open_cursor(Dataset.from_arrays(x, y).batch(8), seed=0).checksum


def test_a_large_map_is_read_in_flat_memory_and_still_matches_what_version_0_1_stored(tmp_path):
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=(300_000, 1000))
    x[::1000, 0] = 1
    tracemalloc.start()
    found = checksum_of(x, np.zeros(len(x)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert checksum.is_same("ea7a06a973f4c03d", found) and peak < 8 << 20


@pytest.mark.parametrize("mode", ["r", "r+", None])
def test_one_edited_row_is_refused_however_the_file_is_loaded(path, tmp_path, mode):
    def fit(mode):
        LeastSquares(tmp_path / "run", CONFIG).fit(np.load(path, mode), np.zeros(1000), max_steps=1)

    fit("r")
    fit(mode)
    edit(path)
    with pytest.raises(SetupChanged, match="training data changed"):
        fit(mode)


def test_a_generator_is_known_by_the_map_that_it_reads(path, tmp_path):
    def fit(x):
        def batches():
            yield x[:8], np.zeros(8)

        LeastSquares(tmp_path / "run", CONFIG).fit(input_fn=batches)

    fit(np.load(path, "r"))
    fit(np.load(path, "r"))
    edit(path)
    with pytest.raises(SetupChanged, match="changed in x"):
        fit(np.load(path, "r"))


@on_linux
def test_an_unchanged_file_is_read_whole_only_once(path, tmp_path):
    checksum_of(np.load(path, "r"))
    (kept,) = (tmp_path / "cache/estimator/checksums").iterdir()
    kept.write_text("remembered")

    assert checksum_of(np.load(path, "r")).endswith("remembered")
    assert not checksum_of(np.load(path, "r")[::-1]).endswith("remembered")


def test_nothing_is_remembered_of_a_file_that_could_change_unnoticed(path, tmp_path):
    x = np.load(path, "r")
    writable = np.load(path, "r+")
    checksum_of(x)
    del writable
    os.utime(path)
    checksum_of(x)
    saved(tmp_path / "new.npy", x + 1).replace(path)
    checksum_of(x)

    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("is_ensemble", [False, True])
def test_a_run_that_recorded_only_a_sample_goes_on(path, tmp_path, monkeypatch, caplog, is_ensemble):
    def fit(max_steps):
        x, y = np.load(path, "r"), np.zeros(1000)
        place = {"model_dir": tmp_path / "run", "config": CONFIG}
        model = Ensemble([LinearRegressor()], folds=2, **place) if is_ensemble else LinearRegressor(**place)
        validator = ValidationMonitor(x, y, batch_size=8, eval_steps=1, every_n_steps=1, name="own")
        return model.fit(x, y, max_steps=max_steps, monitors=[validator]).outcome

    with monkeypatch.context() as as_before:
        as_before.setattr(checksum, "_checksum", lambda read: read(checksum._Columns(samples_maps=True)))
        fit(2)

    assert fit(3).steps_run == (2 if is_ensemble else 1)
    assert "changed" not in caplog.text
