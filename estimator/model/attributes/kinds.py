"""The kinds of value that an attribute may hold: how each is taken apart, refilled in place, and made anew."""

import argparse
import collections
import dataclasses
import datetime
import dis
import enum
import functools
import itertools
import logging
import pathlib
import random
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from estimator.run.setup import origins
from estimator.run.setup.bytecode import key_of, summarize

Result = TypeVar("Result")

HISTORY = "history_of_attributes"  # The attribute under which an object keeps what `history` has noted.
IN_EVAL_MODE = "parts in eval mode"  # Passes for an attribute of a layer.
GRADIENT = "unapplied gradient"  # Passes for an attribute of a parameter.

_OURS = ("estimator.", "monitors.")
_USERS_TO_CHANGE = {"params", "optimizer", "scheduler", "every_n_steps"}  # Of the attributes of our base classes.
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
# The modules whose objects only show, record or wait. No weight depends on them.
_HARMLESS = tuple(
    f"{name}."
    for names in (
        "_io _csv csv gzip codecs tempfile sqlite3 logging datetime weakref contextlib cProfile unittest _pytest",
        "_thread threading queue concurrent multiprocessing subprocess socket asyncio",
        "tqdm rich IPython ipywidgets matplotlib wandb mlflow comet_ml neptune tensorboard tensorboardX",
        "torch.utils.tensorboard torch.utils.hooks torch.profiler torch.distributed torch.cuda.streams",
    )
    for name in names.split()
)
_DATES = (datetime.datetime, datetime.date, datetime.time)
_TABLES = ("pandas.", "polars.", "pyarrow.", "datasets.", "scipy.sparse.")  # All that changes in them is caches.


@dataclasses.dataclass(frozen=True)
class Kind:
    """How to handle the values of some classes.

    Attributes:
        read: Returns a value's content as a list of simpler values, which may share its memory.
        fill: Puts such content into a value. An immutable kind has none.
        make: Returns a value, given its class and content. By default that is `__new__`, and then `fill`.
        is_open: Whether the items and attributes inside it are values in their own right, which others may refer to.
        attributes: Returns the attributes to follow. It is told whether the value is one of the graph's own.
        put: Sets one of those, or deletes it if given ABSENT.
        transient: The attributes that are never saved.
        has_weights: Whether it is a layer or a parameter.
        is_left_alone: Tells a value that cannot change, or that another part of the checkpoint holds.
    """

    read: Callable[[Any], list[Any]] | None = None
    fill: Callable[[Any, list[Any]], object] | None = None
    make: Callable[[Any, list[Any]], Any] | None = None
    is_open: bool = False
    attributes: Callable[[Any, bool], dict[str, Any]] | None = None
    put: Callable[[Any, str, Any], object] | None = None
    transient: tuple[str, ...] = ()
    has_weights: bool = False
    is_left_alone: Callable[[Any], bool] | None = None


class _Absent(enum.Enum):
    ABSENT = enum.auto()


ABSENT = _Absent.ABSENT
OBJECT = Kind(is_open=True)
STATEFUL = Kind(lambda value: [value.state_dict()], lambda value, parts: value.load_state_dict(*parts))

_kinds: dict[type, Kind] = {}


def register(kind: Kind, *classes: type) -> None:
    _kinds.update(dict.fromkeys(classes, kind))
    for function in (of_new, of_existing):
        cast(Any, function).cache_clear()


def _per_class(function: Callable[[type], Result]) -> Callable[[type], Result]:
    return functools.lru_cache(maxsize=1024)(function)


@_per_class
def of_new(cls: type) -> Kind | None:
    """Returns how to store a value that training has made, or None if that would take pickle."""
    if is_harmless(cls):
        return _kinds.get(cls)
    if kind := _registered(cls):
        return kind
    is_plain = cls.__new__ is object.__new__ and (is_users(cls) or dataclasses.is_dataclass(cls))
    return OBJECT if is_plain or cls in _NAMESPACES else None


@_per_class
def of_existing(cls: type) -> Kind | None:
    """Returns how to follow a value that was there before training, or None if it is to be left alone."""
    if is_harmless(cls):
        return None
    if kind := _registered(cls):
        return kind
    if not _is_in(cls, _OURS) and any(_is_in(base, _OURS) for base in cls.__mro__):  # A model, a Step or a monitor.
        return OBJECT
    if _is_in(cls, _TABLES) or (_is_pythons(cls) and cls not in _NAMESPACES):
        return None
    return STATEFUL if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict") else OBJECT


def _registered(cls: type) -> Kind | None:
    bases = (enum.Enum,) if issubclass(cls, enum.Enum) else cls.__mro__  # An IntEnum is an int first.
    return next((_kinds[base] for base in bases if base in _kinds), None) or next(
        (kind for base, kind in _kinds.items() if issubclass(cls, base)), None
    )


def is_harmless(cls: type) -> bool:
    """Tells a file, a logger, a progress bar and the like. Of our own objects, only an optimizer's state counts."""
    if _is_in(cls, _OURS):
        return not (hasattr(cls, "apply") and hasattr(cls, "state_dict"))
    return any(
        _is_in(base, _HARMLESS) for base in cls.__mro__ if not is_users(base) and base.__module__ != "contextlib"
    )


def is_users(cls: type) -> bool:
    if _is_in(cls, _OURS) or _is_pythons(cls):
        return False
    return "-packages" not in (getattr(sys.modules.get(cls.__module__), "__file__", None) or "")


def _is_pythons(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in sys.stdlib_module_names


def _is_in(cls: type, packages: tuple[str, ...]) -> bool:
    return f"{cls.__module__}.".startswith(packages)


# Attributes.


def attributes_of(value: Any) -> dict[str, Any]:
    found = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
    if slots := _slots(type(value)):
        return found | {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found


def put_attribute(owner: Any, name: str, value: Any) -> None:
    """Runs none of the owner's code, so it serves a frozen dataclass too."""
    if name in _slots(type(owner)):
        slot = getattr(type(owner), name)
        slot.__delete__(owner) if value is ABSENT else slot.__set__(owner, value)
    else:
        put_item(vars(owner), name, value)


def put_item(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        mapping.pop(key, None)
    else:
        mapping[key] = value


@_per_class
def _slots(cls: type) -> list[str]:
    members = (each for base in cls.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


@_per_class
def transient_in(cls: type) -> frozenset[str]:
    """Returns the names that the class and its bases list as `transient`, and those that our bases keep."""
    names = {"constructor_call", HISTORY, *(_registered(cls) or OBJECT).transient}
    for base in cls.__mro__:
        listed = vars(base).get("transient", ())
        names.update([listed] if isinstance(listed, str) else listed if isinstance(listed, tuple | list | set) else ())
        if _is_in(base, _OURS):
            names |= _kept_by(base) - _USERS_TO_CHANGE
    return frozenset(names)


@functools.cache
def _kept_by(cls: type) -> set[str]:
    methods = [each for each in vars(cls).values() if isinstance(each, types.FunctionType)]
    pairs = (pair for method in methods for pair in itertools.pairwise(dis.get_instructions(method)))
    return {*vars(cls), *(b.argval for a, b in pairs if b.opname == "STORE_ATTR" and "self" in str(a.argval))}


@_per_class
def saved_by(cls: type) -> frozenset[str]:
    """Returns the attributes that a class's own methods both save and load."""

    def used_in(*names: str) -> set[str]:
        methods = (each for each in origins.functions_of(cls) if each.__name__ in names)
        return {name for method in methods for name in method.__code__.co_names}

    if not is_users(cls):
        return frozenset()
    return frozenset(used_in("state_dict", "get_extra_state") & used_in("load_state_dict", "set_extra_state"))


def assigned_by(owner: object, method: str) -> list[str]:
    """Returns the owner's attributes that a method of its class assigns."""
    methods = [each for each in origins.functions_of(type(owner)) if each.__name__ == method]
    names = {key_of(path[-1]) for each in methods for path in summarize(each.__code__).writes}
    return sorted(names & vars(owner).keys() - transient_in(type(owner)))


def names_read_by(cls: type, *, but: str = "") -> set[str]:
    """Returns the attributes and globals that the methods of a class read, all but one."""
    summaries = [summarize(each.__code__) for each in origins.functions_of(cls) if each.__name__ != but]
    return {name for each in summaries for name in (*each.names, *each.globals)}


# Python's and NumPy's kinds.


def _construct(cls: type, parts: list[Any]) -> Any:
    return cls(*parts)


def _refilled(add: str) -> Callable[[Any, list[Any]], None]:
    def fill(container: Any, items: list[Any]) -> None:
        container.clear()
        getattr(container, add)(items)

    return fill


def _pairs(mapping: dict[Any, Any]) -> list[Any]:
    return [getattr(mapping, "default_factory", None), *itertools.chain.from_iterable(mapping.items())]


def _fill_dict(mapping: dict[Any, Any], parts: list[Any]) -> None:
    mapping.clear()
    for key, value in zip(parts[1::2], parts[2::2], strict=True):
        mapping[key] = value
    if isinstance(mapping, collections.defaultdict):
        mapping.default_factory = parts[0]


def _fill_deque(queue: collections.deque[Any], parts: list[Any]) -> None:
    collections.deque.__init__(queue, parts[1:], queue.maxlen or parts[0])


def is_numeric(array: np.ndarray | np.generic) -> bool:
    return array.dtype.kind in "biuf" or array.dtype.name == "bfloat16"


def _read_array(array: np.ndarray) -> list[Any]:
    if is_numeric(array):
        return [array.view(np.ndarray)]
    return [np.lib.format.dtype_to_descr(array.dtype), array.shape, *array.ravel().tolist()]


def _make_array(cls: type, parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    description, shape, *items = parts
    array = np.fromiter(items, np.lib.format.descr_to_dtype(description), len(items)).reshape(shape)
    return array[()] if issubclass(cls, np.generic) else array


def _fill_array(array: np.ndarray, parts: list[Any]) -> None:
    array[...] = _make_array(np.ndarray, parts).reshape(array.shape)


def _make_generator(cls: type, parts: list[Any]) -> np.random.Generator:
    bits = getattr(np.random, parts[0]["bit_generator"])()
    bits.state = parts[0]
    return np.random.Generator(bits)


def _generator(read: Callable[[Any], Any], fill: Callable[[Any, Any], object]) -> Kind:
    def make(cls: type, parts: list[Any]) -> Any:
        fill(generator := cls(), parts[0])
        return generator

    return Kind(lambda each: [read(each)], lambda each, parts: fill(each, parts[0]), make)


register(Kind(list, _refilled("extend"), is_open=True), list, bytearray)
register(Kind(list, _refilled("update"), is_open=True), set)
register(Kind(list, make=lambda cls, items: getattr(cls, "_make", cls)(items), is_open=True), tuple, frozenset)
register(Kind(_pairs, _fill_dict, is_open=True), dict)
register(Kind(lambda queue: [queue.maxlen, *queue], _fill_deque, is_open=True), collections.deque)
register(Kind(lambda value: [value.value], make=_construct), enum.Enum)
register(Kind(lambda value: [str(value)], make=_construct), complex, pathlib.PurePath)
register(Kind(lambda span: [span.start, span.stop, span.step], make=_construct), range, slice)
register(Kind(lambda day: [str(day)], make=lambda cls, parts: cls.fromisoformat(*parts)), *_DATES)
register(Kind(lambda span: [span.days, span.seconds, span.microseconds], make=_construct), datetime.timedelta)
register(Kind(lambda log: [log.name], make=lambda cls, parts: logging.getLogger(*parts)), logging.Logger)
register(Kind(_read_array, make=_make_array), np.generic)
register(Kind(_read_array, _fill_array, _make_array, is_left_alone=lambda array: not array.flags.writeable), np.ndarray)
register(_generator(random.Random.getstate, random.Random.setstate), random.Random)
register(_generator(np.random.RandomState.get_state, np.random.RandomState.set_state), np.random.RandomState)
register(
    Kind(
        lambda generator: [generator.bit_generator.state],
        lambda generator, parts: setattr(generator.bit_generator, "state", parts[0]),
        _make_generator,
    ),
    np.random.Generator,
)
