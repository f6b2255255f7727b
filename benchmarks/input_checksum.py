"""The CPU time that an input's checksum adds to start-up, beside the time to read the input."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from estimator import Dataset, read_csv, read_parquet
from estimator.data import open_cursor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    rows, rng = parser.parse_args().rows, np.random.default_rng(0)
    numbers = {f"number{i}": rng.random(rows).round(4) for i in range(10)}
    words = {f"word{i}": np.char.add("word", rng.integers(1000, size=rows).astype(str)) for i in range(4)}
    frame = pd.DataFrame(numbers | words | {"y": rng.integers(2, size=rows)})

    with tempfile.TemporaryDirectory() as folder:
        csv, parquet = Path(folder, "table.csv"), Path(folder, "table.parquet")
        frame.to_csv(csv, index=False)
        frame.to_parquet(parquet)
        readers = {
            "DataFrame": lambda: Dataset.from_arrays(frame).batch(128),
            "CSV": lambda: read_csv(csv, label="y"),
            "CSV on disk": lambda: read_csv(csv, label="y", max_memory_mb=8),
            "Parquet": lambda: read_parquet(parquet, label="y"),
        }
        for name, read in readers.items():
            started = time.process_time()
            cursor = open_cursor(read(), seed=0)
            opened = time.process_time()
            checksum = cursor.checksum
            print(
                f"{name:12} read {opened - started:.2f} s, checksum {time.process_time() - opened:.2f} s ({checksum})"
            )


if __name__ == "__main__":
    main()
