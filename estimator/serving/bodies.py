"""The forms of TensorFlow Serving's requests and answers, whatever kind of model stands behind them."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from estimator.errors import DataError, listed
from estimator.serving.json_tensors import checked_rows, to_lists
from estimator.serving.signatures import DEFAULT

MAX_ANSWER_BYTES = 100_000_000

_MAX_CONTEXT_VALUES = 10_000_000  # Once the context has been copied into every example.
_VALUE_BYTES = 20  # About what a float takes in JSON.


def signature_name(request: Mapping[str, Any], known: Collection[str]) -> str:
    name = request.get("signature_name") or DEFAULT
    if not isinstance(name, str) or name not in known:
        raise DataError(f"Serving signature name: {name!r:.80} not found. There are: {listed(known)}.")
    return name


def is_by_row(request: Mapping[str, Any]) -> bool:
    if ("instances" in request) == ("inputs" in request):
        raise DataError("A predict request has either 'instances' (rows) or 'inputs' (columns), and not both.")
    return "instances" in request


def by_name(given: Any, inputs: Collection[str]) -> dict[str, Any]:
    """A model's only input may be given bare."""
    if isinstance(given, dict):
        return given
    if len(inputs) > 1:
        raise DataError(f"The model has the inputs {listed(inputs)}, so give each by its name.")
    return {next(iter(inputs), "x"): given}


def examples(request: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns each with the context."""
    rows = checked_rows(request.get("examples"), "'examples'")
    context = request.get("context", {})
    if not all(isinstance(each, dict) for each in (context, *rows)):
        raise DataError("'context', and each of 'examples', must be an object of features by name.")
    if len(str(context)) * len(rows) > _MAX_CONTEXT_VALUES:
        raise DataError("'context' is too large to copy into so many examples. Send fewer in each request.")
    return [context | each for each in rows]


def predicted(outputs: Mapping[str, np.ndarray], by_row: bool) -> dict[str, Any]:
    lists = {key: to_lists(key, array) for key, array in outputs.items()}
    if len(lists) == 1:
        return {"predictions" if by_row else "outputs": lists.popitem()[1]}
    if not by_row:
        return {"outputs": lists}
    return {"predictions": [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]}


def json_bytes(outputs: Mapping[str, np.ndarray]) -> int:
    """Estimates the size of an answer before it is written."""
    values = sum(array.size for array in outputs.values())
    texts = (text for array in outputs.values() if array.dtype.kind in "OSUT" for text in array.flat)
    return values * _VALUE_BYTES + sum(len(str(text)) for text in texts)


def check_answer(size: int, rows: int) -> None:
    if size > MAX_ANSWER_BYTES:
        raise DataError(
            f"The answer for {rows:,} examples would have about {size / 1e6:,.0f} MB, and the limit is "
            f"{MAX_ANSWER_BYTES / 1e6:,.0f} MB. Send fewer in each request."
        )


def columns(rows: list[Any], inputs: Collection[str], noun: str) -> dict[str, list[Any]]:
    found = collections.defaultdict(list)
    for number, row in enumerate(rows):
        if not isinstance(row, dict):
            raise DataError(f"The first {noun} is an object of inputs by name, but {noun} {number} is not.")
        for key in inputs:
            if key not in row:
                raise DataError(f"Missing named input: {key!r} in {noun} {number}. For a missing value, give null.")
            found[key].append(row[key])
    return dict(found)


def regressed(outputs: Mapping[str, np.ndarray]) -> list[float]:
    values = next(iter(outputs.values())) if len(outputs) == 1 else outputs.get("scores")
    if values is None or values.size != len(values) or values.dtype.kind != "f":
        raise DataError(f"To regress, the model must predict one number as 'scores', but it has {listed(outputs)}.")
    return values.ravel().tolist()
