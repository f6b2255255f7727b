"""Whole sweeps. Most start from the stored one, which spares training its trials again."""

import json
import shutil

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from estimator import DNNRegressor, Ensemble, LinearRegressor, latest_checkpoint, storage
from tests.helpers import files_in
from tests.search.sweep import make_format_1, project
from tests.search.sweep.project import RATE, states_in, stored_in, trials_in

WITHOUT_THE_UNFINISHED = f"sweep.parameters.{RATE}=[0.05, 1e-4, 1e30]"


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(make_format_1.FOLDER, tmp_path / "run/sweep")
    return make_format_1.write(tmp_path)


def test_a_sweep_in_format_1_goes_on_and_then_rests(stored, sweep):
    assert states_in(stored) == ["completed", "pruned", "diverged", "unfinished"]
    ended = trials_in(stored)[:3]
    first = sweep()
    before = stored_in(stored)
    second = sweep()

    assert first.status == second.status == 0
    assert [row[:2] for row in first.rows] == [
        ["trial-003", "completed"],
        ["trial-000", "completed"],
        ["trial-001", "pruned"],
        ["trial-002", "diverged"],
    ]
    assert trials_in(stored)[:3] == ended
    assert [step for step, _ in trials_in(stored)[3]["curve"]] == [10, 20, 30]
    assert "Resuming from step 10" in (stored / "run/sweep/trial-003/train.log").read_text()
    assert second.out == first.out and "no trial left to run" in second.err
    assert stored_in(stored) == before


def test_a_parallel_grid_is_ranked_and_its_best_config_runs_wherever_it_is_moved(tmp_path, sweep, tmp_path_factory):
    project.write(tmp_path, {RATE: [1e30, 0.01, 0.1]}, parallel=2)
    # Neither can pass this step unless the other is running too.
    meet = "open('{}', 'w').close()\nwhile not os.path.exists('{}'): time.sleep(0.01)"
    (tmp_path / "trial-001@5").write_text(meet.format("one", "two"))
    (tmp_path / "trial-002@5").write_text(meet.format("two", "one"))
    result = sweep("export.export_dir=served")

    assert result.status == 0
    assert [(row[0], row[-1]) for row in result.rows] == [
        ("trial-002", "0.1"),
        ("trial-001", "0.01"),
        ("trial-000", "1e+30"),
    ]
    assert not (tmp_path / "served").exists()
    for path, (content, _) in stored_in(tmp_path).items():
        assert path.name == "train.log" or bytes(tmp_path) not in content

    moved = shutil.move(tmp_path, tmp_path_factory.mktemp("elsewhere") / "project")
    trained = project.run_apart(moved, "train", "run/sweep/best.yaml")
    assert trained.returncode == 0, trained.stderr
    assert f"loss {result.rows[0][2]}" in trained.stdout and "trial-002" in trained.stdout
    assert (moved / "served").is_dir()


def test_the_hparams_tab_gets_each_ended_trial_even_after_a_kill(stored, sweep):
    shutil.rmtree(stored / "run/sweep/trial-001/score")
    sweep(WITHOUT_THE_UNFINISHED)

    for trial in trials_in(stored)[:3]:
        events = EventAccumulator(str(stored / f"run/sweep/trial-00{trial['number']}/score"))
        events.Reload()
        content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        row = metadata.parse_session_start_info_plugin_data(content).hparams
        assert (row["learning_rate"].number_value, row["state"].string_value) == (trial["values"][RATE], trial["state"])
        assert list(events.PluginTagToContent("scalars") if trial["metrics"] else []) == list(trial["metrics"])


def test_without_a_validator_the_final_evaluation_ranks(tmp_path, sweep):
    project.write(tmp_path, {"train.max_steps": [2, 20]}, metric="loss", minimize=False)
    result = sweep("monitors=[]")

    assert [(row[0], row[3]) for row in result.rows] == [("trial-000", "2"), ("trial-001", "20")]


def test_to_state_the_direction_that_a_stored_sweep_had_is_no_edit(stored, sweep):
    assert sweep(WITHOUT_THE_UNFINISHED, "monitors.0.early_stopping_metric_minimize=true").status == 0


def test_an_edited_grid_runs_only_what_is_new(stored, sweep):
    before = files_in(stored / "run/sweep/trial-003")
    result = sweep(f"sweep.parameters.{RATE}=[0.02, 0.0001]", "run_config.keep_checkpoint_max=2")

    assert result.status == 0 and "3 earlier trial(s)" in result.err
    assert [trial["values"][RATE] for trial in trials_in(stored)] == [*make_format_1.RATES, 0.02]
    assert states_in(stored)[3:] == ["unfinished", "completed"]
    assert files_in(stored / "run/sweep/trial-003") == before
    assert "learning_rate: 0.05" in (stored / "run/sweep/best.yaml").read_text()


def test_a_sampler_takes_over_with_a_new_range_once_there_are_trials_to_spare(stored, sweep):
    edits = [f"sweep.parameters.{RATE}={{low: 0.01, high: 0.06}}", "sweep.sampler=TPESampler"]

    assert "raise sweep.trials" in sweep(*edits, "sweep.trials=3").err
    assert sweep(*edits, "sweep.trials=4", f"sweep.parameters.{RATE}.high=0.02").status == 0
    (new,) = trials_in(stored)[4:]
    assert 0.01 <= new["values"][RATE] <= 0.02 and new["state"] == "completed"


@pytest.mark.parametrize(
    "edit, named",
    [
        ("train.max_steps=40", "train.max_steps: 30 -> 40"),
        ("estimator.gradient_clip_norm=1", "estimator.gradient_clip_norm: (not set) -> 1"),
        ("sweep.minimize=false", "sweep.minimize: true -> false"),
        ("sweep.parameters.estimator.accumulate_steps=[1, 2]", "sweep.parameters: "),
    ],
)
def test_an_edit_that_makes_trials_incomparable_is_refused(stored, sweep, edit, named):
    before = stored_in(stored)
    result = sweep(edit)

    assert result.status == 2 and named in result.err and "another model_dir" in result.err
    assert stored_in(stored) == before


@pytest.mark.parametrize(
    "content, words", [("{", "is damaged"), (json.dumps({"sweep_format": 2}), "Upgrade"), (None, "is missing")]
)
def test_a_record_that_cannot_be_read_never_means_a_fresh_start(stored, sweep, content, words):
    record = stored / "run/sweep/sweep.json"
    record.write_text(content) if content else record.unlink()
    before = stored_in(stored)
    result = sweep()

    assert result.status == 1 and words in result.err
    assert stored_in(stored) == before


def test_a_second_sweep_in_the_same_folder_is_refused(stored, sweep):
    with storage.exclusive(stored / "run/sweep"):
        result = sweep()

    assert result.status == 1 and "is using" in result.err


def test_a_failed_trial_is_reported_and_gets_another_try(stored, sweep):
    (stored / "trial-003@25").write_text("raise MemoryError('too big')")
    more = f"sweep.parameters.{RATE}=[0.1, 0.2]"
    first = sweep(more, "sweep.trials=9")

    assert first.status == 1 and "trial-003 failed: There is not enough memory (too big)" in first.err
    assert "another try" in first.err and "no trial left" not in first.err
    assert states_in(stored)[3:] == ["failed", "completed"]
    assert "Traceback" in (stored / "run/sweep/trial-003/train.log").read_text()
    assert sweep(more).status == 0
    assert latest_checkpoint(stored / "run/sweep/trial-003").name == "ckpt-00000030"


def test_a_fault_in_all_trials_stops_the_sweep_and_the_config_may_then_be_mended(tmp_path, sweep):
    project.write(tmp_path, {RATE: [1e30, 0.1, 0.2, 0.3]})
    broken = sweep("estimator.weight_column_name=nothing")

    assert broken.status == 1 and "The sweep stops here" in broken.err
    assert states_in(tmp_path) == ["failed"] * 3

    mended = sweep("sweep.trials=1")
    assert mended.status == 3 and "No trial completed" in mended.err
    assert states_in(tmp_path) == ["diverged"]


def test_an_ensemble_is_ranked_by_its_scores_out_of_fold(tmp_path, sweep):
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{x},{2 * x}\n" for x in range(40)))
    (tmp_path / "sweep.yaml").write_text(
        "model_dir: run\n"
        "estimator: {type: Ensemble, folds: 2, members: [LinearRegressor, {type: DNNRegressor, hidden_units: [4]}]}\n"
        "train: {input: {type: csv, path: rows.csv, label: y}, max_steps: 10}\n"
        "sweep: {parameters: {estimator.members.1.hidden_units: [[2]]}, metric: rmse}\n"
    )
    assert "cannot be pruned" in sweep("sweep.pruner=MedianPruner").err
    assert sweep().status == 0

    best = Ensemble([LinearRegressor(), DNNRegressor([2])], model_dir=tmp_path / "run/sweep/trial-000")
    assert trials_in(tmp_path)[0]["metrics"]["rmse"] == best.cross_validation["blend"]["metrics"]["rmse"]["mean"]
