"""Reads a table as the training table was read, though its own cells might suggest otherwise.

Types are inferred for each file by itself. A text column of which one file has only `12` and `1.50` would turn into
numbers there, and a header in capitals would give other names.
"""

from collections.abc import Callable, Mapping
from typing import Any

from estimator.data import Dataset, SparseTensor
from estimator.data.columns import key
from estimator.data.dataset import one_pass

Types = Mapping[str, Any]


def types_in(table: Dataset, label: Any) -> dict[str, str]:
    """Returns the type of each column, as `read_csv` and `read_parquet` name them."""
    features, labels = next(iter(one_pass(table).batch(1)))
    columns: dict[str, Any] = features | ({label: labels} if isinstance(label, str) else {})
    dtypes = {
        name: (column.values if isinstance(column, SparseTensor) else column).dtype for name, column in columns.items()
    }
    return {name: "string" if dtype.kind == "O" else dtype.name for name, dtype in dtypes.items()}


def with_types(given: str | Types | None, trained: Types) -> dict[str, Any]:
    """Returns a `types` option that covers the `trained` columns, in their spelling. What the user has given wins."""
    if isinstance(given, str):
        return dict.fromkeys(trained, given)
    rest = {key(name): (name, kind) for name, kind in (given or {}).items()}
    return {name: rest.pop(key(name), (name, kind))[1] for name, kind in trained.items()} | dict(rest.values())


def read_alike(read: Callable[..., Dataset], options: Mapping[str, Any], trained: Types) -> Dataset:
    """Calls `read`, and once more with types if the table differs from `trained`. Missing columns are not its care."""
    table = read()
    found = types_in(table, options.get("label"))
    spelling = {key(name): name for name in found}
    changes = {}
    for name, kind in trained.items():
        if (spelled := name if name in found else spelling.get(key(name))) is None:
            continue
        if (kind == "string") != (found[spelled] == "string"):
            if kind == "string" or spelled != options.get("label"):  # A stray label has a better message to come.
                changes[name] = "string" if kind == "string" else "float64"
        elif spelled != name:
            changes[name] = found[spelled]
    if not changes or isinstance(options.get("types"), str):
        return table
    return read(types=with_types(options.get("types"), changes))
