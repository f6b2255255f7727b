"""`sweep.parameters`: the keys that vary, and the values that each may take."""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from estimator.config import annotations, checks
from estimator.config.document import Node
from estimator.errors import is_number
from estimator.redaction import redact_data

Values = dict[str, Any]  # One trial's, as JSON data by dotted key.

RANGE_KEYS = ("low", "high", "step", "log")
_FIXED = ("model_dir", "sweep", "export")


class Choices:
    """A list of values. Each may be all that the key accepts: a number, a name, a list or a block."""

    def __init__(self, node: Node, items: Sequence[Node]) -> None:
        if not items:
            raise node.error("Give at least one value.")
        self.node = node
        self._items = items
        given = [to_data(item, lambda path: os.path.relpath(path, node.folder)) for item in items]
        self.values = redact_data(".".join(node.keys), given)
        self.size = len(items)
        for index, item in enumerate(items):
            if self.values[index] in self.values[:index]:
                raise item.error("This value is in the list twice. Remove one.")

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    def examples(self) -> list[Any]:
        return self.values

    def node_of(self, value: Any) -> Node:
        return self._items[self.values.index(value)] if value in self else to_node(value, self.node)


@dataclasses.dataclass
class _Bounds:
    low: float
    high: float
    step: float | None = None
    log: bool = False


class Range:
    """Numbers from `low` to `high`, both included. They are whole if the bounds and the step are written so."""

    def __init__(self, node: Node) -> None:
        bounds = checks.check(node, _Bounds).build()
        self.node = node
        self.low = bounds.low
        self.high = bounds.high
        self.step = bounds.step
        self.log = bounds.log
        self.is_whole = all(isinstance(number, int) for number in (self.low, self.high, self.step or 1))
        self._check()
        self.step = self.step or (1 if self.is_whole else None)
        self.size = math.floor(round_float((self.high - self.low) / self.step)) + 1 if self.step else math.inf
        if self.step:
            self.high = round_float(self.low + (self.size - 1) * self.step)

    def __iter__(self) -> Iterator[Any]:
        return (round_float(self.low + index * self.step) for index in range(int(self.size)))

    def __contains__(self, value: Any) -> bool:
        if not is_number(value) or not round_float(self.low) <= value <= round_float(self.high):
            return False
        return not self.step or value == round_float(self.low + round((value - self.low) / self.step) * self.step)

    def examples(self) -> list[Any]:
        """Returns values to check the config with: both ends, and one between that is fractional if any can be."""
        inner = self.low + (self.step or (self.high - self.low) / math.pi)
        return [self.low, self.high, round_float(inner)]

    def node_of(self, value: Any) -> Node:
        return to_node(value, self.node)

    def _check(self) -> None:
        at = self.node.entries
        if not -math.inf < self.low < self.high < math.inf:
            raise self.node.error(f"low must be below high, and both finite, but they are {self.low} and {self.high}.")
        if self.log and self.low <= 0:
            raise at["low"].error(f"With log: true, low must be above 0, not {self.low}.")
        if self.step is not None and self.log:
            raise at["step"].error("A range takes step or log, not both. List the values instead.")
        if self.step is not None and not 0 < self.step <= round_float(self.high - self.low):
            raise at["step"].error(f"step must be above 0 and at most high - low, not {self.step}.")
        if self.is_whole and self.high - self.low == 1:
            raise self.node.error(
                f"Whole bounds give only whole numbers. For those between, write low: {self.low}.0; "
                f"for just these two, write [{self.low}, {self.high}]."
            )


class Space:
    """The parameters by dotted key, in the order of the file."""

    def __init__(self, node: Node) -> None:
        if not node.entries:
            raise node.error("Give at least one key, such as estimator.dropout: [0.1, 0.3].")
        self.parameters = {key: _parameter(key, value) for key, value in node.entries.items()}
        self.size = math.prod(parameter.size for parameter in self.parameters.values())

    def __contains__(self, values: Values) -> bool:
        return all(values[key] in parameter for key, parameter in self.parameters.items())

    def grid(self) -> Iterator[Values]:
        for point in itertools.product(*self.parameters.values()):
            yield dict(zip(self.parameters, point, strict=True))

    def covers(self, keys: Sequence[str]) -> bool:
        """Tells whether the sweep sets this place of the config, or a block around it."""
        return any(".".join(keys[:depth]) in self.parameters for depth in range(1, len(keys) + 1))


def _parameter(key: str, node: Node) -> Choices | Range:
    if not all(key.split(".")):
        raise node.error("Expected a dotted key of the config, such as estimator.optimizer.learning_rate.")
    if (section := key.partition(".")[0]) in _FIXED:
        raise node.error(f"{section} cannot differ from trial to trial.")
    if isinstance(node.value, list):
        return Choices(node, node.value)
    if isinstance(node.value, dict) and node.value.keys() & RANGE_KEYS:
        return Range(node)
    raise node.error(
        "Expected a list of values such as [16, 32], or a range such as {low: 0.1, high: 0.5}, under one dotted key."
    )


def round_float(number: Any) -> Any:
    """Rounds away floating-point error, so that 0.1 + 0.2 is 0.3."""
    return float(f"{number:.12g}") if isinstance(number, float) else number


def to_data(node: Node, shorten: Callable[[str], str]) -> Any:
    """Returns a node's value as JSON data. Absolute paths go through `shorten`, so that a sweep can be moved."""
    if isinstance(node.value, dict):
        return {key: to_data(item, shorten) for key, item in node.value.items()}
    if isinstance(node.value, list):
        return [to_data(item, shorten) for item in node.value]
    if node.is_null:
        return None
    if not node.quoted and (interpretations := annotations.interpretations(node.value)):
        return interpretations[0]
    return shorten(node.value) if os.path.isabs(node.value) else node.value


def to_node(data: Any, place: Node) -> Node:
    """Undoes `to_data`. Errors about the result point at `place`."""
    if isinstance(data, dict):
        return dataclasses.replace(place, value={key: to_node(item, place) for key, item in data.items()})
    if isinstance(data, list):
        return dataclasses.replace(place, value=[to_node(item, place) for item in data])
    return dataclasses.replace(place, value=to_text(data), quoted=isinstance(data, str))


def to_text(data: Any, digits: int | None = None) -> str:
    """Returns a value as one would write it in YAML, on one line."""
    if isinstance(data, Mapping):
        return "{" + ", ".join(f"{key}: {to_text(item, digits)}" for key, item in data.items()) + "}"
    if isinstance(data, list):
        return "[" + ", ".join(to_text(item, digits) for item in data) + "]"
    if isinstance(data, float):
        return (f"{data:.{digits}g}" if digits else repr(data)).replace("inf", ".inf").replace("nan", ".nan")
    return "null" if data is None else str(data).lower() if isinstance(data, bool) else str(data)
