import json
import tracemalloc

import numpy as np

from estimator.cli import main
from tests.helpers import LeastSquares, make_rows


def test_long_runs_are_compared_without_holding_their_losses(tmp_path, capsys):
    losses = np.ones(5_000_000)
    for name in "ab":
        LeastSquares(tmp_path / name).fit(*make_rows(), max_steps=1)
        losses.tofile(tmp_path / name / "losses" / "000000000001.f64")
        losses[-2] = 2

    tracemalloc.start()
    try:
        main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--json"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert json.loads(capsys.readouterr().out)["first_difference"]["step"] == len(losses) - 1
    assert peak < losses.nbytes
