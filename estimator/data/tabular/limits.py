"""The limits that the table readers share. They are far above what tables hold, and are checked before memory goes."""

from pathlib import Path

from estimator.errors import DataError

MAX_COLUMNS = 100_000
MAX_RECORD_BYTES = 64 << 20  # Of a line of JSON, or a row of Parquet.
MAX_REPEATED_BYTES = 64 << 10  # For each row of Parquet, of text that the file stores only once.


def check_columns(count: int, path: Path) -> None:
    if count > MAX_COLUMNS:
        raise DataError(
            f"{path} has at least {count:,} columns, and the limit is {MAX_COLUMNS:,}. Check that each example is a "
            "row of its own. Give a long vector as one column of lists, in Parquet or JSON Lines."
        )
