"""When checkpoints and exports are deleted, what that costs, and provisional pins."""

import contextlib
import uuid
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from estimator import RunConfig, load_variable
from estimator.errors import ConfigError
from estimator.run import Run
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile, Manifest
from estimator.run.checkpoints.retention import Rotation
from estimator.run.checkpoints.writer import Writer
from estimator.run.inspection import describe
from estimator.storage import store
from monitors import ExportMonitor
from tests.helpers import LeastSquares, files_in
from tests.run.runs import X, Y, flip_bit, train


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_before_deleting():
    with mock.patch.object(format, "delete", side_effect=Killed), pytest.raises(Killed):
        yield


def save(writer, *steps, **pins):
    for step in steps:
        parts = {"variables": CheckpointFile({"w": np.full(3, step)})}
        writer.save(Checkpoint(Manifest(step, pins), parts), lambda _: None)
        writer.wait()


def steps_in(folder):
    return [format.step_of(path.name) for path in directory.folders(folder)]


def exports_in(folder):
    return [int(path.name[1:]) for path in directory.exports(folder)]


def retained(manifests, keep_max):
    """The rules of rotation, applied to all the checkpoints at once."""
    kept, room = set(), keep_max or float("inf")
    for age, manifest in enumerate(reversed(manifests)):
        pinned = manifest.step in kept or (age == 0 and manifest.step in manifest.pins.values())
        has_room = manifest.scheduled and room > 0
        if age == 0 or has_room or manifest.milestone:
            kept |= {manifest.step, *manifest.pins.values()}
        room -= has_room and not pinned
    return [manifest for manifest in manifests if manifest.step in kept]


KEEP = st.sampled_from([None, 1, 2, 3, 5])
SAVE = st.tuples(st.sets(st.sampled_from("abc")), st.booleans(), st.sampled_from([False] * 7 + [True]))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(runs=st.lists(st.tuples(KEEP, st.lists(SAVE, min_size=1, max_size=12)), min_size=1, max_size=3))
def test_rotation_save_by_save_keeps_what_the_rules_keep(tmp_path_factory, runs):
    root, present, pins, step = tmp_path_factory.getbasetemp(), [], {}, 0
    for keep, saves in runs:
        with mock.patch.object(directory, "manifests", return_value=[(root, each) for each in reversed(present)]):
            rotation = Rotation(root, keep)
        for names, scheduled, milestone in saves:
            step += 1
            pins = pins | dict.fromkeys(names, step)
            present.append(Manifest(step, pins, scheduled, scheduled and milestone))
            rotation.add(present[-1])
            with mock.patch.object(format, "delete") as delete:
                rotation.delete_expired()
            gone = {format.step_of(call.args[0].name) for call in delete.call_args_list}
            expected, present = retained(present, keep), [each for each in present if each.step not in gone]
            assert present == expected


def test_a_lower_limit_takes_effect_only_with_a_save(tmp_path):
    save(Writer(tmp_path, 5), 1, 2, 3)
    before, writer = files_in(tmp_path), Writer(tmp_path, 1)

    writer.finish_interrupted()
    writer.tidy()
    assert files_in(tmp_path) == before
    save(writer, 4)
    assert steps_in(tmp_path) == [4]


@pytest.mark.parametrize(("damaged", "expected"), [(False, [2, 3]), (True, [1, 2, 3])])
def test_an_interrupted_rotation_is_finished_by_its_own_limit_if_the_new_save_is_sound(tmp_path, damaged, expected):
    with killed_before_deleting():
        save(Writer(tmp_path, 2), 1, 2, 3)
    if damaged:
        flip_bit(tmp_path / "ckpt-00000003/variables.safetensors")

    Writer(tmp_path, 1).finish_interrupted()

    assert steps_in(tmp_path) == expected
    assert not list(tmp_path.rglob(format.MARKER))


def test_a_provisional_pin_serves_every_reader_until_it_is_withdrawn(tmp_path):
    writer = Writer(tmp_path, 1)
    save(writer, 1, 2, 3, best=1)

    def best():
        step = Run(tmp_path).read("best").manifest.step
        assert describe(tmp_path)["pins"] == {"best": step}
        assert load_variable(Run(tmp_path).pins()["best"], "w")[0] == step
        return step

    Run(tmp_path).update(ended={"step": 3, "reason": "done", "pins": ["best"]})
    assert best() == 3
    Run(tmp_path).update(ended=None)
    assert best() == 1
    Run(tmp_path).update(ended={"step": 4, "reason": "its checkpoint was deleted", "pins": ["best"]})
    assert best() == 1


def test_an_export_with_nothing_new_deletes_only_what_a_killed_one_would_have(tmp_path):
    folder = tmp_path / "export"
    for step in (1, 2):
        train(tmp_path / "run", step).export(folder)
    model = train(tmp_path / "run", 3)
    with killed_before_deleting():
        model.export(folder, exports_to_keep=2)

    model.export(folder, exports_to_keep=1)
    assert exports_in(folder) == [2, 3] and not list(folder.rglob(format.MARKER))
    before = files_in(folder)
    model.export(folder, exports_to_keep=1)
    assert files_in(folder) == before


def test_state_that_holds_an_array_of_text_is_not_exported_twice(tmp_path):
    class Labelled(LeastSquares):
        def state_dict(self):
            return {"names": np.array(["a", "b"])}

        def load_state_dict(self, state):
            pass

    model = Labelled(tmp_path / "run").fit(X, Y, max_steps=1)

    assert model.export(tmp_path / "export") == model.export(tmp_path / "export")


@pytest.mark.parametrize("name", ["file", "file/models/live", "link", "link/live"])
def test_an_export_dir_that_cannot_be_a_folder_is_refused(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")

    with pytest.raises(ConfigError, match=r"export_dir must be a folder, but .* is a (file|broken link)"):
        LeastSquares(tmp_path / "run").export(tmp_path / name)


@pytest.mark.parametrize("rotating", [False, True])
def test_saving_and_exporting_take_as_many_requests_however_many_are_kept(rotating):
    def requests_in_the_last_step(kept):
        root, keep, counts = f"memory://{uuid.uuid4().hex}", kept if rotating else None, []

        class Counting(ExportMonitor):
            def step_begin(self, step):
                super().step_begin(step)
                counts.append(sum(".lock" not in call.args[1] for call in request.call_args_list))

        config = RunConfig(save_checkpoints_steps=1, keep_checkpoint_max=keep, save_summary_steps=None)
        with mock.patch.object(store, "request", wraps=store.request) as request:
            monitor = Counting(1, f"{root}/export", exports_to_keep=keep)
            LeastSquares(f"{root}/run", config).fit(X, Y, max_steps=kept + 5, monitors=[monitor])
        return counts[-1] - counts[-2]

    assert requests_in_the_last_step(20) == requests_in_the_last_step(10) > 0
