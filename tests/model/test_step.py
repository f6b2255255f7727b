import numpy as np
import pytest

from estimator import (
    Graph,
    RunConfig,
    StandardInputStep,
    StandardSingleLossStep,
    Step,
    create_global_step,
    get_global_step,
    get_or_create_global_step,
    optimizers,
)
from estimator.errors import EndOfInput
from tests.helpers import LeastSquares, make_rows

X, Y = make_rows(8)


def test_a_graph_has_at_most_one_global_step():
    with Graph().as_default() as graph:
        assert get_global_step() is None
        counter = create_global_step()
        with pytest.raises(ValueError, match="already"):
            create_global_step(graph)

    assert (counter.dtype, counter.shape, counter) == (np.int64, (), 0)
    assert get_or_create_global_step(graph) is counter
    assert get_global_step() is not counter


def test_the_base_steps_are_abstract():
    for step in (Step(None), StandardInputStep(lambda: [(X, Y)], None)):
        assert step.initialize() == []
        assert step.distribution.num_replicas == 1
        with pytest.raises(NotImplementedError):
            step()


def test_a_step_can_be_driven_by_hand():
    def loss_fn(context, inputs):
        features, labels = inputs
        return ((features["x"] @ context.variables["w"] - labels) ** 2).mean()

    with Graph().as_default() as graph:
        w, counter = graph.add("w", np.zeros(3)), create_global_step()
        step = StandardSingleLossStep(lambda: [(X, Y)], loss_fn, optimizers.SGD(0.1), None)
    step.initialize()

    assert step() == {"loss": pytest.approx(np.mean(Y**2)), "learning_rate": 0.1}
    np.testing.assert_allclose(w, 0.2 * X.T @ Y / 8)
    assert counter == 0
    with pytest.raises(EndOfInput):
        step()
    step.initialize()
    assert step()["loss"] < np.mean(Y**2)


@pytest.mark.parametrize("weight_column_name", [None, "weight"])
def test_accumulating_unequal_pieces_equals_one_batch(tmp_path, weight_column_name):
    def train(*pieces):
        batches = [({"x": X[rows], "weight": np.arange(8.0)[rows]}, Y[rows]) for rows in pieces]
        model = LeastSquares(
            tmp_path / str(len(pieces)),
            RunConfig(tf_random_seed=1),
            optimizer=optimizers.SGD(0.1),
            weight_column_name=weight_column_name,
            accumulate_steps=3,
        )
        assert model.fit(input_fn=lambda: batches).outcome.step == 1
        return model.get_variable_value("w")

    np.testing.assert_allclose(train(slice(7), slice(7, 8)), train(slice(8)))


def test_clipping_bounds_the_update(tmp_path):
    model = LeastSquares(tmp_path, optimizer=optimizers.SGD(1.0), gradient_clip_norm=0.01)
    before = model.fit(X, Y * 100, steps=1).get_variable_value("w")

    assert np.linalg.norm(model.fit(X, Y * 100, steps=1).get_variable_value("w") - before) == pytest.approx(0.01)
