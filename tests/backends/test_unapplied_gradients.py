"""Gradients that a Step adds up over several steps are part of a checkpoint."""

import pytest
import torch

from estimator import StandardInputStep
from tests.training.test_attributes import assert_resumes_exactly
from tests.training.usual_style import Regressor


class EveryThird(StandardInputStep):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.adam = torch.optim.Adam(self.graph.variables.parameters(), lr=0.01)

    def __call__(self, requests=()):
        loss = self.graph.variables(self.graph.place(self.next_batch())[0]["x"]).square().mean()
        loss.backward()
        if self.graph.steps_done % 3 == 2:
            self.adam.step()
            self.adam.zero_grad()
        return {"loss": loss.item()}


class WithoutOptimizer(StandardInputStep):
    def __call__(self, requests=()):
        loss = self.graph.variables(self.graph.place(self.next_batch())[0]["x"]).square().mean()
        loss.backward()
        if self.graph.steps_done % 3 == 2:
            with torch.no_grad():
                for parameter in self.graph.variables.parameters():
                    parameter -= 0.01 * parameter.grad
                    parameter.grad = None
        return {"loss": loss.item()}


@pytest.mark.parametrize("step_type", [EveryThird, WithoutOptimizer])
def test_gradient_accumulation_by_hand_resumes_exactly(tmp_path, step_type):
    class Model(Regressor):
        def make_step(self, dataset_fn, distribution):
            return step_type(dataset_fn, distribution)

    assert_resumes_exactly(tmp_path, Model)
