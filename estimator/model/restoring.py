"""Changes as a checkpoint holds them, and back in a model and its layers outside training."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from estimator.data import InputFn
from estimator.model.attributes import history, kinds, stream
from estimator.model.attributes.history import History
from estimator.model.attributes.tracker import MODEL, MODULE, Entry, Tracker
from estimator.model.model_graph import ModelGraph
from estimator.model.protocol import is_overridden
from estimator.run.checkpoints import format, tree
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile

_FINDINGS = "attributes set by prepare"
OF_MODEL = (MODULE, MODEL)  # The roots that may bear on predictions.


def to_state(entries: Sequence[Entry]) -> dict[str, Any]:
    index = [[list(path), action, start, len(atoms), *marks] for path, action, start, atoms, *marks in entries]
    return {"entries": index, **stream.to_columns([atom for entry in entries for atom in entry.atoms])}


def from_state(state: Mapping[str, Any] | None) -> list[Entry]:
    entries = []
    if state:
        atoms = stream.from_columns(state)
        end = 0
        for path, action, start, length, *marks in state["entries"]:
            end += length
            entries.append(Entry(tuple(path), action, start, atoms[end - length : end], *marks))
    return entries


def entries_in(checkpoint: Checkpoint) -> list[Entry]:
    part = checkpoint.parts.get(format.ATTRIBUTES)
    return from_state(part.state()) if part else []


def part_of(entries: Sequence[Entry]) -> dict[str, CheckpointFile]:
    return {format.ATTRIBUTES: CheckpointFile.of(to_state(entries), "attributes")} if entries else {}


def for_predictions(checkpoint: Checkpoint) -> Checkpoint:
    """Returns it without the attributes that only training reads, such as a replay buffer."""
    needed = [entry for entry in entries_in(checkpoint) if not entry.is_training_only]
    others = {name: part for name, part in checkpoint.parts.items() if name != format.ATTRIBUTES}
    return Checkpoint(checkpoint.manifest, others | part_of(needed), checkpoint.path)


def load_layers(entries: Sequence[Entry], graph: ModelGraph) -> None:
    """Takes the place of `load` while the model is training."""
    if entries and not graph.borrows_variables():
        Tracker({}, graph.named_parts()).restore(entries)


def load(model: Any, entries: Sequence[Entry], graph: ModelGraph | None = None) -> None:
    """Gives a model that has been rewound these changes, and the layers too if there is a built `graph`."""
    past = History.of(model)
    parts = graph.named_parts() if graph else {}
    is_borrowed = bool(graph and graph.borrows_variables())
    if graph and not is_borrowed:
        past.rewind_layers(parts.values())
    if entries:
        tracker = Tracker({MODEL: model}, parts)
        tracker.restore(entry for entry in entries if graph or entry.path[0] == MODEL)
        if is_borrowed:
            _undo_layers(tracker)
        history.note(model, tracker, [MODEL] if is_borrowed else OF_MODEL)
    past.put_edits_back()


def prepare(model: Any, input_fn: InputFn) -> None:
    """Calls `prepare`. What that changes in attributes becomes the `state_dict` of a model that defines none."""
    if is_overridden(model, "state_dict") or not is_overridden(model, "prepare"):
        return model.prepare(input_fn)
    tracker = Tracker({MODEL: model}).watch()
    model.prepare(input_fn)
    # On an object that has been prepared before, an equal number is no change.
    tracker.nodes[MODEL,].changed |= dict.fromkeys(kinds.assigned_by(model, "prepare"))
    model.findings_of_prepare = tree.copy({_FINDINGS: to_state(tracker.entries())})
    tracker.warn_of_unstorable()


def load_findings(model: Any, state: Mapping[str, Any]) -> None:
    if _FINDINGS in state:
        model.findings_of_prepare = state
        Tracker({MODEL: model}).restore(from_state(state[_FINDINGS]))


class Loan:
    """The attributes that go with weights which are swapped into a module that others use too."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = [entry for entry in entries if entry.path[0] == MODULE]

    @contextlib.contextmanager
    def given_to(self, graph: ModelGraph) -> Iterator[None]:
        if not self._entries:
            yield
            return
        tracker = Tracker({}, graph.named_parts()).watch()
        try:
            tracker.restore(self._entries)
            yield
            self._entries = from_state(tree.copy(to_state(tracker.entries())))  # For the next batch.
        finally:
            _undo_layers(tracker)


def _undo_layers(tracker: Tracker) -> None:
    History(history.undos_in(tracker, [MODULE])).rewind(lambda undo: True)
