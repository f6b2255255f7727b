"""A model_dir is shared: with readers, with a second trainer, and with whatever its owner keeps there."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from estimator import latest_checkpoint, list_checkpoints, load_variable
from estimator.errors import CheckpointError
from estimator.run import Run
from estimator.run.checkpoints import directory, format
from estimator.run.inspection import describe
from monitors import ValidationMonitor
from tests.helpers import At, Noisy, files_in
from tests.run.runs import X, Y, contents, names_in, train


def test_a_second_trainer_is_refused_and_the_first_goes_on(tmp_path):
    def intrude():
        before = files_in(tmp_path)
        with pytest.raises(CheckpointError, match="Another trainer is using"):
            train(tmp_path, 50)
        assert files_in(tmp_path) == before

    assert train(tmp_path, 9, At(5, intrude)).outcome.step == 9


def test_readers_beside_a_live_run_always_find_a_whole_checkpoint(tmp_path, caplog):
    train(tmp_path, 1)
    steps = []
    with ThreadPoolExecutor(1) as pool:
        trainer = pool.submit(train, tmp_path, 100, every=1, keep=1)
        while not trainer.done():
            assert latest_checkpoint(tmp_path) and list_checkpoints(tmp_path)
            assert not any(entry["problem"] for entry in describe(tmp_path, verify=True)["checkpoints"])
            steps.append(Noisy(tmp_path).evaluate(X, Y)["global_step"])

    assert trainer.result().outcome.step == 100
    assert steps == sorted(steps)
    assert "damaged" not in caplog.text


def test_a_reader_looks_again_if_the_only_checkpoint_is_replaced_under_it(tmp_path, monkeypatch):
    train(tmp_path, 20)
    old, new = list_checkpoints(tmp_path)
    (new / "manifest.json").rename(new / ".incomplete")
    read = format.read

    def commit_and_begin_to_rotate(folder, only):
        monkeypatch.undo()
        (new / ".incomplete").rename(new / "manifest.json")
        (old / "manifest.json").rename(old / ".incomplete")
        return read(folder, only)

    monkeypatch.setattr(directory.format, "read", commit_and_begin_to_rotate)

    assert load_variable(tmp_path, "global_step") == 20


def test_files_of_others_outlive_restarts_and_our_own_do_not_pile_up(tmp_path):
    folder = tmp_path / "run"
    train(folder, 10)
    shutil.copytree(folder / "ckpt-00000010", folder / "ckpt-00000010.bak")
    shutil.copytree(folder / "ckpt-00000010", folder / "ckpt-00000003")
    notes = [folder / "notes.txt", folder / "ckpt-00000010/notes.txt", folder / "ckpt-00000004"]
    for path in notes:
        path.write_text("mine")
    for step in range(20, 70, 10):
        train(folder, step, keep=2)

    assert names_in(folder) == ["ckpt-00000050", "ckpt-00000060"]
    assert [path.read_text() for path in notes] == ["mine"] * 3
    assert load_variable(folder / "ckpt-00000010.bak", "global_step") == 10
    assert contents(folder / "ckpt-00000003") == contents(folder / "ckpt-00000010.bak")


def test_a_checkpoint_linked_from_another_run_is_resumed_and_never_deleted(tmp_path):
    source = latest_checkpoint(train(tmp_path / "theirs", 10).model_dir)
    before = files_in(source)
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / source.name).symlink_to(source)

    assert train(tmp_path / "ours", 30, keep=1).outcome.steps_run == 20
    assert files_in(source) == before


@pytest.mark.parametrize("spelling", ["run/", "link", "link/../run"])
def test_best_and_latest_both_stay_however_the_folder_is_spelt(tmp_path, spelling):
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to("run")
    for folder, step in [(tmp_path / "run", 10), (f"{tmp_path}/{spelling}", 40)]:
        train(
            folder,
            step,
            ValidationMonitor(
                X, Y, every_n_steps=3, early_stopping_metric="examples", early_stopping_metric_minimize=True
            ),
            keep=1,
        )
    moved = (tmp_path / "run").rename(tmp_path / "moved")

    assert names_in(moved) == ["ckpt-00000003", "ckpt-00000040"]
    assert Run(moved).pins() == {"best": moved / "ckpt-00000003"}
