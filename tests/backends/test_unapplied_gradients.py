"""Gradients that a Step adds up over several steps are part of a checkpoint."""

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


def test_gradient_accumulation_by_hand_resumes_exactly(tmp_path):
    class Model(Regressor):
        def make_step(self, dataset_fn, distribution):
            return EveryThird(dataset_fn, distribution)

    assert_resumes_exactly(tmp_path, Model)
