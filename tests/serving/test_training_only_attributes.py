"""An export holds the attributes that predictions read, and no others, as those may be training data."""

import collections

import numpy as np
import pytest
from torch import nn

from estimator import load_export
from tests.training.test_attributes import CONFIG, Line, building, train
from tests.training.usual_style import X


class Replays(Line):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.buffer = collections.deque(maxlen=4)
        self.first_name = self.second_name = np.zeros(1)

    def forward(self, variables, features, context):
        if context.training:
            self.buffer.append(features["x"].copy())
            self.first_name += self.buffer[0].mean()
        return {"scores": super().forward(variables, features, context)["scores"] + offset_of(self)}


def offset_of(model):
    return model.second_name


class Remembers(nn.Linear):
    shift = 0

    def forward(self, x):
        if not self.training:
            return super().forward(x) + self.shift
        self.rows = x
        self.shift = self.rows.mean()
        return super().forward(x)


class Neighbours(Line):
    def forward(self, variables, features, context):
        if context.training:
            self.rows_1 = features["x"].copy()
        return {"scores": features["x"] @ variables["w"] + getattr(self, f"rows_{len(X[:1])}").sum()}


@pytest.mark.parametrize(
    ("kind", "needs_rows"), [(Replays, False), (building(lambda: Remembers(4, 1)), False), (Neighbours, True)]
)
def test_training_rows_are_exported_only_if_predictions_read_them(tmp_path, kind, needs_rows):
    model = train(kind, tmp_path / "run", 3)
    folder = model.export(tmp_path / "export")

    stored = b"".join(file.read_bytes() for file in folder.iterdir())
    assert any(row.tobytes() in stored for row in X) == needs_rows
    assert list(load_export(folder, model=kind(tmp_path / "new", CONFIG)).predict(X)) == list(model.predict(X))
