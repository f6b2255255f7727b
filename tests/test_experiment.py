import shutil
import subprocess
import sys

import pytest

from estimator import Dataset, Experiment, RunConfig, load_export
from estimator.errors import ConfigError
from estimator.optimizers import SGD
from monitors import StopAtStep
from tests.helpers import LeastSquares, files_in, make_rows


def make(folder, *, eval_input=None, rate=0.05, **options):
    x, y = make_rows()
    model = LeastSquares(folder, RunConfig(tf_random_seed=1, save_checkpoints_steps=100), optimizer=SGD(rate))
    rows = Dataset.from_arrays(x, y).batch(8)
    return Experiment(model, rows.shuffle().repeat(), eval_input or rows, **{"train_steps": 30} | options)


def test_the_final_evaluation_uses_the_best_weights_even_between_saves(tmp_path):
    x, y = make_rows()
    opposite = Dataset.from_arrays(x, -y).batch(8)  # Training only makes this worse.
    experiment = make(tmp_path, eval_input=opposite, min_eval_frequency=5, eval_metrics=["mae"])

    metrics, exports = experiment.train_and_evaluate()

    assert (metrics["global_step"], exports) == (5, [])
    assert experiment.evaluate() == metrics
    assert experiment.evaluate(checkpoint_path="latest")["global_step"] == 30
    assert "mae" in metrics


def test_a_rerun_changes_no_file_but_new_data_is_evaluated(tmp_path):
    first = make(tmp_path).train_and_evaluate()
    files = files_in(tmp_path)

    assert make(tmp_path).train_and_evaluate() == first
    assert files_in(tmp_path).keys() == files.keys()
    assert {path.name for path, file in files_in(tmp_path).items() if file != files[path]} <= {".lock"}

    other = Dataset.from_arrays(*make_rows(count=7, seed=1)).batch(8)
    assert make(tmp_path, eval_input=other).train_and_evaluate()[0]["examples"] == 7


def test_a_rerun_makes_the_evaluation_that_is_missing(tmp_path):
    make(tmp_path / "cut").train()

    assert make(tmp_path / "cut").train_and_evaluate() == make(tmp_path / "whole").train_and_evaluate()


def test_an_endless_evaluation_is_refused_before_training(tmp_path):
    endless = Dataset.from_arrays(*make_rows()).batch(8).repeat()

    with pytest.raises(ConfigError, match="repeats for ever"):
        make(tmp_path / "run", eval_input=endless).train_and_evaluate()
    assert not (tmp_path / "run").exists()
    assert make(tmp_path / "run", eval_input=endless, eval_steps=2).train_and_evaluate()[0]["examples"] == 16


def test_continuous_eval_scores_each_new_checkpoint_once_and_ends_with_the_run(tmp_path):
    totals, seen = iter([0, 10, 10, 30]), []

    def train_meanwhile(result):
        seen.append(result and result["global_step"])
        make(tmp_path, train_steps=next(totals)).train()
        return True

    last = make(tmp_path).continuous_eval(throttle_delay_secs=0, continuous_eval_predicate_fn=train_meanwhile)

    assert (seen, last["global_step"]) == ([None, {}, 10, {}], 30)


def test_continuous_eval_ends_when_training_stopped_early(tmp_path):
    make(tmp_path, train_monitors=[StopAtStep(last_step=12)]).train()

    assert make(tmp_path).continuous_eval()["global_step"] == 12


def test_starting_the_command_line_loads_no_config_or_table_library():
    code = "import sys, estimator.cli; print(sorted({'pydantic', 'rich', 'pyarrow'} & set(sys.modules)))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_bad_number_of_eval_steps_is_refused_before_training(tmp_path):
    with pytest.raises(ValueError, match="eval_steps must be a whole number"):
        Experiment(LeastSquares(tmp_path), None, None, eval_steps=-1)


def test_going_back_to_an_earlier_checkpoint_scores_and_exports_that_one(tmp_path):
    x, y = make_rows()
    rows = Dataset.from_arrays(x, y)

    def run(steps):
        model = LeastSquares(tmp_path / "run", RunConfig(save_checkpoints_steps=5))
        experiment = Experiment(
            model, rows.repeat().batch(8), rows.batch(40), train_steps=steps, export_dir=tmp_path / "exports"
        )
        return experiment.train_and_evaluate()

    run(10)
    shutil.rmtree(tmp_path / "run" / "ckpt-00000010")

    assert run(5)[0]["global_step"] == 5
    assert load_export(tmp_path / "exports", model=LeastSquares()).global_step == 5
