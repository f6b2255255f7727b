"""Fingerprints the user's code: the functions, classes and values that a model or an input reaches.

What training changes is state, and no edit. A value is state if the code assigns that very variable, attribute or
entry. Changes that are made in other ways are seen when they happen, by `noting_changes`.
"""

import contextlib
import contextvars
import dataclasses
import inspect
import random
import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from estimator.redaction import has_secret
from estimator.run.setup import imports, values
from estimator.run.setup.bytecode import ANY_KEY, Summary, digest, key_of, summarize
from estimator.run.setup.changes import UNSET
from estimator.run.setup.origins import CONSTRUCTORS, Origins, functions_of, unwrapped
from estimator.run.setup.references import Reference, Slot, changed_by, methods_run, resolve, scope_of

INTERPRETER = "<python>"  # The key in a fingerprint that says which compiler's bytecode it is of.
VALUE = "value "  # How the keys of values begin.
LAYERS = "the layers of "  # And those of torch modules.

_DEEPEST = 40
_MOST_VALUES = 100_000
_MOST_NAMED_PARTS = 48
_AFTER_TRAINING = {"default_metrics", "predict", "export"}  # An Estimator's methods that decide no weight.
_OF_THE_RUN = {"config", "model_dir", "outcome"}  # And its attributes.
_OF_MODELS_AND_STREAMS = ("fit_session", "__next__", "get_nowait")
_CALLED_BY_US = {"set_epoch", "load_state_dict"}
_LIMIT_OR_OUTPUT = re.compile(
    r"(^|_)(epochs|steps|iters|patience|log|logging|out|output|save|eval|val|valid|test|resume|verbose|workers|device"
    r"|wandb|project|notes|run_name|model_dir)(_|$)",
    re.IGNORECASE,
)


class _Leaf(NamedTuple):
    key: str
    slot: Slot
    text: str


_noted: contextvars.ContextVar[list[tuple[Callable[[], "Walk"], dict[str, str]]]] = contextvars.ContextVar("noted")
_before_training: dict[Slot, tuple[str, str]] = {}  # The text that training has left a value with, and its old one.
_kept_owners: dict[Slot, Any] = {}


def fingerprint(given: Mapping[str, Any]) -> dict[str, str]:
    return Walk(given).fingerprint()


@contextlib.contextmanager
def noting_changes() -> Iterator[None]:
    """What the block changes in the values that it has fingerprinted is no edit: they keep their old fingerprints."""
    token = _noted.set([])
    try:
        yield
    finally:
        for walk_again, before in _noted.get():
            walk = walk_again()
            for leaves in walk.leaves().values():
                for key, slot, text in leaves:
                    _before_training.pop(slot, None)
                    _kept_owners.pop(slot, None)
                    if before.get(key, text) != text:
                        _before_training[slot] = text, before[key]
                        walk.forget_with_owner(slot)
        _noted.reset(token)


def _as_before_training(leaf: _Leaf, model: object) -> str:
    """An attribute of the model that training has changed is in its checkpoints, and the user may assign it too."""
    left, old = _before_training.get(leaf.slot, ("", leaf.text))
    is_attribute = model is not None and leaf.slot[0] == id(model)
    return old if is_attribute or leaf.text == left else leaf.text


class Walk:
    """Follows references from `given` to the user's code, and from that to more of it and to the values it reads.

    Args:
        known: The values that are among the settings, by name. Only what the settings cannot tell of them is added.
        model: The attributes that its methods read count too. If its class is a package's, so does that package's code.
        monitors: What they assign is state.

    Attributes:
        constants: The text among the values, which may name files, each with its name. `fingerprint` fills it.
        lists: Likewise the lists and arrays, which may list files.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        known: Mapping[str, Any] | None = None,
        *,
        model: object = None,
        monitors: Iterable[object] = (),
    ) -> None:
        roots = {name: _weakly(value) for name, value in given.items()}
        kept = None if model is None else known
        self._again = lambda: Walk({name: get() for name, get in roots.items()}, kept, model=model, monitors=monitors)
        self._origins = Origins(type(model))
        self._model = model
        self._settings = known or {}
        self._known = {*given, *self._settings}
        self._told = {id(each) for each in self._settings.values() if values.is_ours(type(each))}
        self._secrets = {each for name, each in self._settings.items() if has_secret(name, each)}
        self._code: dict[str, tuple[str | None, str | None]] = {}
        self._files: dict[str, Summary] = {}
        self._functions: dict[FunctionType, Summary] = {}
        self._classes: dict[type, dict[str, Any]] = {}  # The user's, with their members.
        self._splits: dict[int, tuple[Any, values.Split]] = {}  # Holds the values, so that no `id` is reused.
        self._references: dict[str, Reference] = {}
        self._state: set[Slot] = set()
        self._names: set[str] = set()  # The attributes and keys that the code names.
        self._handed: set[str] = set()  # What it uses whole, other than by handing it to the user's own functions.
        self._shuffled: set[str] = set()
        self.constants: list[tuple[str, Any]] = []
        self.lists: list[tuple[str, Any]] = []

        for name, value in given.items():
            self._note(Reference(name, ((id(model), name),), value))
        count = None
        while count != len(self._functions):
            count = len(self._functions)
            self._visit_what_is_named()
        objects = [value for value, _ in self._splits.values() if type(value) in self._classes]
        for owner in [model, *objects, *monitors]:
            self._note_state_of(owner)

    @property
    def has_code(self) -> bool:
        return bool(self._code)

    @property
    def reads_state(self) -> bool:
        """Whether it reaches a model, a stream, a generator of unknown seed, or anything that training changes."""
        for value, (text, _) in self._splits.values():
            if values.is_network(value) or any(hasattr(type(value), name) for name in _OF_MODELS_AND_STREAMS):
                return True
            is_unseeded = isinstance(value, np.random.Generator) and text == "None"
            if is_unseeded or isinstance(value, np.random.RandomState | random.Random):
                return True
        slots = {slot for each in self._references.values() for slot in each.slots}
        return any(slot in slots or slot[0] in self._splits for slot in [*self._state, *_before_training])

    def fingerprint(self) -> dict[str, str]:
        """Returns a digest of each function, class and value, by name. That of code is "EXACT/LOOSE": see Summary."""
        found = {name: f"{exact}/{loose}" for name, (exact, loose) in self._code.items()}
        found |= {f"module {name}": each.loose for name, each in self._files.items()}
        for cls, members in self._classes.items():
            key = f"class {cls.__name__}"
            names = sorted(name for name in members if self._is_used(cls, name) and (id(cls), name) not in self._state)
            found[key] = digest(repr((found.get(key), names, [base.__name__ for base in cls.__bases__])))
        every: dict[str, str] = {}
        for name, leaves in self.leaves().items():
            texts = {leaf.key: _as_before_training(leaf, self._model) for leaf in leaves}
            every |= texts
            found |= texts if len(texts) <= _MOST_NAMED_PARTS else {VALUE + name: _digest_of(texts.items())}
        _noted.get([]).append((self._again, every))
        return found and found | {INTERPRETER: f"{sys.implementation.cache_tag}-O{min(sys.flags.optimize, 1)}"}

    def forget_with_owner(self, slot: Slot) -> None:
        """Another object may get the owner's `id`. An owner whose end cannot be seen, such as a tuple, is kept."""
        owner = self._model if slot[0] == id(self._model) else self._splits.get(slot[0], [None])[0]
        if type(owner).__weakrefoffset__:
            weakref.finalize(owner, _before_training.pop, slot, None)
        elif owner is not None:
            _kept_owners[slot] = owner

    def unread_settings(self) -> list[str]:
        """Returns the paths of the known values that are limits or outputs, and that the code does not read."""
        options = {name: each for name, each in self._settings.items() if values.is_options(each, self._origins)}
        return [f"{name}.{key}" for name, each in options.items() for key in self._unread(name, self._split(each)[1])]

    def _unread(self, name: str, keys: Collection[Any]) -> list[str]:
        """Returns the limits and outputs among a program's options, if its code picks other options by name."""
        if _last_name(name) in self._handed or self._names.isdisjoint(keys):
            return []
        return [key for key in keys if isinstance(key, str) and key not in self._names and _LIMIT_OR_OUTPUT.search(key)]

    # Describing values.

    def leaves(self) -> dict[str, list[_Leaf]]:
        """Returns the text of each value that is not state, and of each of its parts."""
        among_given: dict[int, str] = {}  # These overlap, as a DataLoader's sampler holds its dataset.
        return {
            name: list(self._leaves(name, slots[-1], value, among_given if name in self._known else {}))
            for name, slots, value in self._references.values()
            if self._state.isdisjoint(slots)
        }

    def _leaves(
        self, name: str, slot: Slot, value: Any, seen: dict[int, str], *, is_layer: bool = False
    ) -> Iterator[_Leaf]:
        if id(value) in self._told or (id(value), ANY_KEY) in self._state:
            return
        if has_secret(name, value) or (isinstance(value, str) and value in self._secrets):
            return
        if id(value) in seen:
            yield from [] if name in self._known else [_Leaf(VALUE + name, slot, f"#{digest(seen[id(value)])}")]
            return
        if not is_layer and values.is_network(value):
            layers = self._leaves("", slot, value, {}, is_layer=True)
            yield _Leaf(LAYERS + name, (id(value), LAYERS), _digest_of((each.key, each.text) for each in layers))
            return
        if _last_name(name) in self._shuffled:
            value = values.in_any_order(value)
        text, parts = self._splits[id(value)][1] if id(value) in self._splits else (self._split(value)[0], {})
        seen.update({id(value): name} if parts else {})
        unread = self._unread(name, parts)
        kept = {key: part for key, part in parts.items() if (id(value), key) not in self._state and key not in unread}
        if parts and isinstance(value, Mapping):
            text = repr(sorted(map(_label, kept)))
        if isinstance(value, str) or values.is_location(value):
            self.constants.append((name, value))
        elif isinstance(value, list | tuple | np.ndarray):
            self.lists.append((name, value))
        if name not in self._known:  # Only numbers are stored as they are, since text may be a secret.
            yield _Leaf(VALUE + name, slot, text if isinstance(value, int | float) else f"#{digest(text)}")
        for key, part in kept.items():
            yield from self._leaves(f"{name}.{_label(key)}", (id(value), key), part, seen, is_layer=is_layer)

    def _split(self, value: Any) -> values.Split:
        return ("the model", {}) if value is self._model is not None else values.split(value, self._origins)

    # Finding code and values.

    def _note(self, found: Reference) -> None:
        while self._references.setdefault(found.name, found).slots[-1] != found.slots[-1]:
            found = found._replace(name=f"{found.name}'")
        self._visit(found.name, found.value)

    def _visit(self, name: str, value: Any, depth: int = 0) -> None:
        is_too_far = depth > _DEEPEST or (depth and len(self._splits) > _MOST_VALUES)
        if isinstance(value, values.SCALARS) or id(value) in self._splits or is_too_far:
            return
        split = ("", {}) if name in self._settings and values.is_array(value) else self._split(value)
        self._splits[id(value)] = value, split
        for function in unwrapped(value):
            self._visit_function(name, function)
        for cls in (value if isinstance(value, type) else type(value)).__mro__:
            self._visit_class(cls)
        for key, part in split[1].items():
            self._visit(f"{name}.{_label(key)}", part, depth + 1)

    def _visit_class(self, cls: type) -> None:
        """Of an Estimator, only the methods that something calls count. Libraries may call any of another class."""
        if cls in self._classes or not self._origins.owns(cls):
            return
        is_estimator = hasattr(cls, "fit_session")
        members = {key: each for key, each in values.members_of(cls).items() if self._is_member(key, each)}
        self._classes[cls] = {key: members[key] for key in members if not (is_estimator and key in _AFTER_TRAINING)}
        for key, member in self._classes[cls].items():
            if any(unwrapped(member)) and (self._is_used(cls, key) or not is_estimator):
                self._visit(f"{cls.__name__}.{key}", member)

    def _is_member(self, name: str, member: Any) -> bool:
        if any(unwrapped(member)):
            return self._origins.owns(member)
        return not (name.startswith("__") or inspect.isdatadescriptor(member))

    def _is_used(self, cls: type, name: str) -> bool:
        """Tells whether Python, a library's base class or the code that has been found may use a member."""
        if name in self._names or name.startswith("__") or name in self._inherited_names(cls):
            return True
        if any(unwrapped(self._classes[cls][name])):
            return "self" in self._handed
        return not name.startswith("_") and name not in self._unread(cls.__name__, self._classes[cls])

    def _inherited_names(self, cls: type) -> set[str]:
        return set().union(*(vars(base) for base in cls.__mro__ if not self._origins.owns(base)))

    def _visit_function(self, name: str, function: FunctionType) -> None:
        if function in self._functions or not self._origins.wrote(function):
            return
        summary = self._functions[function] = summarize(function.__code__)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        spelled = [values.spell(each) if not isinstance(each, list | dict | set) else "" for each in defaults]
        exact, loose = self._code.get(name, (None, None))
        self._code[name] = digest(repr((exact, summary.exact, spelled))), digest(repr((loose, summary.loose, spelled)))
        self._names |= summary.names
        self._state.update(changed_by(function))
        scope = scope_of(function, name)
        self._note_uses(summary, scope)
        for variable, *parts in summary.reads:
            if variable in scope:
                self._follow(scope[variable], parts)

    def _note_uses(self, summary: Summary, scope: Mapping[str, Reference]) -> None:
        for path, callee in summary.handed:
            name = key_of(path[-1])
            if not callee:
                self._handed.update({name} - {"self"})
            elif callee[0] in scope:
                receiver, rest = resolve(scope[callee[0]], callee[1:], self._may_enter)
                self._handed.update([name] if rest or not self._origins.owns(receiver.value) else [])
            elif callee[0] in summary.globals and callee[0] != "super":  # A built-in function, such as `getattr`.
                self._handed.add(name)
            if callee and "shuffle" in callee[-1]:
                self._shuffled.add(name)

    def _follow(self, start: Reference, parts: list[str]) -> None:
        found, rest = resolve(start, parts, self._may_enter)
        is_absent = found.value is self._model or (type(found.value) is dict and "".join(rest[:1]).startswith("["))
        if size := values.size_of(found.value, rest):
            self._note(found.inner(rest[0], found.value, size))
        elif rest and rest[0] != ANY_KEY and is_absent:
            self._note(found.inner(rest[0], found.value, UNSET))
        elif not (rest and isinstance(found.value, ModuleType)):
            self._note(found)

    def _may_enter(self, value: Any, key: str) -> bool:
        if isinstance(value, ModuleType):
            return self._origins.owns(value)
        is_open = value is self._model or isinstance(value, dict | type) or dataclasses.is_dataclass(value)
        return is_open or values.is_setting(type(value), key, self._origins)

    def _visit_what_is_named(self) -> None:
        """Visits the members, the model's attributes and the imports that the code so far shows to matter."""
        for cls, members in list(self._classes.items()):
            for key in [key for key in members if self._is_used(cls, key)]:
                if any(unwrapped(members[key])):
                    self._visit(f"{cls.__name__}.{key}", members[key])
                else:
                    self._note(Reference(f"{cls.__name__}.{key}", ((id(cls), key),), members[key]))
        for method in functions_of(type(self._model)):
            if method in self._functions and method.__name__ not in CONSTRUCTORS:
                self._follow_attributes(method)
        for function, summary in list(self._functions.items()):
            for name in imports.modules_named(summary, function.__globals__.get("__package__")):
                if imports.was_imported(name) and name in sys.modules:
                    for attribute in sorted(summary.names):
                        self._follow(Reference(name, (), sys.modules[name]), [f".{attribute}"])
                else:
                    imports.add_files(name, self._files)

    def _follow_attributes(self, method: FunctionType) -> None:
        scope = scope_of(method, owner=self._model)
        for variable, *parts in self._functions[method].reads:
            if parts and variable in scope and scope[variable].value is self._model:
                name = key_of(parts[0])
                is_method = any(unwrapped(inspect.getattr_static(type(self._model), name, None)))
                if not (is_method or name in self._known or name in _OF_THE_RUN):
                    self._follow(scope[variable], parts)

    def _note_state_of(self, owner: object) -> None:
        """A method that only the constructor or the script calls, such as `load` or `fit`, makes no state."""
        methods = [each for each in functions_of(type(owner)) if self._origins.wrote(each)]
        others = (summary.names for function, summary in self._functions.items() if function not in methods)
        for method in methods_run(methods, _CALLED_BY_US.union(self._inherited_names(type(owner)), *others)):
            self._state.update(changed_by(method, owner))


def _weakly(value: Any) -> Callable[[], Any]:
    """Returns a getter that keeps no dataset alive, as each epoch may make its own."""
    if type(value) is list and len(value) <= values.MOST_ITEMS:
        getters = list(map(_weakly, value))
        return lambda: [get() for get in getters]
    is_object = type(value).__weakrefoffset__ and not callable(value)
    return weakref.ref(value) if is_object else lambda: value


def _digest_of(texts: Iterable[tuple[str, str]]) -> str:
    return f"#{digest(repr(sorted(texts)))}"


def _label(key: Any) -> str:
    return str(key) if isinstance(key, int | str) else str(values.spell(key))


def _last_name(name: str) -> str:
    return re.split(r"[.\[]", name)[-1].rstrip("]'")
