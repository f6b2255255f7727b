"""Walks a graph: the operations that a result needs, with those inside the functions that they call."""

from collections.abc import Iterable
from typing import Any


def ancestors(operations: Iterable[Any]) -> list[Any]:
    """Returns these operations and all that they depend on, in an order that only the graph's shape decides."""
    found = list(dict.fromkeys(operations))
    seen = set(found)
    for operation in found:
        for earlier in (*(tensor.op for tensor in operation.inputs), *operation.control_inputs):
            if earlier not in seen:
                seen.add(earlier)
                found.append(earlier)
    return found


def with_functions(operations: list[Any]) -> list[Any]:
    """Returns the NodeDefs of these operations, and of every function that they name."""
    nodes = [each.node_def for each in operations]
    if not any(map(_called_by, nodes)):
        return nodes
    library = {each.signature.name: each for each in operations[0].graph.as_graph_def().library.function}
    for node in nodes:
        for name in _called_by(node):
            nodes += library.pop(name).node_def if name in library else ()
    return nodes


def _called_by(node: Any) -> list[str]:
    attributes = [node.attr[key] for key in sorted(node.attr)]
    return [function.name for each in attributes for function in (each.func, *each.list.func) if function.name]
