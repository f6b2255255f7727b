"""Finds what has changed in some objects since a baseline, and makes the same changes to them in another process.

The baseline is every value that can be reached from the roots, each under the shortest path to it. A program that is
run again has the same values under the same paths. A change is an attribute that now holds another value, or a value
that has other content. Whatever has once changed is stored from then on.
"""

import collections
import contextlib
import copy
import dataclasses
import logging
import operator
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from estimator.model.attributes import kinds, stream
from estimator.model.attributes.kinds import ABSENT, Kind
from estimator.model.attributes.stream import SCALARS, Path, Unstorable
from estimator.run.checkpoints import large_arrays

MODEL = "model"  # The root of the Estimator.
MODULE = "module"  # The root of the graph's own layers and variables.
CONTENT = ()  # In place of an attribute's name: the value's items, numbers or state.
AS_MADE = "as made"  # Content that training has not changed, but that another process may make otherwise.
BY_BEGIN = "set by begin"  # An attribute that is as a monitor's `begin` has set it, and will set it again.

_MOST_ITEMS = 256  # A larger container is one value, whose items are not followed one by one.
_MOST_COPIED_BYTES = 256 * 2**20
_CLOCKS = (time.time, time.monotonic, time.perf_counter)

_log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """One change. Its atoms are an attribute's name and any value, or else the content."""

    path: Path
    action: str  # "set", "fill", AS_MADE, BY_BEGIN, or the name of the clock to read.
    start: int  # The place of its first atom in the stream.
    atoms: list[Any]
    is_training_only: bool = False  # No prediction reads it.


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One value as it was at the baseline.

    Attributes:
        left_out: The attributes that are not followed.
        whole: The path of the library's object that it is inside. That is stored with all of its changes, or none.
        mark: Stands for the content, if that is followed.
        content: A copy of it, unless it is too large.
        changed: The attributes that have ever changed, and CONTENT if that has.
    """

    value: Any
    path: Path
    kind: Kind | None
    is_graphs: bool = False
    left_out: Collection[Any] = ()
    whole: Path | None = None
    is_mapping: bool = False
    is_weight: bool = False
    attributes: dict[Any, Any] | None = None
    mark: Any = None
    content: list[Any] | None = None
    changed: dict[Any, None] = dataclasses.field(default_factory=dict)

    def present(self) -> dict[Any, Any]:
        if self.is_mapping:
            return self.value
        if self.kind and self.kind.attributes:
            return self.kind.attributes(self.value, self.is_graphs)
        return kinds.attributes_of(self.value)

    def put(self, name: Any, value: Any) -> None:
        put = kinds.put_item if self.is_mapping else self.kind and self.kind.put
        (put or kinds.put_attribute)(self.value, name, value)

    def name(self, key: Any = CONTENT) -> str:
        return ".".join(str(each) for each in (*self.path, key) if each not in ("", CONTENT))


class Tracker:
    """Takes the baseline. Only after `watch` can it tell a change of content.

    Args:
        roots: The objects to follow, by name.
        graphs: The graph's own layers and variables by name. Their weights are not followed.
        outer: A tracker whose values these may refer to.
        left_out: The `id` of a value and the name of an attribute, or CONTENT, for each that is not to be followed.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        graphs: Mapping[str, Any] | None = None,
        outer: "Tracker | None" = None,
        left_out: Collection[tuple[int, Any]] = (),
    ) -> None:
        self.nodes: dict[Path, Node] = {}
        self.unstorable: dict[str, str] = {}  # The class that is in the way, by the attribute's name.
        self.as_made: list[Node] = []  # Those to store even if they never change.
        self._watched: list[Node] = []
        self._named: set[str] = set()
        self._begun: dict[tuple[Node, Any], Any] = {}
        self.paths: dict[int, Path] = dict(outer.paths) if outer else {}
        self.values: dict[Path, Any] = dict(outer.values) if outer else {}
        self._left_out = left_out
        self._clocks = {clock: clock() for clock in _CLOCKS}
        named = [((MODULE, name), value) for name, value in (graphs or {}).items()]
        nodes = [self._add(*each) for each in [*named, *(((name,), value) for name, value in roots.items())]]
        # Root by root, so that what the module shares with the Step is the module's, and is there for inference.
        for root in (MODULE, *roots):
            pending = collections.deque(node for node in nodes if node and node.path[0] == root)
            for node in pending:
                node.is_graphs = root == MODULE
            while pending:
                node = pending.popleft()
                pending += filter(None, (self._add((*node.path, key), each, node) for key, each in self._open(node)))

    def _add(self, path: Path, value: Any, parent: Node | None = None) -> Node | None:
        if type(value) in SCALARS or isinstance(value, np.generic) or id(value) in self.paths:
            return None
        cls = type(value)
        kind = kinds.of_existing(cls)
        whole = parent.whole if parent else None
        if kind is kinds.OBJECT and not (kinds.is_users(cls) or kinds.of_new(cls)):
            whole = whole or path
            held = kinds.attributes_of(value).values()
            if any(type(each).__module__ in ("_io", "_thread", "threading") for each in held):
                kind = None  # It is a connection to something outside.
        if hasattr(cls, "__next__") and not (kinds.is_harmless(cls) or kinds.of_new(cls) or kind is kinds.STATEFUL):
            kind = None
            if not whole or whole == path:  # Its place cannot be seen, so it is taken to move.
                self.unstorable[Node(value, path, None).name()] = cls.__name__
        if kind and kind.is_left_alone and kind.is_left_alone(value):
            kind = None
        self.paths[id(value)] = path
        self.values[path] = value
        node = self.nodes[path] = Node(value, path, kind, whole=whole)
        if kind and kind.fill and not kind.is_open:
            node.is_weight = kind.has_weights or bool(parent and parent.kind and parent.kind.has_weights)
        return node

    def _open(self, node: Node) -> Iterator[tuple[Any, Any]]:
        """Notes a value's attributes, and yields what is inside it."""
        value = node.value
        kind = node.kind
        if not kind or not (kind.is_open or kind.attributes):
            return
        is_small_dict = type(value) is dict and 0 < len(value) <= _MOST_ITEMS
        node.is_mapping = is_small_dict and not node.is_graphs and all(type(key) is str for key in value)
        if kind.is_open and kind.read and not node.is_mapping:
            items = kind.read(value)
            yield from enumerate(items if len(items) <= _MOST_ITEMS else items[:1])
        if node.is_mapping or type(value).__module__ != "builtins":
            node.attributes = dict(node.present())
            node.left_out = kinds.transient_in(type(value)) | kinds.saved_by(type(value))
            if self._left_out:
                node.left_out |= {key for owner, key in self._left_out if owner == id(value)}
            yield from (each for each in node.attributes.items() if each[0] not in node.left_out)

    def watch(self, *, lightly: bool = False) -> "Tracker":
        """Notes the values' content. `lightly` keeps no copies, and passes over weights, which may be many."""
        room = 0 if lightly else _MOST_COPIED_BYTES
        for node in self.nodes.values():
            is_followed = node.kind and node.kind.fill and not (node.is_mapping or node.is_graphs)
            if is_followed and not (lightly and node.is_weight) and (id(node.value), CONTENT) not in self._left_out:
                node.mark, size = self._mark(node)
                if size <= room and not lightly:
                    room -= size
                    self._keep_content(node)
        self._watched = [node for node in self.nodes.values() if node.mark is not None or node.attributes is not None]
        return self

    def _mark(self, node: Node) -> tuple[Any, int]:
        """Also returns the size. A tensor's `_version` would miss a change through `.data`, as in a mean teacher."""
        assert node.kind and node.kind.read
        writer = stream.Writer(self.paths)
        try:
            writer.write_all(node.kind.read(node.value))
        except Exception:
            return list(map(id, node.kind.read(node.value))) if node.kind.is_open else None, 0
        size = sum(each.nbytes for each in writer.atoms if type(each) is np.ndarray)
        return list(map(_checksum, writer.atoms)), 0 if node.kind.is_open else size

    def _keep_content(self, node: Node) -> None:
        assert node.kind and node.kind.read
        with contextlib.suppress(Exception):
            content = node.kind.read(node.value)
            node.content = content if node.kind.is_open else copy.deepcopy(content)

    def find_changes(self) -> list[Node]:
        """Returns the nodes that have ever changed."""
        for node in self._watched:
            if node.mark is not None and self.has_changed(node):
                node.changed[CONTENT] = None
            if (before := node.attributes) is not None:
                now = node.present()
                if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                    for key in now | before:
                        if key not in node.left_out and not is_same(now.get(key, ABSENT), before.get(key, ABSENT)):
                            node.changed[key] = None
        return [node for node in self._watched if node.changed]

    def note_begun(self) -> None:
        """Takes the numbers and texts that have been assigned since `restore` for the work of `begin`."""
        restored = {(node, key) for node in self._watched for key in node.changed}
        for node in self.find_changes():
            for key in node.changed:
                if key is not CONTENT and (node, key) not in restored and type(node.present().get(key)) in SCALARS:
                    self._begun[node, key] = node.present().get(key)

    def has_changed(self, node: Node) -> bool:
        return CONTENT in node.changed or self._mark(node)[0] != node.mark

    def entries(self) -> list[Entry]:
        """Returns the changes, with the live arrays. Those that cannot be stored are added to `unstorable`."""
        writer = stream.Writer(self.paths)
        found: list[tuple[Node, Entry]] = []
        broken = set()
        due = [(node, key) for node in self.find_changes() for key in node.changed]
        due += [(node, CONTENT) for node in self.as_made if CONTENT not in node.changed]
        for node, key in due:
            start = len(writer.atoms)
            try:
                action, values = self._describe(node, key)
                writer.write_all(values)
                found.append((node, Entry(node.path, action, start, writer.atoms[start:])))
            except Exception as error:
                writer.truncate(start)
                broken.add(node.whole)
                if not (isinstance(error, Unstorable) and error.is_harmless):
                    self.unstorable[node.name(key)] = str(error)
        return [entry for node, entry in found if not (node.whole and node.whole in broken)]

    def warn_of_unstorable(self) -> None:
        """Names each only once."""
        for name in [name for name in self.unstorable if name not in self._named]:
            self._named.add(name)
            _log.warning(
                "Training changes %s, but no checkpoint can hold its %s, so a resumed run may differ. Keep numbers, "
                "arrays or tensors there, or an object with state_dict and load_state_dict. If no weight depends on "
                "it, list it in its class's `transient`.",
                name,
                self.unstorable[name],
            )

    def _describe(self, node: Node, key: Any) -> tuple[str, list[Any]]:
        if key is CONTENT:
            assert node.kind and node.kind.read
            return "fill" if key in node.changed else AS_MADE, node.kind.read(node.value)
        value = node.present().get(key, ABSENT)
        if kinds.is_harmless(type(value)):  # A date or a logger is stored only as part of another value.
            raise Unstorable(value)
        if (node, key) in self._begun and is_same(self._begun[node, key], value):
            return BY_BEGIN, [key, value]
        for clock, start in self._clocks.items() if type(value) is float else ():
            if start <= value <= clock() and clock.__name__ in self._names_read_around(node):
                return clock.__name__, [key]  # A timer starts again with the process.
        return "set", [key] if value is ABSENT else [key, value]

    def _names_read_around(self, node: Node) -> set[str]:
        return kinds.names_read_by(type(node.value)) | kinds.names_read_by(type(self.values.get(node.path[:1])))

    def restore(self, entries: Iterable[Entry]) -> list[str]:
        """Makes the changes, and returns the names of the values that are missing or no longer fit."""
        reader = stream.Reader(self.values)
        clocks = {clock.__name__: clock for clock in _CLOCKS}
        failed = []
        for path, action, start, atoms, _ in entries:
            try:
                node = self.nodes[path]
                values = reader.read(atoms, start)
                key = CONTENT if action in ("fill", AS_MADE) else values[0]
                if key in node.left_out or (id(node.value), key) in self._left_out:
                    continue
                if key is CONTENT:
                    self._fill(node, values)
                else:
                    value = clocks[action]() if action in clocks else [*values, ABSENT][1]
                    node.put(key, value)
                if action != AS_MADE:
                    node.changed[key] = None
                elif node.mark is not None:
                    node.mark = self._mark(node)[0]
            except Exception:
                failed.append(Node(None, path, None).name())
        return failed

    def _fill(self, node: Node, content: list[Any]) -> None:
        if not (node.kind and node.kind.fill):
            raise TypeError
        if node.content is None and CONTENT not in node.changed:
            self._keep_content(node)
        node.kind.fill(node.value, content)


def is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in SCALARS and first == second)


def _checksum(atom: Any) -> Any:
    if type(atom) is not np.ndarray:
        return atom.tobytes() if isinstance(atom, np.generic) else atom
    return atom.shape, large_arrays.checksum(np.ascontiguousarray(atom).reshape(-1).view(np.uint8).data)
