import subprocess
import sys

import numpy as np
import pytest

from estimator.tabular.columns.hashing import fingerprints

farmhash = pytest.importorskip("farmhash")


def expected(tokens):
    return [farmhash.Fingerprint64(str(token).encode(errors="surrogateescape")) for token in tokens.tolist()]


@pytest.mark.parametrize("batch_size", [1, 40, 10_000])
def test_fingerprints_equal_compiled_farmhash_at_every_length(batch_size):
    rng = np.random.default_rng(batch_size)
    lengths = rng.permutation(np.tile([*range(200), 0, 0, 0, 1, 2, 3, 256, 257, 1000], 17))
    tokens = np.array([rng.bytes(length).decode(errors="surrogateescape") for length in lengths], object)
    for _ in ("computed", "cached"):
        found = [fingerprints(tokens[start : start + batch_size]) for start in range(0, len(tokens), batch_size)]
        assert np.concatenate(found).tolist() == expected(tokens)


def test_more_numbers_than_the_cache_holds_are_hashed_as_their_digits():
    numbers = np.random.default_rng(0).integers(-(2**63), 2**63, 150_000) >> np.arange(150_000) % 64
    for batch in (numbers[:0], numbers, *np.split(numbers, 5)):
        assert fingerprints(batch).tolist() == expected(batch)


def test_hashing_does_not_need_cityhash():
    program = "import sys; sys.modules['farmhash'] = None; import estimator.feature_column, estimator.tabular.dnn"
    subprocess.run([sys.executable, "-c", program], check=True)
