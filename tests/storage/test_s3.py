import gzip
import json
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

import estimator
from estimator import FixedLenFeature, TFRecordWriter, list_checkpoints, load_export, load_variable
from estimator.cli import main
from estimator.crashtest import crash_test
from estimator.errors import CheckpointError, DataError, EstimatorError
from estimator.loggers.tensorboard import read_curves
from estimator.run.inspection import describe
from monitors import ValidationMonitor
from tests.helpers import At, Crash, Noisy, crash_at, weights_of
from tests.run.runs import X, Y, names_in, train

ROOT = Path(__file__).parents[2]
ROWS = "a,b,y\n" + "".join(f"{i / 40},{'uv'[i % 2]},{i % 7 / 2}\n" for i in range(40))

SHORT_RUN = """
import sys
from monitors import ValidationMonitor
from tests.run.runs import X, Y, train

train(sys.argv[1], 40, ValidationMonitor(X, Y, every_n_steps=15), every=13, keep=1)
"""


def test_a_run_in_a_bucket_resumes_pins_rotates_and_serves_like_one_on_a_disk(bucket, tmp_path):
    def run(folder, steps):
        return train(folder, steps, ValidationMonitor(X, -Y, every_n_steps=5), keep=1)

    run(f"{bucket}/run/", 12)
    remote, local = run(f"{bucket}/run", 20), run(tmp_path, 20)

    assert weights_of(remote) == weights_of(local)
    assert names_in(f"{bucket}/run") == names_in(tmp_path)
    assert remote.evaluate(X, Y, checkpoint_path="best") == local.evaluate(X, Y, checkpoint_path="best")
    exported = load_export(remote.export(f"{bucket}/export"), model=Noisy())
    assert list(exported.predict(X)) == list(local.predict(X))
    warm = Noisy(tmp_path / "warm", optimizer=estimator.optimizers.Adam(1e-30), warm_start_from=f"{bucket}/run")
    best = load_variable(local.export(tmp_path / "export"), "w")
    np.testing.assert_array_equal(warm.fit(X, Y, steps=1).get_variable_value("w"), best)


@pytest.mark.parametrize("store", ["s3", "memory"])
def test_an_edit_is_refused_in_a_store_and_a_restart_moves_the_old_run(bucket, tmp_path, store):
    def fit(folder, y, on_change="refuse"):
        config = estimator.RunConfig(tf_random_seed=0, on_change=on_change)
        return Noisy(folder, config).fit(X, y, max_steps=2, monitors=[ValidationMonitor(X, y)])

    folder = bucket.replace("s3", store, 1) + "/run"
    old = weights_of(fit(folder, Y))
    with pytest.raises(estimator.errors.SetupChanged, match="The training data changed"):
        fit(folder, -Y)

    assert weights_of(fit(folder, -Y, "restart")) == weights_of(fit(tmp_path, -Y))
    assert weights_of(Noisy(f"{folder}/previous/1")) == old
    assert [
        len(read_curves(estimator.storage.resolve(f"{each}/eval"))["loss"]) for each in (folder, f"{folder}/previous/1")
    ] == [1, 1]


def test_a_damaged_checkpoint_is_set_aside_and_a_second_trainer_is_refused(s3, bucket):
    def intrude():
        with pytest.raises(CheckpointError, match="Another trainer"):
            train(bucket, 20)

    expected = weights_of(train(bucket, 20, At(3, intrude)))
    s3.pipe_file(f"{bucket}/ckpt-00000020/variables.safetensors", b"spoilt")

    assert weights_of(train(bucket, 20)) == expected
    assert describe(bucket)["set_aside"] == ["damaged-ckpt-00000020"]
    assert s3.cat_file(f"{bucket}/damaged-ckpt-00000020/variables.safetensors") == b"spoilt"


def test_tensorboard_reads_one_rising_curve_from_a_bucket_after_a_rerun(bucket, monkeypatch):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    gfile = pytest.importorskip("tensorboard.compat.tensorflow_stub.io.gfile")
    monkeypatch.setattr(gfile.get_filesystem(bucket), "_s3_endpoint", os.environ["AWS_ENDPOINT_URL"])  # Read on import.
    with pytest.raises(Crash):
        train(run := f"{bucket}/run", 16, crash_at(14))
    train(run, 16)

    assert [point.step for point in reader.EventAccumulator(run).Reload().Scalars("loss")] == [*range(1, 16, 2)]


def test_a_missing_bucket_is_named_and_not_created(s3):
    for use in (list_checkpoints, lambda url: train(url, 1)):
        with pytest.raises(EstimatorError, match="no such bucket"):
            use("s3://absent/run")
    assert not s3.exists("absent")


def test_a_config_trains_exports_and_predicts_with_every_path_a_url(s3, bucket, tmp_path, capsys):
    s3.pipe({f"{bucket}/data/1.csv.gz": gzip.compress(ROWS.encode()), f"{bucket}/data/.1.csv.gz": b"hidden"})
    s3.pipe_file(f"{bucket}/test.csv", ROWS.encode())
    (tmp_path / "test.csv").write_text(ROWS)
    (config := tmp_path / "run.yaml").write_text(
        "model_dir: mine\n"
        "estimator: {type: LinearRegressor}\n"
        f"train: {{input: {{type: csv, path: '{bucket}/data/*.gz', label: y, batch_size: 8}}, max_steps: 10}}\n"
        "eval: {input: {type: csv, path: test.csv, label: y}}\n"
        "export: {exports_to_keep: 1}\n"
    )
    predict = ["predict", f"{bucket}/run/export", "--input", f"{bucket}/test.csv", "--output", f"{bucket}/out/y.csv"]

    assert main(["train", str(config), f"model_dir={bucket}/run"]) == main(predict) == 0
    assert f"{bucket}/run/ckpt-00000010" in capsys.readouterr().out.replace("\n", "")
    assert len(s3.cat_file(f"{bucket}/out/y.csv").splitlines()) == 41
    assert f"path: {tmp_path}/test.csv" in s3.cat_file(f"{bucket}/run/resolved.yaml").decode()
    assert main(["inspect", f"{bucket}/run", "--json", "--verify"]) == 0
    assert json.loads(capsys.readouterr().out)["ended"]["step"] == 10
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.yaml", "test.csv"]


def test_parquet_and_records_in_a_bucket_give_the_same_batches(s3, bucket, tmp_path):
    (tmp_path / "rows.csv").write_text(ROWS)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(tmp_path / "rows.csv"), tmp_path / "rows.parquet")
    s3.put_file(tmp_path / "rows.parquet", f"{bucket}/rows.parquet")
    for shard in range(2):
        with TFRecordWriter(f"{bucket}/records/{shard}.tfrecord") as writer:
            writer.write({"n": shard})

    def labels(path):
        return [y.tolist() for _, y in estimator.read_parquet(path, label="y").batch(16)]

    assert labels(f"{bucket}/rows.parquet") == labels(tmp_path / "rows.parquet")
    spec = {"n": FixedLenFeature([], "int64")}
    ((features, _),) = estimator.read_batch_record_features(f"{bucket}/**/*.tfrecord", 2, spec, False, 1)
    assert features["n"].tolist() == [0, 1]
    with pytest.raises(DataError, match="No file matches"):
        labels(f"{bucket}/other-*.parquet")


def test_a_run_in_a_bucket_that_is_killed_ends_like_an_unbroken_one(bucket, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    command = [sys.executable, "-c", SHORT_RUN, "{model_dir}"]

    # This seed draws an early moment. A kill that comes too late costs another whole run.
    report = crash_test(bucket, command, kills=1, seed=4, env={"TMPDIR": str(tmp_path)})

    assert (report.differences, report.kills.total(), report.last_step) == ([], 1, 40)
    assert list(tmp_path.iterdir()) == []
