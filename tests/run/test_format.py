import json
import shutil
import uuid

import numpy as np
import pytest
import safetensors.numpy

from estimator import DNNClassifier, RunConfig, latest_checkpoint, load_export, load_variable
from estimator.errors import CheckpointError
from estimator.run import Run
from estimator.run.checkpoints import format
from estimator.run.inspection import describe
from tests.helpers import files_in, weights_of
from tests.monitors.scripted import charted_steps
from tests.run import make_format_1
from tests.run.runs import DAMAGE, FILES, X, Y, contents, flip_bit, names_in, rewrite_manifest, train


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(tmp_path_factory.mktemp("original"), 20)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original.model_dir, tmp_path / "run")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(original, folder, caplog, damage, name):
    damage(folder / "ckpt-00000020" / name)
    evidence = contents(folder / "ckpt-00000020")
    model = train(folder, 20)

    assert model.outcome.steps_run == 10
    assert weights_of(model) == weights_of(original)
    assert contents(folder / "damaged-ckpt-00000020") == evidence
    assert name in caplog.text and "Using step 10 instead" in caplog.text
    assert charted_steps(folder) == charted_steps(original.model_dir)


@pytest.mark.parametrize("damage", DAMAGE)
def test_with_no_good_checkpoint_nothing_starts_afresh(folder, damage):
    damage(folder / "ckpt-00000010/manifest.json")
    damage(folder / "ckpt-00000020/optimizer.safetensors")
    before = files_in(folder)

    with pytest.raises(CheckpointError, match=r"No checkpoint in .* is readable"):
        train(folder, 30)
    assert files_in(folder) == before


def test_a_reader_passes_over_damage_and_moves_nothing(folder):
    flip_bit(folder / "ckpt-00000020/variables.safetensors")
    before = files_in(folder)

    assert load_variable(folder, "global_step") == 10
    assert files_in(folder) == before


@pytest.mark.parametrize("checksummed", [True, False])
def test_a_newer_format_is_refused_by_name_and_not_rolled_back(folder, checksummed):
    rewrite_manifest(folder / "ckpt-00000020", lambda fields: fields.update(format=4))
    if not checksummed:
        (folder / "ckpt-00000020/manifest.json").write_text('{"format": 4}')
    before = files_in(folder)

    with pytest.raises(CheckpointError, match="is in checkpoint format 4, and this release reads up to format 3"):
        train(folder, 30)
    assert files_in(folder) == before


def test_state_beyond_the_header_limit_of_safetensors_is_stored_as_a_tensor(tmp_path):
    state = {"ids": ['"' * 26_000_000], "skeleton": np.arange(3)}  # Quotes are escaped twice, to four bytes each.
    part = format.CheckpointFile.of(state, "model")

    format.write(tmp_path, format.Checkpoint(format.Manifest(1), {"model": part}))

    assert safetensors.numpy.load_file(tmp_path / "model.safetensors")["skeleton"].tolist() == [0, 1, 2]
    assert format.read(tmp_path).parts["model"].skeleton == part.skeleton


@pytest.mark.parametrize("in_a_store", [False, True])
def test_a_run_with_large_state_resumes_and_exports(tmp_path, monkeypatch, in_a_store):
    def fit(name, max_steps):
        model = DNNClassifier([2], model_dir=f"{root}/{name}", config=RunConfig(tf_random_seed=0))
        return model.fit(X, np.where(Y > 0, "up", "down"), batch_size=8, max_steps=max_steps)

    root = f"memory://{uuid.uuid4().hex}" if in_a_store else tmp_path
    straight = fit("straight", 4)
    monkeypatch.setattr(format, "_ENTRY_BYTES", 10**8)  # No skeleton fits.
    fit("resumed", 2)
    resumed = fit("resumed", 4)
    folder = resumed.export(f"{root}/export")

    assert weights_of(resumed) == weights_of(straight)
    assert resumed.export(f"{root}/export") == folder
    assert next(load_export(folder).predict(X))["classes"] == next(straight.predict(X))["classes"]
    assert [entry["problem"] for entry in describe(resumed.model_dir)["checkpoints"]] == [None, None]


def test_a_flipped_bit_in_the_version_is_damage_and_not_a_newer_format(folder):
    manifest = folder / "ckpt-00000020/manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 3', '"format": 7'))

    assert train(folder, 20).outcome.steps_run == 10


def test_keys_and_sections_of_a_later_release_are_passed_over(folder):
    def extend(fields):
        for place in (
            fields,
            fields["sections"],
            fields["sections"]["setup"],
            fields["files"]["variables.safetensors"],
        ):
            place["later"] = {"answer": 42}

    rewrite_manifest(folder / "ckpt-00000020", extend)

    assert train(folder, 25).outcome.steps_run == 5


@pytest.mark.parametrize("absolute", [True, False])
def test_a_manifest_cannot_point_outside_its_folder(folder, absolute):
    outside = shutil.copy(folder / "ckpt-00000020/variables.safetensors", folder)

    def point_outside(fields):
        fields["files"][outside if absolute else "../variables.safetensors"] = fields["files"]["variables.safetensors"]

    rewrite_manifest(folder / "ckpt-00000020", point_outside)

    with pytest.raises(CheckpointError, match="which is not a checkpoint's file"):
        load_variable(folder / "ckpt-00000020", "w")
    assert latest_checkpoint(folder).name == "ckpt-00000010"


def test_safetensors_and_json_alone_read_a_checkpoint(original):
    checkpoint = latest_checkpoint(original.model_dir)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    arrays = {name: safetensors.numpy.load_file(checkpoint / name) for name in manifest["files"]}

    assert sorted(contents(checkpoint)) == sorted(FILES)
    np.testing.assert_array_equal(arrays["variables.safetensors"]["w"], original.get_variable_value("w"))
    assert not any(bytes(original.model_dir) in content for content in contents(checkpoint).values())


def test_a_run_in_format_1_resumes(tmp_path):
    folder = shutil.copytree(make_format_1.FOLDER, tmp_path / "old")
    assert names_in(folder) == ["ckpt-00000004", "ckpt-00000013"]
    resumed = make_format_1.run(folder, 100)  # It goes on minimising, without being told to.
    straight = make_format_1.run(tmp_path / "new", 100, early_stopping_metric_minimize=True)

    assert (resumed.outcome.steps_run, resumed.outcome.reason) == (7, straight.outcome.reason)
    assert Run(folder).pins()["best"].name == "ckpt-00000004"
    assert charted_steps(folder / "eval") == [4, 8, 12, 16, 20]
    # Another machine took the first 13 steps, so the last bits may differ.
    np.testing.assert_allclose(resumed.get_variable_value("w"), straight.get_variable_value("w"), rtol=1e-6)
