import numpy as np
import pytest

from estimator import (
    Dataset,
    DNNLinearCombinedClassifier,
    RunConfig,
    StandardInputStep,
    feature_column,
    list_checkpoints,
    optimizers,
)
from monitors import BaseMonitor, NanLoss, ValidationMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import LeastSquares, Losses, Noisy, make_rows

X, Y = make_rows(101)
FEATURES = {"x": X, "weight": np.arange(101.0) % 4}


def config():
    return RunConfig(tf_random_seed=3, save_checkpoints_steps=10, cluster_timeout_secs=30)


def values_of(model):
    return {name: model.get_variable_value(name).tolist() for name in model.get_variable_names()}


def assert_close(ours, theirs, rtol=1e-9):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=rtol, atol=rtol, err_msg=name)


class Centred(LeastSquares):
    def build(self, features, context):
        context.state.update(mean=np.zeros(3), constant=np.array([0.1, np.inf]))
        return super().build(features, context)

    def forward(self, variables, features, context):
        if context.training:
            context.state["mean"] = 0.9 * context.state["mean"] + 0.1 * features["x"].mean(axis=0)
        return super().forward(variables, features, context)


def several_models(folder):
    """Trains in turn, in one cluster. A batch of 50 leaves one row for three workers at the end of each epoch."""
    weighted = LeastSquares(folder / "a", config(), weight_column_name="weight", accumulate_steps=2)
    validators = [
        ValidationMonitor({k: v[:rows] for k, v in FEATURES.items()}, Y[:rows], batch_size=32, **options)
        for rows, options in [(101, {"every_n_steps": 4, "metrics": ["mae"]}), (2, {"every_n_steps": 4, "name": "b"})]
    ]
    weighted.fit(FEATURES, Y, batch_size=50, num_epochs=3, monitors=validators)
    stateful = Centred(folder / "b", config()).fit(input_fn=lambda: [(X[:50], Y[:50]), (X[50:], Y[50:])])

    word = feature_column.categorical_column_with_identity("word", 7)
    canned = DNNLinearCombinedClassifier(
        model_dir=folder / "c",
        linear_feature_columns=[word],
        dnn_feature_columns=[feature_column.embedding_column(word, 2), feature_column.numeric_column("x", shape=[3])],
        dnn_hidden_units=[4],
        config=config(),
    )
    validator = ValidationMonitor(words := {"x": X, "word": np.arange(101) % 7}, Y > 0, every_n_steps=6)
    canned.fit(words, Y > 0, batch_size=50, max_steps=6, monitors=[validator])
    metrics = [dict(each.best_metrics) for each in [*validators, validator]]
    return [values_of(model) for model in (weighted, stateful, canned)] + metrics


@pytest.mark.parametrize("workers", [2, 3])
def test_workers_match_one_process_in_training_and_evaluation(tmp_path, workers):
    alone = several_models(tmp_path / "alone")
    first, *others = results_of(run_cluster(tmp_path, several_models, tmp_path / "run", chief=1, worker=workers - 1))

    assert all(other == first for other in others)
    for ours, theirs, rtol in zip(first, alone, [1e-9, 1e-9, 1e-5, 1e-9, 1e-9, 1e-5], strict=True):
        assert_close(ours, theirs, rtol)
    assert [metrics["examples"] for metrics in first[3:]] == [101, 2, 101]
    assert first[1]["constant"] == [0.1, np.inf]


class Counting(LeastSquares):
    def build(self, features, context):
        context.state["batches"] = np.array(0)
        return super().build(features, context)

    def forward(self, variables, features, context):
        context.state["batches"] = context.state["batches"] + 1
        return super().forward(variables, features, context)


SHARDS = [[slice(0, 7), slice(7, 20)], [slice(20, 21), slice(21, 60), slice(60, 101)]]


def own_shards(folder):
    rank = RunConfig.get_task_id()
    held_out = Dataset.from_arrays(X[:1], Y[:1]).shard(2, rank).batch(4)
    validator = ValidationMonitor(input_fn=held_out, every_n_steps=3)
    model = LeastSquares(folder, config(), optimizer=optimizers.SGD(0.1))
    model.fit(input_fn=lambda: [(X[rows], Y[rows]) for rows in SHARDS[rank]], monitors=[validator])
    counting = Counting(config=config(), accumulate_steps=3)
    counting.fit(input_fn=lambda: [(X[rows], Y[rows]) for rows in SHARDS[rank]])
    assert counting.graph.state["batches"] == len(SHARDS[0])  # All go by the chief's count, which checkpoints hold.
    return values_of(model) | {"examples": validator.best_metrics["examples"]}


def test_unequal_shards_end_together_and_lose_nothing(tmp_path):
    batches = [np.r_[0:7, 20:21], np.r_[7:20, 21:60], np.r_[60:101]]
    alone = LeastSquares(tmp_path / "alone", config(), optimizer=optimizers.SGD(0.1))
    alone.fit(input_fn=lambda: [(X[rows], Y[rows]) for rows in batches])

    for result in results_of(run_cluster(tmp_path, own_shards, tmp_path / "run", worker=2)):
        assert_close(result, values_of(alone) | {"examples": 1})


class PinAndStop(BaseMonitor):
    def step_end(self, step, output):
        super().step_end(step, output)
        if step == 3:
            self.examples = self.session.evaluate(X, Y)["examples"]
            self.session.request_checkpoint(keep_as="third")
        return step == 5


def with_roles(folder):
    chief_only, everywhere, stopper = Losses(), Losses(), PinAndStop()
    everywhere.run_on_all_workers = True
    own_folder = folder / str(RunConfig.get_task_id())  # As on machines that share no disk.
    model = Noisy(own_folder, config()).fit(X, Y, max_steps=50, monitors=[chief_only, everywhere, stopper])
    seen = [len(chief_only.by_step), len(everywhere.by_step), getattr(stopper, "examples", None)]
    return [*seen, model.outcome.reason, model.evaluate(X, Y)]


def test_the_chief_decides_and_writes_for_all(tmp_path):
    chief, worker = results_of(run_cluster(tmp_path, with_roles, tmp_path / "run", worker=2))

    assert (chief[:4], worker[:3]) == ([5, 5, 101, "PinAndStop asked to stop"], [0, 5, None])
    assert chief[3:] == worker[3:]
    assert [path.name for path in list_checkpoints(tmp_path / "run" / "0")] == ["ckpt-00000003", "ckpt-00000005"]
    assert not (tmp_path / "run" / "1").exists()
    rerun = results_of(run_cluster(tmp_path, with_roles, tmp_path / "run", worker=2))
    assert [result[3:] for result in rerun] == [chief[3:]] * 2


def poisoned(folder):
    bad = X[:4].copy()
    bad[3, 0] = np.nan
    guard = NanLoss(max_skips=1)
    batches = [(X[:4], Y[:4]), (bad, Y[:4]), (X[:4], Y[:4]), (bad, Y[:4])]
    LeastSquares(folder, config()).fit(input_fn=lambda: batches, monitors=[guard])


def test_one_workers_bad_row_is_skipped_and_then_named_by_all(tmp_path):
    for ending in run_cluster(tmp_path, poisoned, tmp_path / "run", worker=2).values():
        assert ending.status == 1
        assert "Skipped step 2" in ending.log
        assert "At step 4, the loss is nan, and the first value that is not finite is in input 'x'" in ending.log


class Lonely(StandardInputStep):
    def __call__(self, requests=()):
        self.next_batch()
        return {"loss": 0.0}


class LonelyModel(LeastSquares):
    def make_step(self, dataset_fn, distribution):
        return Lonely(dataset_fn, distribution)


def lonely(folder):
    LonelyModel(folder, config()).fit(X, Y, steps=5)


def test_a_step_that_averages_nothing_is_refused(tmp_path):
    for ending in run_cluster(tmp_path, lonely, tmp_path / "run", worker=2).values():
        assert "Lonely is written for one process" in ending.log
