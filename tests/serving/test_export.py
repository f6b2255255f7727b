import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from estimator import Dataset, DNNClassifier, Experiment, NotFittedError, RunConfig, latest_checkpoint, load_export
from estimator.errors import CheckpointError, ConfigError
from estimator.run.checkpoints import format
from monitors import ExportMonitor, ValidationMonitor
from tests.helpers import LeastSquares, Noisy, files_in, make_rows

X, Y = make_rows()
LABELS = np.where(Y > 0, "up", "down")
FORMAT_1 = Path(__file__).parent / "exports" / "format-1"


def predictions(model, x=X):
    return {name: values.tolist() for name, values in next(model.predict(x, iterate_batches=True)).items()}


def contents(folder):
    return {str(path.relative_to(folder)): data for path, (data, _) in files_in(folder).items()}


def versions(folder):
    return {path.name: format.read_manifest(path).step for path in sorted(folder.glob("v*"))}


@pytest.fixture
def trained(tmp_path):
    return DNNClassifier([4], model_dir=tmp_path / "run").fit(X, LABELS, max_steps=5)


def test_an_export_predicts_the_same_by_itself_anywhere_and_is_read_once(trained, tmp_path):
    expected = predictions(trained)
    moved = trained.export(tmp_path / "export").rename(tmp_path / "moved")
    shutil.rmtree(trained.model_dir)
    files = contents(moved)

    export = load_export(moved)
    shutil.rmtree(moved)

    assert predictions(export) == predictions(export) == expected
    assert sorted(files) == ["manifest.json", "model.safetensors", "variables.safetensors"]
    assert not any(str(tmp_path).encode() in data for data in files.values())
    assert list(tmp_path.iterdir()) == [tmp_path / "export"]


def test_an_export_in_format_1_still_loads():
    expected = json.loads((FORMAT_1 / "expected.json").read_text())

    found = predictions(load_export(FORMAT_1), {name: np.array(cells) for name, cells in expected["x"].items()})

    assert found["classes"] == expected["classes"]
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"], rtol=1e-4)


def test_a_class_of_ones_own_has_to_be_passed_and_is_left_alone(tmp_path):
    model = Noisy(tmp_path / "run").fit(X, Y, max_steps=5)
    expected = predictions(model)
    model.export(tmp_path / "export")
    later = predictions(model.fit(X, Y, max_steps=9))

    with pytest.raises(ConfigError, match=r"model=Noisy\(\.\.\.\)"):
        load_export(tmp_path / "export")
    with pytest.raises(ConfigError, match="weights of Noisy, but the model is a LeastSquares"):
        load_export(tmp_path / "export", model=LeastSquares(tmp_path / "other"))
    assert predictions(load_export(tmp_path / "export", model=model)) == expected != later == predictions(model)


def test_a_subclass_of_a_canned_model_is_not_taken_for_its_base(tmp_path):
    class Mine(DNNClassifier):
        pass

    model = Mine([3], model_dir=tmp_path / "run").fit(X, LABELS, max_steps=2)
    folder = model.export(tmp_path / "export")

    with pytest.raises(ConfigError, match="model=Mine"):
        load_export(folder)
    assert predictions(load_export(folder, model=Mine([3], model_dir=tmp_path / "none"))) == predictions(model)


def test_the_export_made_last_is_loaded_and_a_repeat_changes_no_file(trained, tmp_path):
    early, folder = latest_checkpoint(trained.model_dir), tmp_path / "export"
    trained.fit(X, LABELS, max_steps=8).export(folder)
    newest = trained.export(folder, checkpoint_path=early)
    before = files_in(folder)

    assert trained.export(folder, checkpoint_path=early) == newest == load_export(folder).path
    assert (versions(folder), files_in(folder)) == ({"v000001": 8, "v000002": 5}, before)


def test_rotation_deletes_only_what_an_export_wrote(trained, tmp_path):
    folder = tmp_path / "export"
    (trained.export(folder) / "notes.txt").write_text("mine")
    shutil.copytree(latest_checkpoint(trained.model_dir), folder / "v000002")
    copied = contents(folder / "v000002")

    for step in (6, 7):
        trained.fit(X, LABELS, max_steps=step).export(folder, exports_to_keep=1)

    assert sorted(path.name for path in folder.glob("v*")) == ["v000001", "v000002", "v000004"]
    assert (contents(folder / "v000001"), contents(folder / "v000002")) == ({"notes.txt": b"mine"}, copied)


def test_what_is_not_a_sound_export_is_refused_by_name(trained, tmp_path):
    folder = trained.export(tmp_path / "export")
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/manifest.json").write_text('{"format": 4}')
    file = folder / "variables.safetensors"
    file.write_bytes(file.read_bytes()[:-2] + b"??")

    for path, error, message in [
        (tmp_path / "newer", CheckpointError, "format 4"),
        (folder.parent, CheckpointError, "variables.safetensors does not match its checksum"),
        (trained.model_dir, NotFittedError, "It is a model_dir"),
        (latest_checkpoint(trained.model_dir), ConfigError, "a checkpoint, not an export"),
    ]:
        with pytest.raises(error, match=message):
            load_export(path)


def run_experiment(root):
    rows = Dataset.from_arrays(X, Y).batch(8)
    monitors = [ExportMonitor(4, root / "live", exports_to_keep=2), ValidationMonitor(x=X, y=-Y, every_n_steps=5)]
    model = LeastSquares(root / "run", RunConfig(tf_random_seed=1, save_checkpoints_steps=6))
    experiment = Experiment(model, rows.repeat(), rows, None, 11, None, monitors, export_dir=root / "final")
    return experiment.train_and_evaluate()[1], monitors[0].last_export_dir


def test_a_run_exports_as_it_goes_and_then_its_best_and_a_rerun_changes_no_file(tmp_path):
    result = run_experiment(tmp_path)
    before = files_in(tmp_path)

    assert run_experiment(tmp_path) == result == ([tmp_path / "final/v000001"], tmp_path / "live/v000003")
    assert versions(tmp_path / "live") == {"v000002": 8, "v000003": 5}
    assert versions(tmp_path / "final") == {"v000001": 5}
    assert files_in(tmp_path) == before


class Killed(BaseException):
    pass


@pytest.mark.skipif(sys.version_info < (3, 11), reason="pathlib does not see patches of os")
def test_a_stop_at_any_change_to_an_export_dir_leaves_no_half_export_and_a_rerun_completes_it(tmp_path, monkeypatch):
    def stopping(operation):
        def wrapper(path, *args, **kwargs):
            if {"live", "final"} & set(Path(path).parts) and Path(path).name != ".lock":
                left[0] -= 1
                if left[0] == 0:
                    raise Killed
            return operation(path, *args, **kwargs)

        return wrapper

    left = [0]
    for name in ("mkdir", "replace", "unlink", "rmdir", "chmod"):
        monkeypatch.setattr(os, name, stopping(getattr(os, name)))
    run_experiment(tmp_path / "straight")
    changes = -left[0]

    for count in range(1, changes + 1):
        root, left[0] = tmp_path / str(count), count
        with pytest.raises(Killed):
            run_experiment(root)
        for manifest in root.glob("*/v*/manifest.json"):
            assert load_export(manifest.parent, model=LeastSquares(root / "run")).global_step
        run_experiment(root)

        for name in ("live", "final"):
            assert contents(root / name) == contents(tmp_path / "straight" / name), count
    assert changes > 20


def test_two_exporters_cannot_share_a_folder(tmp_path):
    with pytest.raises(ConfigError, match="Two exporters"):
        Experiment(LeastSquares(tmp_path / "run"), None, None, train_monitors=[ExportMonitor(5, "e")], export_dir="e")
