"""After an edit, a sweep refuses and touches no file, or ends as a fresh sweep would."""

import json
import random
import shutil
import sys
import uuid
from pathlib import Path

import pytest

from estimator import load_variable, storage
from estimator.cli import main
from tests.helpers import Crash, files_in, make_rows
from tests.release import samples
from tests.search.sweep import project
from tests.search.sweep.project import RATE

CONFIG = """\
model_dir: run
run_config: {{tf_random_seed: {seed}, save_checkpoints_steps: 2, keep_checkpoint_max: {kept}}}
estimator: {{type: "own:Line", optimizer: {{type: SGD, learning_rate: 1}}}}
train: {{input: {{type: csv, path: {file}, label: y, batch_size: {batch_size}}}, max_steps: {max_steps}}}
eval: {{input: {{type: csv, path: held_out.csv, label: y}}, metrics: {{error: "own:error"}}}}
monitors: [{{type: "own:Trouble"}}, {{type: ValidationMonitor, every_n_steps: 2}}]
sweep: {{parameters: {{estimator.optimizer.learning_rate: [0.1, 0.2]}}, metric: error, minimize: true, parallel: 2}}
"""
METRIC = "\ndef error(predictions, labels):\n    return abs(predictions['scores'] - labels) ** {power}  # {comment}\n"
START = {"seed": 1, "batch_size": 8, "max_steps": 4, "rows": 0, "held_out": 1, "scale": 1, "power": 1}
START |= {"file": "rows.csv", "kept": 1, "comment": "", "is_validated": True}
EDITS = [{"seed": 2}, {"batch_size": 4}, {"max_steps": 6}, {"rows": 2}, {"held_out": 3}, {"scale": 2}, {"power": 2}]
HARMLESS = {"file": "renamed.csv", "kept": 2, "comment": "new"}


@pytest.fixture(autouse=True)
def no_stale_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def write(**edits):
    """Writes the project into the current folder, and has the next command import it anew."""
    state = START | edits
    for name, seed in [(state["file"], state["rows"]), ("held_out.csv", state["held_out"])]:
        x, y = make_rows(seed=seed)
        Path(name).write_text("x,y\n" + "".join(f"{a},{b}\n" for a, b in zip(x[:, 0], y, strict=True)))
    code = project.OWN_CODE.replace('features["x"] @ variables["w"]', 'SCALE * features["x"] * variables["w"][0]')
    Path("own.py").write_text(code + f"SCALE = {state['scale']}\n" + METRIC.format(**state))
    config = CONFIG.format(**state)
    if not state["is_validated"]:
        config = config.replace(", {type: ValidationMonitor, every_n_steps: 2}", "")
    Path("sweep.yaml").write_text(config)
    sys.modules.pop("own", None)


def results(model_dir="run"):
    folder = Path(model_dir, "sweep")
    weights = [load_variable(trial, "w").tobytes() for trial in sorted(folder.glob("trial-*"))]
    return json.loads((folder / "sweep.json").read_text())["trials"], weights


def fresh(sweep):
    model_dir = uuid.uuid4().hex
    assert sweep(f"model_dir={model_dir}").status == 0
    return results(model_dir)


@pytest.mark.parametrize("is_validated", [True, False])
def test_each_edit_is_refused_with_no_file_touched_and_what_is_harmless_is_not(sweep, is_validated):
    write(is_validated=is_validated)
    first = sweep()
    before = files_in(Path("run"))
    named = ["seed: 1 -> 2", "batch_size: 8 -> 4", "max_steps: 4 -> 6", "training data", "that score", "SCALE", "error"]

    for edit, words in zip(EDITS, named, strict=True):
        write(is_validated=is_validated, **edit)
        for options in [[]] if "max_steps" in edit else [[], ["--on-change=continue"]]:
            result = sweep(*options)
            assert result.status == 2 and words in result.err and "--on-change restart" in result.err
            assert ("--on-change continue" in result.err) == ("max_steps" in edit)
    assert files_in(Path("run")) == before

    write(is_validated=is_validated, **HARMLESS)
    assert sweep("--on-change=restart", "estimator.optimizer.momentum=0").out == first.out
    assert len(sweep(f"sweep.parameters.{RATE}=[0.3, 0.2]").rows) == 3
    assert main(["train", "run/sweep/best.yaml"]) == 0


def test_edits_and_kills_end_as_a_fresh_sweep_does(sweep):
    rng = random.Random(0)
    state = {}
    write(**state)
    assert sweep().status == 0

    for edit in rng.sample(EDITS, 2):
        state |= edit | rng.choice([{}, HARMLESS])
        write(**state)
        Path(f"trial-00{rng.randrange(2)}@{rng.randint(1, 4)}").write_text("os.killpg(0, signal.SIGKILL)")
        Path("killed.yaml").write_text(Path("sweep.yaml").read_text().replace("{tf_", "{on_change: restart, tf_"))
        assert project.run_apart(Path.cwd(), config="killed.yaml").returncode == -9

        assert sweep(f"--on-change={rng.choice(['refuse', 'restart', 'continue'])}").status == 0
        assert results() == fresh(sweep)
    assert storage.names_in(Path("run/previous")) == ["1", "2"]


def test_a_trial_on_corrected_labels_is_not_ranked_with_the_earlier_ones(sweep):
    def write_table(noise):
        x, _ = make_rows(100)
        Path("table.csv").write_text("a,y\n" + "".join(f"{a},{int(a + noise * b > 0)}\n" for a, b, _ in x))

    Path("sweep.yaml").write_text(
        "model_dir: run\n"
        "estimator: {type: Ensemble, folds: 2, members: [{type: DNNClassifier, hidden_units: [4]}]}\n"
        "train: {input: {type: csv, path: table.csv, label: y, split: [0, 0.8]}, max_steps: 4}\n"
        "eval: {input: {type: csv, path: table.csv, label: y, split: [0.8, 1]}}\n"
        "sweep: {parameters: {estimator.members.0.dropout: [0.1, 0.2]}, trials: 1}\n"
    )
    write_table(noise=1.5)
    assert sweep().status == sweep().status == main(["train", "run/sweep/best.yaml"]) == 0
    write_table(noise=0)

    assert sweep("sweep.trials=2").status == 2


def test_more_steps_continue_every_trial(sweep):
    write()
    sweep()
    write(max_steps=7)

    assert sweep("--on-change=continue").status == 0
    assert results() == fresh(sweep)
    assert "Resuming from step 4" in Path("run/sweep/trial-000/train.log").read_text()
    assert sweep().status == 0 and sweep("train.max_steps=6", "--on-change=continue").status == 2


def test_a_restart_that_is_killed_at_any_move_loses_nothing_and_leaves_the_run_beside_it(sweep, monkeypatch, capsys):
    write()
    sweep("sweep.trials=1")
    assert main(["train", "sweep.yaml", f"{RATE}=0.1"]) == 0
    old = {path.relative_to("run"): content for path, content in files_in(Path("run/sweep")).items()}
    beside = {path: content for path, content in files_in(Path("run")).items() if "sweep" not in path.parts}
    write(rows=2)
    move = storage.move

    def dying(source, target):
        move(source, target)
        raise Crash

    with monkeypatch.context() as patch:
        patch.setattr(storage, "move", dying)
        for on_change in ("restart", "refuse", "continue"):  # One for each of the sweep's three entries.
            with pytest.raises(Crash):
                sweep(f"--on-change={on_change}")
            assert main(["evaluate", "sweep.yaml"]) == 0

    assert "1 run in run/previous" in sweep().out
    assert results() == fresh(sweep)
    moved = files_in(Path("run/previous"))
    assert {path.relative_to("run/previous/1"): content for path, content in moved.items()} == old
    assert all(files_in(Path("run"))[path] == beside[path] for path in beside if "eval" not in str(path))
    assert main(["evaluate", "run/previous/1/sweep/best.yaml"]) == main(["inspect", "run"]) == 0
    assert "run/previous/1  a sweep" in capsys.readouterr().out


@pytest.mark.parametrize("file", ["rows.csv", "held_out.csv"])
def test_an_edit_while_the_sweep_runs_stops_it(sweep, file):
    write()
    Path("trial-000@1").write_text(f"open({file!r}, 'a').write('1,2\\n')")
    result = sweep("sweep.parallel=1")

    assert result.status == 2 and "The sweep stops" in result.err
    write()
    assert sweep().status == 0


def test_each_of_several_swept_files_is_watched(sweep):
    write(file="other.csv", rows=5)
    write()
    swept = ["sweep.parameters={train.input.path: [rows.csv, other.csv]}", f"{RATE}=0.1"]
    Path("trial-001@1").write_text("open('other.csv', 'a').write('1,2\\n')")

    assert "The sweep stops" in sweep(*swept).err
    assert "training data changed: other.csv, 40 rows" in sweep(*swept).err


def test_values_that_do_not_go_together_fail_only_their_trial(sweep):
    write()
    both = "{estimator.optimizer.momentum: [0.5, 0], estimator.optimizer.nesterov: [false, true]}"
    with Path("own.py").open("a") as file:
        file.write(
            "class Picky(Line):\n"
            "    def __init__(self, **options):\n"
            "        super().__init__(**options)\n"
            "        assert self.optimizer.momentum or not self.optimizer.nesterov\n"
        )

    assert [row[1] for row in sweep("estimator.type=own:Picky", f"sweep.parameters={both}").rows] == [
        *["completed"] * 3,
        "failed",
    ]


def test_a_generator_is_known_by_its_keys_in_the_config(sweep):
    write()
    with Path("own.py").open("a") as file:
        file.write("def batches(size: int):\n    while True:\n        yield np.ones(size), np.ones(size)\n")

    assert sweep("train.input={type: own:batches, size: 2}", "sweep.trials=1").status == 0
    assert sweep("train.input={type: own:batches, size: 2}").status == 0
    assert "size: 2 -> 3" in sweep("train.input={type: own:batches, size: 3}").err


@pytest.mark.parametrize(
    ("release", "file"), [("db62045", "train.csv"), ("c699bc0", "train.csv"), ("c699bc0", "test.csv")]
)
def test_a_stored_sweep_notices_edited_data_but_not_a_renamed_file(sweep, tmp_path, release, file):
    samples.unpack(f"{release}/sweep", "finished", tmp_path)
    shutil.copy(file, "renamed.csv")
    section = "train" if file == "train.csv" else "eval"
    assert sweep(f"{section}.input.path=renamed.csv").status == 0

    Path(file).write_text("".join(Path(file).read_text().splitlines(keepends=True)[:-1]))
    assert sweep().status == 2
