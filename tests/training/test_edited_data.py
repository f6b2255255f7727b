"""Edits to data that an input reads by itself, which no Dataset has checksummed."""

import glob
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from estimator import Dataset, RunConfig
from estimator.errors import SetupChanged
from monitors import BaseMonitor, ValidationMonitor
from tests.helpers import LeastSquares, files_in, make_rows, weights_of

X, Y = make_rows(300)
CONFIG = RunConfig(tf_random_seed=3)


@pytest.fixture(autouse=True)
def _in_project(tmp_path, monkeypatch):
    (tmp_path / "project/rows").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    write_rows(Y)


def write_rows(y):
    np.savez("table.npz", x=X, y=y)
    for index, row in enumerate(np.column_stack([X, y])):
        row.tofile(f"rows/{index:03}.f64")


def train(input_fn, folder="run", on_change="refuse", max_steps=6, monitors=()):
    model = LeastSquares(folder, CONFIG.replace(on_change=on_change))
    return model.fit(input_fn=input_fn, max_steps=max_steps, monitors=monitors)


def from_table():
    table = np.load("table.npz")
    for start in range(0, 300, 30):
        yield {"x": table["x"][start : start + 30]}, table["y"][start : start + 30]


def read_rows(paths):
    rows = np.array([np.fromfile(path) for path in paths])
    return {"x": rows[:, :3]}, rows[:, 3]


def from_pattern():
    paths = sorted(glob.glob(os.path.abspath("rows/*")))
    for start in range(0, 300, 30):
        features, labels = read_rows(paths[start : start + 30])
        yield features | {"path": np.array(paths[start : start + 30])}, labels


def mapped():
    numbers = Dataset.from_arrays(np.arange(300), np.zeros(300)).batch(30)
    return numbers.map(lambda features, _: read_rows(f"rows/{index:03}.f64" for index in features["x"]))


class Files:
    """A dataset for a DataLoader."""

    def __init__(self, items, root=""):
        self.items = items
        self.root = root

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        item = self.items[index]
        row = np.fromfile(os.path.join(self.root, item[0] if isinstance(item, tuple) else item))
        return row[:3], row[3]


def loader_of(dataset, **options):
    def collate(rows):
        return tuple(map(np.array, zip(*rows, strict=True)))

    return pytest.importorskip("torch").utils.data.DataLoader(dataset, 30, collate_fn=collate, **options)


LISTS = {
    "relative": lambda: Files(sorted(glob.glob("rows/*"))),
    "few": lambda: Files(sorted(glob.glob("rows/*"))[150:250]),
    "Paths with labels": lambda: Files([(path, 1) for path in sorted(Path.cwd().glob("rows/*"))]),
    "names in a folder": lambda: Files(sorted(os.listdir("rows")), os.path.abspath("rows")),
    "array": lambda: Files(np.array(sorted(glob.glob("rows/*")))),
}


def move_project():
    shutil.copytree(Path.cwd(), "../moved")
    shutil.rmtree("rows")
    os.chdir("../moved")


class Numbered(Files):
    def __getitem__(self, index):
        row = np.fromfile(f"rows/{index:03}.f64")
        return row[:3] + np.random.normal(size=3), row[3]


def shuffled():
    generator = pytest.importorskip("torch").Generator().manual_seed(0)
    return loader_of(Numbered(range(300)), shuffle=True, generator=generator)


UNLISTED = {"table": lambda: from_table, "pattern": lambda: from_pattern, "map": mapped, "loader": shuffled}


@pytest.mark.parametrize("make", UNLISTED.values(), ids=UNLISTED)
def test_files_that_only_the_code_names_may_move_but_not_change(make):
    train(make(), max_steps=3)
    move_project()
    train(make())
    before = files_in(Path("run"))
    write_rows(Y * 2)

    with pytest.raises(SetupChanged, match="The training data changed"):
        train(make())
    assert files_in(Path("run")) == before
    assert weights_of(train(make(), on_change="restart")) == weights_of(train(make(), "fresh"))


@pytest.mark.parametrize("kind", LISTS)
def test_one_edited_file_in_a_list_is_noticed(kind):
    train(loader_of(LISTS[kind]()))
    move_project()
    train(loader_of(LISTS[kind]()))
    write_rows(np.where(np.arange(300) == 217, 0, Y))

    with pytest.raises(SetupChanged, match=r"items: \d+ files \(#\w+\) -> \d+ files"):
        train(loader_of(LISTS[kind]()))


def test_an_input_that_never_repeats_itself_is_no_edit():
    def augmented():
        for features, labels in from_table():
            yield {"x": features["x"] + np.random.default_rng().normal(size=3)}, labels

    assert [train(augmented, max_steps=steps).outcome.step for steps in (3, 6, 6)] == [3, 6, 6]


def test_a_dataset_with_an_unseeded_generator_is_no_edit():
    class Augmented(Numbered):
        def __init__(self):
            super().__init__(range(300))
            self.rng = np.random.default_rng()

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + self.rng.random(), y

    for steps in (3, 6, 6):
        assert train(loader_of(Augmented()), max_steps=steps).outcome.step == steps


def test_a_stream_loses_no_batch_to_a_finished_run():
    def run():
        stream = from_table()
        train(lambda: stream, max_steps=3)
        return len(list(stream))

    assert [run(), run()] == [7, 10]


def test_rounding_is_no_edit():
    train(from_table)
    write_rows(Y.astype(np.float32))

    assert train(from_table).outcome.steps_run == 0


def test_an_input_that_training_steers_is_no_edit():
    class Curriculum:
        scale = 1

        def __call__(self):
            return ((features, labels * self.scale) for features, labels in from_table())

    class Harder(BaseMonitor):
        def post_step(self, step, session):
            vars(curriculum).update(scale=step)

    curriculum = Curriculum()
    curriculum.scale = 1

    assert [train(curriculum, max_steps=steps, monitors=[Harder()]).outcome.step for steps in (3, 6)] == [3, 6]


class Scaled(Files):
    def __init__(self, y):
        self.items = list(zip(X, y, strict=True))

    def __getitem__(self, index):
        return self.items[index]


def generator_of(y):
    def input_fn():
        yield {"x": X}, y

    return input_fn


VALIDATION = {
    "generator": generator_of,
    "dataset": lambda y: loader_of(Scaled(y)),
    "function with a dataset": lambda y: lambda: loader_of(Scaled(y)),
    "listed files": lambda y: loader_of(LISTS["relative"]()),
    "named file": lambda y: from_table,
}


@pytest.mark.parametrize("kind", VALIDATION)
def test_the_best_score_is_kept_only_while_the_validation_data_is_the_same(kind, caplog):
    def best(y, max_steps):
        write_rows(y)
        validator = ValidationMonitor(input_fn=VALIDATION[kind](y), every_n_steps=2)
        train(Dataset.from_arrays(X, Y).batch(30), max_steps=max_steps, monitors=[validator])
        return validator.best_value

    old = best(Y, 4)
    assert best(Y, 4) == old and "changed" not in caplog.text
    assert best(Y + 50, 4) > old + 1000
    assert best(Y + 50, 8) > old + 1000
