"""What the schema of a file declares about its columns, beyond the few types that a batch can hold."""

import pyarrow as pa

from estimator.data.containers import Hint
from estimator.data.tabular.columns import ColumnRequest, key


def hints_in(schema: pa.Schema, request: ColumnRequest) -> dict[str, Hint]:
    """Returns the hint for each feature that has one. A column that the user made text holds categories."""
    types = {key(field.name): field.type for field in schema}
    # Parquet itself knows no categories of numbers, but pandas notes them.
    notes = (schema.pandas_metadata or {}).get("columns", ())
    categories = {key(str(each["name"])) for each in notes if each["pandas_type"] == "categorical"}
    hints: dict[str, Hint] = {}
    for name in request.features or ():
        if request.type_of(name) in ("string", "verbatim"):
            hints[name] = "category"
        if request.type_of(name):
            continue
        kind = types.get(key(name), pa.null())
        if pa.types.is_fixed_size_list(kind):
            hints[name] = "vector"
        elif key(name) in categories and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            hints[name] = "category"
    return hints
