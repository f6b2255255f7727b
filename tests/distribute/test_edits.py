"""All tasks of a cluster follow `on_change` together."""

import time

import pytest

from estimator import LinearRegressor, RunConfig, cli, feature_column, optimizers
from estimator.errors import SetupChanged
from estimator.loggers.tensorboard import read_curves
from estimator.run import Run
from monitors import ValidationMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import files_in, make_rows, weights_of

NUMBERS, Y = make_rows(64)
X = {"x": NUMBERS, "flag": (Y > 0) * 1}


def train(folder, on_change="refuse", rate=0.1, sign=1, max_steps=10):
    config = RunConfig(tf_random_seed=3, save_checkpoints_steps=4, cluster_timeout_secs=20, on_change=on_change)
    columns = [feature_column.numeric_column("x", [3]), feature_column.categorical_column_with_identity("flag", 2)]
    model = LinearRegressor(columns, folder, config=config, optimizer=optimizers.SGD(rate))
    if config.is_chief and "evaluator" in config.cluster_spec:
        time.sleep(0.5)  # So that the evaluator first finds what an earlier launch has left.
    try:
        model.fit(X, sign * Y, batch_size=16, max_steps=max_steps, monitors=[ValidationMonitor(X, Y, every_n_steps=5)])
    except SetupChanged as error:
        return str(error)
    return [model.outcome.step, repr(weights_of(model))]


@pytest.mark.parametrize(
    ("jobs", "rate", "sign", "max_steps"),
    [
        ({"worker": 2}, 0.1, -1, 10),
        ({"worker": 2, "ps": 1}, 0.2, 1, 10),
        ({"worker": 2, "ps": 1}, 0.1, -1, 6),
        ({"chief": 1, "evaluator": 1}, 0.2, 1, 10),
        ({"chief": 1, "evaluator": 1}, 0.1, -1, 10),
        ({"chief": 1, "evaluator": 1}, 0.1, -1, 6),
    ],
    ids=str,
)
def test_every_task_refuses_or_ends_with_the_restarted_run(tmp_path, jobs, rate, sign, max_steps):
    def launch(folder, *arguments):
        return results_of(run_cluster(tmp_path, train, tmp_path / folder, *arguments, **jobs))

    launch("run")
    before = files_in(tmp_path / "run")

    for name, ending in run_cluster(tmp_path, train, tmp_path / "run", "refuse", rate, sign, max_steps, **jobs).items():
        if name != "evaluator0" or sign == 1:  # It does not read the training data.
            assert "This is not the run" in (ending.log if name == "ps0" else ending.result), name
    assert files_in(tmp_path / "run") == before

    assert launch("run", "restart", rate, sign, max_steps) == launch("fresh", "refuse", rate, sign, max_steps)
    assert [run.saved_step() for run in Run(tmp_path / "run").previous_runs()] == [10]
    if "evaluator" in jobs:
        ours, fresh = (read_curves(tmp_path / name / "eval_continuous")["loss"][-1] for name in ("run", "fresh"))
        assert ours == fresh


def test_every_worker_of_the_command_exits_with_status_2(tmp_path):
    rows = "".join(f"{a},{y}\n" for a, y in zip(NUMBERS[:, 0], Y, strict=True))
    (tmp_path / "rows.csv").write_text(f"a,y\n{rows}")
    (tmp_path / "job.yaml").write_text(
        "model_dir: run\nestimator: LinearRegressor\n"
        "train: {input: {type: csv, path: rows.csv, label: y, batch_size: 8}, max_steps: 4}"
    )
    words = ["train", str(tmp_path / "job.yaml")]
    assert cli.main(words) == 0

    endings = run_cluster(tmp_path, cli.main, [*words, "train.input.batch_size=16"], worker=2)

    assert results_of(endings) == [2, 2]
    assert "batch_size: 8 -> 16" in endings["worker0"].log
