"""Reads evaluation and prediction tables with the column names and types of the training table.

Types are inferred for each file by itself. A text column of which one file has only `12` and `1.50` would turn into
numbers there, and a header in capitals would give other names.
"""

from collections.abc import Mapping
from typing import Any

from estimator.config import plan
from estimator.config.plan import Block
from estimator.data import InputFn, SparseTensor, formats
from estimator.data.cells import WordsAreMissing
from estimator.data.dataset import one_pass
from estimator.data.tabular.columns import key
from estimator.errors import ConfigError, DataError, NotFittedError
from estimator.estimator import Estimator

Types = Mapping[str, Any]


def types_in_input(block: Block, built: Any) -> dict[str, str]:
    """Returns the type of each column, as `read_csv` and `read_parquet` name them. Only a table has any."""
    if not _is_table(block):
        return {}
    label = block.arguments.get("label")
    (features, labels) = next(iter(one_pass(built).batch(1)))
    columns: dict[str, Any] = features | ({label: labels} if isinstance(label, str) else {})
    arrays = {name: column.values if isinstance(column, SparseTensor) else column for name, column in columns.items()}
    return {name: "string" if array.dtype.kind == "O" else array.dtype.name for name, array in arrays.items()}


def types_in_checkpoint(model: Estimator) -> dict[str, str]:
    """Returns the types that the model was trained on, if it has noted them."""
    try:
        metadata = model.load_predictor().metadata
    except NotFittedError:  # The evaluation will say so.
        return {}
    label = model.config_read_options.get("label")
    classes = metadata.classes
    has_text_label = isinstance(label, str) and classes and isinstance(classes[0], str)
    return {**metadata.input_types, **({str(label): "string"} if has_text_label else {})}


def with_types(given: str | Types | None, trained: Types) -> dict[str, Any]:
    """Returns a `types` option that covers the `trained` columns, in their spelling. What the user has given wins."""
    if isinstance(given, str):
        return dict.fromkeys(trained, given)
    rest = {key(name): (name, kind) for name, kind in (given or {}).items()}
    return {name: rest.pop(key(name), (name, kind))[1] for name, kind in trained.items()} | dict(rest.values())


def build_with_types(block: Block, trained: Types) -> InputFn:
    """Builds an input. If it is a table whose column names or types differ from `trained`, rebuilds it to match."""
    table, changes = _first_build(block, trained)
    if not trained or not (found := types_in_input(block, table)):
        return table
    options = plan.build(block.arguments)
    settled = dict(changes)
    spelling = {key(name): name for name in found}
    for name, kind in trained.items():
        if (spelled := name if name in found else spelling.get(key(name))) is None:
            continue
        if (kind == "string") != (found[spelled] == "string"):
            if kind == "string" or spelled != options.get("label"):  # A bad label gets a better error later.
                changes[name] = kind if _takes_words(kind) else "float64"
        elif spelled != name:
            changes[name] = found[spelled]
    if changes == settled or isinstance(options.get("types"), str):
        return table
    return block.build(types=with_types(options.get("types"), changes))


def _first_build(block: Block, trained: Types) -> tuple[InputFn, dict[str, str]]:
    """Returns the input, and the types that it took to read it: text can look like numbers with a stray word."""
    try:
        return block.build(), {}
    except ConfigError as error:
        text = {name: kind for name, kind in trained.items() if _takes_words(kind)}
        if text and isinstance(error.__cause__, DataError) and _is_table(block):
            given = plan.build(block.arguments.get("types"))
            if not isinstance(given, str):
                return block.build(types=with_types(given, text)), text
        raise


def _takes_words(kind: str) -> bool:
    return kind == "string" or isinstance(kind, WordsAreMissing)


def _is_table(block: Block) -> bool:
    return bool((formats.format_read_by(block.factory) or formats.Format()).suffixes)
