import errno
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import pytest

from estimator import RunConfig, latest_checkpoint, storage
from estimator.cli import main
from estimator.crashtest.comparing import differences, result_of
from estimator.errors import CheckpointError, ConfigError
from estimator.loggers.tensorboard import read_curves
from estimator.run.inspection import describe
from estimator.storage import growing, lease
from tests.helpers import At, Crash, LeastSquares, crash_at
from tests.run.runs import names_in, train

RUN = "flaky://bucket/run"


def differ(*folders):
    return differences(*(result_of(storage.resolve(folder), {"global_step/sec"}) for folder in folders))


def test_a_store_that_fails_twice_at_everything_gives_the_same_run_as_a_disk(flaky, tmp_path):
    def twice(verb, key):
        if flaky.attempts[verb, key] % 3:
            raise ConnectionResetError("reset by peer")

    flaky.fault = twice
    with pytest.raises(Crash):
        train(RUN, 40, crash_at(27), keep=2)
    train(RUN, 40, keep=2)
    train(tmp_path, 40, keep=2)
    flaky.fault = lambda verb, key: None  # In older fsspec, the memory store's glob takes a fault for an empty folder.

    assert differ(RUN, tmp_path) == []
    assert names_in(RUN) == ["ckpt-00000030", "ckpt-00000040"]
    assert not [key for key in flaky.store if "ckpt-00000020" in key]


def test_the_manifest_is_written_after_the_tensors_and_the_curves(flaky):
    seen = {}

    def look(verb, key):
        if (verb, key) == ("pipe_file", "/bucket/run/ckpt-00000010/manifest.json"):
            seen["curve"] = [step for step, _ in read_curves(storage.resolve(RUN))["loss"]]
            seen["latest"] = latest_checkpoint(RUN)

    flaky.fault = look
    train(RUN, 10)

    written = [key.rpartition("/")[2] for verb, key in flaky.changes if "ckpt-" in key and verb != "rm_file"]
    assert written[-1] == "manifest.json" and "variables.safetensors" in written
    assert seen == {"curve": [1, 3, 5, 7, 9], "latest": None}


def test_a_stop_at_any_change_to_the_store_is_made_good_by_a_rerun(flaky, tmp_path):
    train(tmp_path, 6, every=3, keep=1)
    train(RUN, 6, every=3, keep=1)

    for allowed in range(len(flaky.changes)):
        flaky.store.clear()
        flaky.changes.clear()

        def cut(verb, key, allowed=allowed):
            if len(flaky.changes) >= allowed and ".lock" not in key:
                raise PermissionError

        flaky.fault = cut
        try:
            train(RUN, 6, every=3, keep=1)
        except CheckpointError as error:
            assert RUN in str(error)
        flaky.fault = lambda verb, key: None
        train(RUN, 6, every=3, keep=1)

        assert differ(RUN, tmp_path) == []
        assert (names_in(RUN), describe(RUN)["set_aside"]) == (["ckpt-00000006"], [])


@pytest.mark.parametrize(
    ("error", "attempts", "message"),
    [(TimeoutError("slow"), 6, "in 6 attempts"), (PermissionError("Access Denied"), 1, "check the credentials")],
)
def test_retries_are_bounded_and_a_refusal_gets_none(flaky, error, attempts, message):
    def fail(verb, key):
        if verb == "put_file" and "ckpt-00000020" in key:
            raise error

    flaky.fault = fail
    with pytest.raises(CheckpointError, match=f"Saving step 20 .*{message}"):
        train(RUN, 20)

    assert flaky.attempts["put_file", "/bucket/run/ckpt-00000020/variables.safetensors"] == attempts
    assert names_in(RUN) == ["ckpt-00000010"]


def test_curves_go_on_in_a_new_file_once_one_is_large(flaky, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "ROLL_BYTES", 1)
    train(RUN, 30)
    train(tmp_path, 30)

    assert len([key for key in flaky.store if "tfevents" in key]) > 1
    assert differ(RUN, tmp_path) == []


def test_a_listing_without_verify_downloads_no_tensors(flaky, monkeypatch):
    train(RUN, 10)
    monkeypatch.setattr(storage.shutil, "copyfileobj", None)

    assert {"name": "w", "shape": [3], "dtype": "float64"} in describe(RUN)["variables"]


@pytest.fixture
def quick_lease(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECS", 0.02)
    monkeypatch.setattr(lease, "EXPIRY_SECS", 0.1)


def test_a_live_trainer_on_another_machine_is_not_displaced(flaky, quick_lease, monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "EXPIRY_SECS", 60)

    def intrude():
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # Another machine has other local files.
        with pytest.raises(CheckpointError, match="Another trainer"):
            train(RUN, 10)

    assert train(RUN, 10, At(5, intrude)).outcome.step == 10


def test_the_lease_of_a_dead_trainer_on_another_machine_expires(flaky, quick_lease):
    fsspec.filesystem("flaky").pipe_file(f"{RUN}/.lock/7", b"0" * 32 + b" 1")

    assert train(RUN, 10).outcome.step == 10
    assert storage.names_in(storage.resolve(f"{RUN}/.lock")) == []


def test_a_stalled_trainer_that_was_displaced_writes_nothing_more(flaky, quick_lease):
    def stall():
        fsspec.filesystem("flaky").pipe_file(f"{RUN}/.lock/2", b"0" * 32 + b" 1")
        time.sleep(lease.EXPIRY_SECS)

    with pytest.raises(CheckpointError, match="another trainer has taken it over"):
        train(RUN, 10, At(5, stall))
    assert not [key for key in flaky.store if "ckpt-" in key]


def test_a_stalled_trainer_learns_of_a_successor_that_has_left_again(flaky, quick_lease):
    def stall():
        for key in [key for key in flaky.store if "/.lock/owner-" in key]:
            del flaky.store[key]
        time.sleep(lease.EXPIRY_SECS)

    with pytest.raises(CheckpointError, match="another trainer has taken it over"):
        train(RUN, 10, At(5, stall))
    assert latest_checkpoint(RUN) is None


@pytest.mark.parametrize("files", [{}, {"/bucket/run/.lock/3": b""}], ids=["new", "with an empty claim"])
def test_a_lease_leaves_no_trace(flaky, files):
    fsspec.filesystem("flaky").pipe(files)

    with storage.exclusive(storage.resolve(RUN)):
        assert flaky.store.keys() - files.keys()

    assert not flaky.store


def test_a_range_that_comes_short_is_asked_for_again(flaky, monkeypatch):
    fsspec.filesystem("flaky").pipe_file(RUN, b"0123456789")
    cat_file, lengths = flaky.cat_file, iter([4, 10])
    monkeypatch.setattr(flaky, "cat_file", lambda *args, **kwargs: cat_file(*args, **kwargs)[: next(lengths)])

    assert storage.resolve(RUN).read_text() == "0123456789"


def test_a_lost_race_for_the_lease_is_understood_in_any_servers_words(flaky):
    def lose(verb, key):  # As s3fs passes it on from servers that do not name the condition that failed.
        if verb == "pipe_file":
            raise OSError(errno.EINVAL, "It did not hold") from Exception("An error occurred (PreconditionFailed)")

    flaky.fault = lose
    with pytest.raises(CheckpointError, match="Another trainer"):
        train(RUN, 1)


def test_a_trainer_that_is_displaced_between_two_attempts_does_not_commit(flaky, quick_lease):
    def cut_off(verb, key):
        if key.endswith("manifest.json") and verb == "pipe_file" and flaky.attempts[verb, key] == 1:
            fsspec.filesystem("flaky").pipe_file(f"{RUN}/.lock/2", b"0" * 32 + b" 1")
            time.sleep(lease.EXPIRY_SECS)
            raise TimeoutError

    flaky.fault = cut_off
    with pytest.raises(CheckpointError, match="another trainer has taken it over"):
        train(RUN, 10)
    assert latest_checkpoint(RUN) is None


def test_an_input_whose_store_is_down_is_not_called_bad(flaky, tmp_path, capsys):
    (config := tmp_path / "run.yaml").write_text(
        "model_dir: run\nestimator: {type: LinearRegressor}\n"
        "train: {input: {type: csv, path: 'flaky://bucket/rows.csv', label: y, batch_size: 1}, max_steps: 1}\n"
    )
    assert main(["train", str(config)]) == 2

    def down(verb, key):
        if verb == "cat_file":
            raise ConnectionResetError

    fsspec.filesystem("flaky").pipe_file("bucket/rows.csv", b"a,y\n1,2\n")
    flaky.fault = down
    assert main(["train", str(config)]) == 1
    assert "flaky://bucket/rows.csv in 6 attempts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("url", "message"), [("s4://bucket/run", "unknown scheme 's4'"), (Path("flaky://bucket/run"), "two slashes")]
)
def test_a_bad_url_is_refused_and_makes_no_folder(tmp_path, monkeypatch, capsys, url, message):
    monkeypatch.chdir(tmp_path)
    (config := tmp_path / "run.yaml").write_text(f"model_dir: {url}\nestimator: {{type: LinearRegressor}}\n")

    with pytest.raises(ConfigError, match=message):
        train(url, 1)
    assert main(["train", str(config)]) == 2
    assert re.search(f"run.yaml:1: model_dir: .*{message}", capsys.readouterr().err)
    assert list(tmp_path.iterdir()) == [config]


def test_a_file_in_a_store_cannot_be_a_model_dir(flaky):
    fsspec.filesystem("flaky").pipe_file(RUN, b"rows")

    with pytest.raises(CheckpointError, match=r"Cannot write to the model_dir .*: it is a file"):
        train(RUN, 1)


def test_a_file_url_is_a_local_folder(tmp_path):
    assert train((tmp_path / "a b").as_uri(), 10).model_dir == tmp_path / "a b"


@pytest.mark.parametrize("missing", ["fsspec", "s3fs"])
def test_fsspec_is_not_needed_until_there_is_a_url_and_then_the_extra_is_named(missing):
    script = f"import sys; sys.modules[{missing!r}] = None; import estimator; estimator.Estimator('s3://bucket/run')"

    assert "Install the extra `remote`" in subprocess.getoutput(f'{sys.executable} -c "{script}"')


@pytest.mark.parametrize(
    "url", ["flaky://key:hun/ter2@bucket/run", "flaky:/key:hunter2@bucket", "flaky://bucket/run?token=hunter2"]
)
def test_credentials_in_a_url_are_refused_without_being_shown(flaky, tmp_path, capsys, url):
    (config := tmp_path / "run.yaml").write_text("model_dir: run\nestimator: {type: LinearRegressor}\n")

    for make in (LeastSquares, lambda url: RunConfig(model_dir=url)):
        with pytest.raises(ConfigError, match="has credentials") as refusal:
            make(url)
        assert "ter2" not in str(refusal.value)
    assert main(["train", str(config), f"model_dir={url}"]) == main(["inspect", url]) == 2
    output = "".join(capsys.readouterr())
    assert output.count("has credentials") == 2 and "ter2" not in output
    assert flaky.store == {}
