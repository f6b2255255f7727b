"""An evaluation input with a `split` is refused if it holds rows that the run trained on, and only then."""

import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from estimator import Ensemble, LinearClassifier, RunConfig, read_csv, read_parquet
from estimator.cli import main
from estimator.data.table_split import TableSplit
from estimator.errors import SetupChanged
from monitors import ValidationMonitor
from tests.helpers import files_in

TRAINING, HELD_OUT = (0, 0.8), (0.8, 1)
CONFIG = """\
model_dir: run
run_config: {tf_random_seed: 1}
estimator: {type: LinearClassifier}
train: {input: {type: csv, path: rows.csv, label: y, split: [0, 0.8]}, max_steps: 2}
eval: {input: {type: csv, path: rows.csv, label: y, split: [0.8, 1]}}
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    columns = {"size": rng.normal(size=rows), "count": rng.integers(50, size=rows), "y": rng.integers(2, size=rows)}
    return pd.DataFrame(columns | {"town": rng.choice(["Oslo", "Bergen"], rows)})


def part(frame, split, **options):
    frame.to_csv("rows.csv", index=False)
    return read_csv("rows.csv", label="y", split=split, num_epochs=1, **options)


def model_in(folder="run", on_change="refuse"):
    return LinearClassifier(model_dir=folder, config=RunConfig(tf_random_seed=1, on_change=on_change))


def trained_on(frame, split=TRAINING, folder="run", **options):
    model_in(folder).fit(input_fn=part(frame, split, **options), max_steps=1)
    return model_in(folder)


def refused():
    return pytest.raises(SetupChanged, match="this run trained on")


ROWS = table()
LEAKS = {
    "the first row deleted": ROWS[1:],
    "a late row deleted": ROWS.drop(270),
    "sorted": ROWS.sort_values("size"),
    "a row put in front that changes a type": pd.concat([table(1, 1).assign(count=np.nan), ROWS]),
    "saved with fewer digits and another column": ROWS[1:].round(12).assign(note="new").iloc[:, ::-1],
}
HARMLESS = {
    "unchanged": ROWS,
    "appended to": pd.concat([ROWS, table(100, 1)]),
    "its last rows deleted": ROWS[:-20],
    "corrected in place": ROWS.assign(size=ROWS["size"].mask(ROWS.index % 7 == 0, 0)),
    "another table": table(seed=1),
}


@pytest.mark.parametrize("edit", LEAKS)
def test_an_edit_that_moves_rows_across_the_split_is_refused(edit):
    model = trained_on(ROWS)
    before = files_in(Path("run"))

    with refused():
        model.evaluate(input_fn=part(LEAKS[edit], HELD_OUT))
    assert files_in(Path("run")) == before


@pytest.mark.parametrize("edit", HARMLESS)
@pytest.mark.parametrize("has_sample", [True, False])
def test_an_edit_that_leaves_rows_on_their_sides_is_not(edit, has_sample, monkeypatch):
    with monkeypatch.context() as as_before:
        if not has_sample:
            as_before.setattr(TableSplit, "sample", None)
        model = trained_on(ROWS)

    assert model.evaluate(input_fn=part(HARMLESS[edit], HELD_OUT))["examples"] > 50


@pytest.mark.parametrize("has_sample", [True, False])
def test_overlapping_splits_are_refused_but_not_the_training_input_itself(has_sample, monkeypatch):
    with monkeypatch.context() as as_before:
        if not has_sample:
            as_before.setattr(TableSplit, "sample", None)
        model = trained_on(ROWS)

    assert model.evaluate(input_fn=part(ROWS, TRAINING))["examples"] > 200
    assert model.evaluate(input_fn=part(ROWS, None))["examples"] == 300
    for frame, split in [(ROWS, (0.7, 1)), (ROWS[1:], HELD_OUT)]:
        with refused():
            model.evaluate(input_fn=part(frame, split))


def test_a_split_of_a_table_that_was_trained_on_whole_is_refused():
    model = trained_on(ROWS, split=None)

    with refused():
        model.evaluate(input_fn=part(ROWS, HELD_OUT))


@pytest.mark.parametrize("values", [2, 5, 10, 30])
def test_rows_that_repeat_by_chance_are_no_leak(values):
    def categories(rows, seed):
        cells = np.random.default_rng(seed).integers([values, values, 2], size=(rows, 3))
        return pd.DataFrame(cells, columns=["a", "b", "y"])

    model = trained_on(categories(300, 0))

    for seed, rows in enumerate([50, 300, 300, 300, 3000]):
        assert model.evaluate(input_fn=part(categories(rows, seed), HELD_OUT))["examples"]


def test_duplicates_that_were_always_on_both_sides_are_no_leak_and_hide_none():
    doubled = pd.concat([ROWS, ROWS])
    model = trained_on(doubled)

    assert model.evaluate(input_fn=part(doubled, HELD_OUT))["examples"]
    with refused():
        model.evaluate(input_fn=part(doubled.sort_values("size")[1:], HELD_OUT, split_group="size"))


def test_a_table_is_recognised_in_another_format_and_on_disk():
    model = trained_on(ROWS, max_memory_mb=0.001)
    ROWS[1:].to_parquet("rows.parquet")

    with refused():
        model.evaluate(input_fn=lambda: read_parquet("rows.parquet", label="y", split=HELD_OUT))


def test_a_validator_is_refused_before_anything_is_written():
    validator = ValidationMonitor(input_fn=part(ROWS, (0.5, 1)), every_n_steps=100)

    with refused():
        model_in().fit(input_fn=part(ROWS, TRAINING), max_steps=1, monitors=[validator])
    assert not Path("run").exists()


def test_a_run_that_continues_on_other_rows_remembers_the_earlier_ones():
    trained_on(ROWS, (0, 0.5))
    model = model_in(on_change="continue").fit(input_fn=part(ROWS, (0.5, 0.8)), max_steps=2)
    for seed in range(1, 14):
        model.partial_fit(input_fn=part(table(seed=seed), None))

    assert model.evaluate(input_fn=part(ROWS, HELD_OUT))["examples"]
    with refused():
        model.evaluate(input_fn=part(ROWS, (0, 0.5)))


def test_an_ensemble_and_its_named_validators_are_held_to_it():
    def fit(*monitors):
        ensemble = Ensemble([LinearClassifier()], folds=2, model_dir="run")
        return ensemble.fit(input_fn=part(ROWS, TRAINING), max_steps=1, monitors=monitors)

    with refused():
        fit(ValidationMonitor(input_fn=part(ROWS, (0.5, 1)), name="own"))
    model = fit()

    assert model.evaluate(input_fn=part(ROWS, HELD_OUT))["examples"]
    with refused():
        model.evaluate(input_fn=part(ROWS[1:], HELD_OUT))


def test_a_run_in_an_object_store_is_held_to_it():
    pytest.importorskip("fsspec")
    model = trained_on(ROWS, folder=f"memory://{uuid.uuid4().hex}/run")

    with refused():
        model.evaluate(input_fn=part(ROWS[1:], HELD_OUT))


@pytest.mark.parametrize("workers", [1, 2])
def test_the_commands_refuse_until_the_run_is_restarted(capfd, workers):
    if workers > 1:
        pytest.importorskip("torch")
    Path("job.yaml").write_text(CONFIG)
    ROWS.to_csv("rows.csv", index=False)
    assert main(["train", "job.yaml", f"--workers={workers}"]) == 0
    ROWS[1:].to_csv("rows.csv", index=False)
    before = files_in(Path("run"))

    for words in ("evaluate", "train --on-change=continue", "train --on-change=continue train.max_steps=4"):
        command, *options = words.split()
        capfd.readouterr()
        assert main([command, "job.yaml", *options]) == 2
        assert "this run trained on" in capfd.readouterr().err
    assert files_in(Path("run")) == before

    assert main(["train", "job.yaml", "--on-change=restart"]) == 0
    assert main(["evaluate", "job.yaml", "model_dir=run/previous/1"]) == 2
