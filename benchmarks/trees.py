"""Boosted trees beside plain LightGBM with the same settings: validated training, and predicting one row."""

import logging
import tempfile
import time

import lightgbm
import numpy as np
import pandas as pd
from common import in_turns, ratio, report

from estimator import BoostedTreesClassifier, RunConfig, load_export
from monitors import ValidationMonitor

ROUNDS = 300
PLAIN = {
    **{"objective": "binary", "learning_rate": 0.04, "min_child_samples": 10, "reg_lambda": 1, "max_delta_step": 2},
    **{"subsample": 0.8, "subsample_freq": 1, "colsample_bynode": 0.5, "num_threads": 1, "verbosity": -1},
}


def make_table(rows):
    rng = np.random.default_rng(0)
    numbers, ids = rng.normal(size=(15, rows)), rng.integers(20, size=(5, rows))
    signal = np.sin(2 * numbers[:8]).sum(axis=0) + numbers[8] * numbers[9] + rng.normal(size=20)[ids].sum(axis=0) / 2
    table = {f"number_{index}": column for index, column in enumerate(numbers)}
    table |= {f"word_{index}": np.char.add("w", column.astype(str)).astype(object) for index, column in enumerate(ids)}
    return table, signal + rng.normal(size=rows) > 0


def seconds(function, calls=1):
    started = time.process_time()
    for _ in range(calls):
        function()
    return (time.process_time() - started) / calls


def compare(rows, folder):
    table, labels = make_table(rows)
    held_out, training = slice(rows // 5), slice(rows // 5, None)
    trained = {}

    def part(rows):
        return {name: column[rows] for name, column in table.items()}, labels[rows]

    def ours():
        config = RunConfig(num_cores=1, tf_random_seed=0)
        trained["ours"] = BoostedTreesClassifier(model_dir=tempfile.mkdtemp(dir=folder), config=config)
        validator = ValidationMonitor(*part(held_out), every_n_steps=10, early_stopping_rounds=ROUNDS)
        trained["ours"].fit(*part(training), max_steps=ROUNDS, monitors=[validator])

    def theirs():
        frame = pd.DataFrame(table).astype({name: "category" for name in table if name.startswith("word")})
        sets = [lightgbm.Dataset(frame[each], labels[each]) for each in (training, held_out)]
        stopping = lightgbm.early_stopping(ROUNDS, verbose=False)
        trained["theirs"] = lightgbm.train(PLAIN, sets[0], ROUNDS, sets[1:], callbacks=[stopping])
        trained["row"] = frame[:1]

    times = in_turns({"estimator": lambda: seconds(ours), "LightGBM": lambda: seconds(theirs)}, rounds=3)
    report(f"{ROUNDS} rounds on {rows:,} rows, validated on a fifth, with the best saved", "CPU s", times)
    ratio("estimator / LightGBM", times["estimator"] / times["LightGBM"])

    export, row = load_export(trained["ours"].export(tempfile.mkdtemp(dir=folder), checkpoint_path="latest")), part([0])
    contestants = {
        "estimator, from an export": lambda: 1e3 * seconds(lambda: next(export.predict(row[0])), 50),
        "LightGBM, from a DataFrame": lambda: 1e3 * seconds(lambda: trained["theirs"].predict(trained["row"]), 50),
    }
    report("Predicting one row", "CPU ms", in_turns(contestants, rounds=3))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for size in (5_000, 50_000):
            compare(size, scratch)
