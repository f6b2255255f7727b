"""Runs for test_virtual_workers.py. Each has all that could make the number of processes show."""

import functools
import itertools

import numpy as np

from estimator import Dataset, DNNLinearCombinedClassifier, RunConfig, feature_column
from estimator.crashtest.comparing import result_of
from monitors import NanLoss, ValidationMonitor
from tests.backends import twins
from tests.helpers import kill_at

_RNG = np.random.default_rng(0)
ROWS = 36  # In batches of 16, the last has 4 rows, which go to two of four workers.
X, IDS = _RNG.normal(size=(ROWS, 3)).astype(np.float32), _RNG.integers(20, size=ROWS)
Y, WEIGHTS = X[:, 0] - X[:, 1] + IDS / 20, _RNG.integers(3, size=ROWS).astype(np.float32)
Y = Y.astype(np.float32)
SPOILED = np.where(np.arange(ROWS) == 13, np.nan, Y).astype(np.float32)


def config(count=4, **options):
    return RunConfig(tf_random_seed=3, virtual_workers=count, save_summary_steps=1, save_checkpoints_steps=4, **options)


def batches(features, *labelings):
    def input_fn():
        for labels, start in itertools.product(labelings, range(0, ROWS, 16)):
            yield {name: each[start : start + 16] for name, each in features.items()}, labels[start : start + 16]

    return {"input_fn": input_fn, "num_epochs": 100}


def twin(back_end, folder):
    """Batch norm, dropout, example weights, accumulation, clipping, an average, and one NaN in every epoch."""
    options = {"ema_decay": 0.5, "gradient_clip_norm": 1.0, "weight_column_name": "weight"}
    options["accumulate_steps"] = 1 if back_end == "jax" else 2  # It doubles what JAX compiles. `flax_streams` has it.
    model = twins.BACK_ENDS[back_end]()(folder, dropout=0.3, config=config(), **options)
    features = {"x": X, "weight": WEIGHTS}
    return model, batches(features, SPOILED, Y), {"x": features, "y": Y, "metrics": ["rmse"]}


def canned(folder, count=4):
    """Sparse rows, from a shuffled Dataset."""
    ids = feature_column.categorical_column_with_identity("id", 20)
    model = DNNLinearCombinedClassifier(
        model_dir=folder,
        config=config(count),
        linear_feature_columns=[ids],
        dnn_feature_columns=[feature_column.embedding_column(ids, 3), feature_column.numeric_column("x", shape=[3])],
        dnn_hidden_units=[5],
        dnn_dropout=0.2,
    )
    data = {"x": {"x": X, "id": IDS}, "y": (Y > 0.5).astype(int)}
    return model, data | {"batch_size": 16}, data


def torch_loader(folder):
    """A shuffling DataLoader, sparse rows, a random transform, a layer that only some rows use, and a noisy update."""
    import torch
    from torch import nn

    from estimator.backends.torch import TorchEstimator

    class Langevin(torch.optim.SGD):
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                parameter.data += 1e-3 * torch.randn_like(parameter)
            return super().step()

    class Model(TorchEstimator):
        def build(self, features, context):
            layers = {"table": nn.Embedding(20, 3, sparse=True), "rare": nn.Linear(3, 3), "norm": nn.BatchNorm1d(3)}
            return nn.ModuleDict(layers | {"output": nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2))})

        def transform(self, features, labels):
            return features | {"x": torch.as_tensor(features["x"]) + 0.1 * torch.rand(3)}, labels

        def forward(self, net, features, context):
            hidden = net["norm"](features["x"] + net["table"](features["id"]))
            hidden = net["rare"](hidden) if (features["id"] == IDS[0]).any() else hidden
            context.log("size", hidden.abs().mean())
            return {"scores": net["output"](nn.functional.dropout(hidden, 0.3, context.training)).sum(1)}

        def loss(self, predictions, labels):
            return (predictions["scores"] - labels) ** 2

    plateau = functools.partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.9, factor=0.5)
    model = Model(folder, config(), optimizer=functools.partial(Langevin, lr=0.03), scheduler=plateau)
    examples = [({"x": x, "id": id_}, y) for x, id_, y in zip(X, IDS, Y, strict=True)]
    loader = torch.utils.data.DataLoader(examples, batch_size=16, shuffle=True)
    return model, {"x": loader}, {"x": {"x": X, "id": IDS}, "y": Y}


def flax_streams(folder):
    """Dropout that draws from the module's own streams."""
    from flax import nnx

    from estimator.backends.jax import JaxEstimator

    class Model(JaxEstimator):
        def build(self, features, context):
            rngs = nnx.Rngs(context.rng)
            return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(3, 1, rngs=rngs))

        def forward(self, net, features, context):
            return {"scores": net(features["x"])[:, 0]}

        def loss(self, predictions, labels):
            return (predictions["scores"] - labels) ** 2

    data = {"x": X[:32], "y": Y[:32]}
    return Model(folder, config(), accumulate_steps=2), data | {"batch_size": 16}, data


RUNS = {
    "numpy": functools.partial(twin, "numpy"),
    "torch": functools.partial(twin, "torch"),
    "jax": functools.partial(twin, "jax"),
    "canned": canned,
    "torch_loader": torch_loader,
    "flax_streams": flax_streams,
    "six": functools.partial(canned, count=6),
}


def train(folder, names, max_steps):
    for name in names:
        model, data, held_out = RUNS[name](folder / name)
        monitors = [ValidationMonitor(**held_out, batch_size=16, every_n_steps=2), NanLoss(max_skips=100)]
        model.fit(**data, max_steps=max_steps, monitors=monitors, skip_steps=[6])


def replay(folder, names, step):
    """Returns for each run whether it is faithful, the step's loss, its examples' losses and any notes."""
    replays = {}
    for name in names:
        model, data, _ = RUNS[name](folder / name)
        found = model.replay(step, **data)
        replays[name] = found.faithful, found.loss, found.losses.tolist(), found.notes
    return replays


def facts(folder):
    return result_of(folder, {"global_step/sec"})


def shard_by_hand(folder):
    model = twins.on_numpy()(folder, config=config())
    shard = Dataset.from_arrays(X, Y).shard(2, model.config.task_id).batch(8)
    model.fit(input_fn=lambda: shard, max_steps=2)


def train_until_killed(folder, step=None):
    """The chief is killed at `step`. Returns how many steps were taken, if it is not."""
    model = twins.on_numpy()(folder, dropout=0.3, config=config())
    monitors = [ValidationMonitor(X, Y, batch_size=16, every_n_steps=7), kill_at(step)]
    return model.fit(X, Y, batch_size=16, max_steps=30, monitors=monitors).outcome.steps_run
