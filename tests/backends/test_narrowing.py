"""A 64-bit value reaches the model as it is, or not at all."""

import numpy as np
import pytest

from estimator.errors import DataError
from tests.backends.twins import X, Y, on_jax, on_torch

pytest.importorskip("jax")
pytest.importorskip("torch")

ROWS = np.arange(len(X))


def reading_time(twin):
    class Timed(twin().func):
        def forward(self, variables, features, context):
            return super().forward(variables, features, context) | {"time": features["time"]}

    return Timed


@pytest.mark.parametrize(
    ("twin", "times"),
    [
        (on_jax, ROWS + 2**40),
        (on_jax, np.uint64(ROWS + 2**32)),
        (on_jax, ROWS + 2.0**24),
        (on_torch, ROWS * 3600 + 1.7e9),
        (on_torch, ROWS + 1.7e9 + 0.5),
    ],
)
def test_a_feature_that_32_bits_would_spoil_may_be_ignored_but_not_read(tmp_path, twin, times):
    twin()(tmp_path / "ignored").fit({"x": X, "time": times}, Y, max_steps=1)
    with pytest.raises(DataError, match=r"'time'.*32 bits"):
        reading_time(twin)(tmp_path / "read").fit({"x": X, "time": times}, Y, max_steps=1)


@pytest.mark.parametrize("twin", [on_jax, on_torch])
@pytest.mark.parametrize("batch_size", [2, None])
def test_large_whole_amounts_are_read(tmp_path, twin, batch_size):
    prices = np.random.default_rng(0).integers(10**7, 10**9, len(X)).astype(float)
    model = reading_time(twin)(tmp_path).fit({"x": X, "time": prices}, Y, batch_size=batch_size, max_steps=3)
    assert next(model.predict({"x": X, "time": prices}))["time"] == np.float32(prices[0])


def test_jax_refuses_to_wrap_labels_and_a_feature_for_prediction(tmp_path):
    model = reading_time(on_jax)(tmp_path).fit({"x": X, "time": np.sqrt(ROWS + 0.1) * 1e9}, Y, max_steps=1)
    with pytest.raises(DataError, match=r"'time'.*32 bits"):
        next(model.predict({"x": X, "time": ROWS - 2**40}))
    with pytest.raises(DataError, match=r"labels.*32 bits"):
        model.evaluate({"x": X, "time": ROWS}, ROWS + 2**40)


def test_torch_keeps_unsigned_integers_beyond_int64(tmp_path):
    features = {"x": X, "time": np.full(len(X), 2**64 - 1, np.uint64)}
    model = reading_time(on_torch)(tmp_path).fit(features, Y, max_steps=1)
    assert next(model.predict(features))["time"] == 2**64 - 1
