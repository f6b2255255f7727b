"""Tells which changed attributes `predict` cannot read. They may hold training data, so an export leaves them out.

Code is followed by name, from `build`, `transform` and `forward`, but not into `if context.training:`. An attribute of
the model or of a user's layer is needed if that code names it, and with it all that it refers to.
"""

import dis
import functools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from estimator.model.attributes import kinds
from estimator.model.attributes.stream import SCALARS
from estimator.model.attributes.tracker import MODEL, Entry, Node, Tracker
from estimator.run.setup import origins

_ANY_NAME = {"vars", "__dict__", "getattr", "train"}  # After `train`, a layer takes its training branch.
_CALLS = ("CALL", "CALL_FUNCTION")
_ENDS = ("RETURN", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


def marked(entries: list[Entry], tracker: Tracker) -> list[Entry]:
    """Sets `is_training_only`. A plain number is always kept."""
    if all(map(_is_number, entries)):
        return entries
    names = _names_read(each.value for each in tracker.nodes.values())
    if names is None:
        return entries
    owners = [node for node in tracker.nodes.values() if node.is_graphs or node.path == (MODEL,)]
    own = {id(node.value) for node in owners if kinds.is_users(type(node.value))}

    def is_read(owner: Any, key: Any) -> bool:
        return id(owner) not in own or key == kinds.IN_EVAL_MODE or str(key).rpartition(".")[2] in names

    values = [node.value for node in owners]
    reached = set(map(id, values))
    for value in values:
        attributes, items = _inside(value, tracker)
        for each in (*items, *(each for key, each in attributes.items() if is_read(value, key))):
            if type(each) not in SCALARS and id(each) not in reached:
                reached.add(id(each))
                values.append(each)

    found = []
    shared: set[int] = set()  # The places in the stream to which a needed entry refers back.
    for entry in reversed(entries):
        owner = tracker.values[entry.path]
        atoms = entry.atoms
        is_needed = id(owner) in reached and (entry.action != "set" or is_read(owner, atoms[1]))
        if is_needed or _is_number(entry) or not shared.isdisjoint(range(entry.start, entry.start + len(atoms))):
            shared.update(atoms[i + 1] for i, atom in enumerate(atoms) if type(atom) is tuple and atom == ("again",))
        else:
            entry = entry._replace(is_training_only=True)
        found.append(entry)
    return found[::-1]


def _is_number(entry: Entry) -> bool:
    is_owners = entry.action != "fill" and len(entry.path) <= 2
    return is_owners and len(entry.atoms) == 3 and isinstance(entry.atoms[2], int | float | None)


def _inside(value: Any, tracker: Tracker) -> tuple[dict[Any, Any], list[Any]]:
    node = tracker.nodes.get(tracker.paths.get(id(value), ())) or Node(value, (), kinds.of_new(type(value)))
    if not (node.kind and node.kind.is_open):
        return {}, []
    attributes = {key: each for key, each in node.present().items() if key not in node.left_out}
    return attributes, node.kind.read(value) if node.kind.read else []


def _names_read(values: Iterable[Any]) -> set[str] | None:
    """Returns the names that predicting with these objects may read, or None if that may be any."""
    names = {"build", "transform", "forward"}
    members: set[tuple[str, FunctionType]] = set()
    due: set[FunctionType] = set()
    followed: set[FunctionType] = set()

    def meet(value: Any) -> None:
        cls = value if isinstance(value, type) else type(value)
        if isinstance(value, ModuleType):
            members.update((name, each) for name, each in vars(value).items() if type(each) is FunctionType)
        elif kinds.is_users(cls):
            members.update(_methods(cls))
        elif cls.__module__ in ("builtins", "functools") or callable(value):
            due.update(filter(_is_users, origins.unwrapped(getattr(value, "func", value))))

    for value in values:
        meet(value)
    while pending := (due | {each for name, each in members if name in names or not name}) - followed:
        followed |= pending
        for function in pending:
            read = _read_outside_training(function.__code__)
            names |= read
            if _is_users(function):
                if read & _ANY_NAME:
                    return None
                for value in _outer_values(function, read):
                    meet(value)
    return names


def _is_users(function: FunctionType) -> bool:
    return origins.origin_of(function) == origins.USER


@functools.lru_cache(maxsize=256)
def _methods(cls: type) -> list[tuple[str, FunctionType]]:
    """The user's special methods run without being named, so their name is empty."""
    members = (member for base in cls.__mro__ for member in vars(base).items())
    methods = [(name, function) for name, member in members for function in origins.unwrapped(member)]
    special = [("", function) for name, function in methods if name.startswith("__") and _is_users(function)]
    return special + [(name, function) for name, function in methods if not name.startswith("__")]


def _outer_values(function: FunctionType, names: set[str]) -> Iterator[Any]:
    yield from (function.__globals__[name] for name in names & function.__globals__.keys())
    yield from origins.closure_of(function).values()


@functools.lru_cache(maxsize=1024)
def _read_outside_training(code: CodeType) -> set[str]:
    """`getattr` counts only if the name that it is given is no constant."""
    steps = [each for each in dis.get_instructions(code) if each.opname not in ("TO_BOOL", "PUSH_NULL")]
    dead = _reachable(steps, is_predicting=False) - _reachable(steps, is_predicting=True)
    names = set()
    for index, step in enumerate(steps):
        if index in dead or not step.opname.startswith("LOAD") or "FAST" in step.opname:
            continue
        if isinstance(step.argval, CodeType):
            names |= _read_outside_training(step.argval)
        elif step.argval == "getattr" and _has_constant_name(steps[index + 2 : index + 4]):
            continue
        elif isinstance(step.argval, str):
            names.add(step.argval)
    return names


def _has_constant_name(steps: list[dis.Instruction]) -> bool:
    return bool(steps) and steps[0].opname == "LOAD_CONST" and steps[-1].opname in ("LOAD_CONST", "PRECALL", *_CALLS)


def _reachable(steps: list[dis.Instruction], *, is_predicting: bool) -> set[int]:
    found = set()
    pending = [0]
    while pending:
        index = pending.pop()
        if index in found or index == len(steps):
            continue
        found.add(index)
        step = steps[index]
        is_known = is_predicting and steps[index - 1].opname == "LOAD_ATTR" and steps[index - 1].argval == "training"
        is_known = is_known and not step.is_jump_target
        if step.opcode in (*dis.hasjrel, *dis.hasjabs) and not (is_known and step.opname.endswith("IF_TRUE")):
            pending.append(sum(each.offset < step.argval for each in steps))
        if not step.opname.startswith(_ENDS) and not (is_known and step.opname.endswith("IF_FALSE")):
            pending.append(index + 1)
    return found
