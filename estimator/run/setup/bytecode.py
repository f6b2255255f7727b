"""Reads compiled functions. Unlike source, bytecode exists under `python -c`, and is what runs even after an edit."""

import dis
import functools
import hashlib
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# These come and go with line breaks, or with whether a name was imported in the same file or notebook cell.
_PADDING = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "RESUME", "NOT_TAKEN"}
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_FAST_BORROW": "LOAD_FAST", "LOAD_FAST_CHECK": "LOAD_FAST"}
_CLASS_LABELS = {"__doc__", "__firstlineno__", "__qualname__"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_GOTOS = {"JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD"}
_VARIABLE_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"}
_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"}
_MUTATORS = {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
_CLOCKS = {"time", "time_ns", "monotonic", "perf_counter", "process_time"}


class Summary(NamedTuple):
    """What a function does, with the functions and classes nested in it."""

    digest: str  # The same whatever the comments, docstrings, layout, file and hash seed.
    reads: tuple[tuple[str, ...], ...]  # Each global or closure variable, with the parts taken of it in turn.
    imports: tuple[str, ...]
    names: tuple[str, ...]  # The attributes that it reads, or imports from a module.
    assigned: frozenset[str]  # Variables and attributes that it rebinds, or compares with a clock.
    mutated: frozenset[str]  # Those that it may change in place, if they are containers.
    shuffled: frozenset[str]  # Those that it may reorder in place.


class _Instruction(NamedTuple):
    name: str
    argument: Any


def digest(text: str | bytes) -> str:
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return hashlib.blake2b(data, digest_size=6).hexdigest()


@functools.lru_cache(maxsize=4096)
def summarize(code: CodeType) -> Summary:
    own = _instructions(code)
    signature = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    text = repr((signature, [(name, _spell(argument)) for name, argument in own]))
    everything = list(_with_nested(own))
    reads = []
    assigned = set()
    mutated = set()
    shuffled: set[str] = set()
    statement: list[str] = []
    for index, (name, argument) in enumerate(everything):
        if name in _VARIABLE_LOADS:
            reads.append((argument, *_parts_taken(everything, index + 1)))
        if name in _VARIABLE_LOADS or name == "LOAD_ATTR":
            if name == "LOAD_ATTR" and argument in _MUTATORS:
                mutated.update(statement)
            statement.append(argument)
        elif name in _STORES:
            assigned.add(argument)
        elif name in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"):
            mutated.update(statement)
        if name.startswith(("STORE_", "POP_", "RETURN_", "DELETE_")):
            assigned.update(statement if _CLOCKS.intersection(statement) else ())
            shuffled.update(statement if "shuffle" in " ".join(statement) else ())
            statement = []
    imports = [argument for name, argument in everything if name == "IMPORT_NAME"]
    names = [argument for name, argument in everything if name in ("LOAD_ATTR", "IMPORT_FROM")]
    changed = frozenset(assigned), frozenset(mutated), frozenset(shuffled)
    return Summary(digest(text), _once(reads), _once(imports), _once(names), *changed)


def _parts_taken(instructions: list[_Instruction], start: int) -> Iterator[str]:
    """Yields ".name" for each attribute, and "[key]" for each entry with a literal key, as in `a.b["c"]`."""
    for index in range(start, len(instructions) - 1):
        name, argument = instructions[index]
        if name == "LOAD_ATTR":
            yield f".{argument}"
        elif name == "LOAD_CONST" and isinstance(argument, str) and instructions[index + 1].name == "BINARY_SUBSCR":
            yield f"[{argument}]"
        elif name != "BINARY_SUBSCR" or index == start or instructions[index - 1].name != "LOAD_CONST":
            return


def _once(items: list[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))


def _with_nested(instructions: list[_Instruction]) -> Iterator[_Instruction]:
    yield from instructions
    for _, argument in instructions:
        if isinstance(argument, CodeType):
            yield from _with_nested(_instructions(argument))


def _instructions(code: CodeType) -> list[_Instruction]:
    """Arguments are values and not table indices, and a jump's is the place of its final target in the result."""
    found: list[_Instruction] = []
    places = {}
    jumps = set()
    for each in dis.get_instructions(code):
        places[each.offset] = len(found)
        if each.opname in _PADDING:
            continue
        if each.opname == "STORE_NAME" and each.argval in _CLASS_LABELS:
            found.pop()
        elif len(fused := re.findall("(?:LOAD|STORE)_FAST", each.opname)) == 2:  # Only ever within one line.
            found += map(_Instruction, fused, each.argval)
        else:
            jumps.update([len(found)] if each.opcode in _JUMPS else [])
            argument = code.co_consts[each.arg or 0] if each.opcode in dis.hasconst else each.argval
            found.append(_Instruction(_SYNONYMS.get(each.opname, each.opname), argument))
    targets = {index: places[found[index].argument] for index in jumps}
    for index, target in targets.items():
        for _ in jumps:  # Bounded, as `while True: pass` jumps to itself.
            if found[target].name not in _GOTOS:
                break
            target = targets[target]
        found[index] = _Instruction(re.sub("_(FOR|BACK)WARD(?=_IF)", "", found[index].name), target)
    return found


def _spell(constant: Any) -> str:
    if isinstance(constant, CodeType):
        return summarize(constant).digest
    if isinstance(constant, frozenset):
        return repr(sorted(map(_spell, constant)))
    return repr([*map(_spell, constant)]) if isinstance(constant, tuple) else repr(constant)
