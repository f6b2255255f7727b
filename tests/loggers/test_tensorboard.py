import contextlib
import html
import os
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.context import RequestContext
from tensorboard.data import server_ingester
from tensorboard.plugins.hparams import metadata as hparams_metadata
from tensorboard.plugins.text import text_plugin
from tensorboard.util import grpc_util, tensor_util

from estimator.errors import CheckpointError
from estimator.loggers.tensorboard import TensorBoard, clear, withdraw_after


def writing(folder, resumed_step):
    return contextlib.closing(TensorBoard(folder, resumed_step))


def log(folder, resumed_step, steps, run=""):
    """Each value names the run that wrote it."""
    with writing(folder, resumed_step) as summaries:
        for step in steps:
            summaries.scalars(step, {"loss": resumed_step or 0}, run)


def read(folder):
    return event_accumulator.EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


def classic_reader(model_dir, run):
    return [(point.step, point.value) for point in read(model_dir / run).Scalars("loss")]


def plugin_reader(model_dir, run):
    points = plugin_event_accumulator.EventAccumulator(str(model_dir / run)).Reload().Tensors("loss")
    return [(point.step, point.tensor_proto.float_val[0]) for point in points]


def rust_reader(model_dir, run):
    try:
        binary = server_ingester.get_server_binary()
    except server_ingester.NoDataServerError:
        pytest.skip("TensorBoard has no data server for this platform")
    port_file = model_dir / "port"
    flags = [f"--logdir={model_dir}", "--reload=once", "--port=0", f"--port-file={port_file}", "--die-after-stdin"]
    with subprocess.Popen([binary.path, *flags], stdin=subprocess.PIPE):
        for _ in range(600):
            time.sleep(0.05)
            if port_file.exists() and (port := port_file.read_text()).endswith("\n"):
                address = f"localhost:{int(port)}"
                stub = server_ingester._make_stub(address, grpc_util.ChannelCredsType.LOCAL)
                provider = server_ingester.grpc_provider.GrpcDataProvider(address, stub)
                runs = provider.read_scalars(RequestContext(), experiment_id="", plugin_name="scalars", downsample=99)
                if runs:
                    return [(point.step, point.value) for point in runs[run or "."]["loss"]]
    pytest.fail("The data server found no scalars")


@pytest.mark.parametrize("run", ["", "eval"])
@pytest.mark.parametrize("reader", [classic_reader, plugin_reader, rust_reader])
def test_what_a_killed_run_wrote_past_its_checkpoint_is_dropped(tmp_path, reader, run):
    log(tmp_path, 0, [10, 20, 30, 40], run)
    log(tmp_path, 20, [30, 40, 50], run)
    log(tmp_path, 30, [40, 50], run)

    assert reader(tmp_path, run) == [(10, 0), (20, 0), (30, 20), (40, 30), (50, 30)]


def test_the_fast_loader_shows_no_withdrawn_point_that_no_new_one_replaces(tmp_path):
    log(tmp_path, 0, [10, 20, 30, 40], "eval")
    log(tmp_path, 20, [50, 60], "eval")  # With only a marker, as earlier releases resumed.

    withdraw_after(tmp_path, 50)

    assert rust_reader(tmp_path, "eval") == classic_reader(tmp_path, "eval") == [(10, 0), (20, 0), (50, 20)]


def test_a_reader_that_is_already_running_follows_a_withdrawal(tmp_path):
    log(tmp_path, 0, [1, 2, 3])
    reader = read(tmp_path)

    withdraw_after(tmp_path, 1)
    log(tmp_path, 1, [4])

    assert [point.step for point in reader.Reload().Scalars("loss")] == [1, 4]


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_resuming_a_linked_copy_leaves_the_original_alone(tmp_path, link):
    log(tmp_path / "run", 0, [1, 2, 3])
    shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=link)

    withdraw_after(tmp_path / "copy", 1)
    log(tmp_path / "copy", 1, [4])

    assert classic_reader(tmp_path, "run") == [(1, 0), (2, 0), (3, 0)]
    assert classic_reader(tmp_path, "copy") == [(1, 0), (4, 1)]


def test_the_curves_behind_a_linked_folder_are_left_alone(tmp_path):
    log(tmp_path, 0, [1, 2], "other")
    (tmp_path / "eval").symlink_to(tmp_path / "other")

    withdraw_after(tmp_path, 1)
    clear(tmp_path / "eval")
    with pytest.raises(CheckpointError, match="eval is a link"):
        log(tmp_path, 1, [3], "eval")

    assert classic_reader(tmp_path, "other") == [(1, 0), (2, 0)]


def test_a_hard_linked_snapshot_of_a_live_run_does_not_grow(tmp_path):
    with writing(tmp_path / "run", 0) as summaries:
        summaries.scalars(1, {"loss": 0})
        shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=os.link)
        summaries.scalars(2, {"loss": 0})

    assert classic_reader(tmp_path, "copy") == [(1, 0)]
    assert classic_reader(tmp_path, "run") == [(1, 0), (2, 0)]


def test_closing_makes_the_points_and_their_new_folder_durable(tmp_path, monkeypatch):
    synced = {}
    monkeypatch.setattr(os, "fsync", lambda file: synced.update({os.fstat(file).st_ino: os.fstat(file).st_size}))

    log(tmp_path, None, [1], "eval")

    assert synced == {path.stat().st_ino: path.stat().st_size for path in [tmp_path, *tmp_path.rglob("*")]}


def test_nothing_is_created_until_there_is_a_point(tmp_path):
    with writing(tmp_path / "run", 0) as summaries:
        summaries.scalars(1, {})
        summaries.sync()
        summaries.sync()

    assert list(tmp_path.iterdir()) == []


def test_points_are_readable_while_the_run_goes_on(tmp_path):
    with writing(tmp_path, 0) as summaries:
        summaries.scalars(1, {"loss": np.float32(0.5)})

        assert classic_reader(tmp_path, "") == [(1, 0.5)]


def test_repeating_an_evaluation_adds_no_point_and_no_file(tmp_path):
    for step in [100, 100, 50, 200, 200]:
        log(tmp_path, None, [step], "eval")

    assert classic_reader(tmp_path, "eval") == [(100, 0), (200, 0)]
    assert len(list((tmp_path / "eval").iterdir())) == 2


def test_a_closing_evaluation_is_charted_once_however_often_it_is_rerun(tmp_path):
    log(tmp_path, 0, [10, 30], "eval")
    log(tmp_path, 20, [20], "eval")
    log(tmp_path, 20, [20], "eval")
    log(tmp_path, None, [20, 25], "eval")

    assert classic_reader(tmp_path, "eval") == [(10, 0), (20, 20), (25, 0)]


def test_files_keep_their_order_when_the_clock_goes_back(tmp_path, monkeypatch):
    log(tmp_path, 0, [1, 2])
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    log(tmp_path, 1, [2, 3])

    assert classic_reader(tmp_path, "") == [(1, 0), (2, 1), (3, 1)]


@pytest.mark.parametrize("reader", [classic_reader, plugin_reader, rust_reader])
@pytest.mark.parametrize("lost_bytes", [1, 10, 35])
def test_a_torn_tail_hides_nothing(tmp_path, reader, lost_bytes):
    log(tmp_path, 0, [1, 2, 3])
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-lost_bytes])
    log(tmp_path, None, [2, 3])

    assert reader(tmp_path, "") == [(1, 0), (2, 0), (3, 0)]


@pytest.mark.parametrize(
    "values",
    [
        [[1, 2], [3, 4]],
        [1.0, np.nan, np.inf, 2.0],
        [1e20] * 3,
        [1.0, np.nextafter(1, 2)],
        [-1.7e308, 1.7e308],
        [-5e-324, 5e-324],
        0.0,
        [True, False],
    ],
)
@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning:tensorboard")
def test_a_histogram_counts_every_finite_value(tmp_path, values):
    with writing(tmp_path, 0) as summaries:
        summaries.histogram(1, "w", values)
        summaries.histogram(2, "w", [np.nan])
        summaries.histogram(3, "w", [])

    (point,) = read(tmp_path).Histograms("w")
    assert sum(point.histogram_value.bucket) == point.histogram_value.num == np.isfinite(values).sum()
    assert len(point.histogram_value.bucket) == len(point.histogram_value.bucket_limit)


def test_text_is_shown_verbatim(tmp_path):
    text = "# a_b_ *é*\n```\n\n<script>alert(1)</script>\n<div>\n  [x](y) &amp; | z |"
    with writing(tmp_path, 0) as summaries:
        summaries.text(1, "config", text)

    (point,) = read(tmp_path).Tensors("config")
    shown = text_plugin.text_array_to_html(tensor_util.make_ndarray(point.tensor_proto), enable_markdown=True)
    assert shown == f"<pre><code>{html.escape(text)}\n</code></pre>"


def test_text_that_utf_8_cannot_hold_is_escaped(tmp_path):
    with writing(tmp_path, 0) as summaries:
        summaries.text(1, "path", "caf\udce9.csv")

    (point,) = read(tmp_path).Tensors("path")
    assert point.tensor_proto.string_val[0].strip() == rb"caf\udce9.csv"


def test_tags_stay_as_written_and_a_rerun_recognizes_them(tmp_path, caplog):
    for _ in range(2):
        with writing(tmp_path, None) as summaries:
            summaries.scalars(1, {"top 5": np.nan, "top@5": np.inf})
            summaries.histogram(1, "/dense:0", [1, 2])
            summaries.image(1, "a cat?", np.zeros((1, 1, 1), np.uint8))
            summaries.text(1, "my notes", "text")
            summaries.pr_curve(1, "pr/>50K", np.ones((6, 3)), "")

    tags = read(tmp_path).Tags()
    assert tags["scalars"] == ["top 5", "top@5"]
    assert tags["histograms"] == ["/dense:0"]
    assert tags["images"] == ["a cat?"]
    assert tags["tensors"] == ["my notes", "pr/>50K"]
    assert len(list(tmp_path.iterdir())) == 1
    assert not caplog.records


def test_a_row_of_hparams_has_its_name_and_every_value(tmp_path):
    with writing(tmp_path, None) as summaries:
        summaries.hparams("trial-000", {"layers": np.int64(3), "dropout": 0, "optimizer": "Adam"}, "")

    (content,) = read(tmp_path).PluginTagToContent("hparams").values()
    row = hparams_metadata.parse_session_start_info_plugin_data(content)
    values = {key: getattr(value, value.WhichOneof("kind")) for key, value in row.hparams.items()}
    assert row.group_name == "trial-000"
    assert values == {"layers": 3, "dropout": 0, "optimizer": "Adam"}


def test_another_thread_may_sync_during_writes_and_after_closing(tmp_path):
    with writing(tmp_path, 0) as summaries:
        thread = threading.Thread(target=lambda: [summaries.sync() for _ in range(20)])
        thread.start()
        for step in range(1, 201):
            summaries.scalars(step, {"loss": 0}, f"eval_{step % 20}")
    thread.join()
    summaries.sync()

    assert [step for step, _ in classic_reader(tmp_path, "eval_0")] == list(range(20, 201, 20))


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "eval").touch()

    with pytest.raises(CheckpointError, match=r"Cannot write TensorBoard summaries.*eval"):
        log(tmp_path, 0, [1], "eval")


def test_training_imports_neither_torch_nor_boto3(tmp_path):
    script = """
import sys, estimator, numpy as np
estimator.LinearRegressor(model_dir="run").fit(np.eye(4), np.arange(4.0), max_steps=3)
assert not {"torch", "boto3", "PIL"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

    assert classic_reader(tmp_path, "run")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from tensorboardX import SummaryWriter", ""),
        ("", "from tensorboardX import SummaryWriter"),
        ("", "from tensorboardX import *"),
    ],
)
def test_a_program_may_use_tensorboardx_and_tensorboard_itself(tmp_path, before, after):
    script = f"""
import pathlib, sys
sys.modules.update(torch=None, boto3=None)  # They are optional there, and slow to import.
{before}
from estimator.loggers.tensorboard import TensorBoard
summaries = TensorBoard(pathlib.Path("."), 0)
summaries.scalars(1, dict(loss=1))
{after}
with SummaryWriter("theirs") as writer:
    writer.add_scalar("loss", 3, 1)
import tensorboard.compat.proto.event_pb2, tensorboardX
assert tensorboardX.__version__ and tensorboardX.proto.event_pb2.Event and tensorboardX.summary.scalar
assert not hasattr(tensorboardX, "missing")
summaries.scalars(2, dict(loss=2))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

    assert classic_reader(tmp_path, "") == [(1, 1), (2, 2)]
    assert classic_reader(tmp_path, "theirs") == [(1, 3)]
