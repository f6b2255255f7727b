"""Reads compiled functions. Unlike source, bytecode exists under `python -c`, and is what runs even after an edit."""

import dataclasses
import dis
import functools
import hashlib
import re
from types import CodeType
from typing import Any, NamedTuple

Path = tuple[str, ...]  # A variable, and each ".attribute" or "[key]" that is taken of it in turn.
ANY_KEY = "[*]"
LENGTH = ".__len__"

# These come and go with line breaks, or with whether a name was imported in the same file or notebook cell.
_PADDING = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "RESUME", "NOT_TAKEN"}
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_FAST_BORROW": "LOAD_FAST", "LOAD_FAST_CHECK": "LOAD_FAST"}
_CLASS_LABELS = {"__doc__", "__firstlineno__", "__qualname__"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_GOTOS = {"JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD"}
_VARIABLE = re.compile("(LOAD|STORE)_(GLOBAL|NAME|DEREF|FAST)$")
_OPERAND = re.compile("LOAD_(GLOBAL|NAME|DEREF|FAST|CONST|SMALL_INT)$")
_CALL = re.compile("CALL(_FUNCTION|_METHOD)?(_KW)?$")
_WITH_RESULT = re.compile("BINARY|BUILD|CALL|COMPARE|CONTAINS|FORMAT|GET_ITER|INPLACE|IS_OP|MAKE_FUNCTION|UNARY")
# Python 3.10's ways to copy and swap, as later ones have them.
_SHUFFLES = {
    "DUP_TOP": [("COPY", 1)],
    "DUP_TOP_TWO": [("COPY", 2), ("COPY", 2)],
    "ROT_TWO": [("SWAP", 2)],
    "ROT_THREE": [("SWAP", 3), ("SWAP", 2)],
}
_CLOCKS = {"time", "time_ns", "monotonic", "perf_counter", "process_time"}
_OUTPUTS = {"print", "debug", "info", "warning"}


@dataclasses.dataclass
class Summary:
    """What a function does, with the functions and classes nested in it.

    Attributes:
        exact: A digest that is the same whatever the comments, docstrings, layout, file and hash seed.
        loose: One that is also the same whatever the names of local variables and the order of plain keywords.
        reads: What it uses, other than to print it.
        writes: What it assigns, or compares with a clock.
        handed: What it uses whole, each with the function that it is handed to, if any.
        names: The attributes and keys that it names.
    """

    exact: str
    loose: str
    reads: list[Path] = dataclasses.field(default_factory=list)
    writes: list[Path] = dataclasses.field(default_factory=list)
    handed: list[tuple[Path, Path]] = dataclasses.field(default_factory=list)
    globals: set[str] = dataclasses.field(default_factory=set)
    imports: list[str] = dataclasses.field(default_factory=list)
    names: set[str] = dataclasses.field(default_factory=set)


class _Instruction(NamedTuple):
    name: str
    argument: Any
    effect: int = 0  # On the height of the stack.


def digest(text: str | bytes) -> str:
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def key_of(part: str) -> str:
    return part[1:-1] if part.startswith("[") else part.removeprefix(".")


@functools.lru_cache(maxsize=4096)
def summarize(code: CodeType) -> Summary:
    instructions = _instructions(code)
    signature = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    exact = [(name, _spell(argument, "exact")) for name, argument, _ in instructions]
    loose = [(name, _spell(argument, "loose")) for name, argument, _ in _loosened(instructions, signature)]
    summary = Summary(digest(repr((signature, exact))), digest(repr((signature, loose))))
    _Tracer(summary).trace(instructions)
    return summary


@dataclasses.dataclass
class _Operand:
    path: Path = ()
    constant: Any = None
    is_time: bool = False


def _entry(key: _Operand) -> str:
    return f"[{key.constant}]" if isinstance(key.constant, str) else ANY_KEY


class _Tracer:
    """Runs through a function in a straight line, with paths on the stack in place of values, and fills a Summary."""

    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self._stack: list[_Operand] = []
        self._read: list[_Operand] = []

    def trace(self, instructions: list[_Instruction]) -> None:
        for name, argument, effect in instructions:
            for operation, operand in _SHUFFLES.get(name, [(name, argument)]):
                self._step(operation, operand, effect)
        self._summary.reads += [each.path for each in self._read if each.path]

    def _step(self, name: str, argument: Any, effect: int) -> None:
        summary = self._summary
        if variable := _VARIABLE.match(name):
            if variable[2] in ("GLOBAL", "NAME"):
                summary.globals.add(argument)
            if variable[1] == "LOAD":
                self._push(_Operand((argument,)))
            else:
                self._pop(1)
                summary.writes += [(argument,)] if variable[2] in ("GLOBAL", "DEREF") else []
        elif name == "LOAD_CONST":
            self._push(_Operand(constant=argument))
            if isinstance(argument, CodeType):
                _Tracer(summary).trace(_instructions(argument))
            summary.names.update([argument] if isinstance(argument, str) else [])
        elif name == "LOAD_ATTR":
            self._take(self._pop(1)[0], f".{argument}")
            summary.names.add(argument)
        elif name == "BINARY_SUBSCR":
            self._look_up(*self._pop(2))
        elif name == "STORE_ATTR":
            self._write(self._pop(2)[1], f".{argument}")
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
            owner, *_, key = self._pop(3 if name == "STORE_SLICE" else 2)
            self._pop(1 if name.startswith("STORE") else 0)
            self._write(owner, _entry(key))
        elif name == "COPY":
            operands = self._pop(argument)
            self._stack += operands
            self._push(dataclasses.replace(operands[0]))
        elif name == "SWAP":
            first, *between, last = self._pop(argument)
            self._stack += [last, *between, first]
        elif call := _CALL.match(name):
            self._pop(1 if call[2] else 0)
            self._call(*self._pop(argument + 1))
        else:
            self._compute(name, argument, effect)

    def _compute(self, name: str, argument: Any, effect: int) -> None:
        if name == "IMPORT_NAME":
            self._summary.imports.append(argument)
        elif name == "IMPORT_FROM":
            self._summary.names.add(argument)
        elif name == "JUMP_FORWARD":  # The other branch of a conditional expression brings a result of its own.
            effect = -1
        results = 1 if _WITH_RESULT.match(name) else max(effect, 0)
        operands = self._pop(results - effect)
        paths = [each.path for each in operands if each.path]
        self._summary.handed += [(path, ()) for path in paths]
        if name.startswith("BINARY") and any(each.is_time for each in operands):
            self._summary.writes += paths
        self._stack += [_Operand() for _ in range(results)]

    def _call(self, function: _Operand, *arguments: _Operand) -> None:
        name = key_of(function.path[-1]) if function.path else ""
        if name == "getattr" and arguments[1:] and isinstance(arguments[1].constant, str):
            return self._take(arguments[0], f".{arguments[1].constant}")
        if function.path == ("len",) and arguments:
            return self._take(arguments[0], LENGTH)
        if name == "get" and function.path[1:] and arguments and isinstance(arguments[0].constant, str):
            function.path = function.path[:-1]
            return self._look_up(function, arguments[0])
        if function.path[1:]:
            self._summary.handed.append((function.path[:-1], ()))
        for each in arguments:
            if name in _OUTPUTS:
                each.path = ()
            elif each.path and function.path:
                self._summary.handed.append((each.path, function.path))
        self._stack.append(_Operand(is_time=name in _CLOCKS))

    def _look_up(self, owner: _Operand, key: _Operand) -> None:
        if owner.path[-1:] == (".shape",):
            return self._take(owner, f"[{key.constant}]")
        if owner.path and not isinstance(key.constant, str):
            self._summary.handed.append((owner.path, ()))
        self._take(owner, _entry(key))

    def _take(self, owner: _Operand, part: str) -> None:
        owner.path += (part,) if owner.path else ()
        self._stack.append(owner)

    def _write(self, owner: _Operand, part: str) -> None:
        if owner.path:
            self._summary.writes.append((*owner.path, part))
        owner.path = ()

    def _push(self, operand: _Operand) -> None:
        self._stack.append(operand)
        self._read.append(operand)

    def _pop(self, count: int) -> list[_Operand]:
        """Branches and handlers can leave the stack short."""
        return [self._stack.pop() if self._stack else _Operand() for _ in range(count)][::-1]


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
            effect = dis.stack_effect(each.opcode, each.arg, jump=False)
            found.append(_Instruction(_SYNONYMS.get(each.opname, each.opname), argument, effect))
    targets = {index: places[found[index].argument] for index in jumps}
    for index, target in targets.items():
        for _ in jumps:  # Bounded, as `while True: pass` jumps to itself.
            if found[target].name not in _GOTOS:
                break
            target = targets[target]
        found[index] = _Instruction(
            re.sub("_(FOR|BACK)WARD(?=_IF)", "", found[index].name), target, found[index].effect
        )
    return found


def _loosened(instructions: list[_Instruction], signature: tuple[str, ...]) -> list[_Instruction]:
    """Sorts keyword arguments where their order cannot matter, and numbers the local variables."""
    found = list(instructions)
    for index, each in enumerate(found):
        if _CALL.match(each.name) and (each.name.endswith("_KW") or found[index - 1].name == "KW_NAMES"):
            _sort_keywords(found, index - 1)
    numbers: dict[str, int] = {}
    for index, (name, argument, _) in enumerate(found):
        if "_FAST" in name and argument not in signature:
            found[index] = _Instruction(name, numbers.setdefault(argument, len(numbers)))
    return found


def _sort_keywords(instructions: list[_Instruction], end: int) -> None:
    """`end` is where a call loads its keywords. Only variables, their attributes and constants are moved."""
    keywords = instructions[end].argument
    start = end
    values = []
    for _ in keywords:
        stop = start
        start -= 1
        while instructions[start].name == "LOAD_ATTR":
            start -= 1
        if not _OPERAND.match(instructions[start].name):
            return
        values.append(instructions[start:stop])
    keeps_order = str(instructions[start - 1].argument).lower().endswith("dict")
    if not (keeps_order or any("JUMP" in each.name and start < each.argument <= end for each in instructions)):
        by_keyword = dict(zip(reversed(keywords), values, strict=True))
        instructions[start:end] = [each for keyword in sorted(keywords) for each in by_keyword[keyword]]
        instructions[end] = instructions[end]._replace(argument=tuple(sorted(keywords)))


def _spell(constant: Any, kind: str) -> str:
    if isinstance(constant, CodeType):
        return getattr(summarize(constant), kind)
    if isinstance(constant, frozenset):
        return repr(sorted(_spell(each, kind) for each in constant))
    return repr([_spell(each, kind) for each in constant]) if isinstance(constant, tuple) else repr(constant)
