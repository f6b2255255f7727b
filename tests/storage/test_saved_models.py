"""The folders of SavedModels, which are kept without TensorFlow."""

import sys

from estimator import storage
from estimator.cli import main
from estimator.run.checkpoints import saved_models


def save(folder):
    (folder / "variables").mkdir()
    (folder / "variables/variables.index").write_text("index")
    (folder / "saved_model.pb").write_text("graph")


def test_a_store_keeps_the_newest_whole_ones_and_no_remains(bucket):
    folder = storage.resolve(f"{bucket}/export")
    first = saved_models.write(folder, save, {"checksum": 1})
    (saved_models.write(folder, save, {"checksum": 2}) / "saved_model.pb").unlink()  # As a kill leaves an upload.
    assert saved_models.folders(folder) == [first]

    second = saved_models.write(folder, save, {"checksum": 2})
    saved_models.rotate(folder, 1)

    assert saved_models.write(folder, save, {"checksum": 2}) == second
    assert storage.names_in(folder) == [second.name]
    with saved_models.on_disk(second) as copy:
        assert (copy / "variables/variables.index").read_text() == "index"


def test_serving_one_without_tensorflow_gives_the_install_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    saved_models.write(tmp_path, save, {"checksum": 1})

    assert main(["serve", str(tmp_path), "--port", "0"]) == 2
    assert "the extra `tensorflow`" in capsys.readouterr().err
