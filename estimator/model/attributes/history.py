"""Takes an object that outlives a `fit` back to how it was before, so that it can be restored as a new one would be.

If the user has assigned to an attribute since, that is an edit, and it wins over the checkpoint.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any

from estimator.model.attributes import kinds
from estimator.model.attributes.kinds import ABSENT, HISTORY
from estimator.model.attributes.tracker import CONTENT, MODULE, Node, Tracker, is_same


@dataclasses.dataclass
class Undo:
    """One change. It has no more than an object can take along when it is copied or pickled.

    Attributes:
        before: The attribute's first value, or the first content. That is None if it was too large to keep.
        left: The attribute's value as training or restoring left it.
        layer: The graph's layer that it belongs to, if any.
    """

    value: Any
    name: str
    key: Any
    is_mapping: bool
    before: Any
    layer: Any
    left: Any = None

    @property
    def _node(self) -> Node:
        return Node(self.value, (), kinds.of_existing(type(self.value)), is_mapping=self.is_mapping)

    def present(self) -> Any:
        return None if self.key == CONTENT else self._node.present().get(self.key, ABSENT)

    def put(self, value: Any) -> None:
        kind = self._node.kind
        if self.key != CONTENT:
            self._node.put(self.key, value)
        elif value is not None and kind and kind.fill:
            kind.fill(self.value, value)


@dataclasses.dataclass
class History:
    undos: list[Undo] = dataclasses.field(default_factory=list)
    edits: list[tuple[Undo, Any]] = dataclasses.field(default_factory=list)  # Taken out by `rewind`, to be put back.

    @classmethod
    def of(cls, owner: object) -> "History":
        """An owner keeps one only from its first change on."""
        return vars(owner).get(HISTORY) or cls()

    def rewind(self, is_due: Callable[[Undo], bool] = lambda undo: undo.layer is None) -> list[str]:
        """By default it leaves the graph's layers. Returns the names of what was too large to go back."""
        due = list(filter(is_due, self.undos))
        self.undos = [undo for undo in self.undos if not is_due(undo)]
        for undo in reversed(due):
            if not is_same(edited := undo.present(), undo.left):
                self.edits.append((undo, edited))
            undo.put(undo.before)
        return [undo.name for undo in due if undo.key == CONTENT and undo.before is None]

    def rewind_layers(self, layers: Collection[Any]) -> None:
        """Rewinds those that `build` has returned again, and forgets the others, which the user may be using."""
        self.forget_layers_except(layers)
        self.rewind(lambda undo: undo.layer is not None)

    def forget_layers_except(self, layers: Collection[Any]) -> None:
        ids = set(map(id, layers))
        self.undos = [undo for undo in self.undos if undo.layer is None or id(undo.layer) in ids]

    def put_edits_back(self, *, for_good: bool = True) -> None:
        for undo, value in self.edits:
            undo.put(value)
        if for_good:
            self.edits = []


def undos_in(tracker: Tracker, roots: Collection[str]) -> list[Undo]:
    undos = []
    for node in tracker.nodes.values():
        for key in node.changed if node.path[0] in roots else ():
            before = node.content if key == CONTENT else (node.attributes or {}).get(key, ABSENT)
            layer = tracker.nodes[node.path[:2]].value if node.path[0] == MODULE else None
            undos.append(Undo(node.value, node.name(key), key, node.is_mapping, before, layer))
            undos[-1].left = undos[-1].present()
    return undos


def note(owner: object, tracker: Tracker, roots: Collection[str]) -> None:
    """Adds what has changed under `roots` to the history of an owner that was rewound before the baseline."""
    if undos := undos_in(tracker, roots):
        history = vars(owner).setdefault(HISTORY, History())
        history.undos = list({(id(undo.value), undo.key): undo for undo in history.undos + undos}.values())


@contextlib.contextmanager
def no_edits(owner: object) -> Iterator[None]:
    """What the block assigns, as an evaluation may, is not taken for the user's edit."""
    edited = {undo.name for undo in History.of(owner).undos if not is_same(undo.present(), undo.left)}
    try:
        yield
    finally:
        for undo in History.of(owner).undos:
            if undo.name not in edited:
                undo.left = undo.present()
