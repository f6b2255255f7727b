"""A warm-up followed by a decay, for torch, in YAML."""

import pytest
import torch
from torch.optim import lr_scheduler

from estimator import read_history
from estimator.backends.torch import TorchEstimator
from estimator.config import Config
from estimator.errors import ConfigError, SetupChanged
from estimator.schedules import Cosine, Warmup
from tests.helpers import make_rows, weights_of

X, Y = make_rows(8)
CONFIG = """\
model_dir: run
run_config: {tf_random_seed: 1, save_summary_steps: 1}
estimator:
  type: tests.config.test_torch_schedulers:Line
  optimizer: {type: torch.optim:SGD, lr: 0.1, momentum: 0.5}
  scheduler:
"""
PARTS = """
    schedulers:
      - {type: torch.optim.lr_scheduler:LinearLR, start_factor: 1e-1, total_iters: 3}
      - {type: torch.optim.lr_scheduler:CosineAnnealingLR, T_max: 6}
"""
SCHEDULERS = {
    "sequential": "    type: torch.optim.lr_scheduler:SequentialLR\n    milestones: [3]" + PARTS,
    "chained": "    type: torch.optim.lr_scheduler:ChainedScheduler" + PARTS,
    "ours": "    {type: Warmup, steps: 3, then: {type: Cosine, initial: 0.05, steps: 6}}",
}


class Line(TorchEstimator):
    def build(self, features, context):
        return torch.nn.Linear(3, 1)

    def forward(self, module, features, context):
        return {"scores": module(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def config_in(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(text)
    return Config(folder / "config.yaml")


def rates_in(model):
    return [row["value"] for row in read_history(model.model_dir).to_pylist() if row["name"] == "learning_rate"]


def expected_rates(kind):
    if kind == "ours":
        return [Warmup(3, Cosine(0.05, 6))(step) for step in range(1, 10)]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 6)]
    is_chained = kind == "chained"
    joined = lr_scheduler.ChainedScheduler(parts) if is_chained else lr_scheduler.SequentialLR(optimizer, parts, [3])
    rates = []
    for _ in range(9):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        joined.step()
    return rates


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_warm_up_and_a_decay_give_their_rates_and_resume_exactly_from_the_resolved_config(tmp_path, kind):
    straight = config_in(tmp_path / "straight", CONFIG + SCHEDULERS[kind]).estimator().fit(X, Y, max_steps=9)
    config = config_in(tmp_path / "resumed", CONFIG + SCHEDULERS[kind])
    for max_steps in (2, 3, 5, 9):
        resumed = config.estimator().fit(X, Y, max_steps=max_steps)
        config = config_in(tmp_path / "resumed", config.to_yaml(tmp_path / "resumed"))

    assert rates_in(straight) == pytest.approx(expected_rates(kind))
    assert weights_of(resumed) == weights_of(straight)


def test_an_edit_or_a_typo_in_a_nested_scheduler_is_named(tmp_path):
    text = CONFIG + SCHEDULERS["sequential"]
    config_in(tmp_path, text).estimator().fit(X, Y, max_steps=2)

    with pytest.raises(SetupChanged, match="T_max"):
        config_in(tmp_path, text.replace("T_max: 6", "T_max: 7")).estimator().fit(X, Y, max_steps=4)
    with pytest.raises(ConfigError, match=r"Unknown key 'T_mx'.*T_max"):
        config_in(tmp_path, text.replace("T_max", "T_mx"))


def test_parameter_groups_keep_their_ratio_under_a_schedule(tmp_path):
    class Grouped(Line):
        def make_optimizer(self, module):
            return torch.optim.SGD([{"params": [module.weight], "lr": 0.5}, {"params": [module.bias]}], lr=2.0)

    Grouped(tmp_path, scheduler=Warmup(4, 0.08)).fit(X, Y, max_steps=1)

    rates = {row["name"]: row["value"] for row in read_history(tmp_path).to_pylist()}
    assert [rates["learning_rate/0"], rates["learning_rate/1"]] == pytest.approx([0.005, 0.02])
