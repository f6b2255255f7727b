"""Lets a run know a `datasets.Dataset` by its content.

The library's own fingerprint follows the paths and dates of the source files, and the layout of the code given to
`map`. By that, a fresh checkout of the same data would be other data, and the run could not resume there.
"""

import copy
from typing import Any

from fastcrc import crc32

from estimator.data.checksum import checksum_of

_MOST_BYTES = 1 << 30  # A larger dataset would take too long to read at every start.
_WINDOW_ROWS = 4096


def known_by_content(dataset: Any) -> Any:
    """Returns a copy that shares the dataset's memory, with a checksum of its rows as its fingerprint."""
    if dataset.data.nbytes > _MOST_BYTES:
        return dataset
    tables = [dataset.data, vars(dataset)["_indices"]]  # The second is what `select` and `shuffle` have chosen.
    crcs = [_crc_of(each.table) for each in tables if each is not None]
    twin = copy.copy(dataset)
    form = dataset.format
    vars(twin)["_fingerprint"] = checksum_of([repr([crcs, dataset.features, form["type"], sorted(form["columns"])])])
    return twin


def _crc_of(table: Any) -> int:
    """Each window is copied, so that the table's chunks make no difference."""
    crc = 0
    for start in range(0, len(table), _WINDOW_ROWS):
        window = table.slice(start, _WINDOW_ROWS)
        for batch in window.take(list(range(len(window)))).combine_chunks().to_batches():
            crc = crc32.iscsi(batch.serialize().to_pybytes(), crc)
    return crc
