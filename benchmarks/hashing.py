"""The time to fingerprint a batch of text, as a ratio to the compiled FarmHash of the cityhash package."""

import time

import numpy as np
from farmhash import Fingerprint64

from estimator.tabular.columns.hashing import fingerprints

TOKENS = 200_000


def compiled(tokens):
    spelled = (str(token).encode(errors="surrogateescape") for token in tokens.tolist())
    return np.fromiter(map(Fingerprint64, spelled), np.uint64, len(tokens))


def nanoseconds(function, tokens, batch_size):
    started = time.process_time()
    for start in range(0, len(tokens), batch_size):
        function(tokens[start : start + batch_size])
    return (time.process_time() - started) / len(tokens) * 1e9


def main():
    rng = np.random.default_rng(0)
    draws = {
        "1,000 values": lambda: rng.integers(1000, size=TOKENS),
        "Zipf's law": lambda: rng.zipf(1.2, TOKENS),
        "all distinct": lambda: rng.integers(10**12, size=TOKENS),
    }
    for name, draw in draws.items():
        for batch_size in (128, 4096):
            tokens = np.array([f"id{number}" for number in draw()], object)
            ours, theirs = (nanoseconds(function, tokens, batch_size) for function in (fingerprints, compiled))
            print(f"{name}, batches of {batch_size}: {ours:.0f} ns a token, {ours / theirs:.2f} x cityhash")


if __name__ == "__main__":
    main()
