"""Finds the rows that are copies of each other. A model that trains on one and is scored on another looks too good.

Equal rows need not be copies: in a table of a few categories they occur by chance, and will in new data too. So a row
is judged by how common its values are, and the table by whether its unlikely rows repeat more than chance explains.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from estimator.data.batches import SparseTensor, leaves
from estimator.data.sources import Rows

KEEPS_COPIES = "split.keep_copies"  # Among a run's defaults: whether its splits and folds keep copies together.

_WINDOW_ROWS = 8192
_COUNTERS = 1 << 21  # For the values of all columns together.
_DISCOUNT = 0.75  # On each count, as a value that was seen once is rarer than it looks (Ney et al., 1994).
_USUAL_SHARE = 0.6  # A value in more of the rows says nothing, like the zeros of a one-hot encoding.
_LARGEST_SHARE = 0.2  # A row that fills more of the table is an ordinary case, such as a customer who did nothing.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def originals(table: Rows, rows: np.ndarray) -> np.ndarray:
    """Returns, for each of these rows, the place among them of the first that it is a copy of, or else its own."""
    own = np.arange(len(rows))
    hashes, ids = _row_hashes(table, rows)
    if _all_differ(hashes):
        return own
    _, first, kind = np.unique(hashes, return_index=True, return_inverse=True)
    first = first[kind]
    distinct, counts = np.unique(first, return_counts=True)
    if len(distinct) ** 2 <= 2 * len(rows):  # So few different rows are categories themselves.
        return own

    by_values, by_features = _expected_repeats(table, rows[distinct], ids)
    is_unlikely = by_values * len(rows) < len(distinct)
    is_copied = is_unlikely & (counts > 1) & (counts <= _LARGEST_SHARE * len(rows))
    by_chance = np.maximum(by_values, by_features)[is_unlikely].clip(max=1).sum()
    if is_copied.sum() <= 2 * by_chance:
        return own
    return np.where(np.isin(first, distinct[is_copied]), first, own)


def mixed(values: np.ndarray) -> np.ndarray:
    """Scatters the bits of uint64 values. Checkpoints store hashes that were made with it."""
    for _ in range(2):
        values = (values + np.uint64(1)) * _MULTIPLIER
        values ^= values >> np.uint64(32)
    return values


def _row_hashes(table: Rows, rows: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Leaves out the ids, whose columns it returns too: whole numbers, times or text that differ in every row."""
    sample, _ = table.read(rows[:16])
    is_whole = np.concatenate([_is_whole(leaf) for leaf in leaves(sample)])
    candidates: dict[int, list[np.ndarray]] = {column: [] for column in np.flatnonzero(is_whole).tolist()}
    sums = []
    for features, labels in _windows(table, rows):
        sums.append(features.sum(axis=1) + labels)
        candidates = {
            column: [*parts, features[:, column].copy()]
            for column, parts in candidates.items()
            if _all_differ(features[:, column])
        }
    ids = [column for column, parts in candidates.items() if _all_differ(np.concatenate(parts))]
    hashes = np.concatenate(sums)
    if len(ids) == len(is_whole):
        return hashes, []
    for column in ids:
        hashes -= np.concatenate(candidates[column])
    return hashes, ids


def _expected_repeats(table: Rows, rows: np.ndarray, ids: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns two estimates of how often chance would repeat each of these different rows, among as many again.

    The first takes the columns to be independent. The second does not, but needs rows that differ only in the label.
    """
    counts = np.zeros(min(_COUNTERS, 1024 * len(rows)))
    size = np.uint64(len(counts))
    sums = []
    for features, labels in _windows(table, rows, ids):
        np.add.at(counts, features % size, 1)
        sums.append((features.sum(axis=1), labels))
    same_features, same_label = (_times_seen(np.concatenate(parts)) for parts in zip(*sums, strict=True))
    shares = np.where(counts > _USUAL_SHARE * len(rows), 1, (counts - _DISCOUNT) / len(rows))
    chances = [shares[features % size].prod(axis=1) for features, _ in _windows(table, rows, ids)]
    by_features = np.where(same_features > 1, same_features * same_label / len(rows), 0)
    return np.concatenate(chances) * same_label, by_features


def _windows(table: Rows, rows: np.ndarray, ids: Sequence[int] = ()) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields a hash for each cell of the features, and one for each row's labels."""
    size = min(table.window_rows, _WINDOW_ROWS)
    for start in range(0, len(rows), size):
        window = rows[start : start + size]
        features, labels = (_cells(part, len(window)) for part in table.read(window))
        yield np.delete(features, ids, axis=1), mixed(labels.sum(axis=1))


def _cells(tree: Any, count: int) -> np.ndarray:
    columns = [_codes(leaf).reshape(count, -1) for leaf in leaves(tree)]
    codes = np.hstack(columns) if columns else np.zeros((count, 0), np.uint64)
    return mixed(codes + mixed(np.arange(codes.shape[1], dtype=np.uint64)))


def _codes(values: Any) -> np.ndarray:
    """Returns uint64 values that are equal where these are, gaps too, and the same in every process."""
    if isinstance(values, SparseTensor):
        sums = np.zeros(len(values), np.uint64)
        np.add.at(sums, values.indices[:, 0], mixed(mixed(_codes(values.values)) + values.indices[:, -1].view("u8")))
        return sums
    if values.dtype.kind == "f":
        return np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0).view(np.uint64)
    if values.dtype.kind in "biumM":
        return values.astype(np.uint64)
    texts = [ascii(cell.tolist()) if isinstance(cell, np.ndarray) else str(cell) for cell in values.ravel().tolist()]
    codes = {text: _text_code(text.encode(errors="replace")) for text in set(texts)}
    return np.fromiter(map(codes.get, texts), np.uint64, len(texts))


def _text_code(text: bytes) -> int:
    return zlib.crc32(text) << 32 | zlib.crc32(text[::-1])


def _is_whole(values: Any) -> np.ndarray:
    """Tells, for each column of a feature, whether it has no fractions."""
    if isinstance(values, SparseTensor):
        return np.array([False])
    has_none = values == values.round() if values.dtype.kind == "f" else np.ones(values.shape, bool)
    return has_none.all(axis=0).ravel()


def _all_differ(hashes: np.ndarray) -> bool:
    return bool(np.diff(np.sort(hashes)).all())


def _times_seen(hashes: np.ndarray) -> np.ndarray:
    _, kind, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return counts[kind]
