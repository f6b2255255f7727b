"""Cells in a real Jupyter kernel."""

import types

import pytest
from jupyter_client import manager

IMPORTS = """
import signal
from tests.helpers import At, LeastSquares, make_rows, weights_of
x, y = make_rows(8)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory, pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name)))
        with manager.run_kernel(cwd=pytestconfig.rootpath) as client:
            yield client


@pytest.fixture
def run(kernel, tmp_path):
    """Runs a cell, and returns what it has shown. The kernel has a new `model`."""

    def run(cell):
        messages = []
        kernel.execute_interactive(cell, output_hook=messages.append, stop_on_error=False, timeout=60)

        def contents(*kinds):
            return [each["content"] for each in messages if each["msg_type"] in kinds]

        return types.SimpleNamespace(
            value="".join(each["data"]["text/plain"] for each in contents("execute_result")),
            printed="".join(each["text"] for each in contents("stream")),
            displays=contents("display_data", "update_display_data"),
            traceback=[line for each in contents("error") for line in each["traceback"]],
        )

    assert not run(f"{IMPORTS}\nmodel = LeastSquares({str(tmp_path)!r})").traceback
    return run


def test_num_epochs_is_a_total_however_often_its_cell_is_run(run):
    cell = "model.fit(x, y, batch_size=2, num_epochs={}).outcome.step"

    assert [run(cell.format(epochs)).value for epochs in (2, 2, 3, 3)] == ["8", "8", "12", "12"]


def test_a_cell_that_trains_an_epoch_at_a_time_can_be_run_again(run):
    cell = "[model.fit(x, y, batch_size=2, num_epochs=1).outcome.steps_run for _ in range({})]"

    assert [run(cell.format(epochs)).value for epochs in (2, 2, 3)] == ["[4, 4]", "[0, 0]", "[0, 0, 4]"]


def test_the_bar_is_one_line_that_prints_do_not_run_into(run):
    shown = run("model.fit(x, y, max_steps=5, monitors=[At(3, lambda: print('halfway'))])")

    assert shown.printed == "halfway\n"
    assert len({each["transient"]["display_id"] for each in shown.displays}) == 1
    assert "step 5/5" in shown.displays[-1]["data"]["text/plain"]


def test_an_interrupt_and_a_refusal_show_none_of_our_frames(run):
    interrupted = run("model.fit(x, y, max_steps=5, monitors=[At(3, lambda: signal.raise_signal(signal.SIGINT))])")
    refused = run("model.fit(x, -y, max_steps=5)")

    assert interrupted.traceback == ["KeyboardInterrupt: Step 3 is saved. Call fit again to continue."]
    assert [line.rpartition(" ")[2] for line in refused.traceback if line.startswith("  File")] == ["<module>"]
    assert "The training data changed" in "".join(refused.traceback)
