"""The one rule by which any value is known: as a text and named parts, which are the same in every process."""

import collections
import dataclasses
import datetime
import enum
import functools
import inspect
import os
import time
import weakref
from collections.abc import Mapping
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from estimator import storage
from estimator.data.checksum import checksum_of, checksum_of_many
from estimator.data.containers import is_data_frame
from estimator.data.dataset import Dataset
from estimator.data.iterable_content import IterableContent
from estimator.redaction import redact_data
from estimator.run.setup.bytecode import LENGTH, key_of, summarize
from estimator.run.setup.origins import (
    PYTHON,
    USER,
    Origins,
    attributes_of,
    closure_of,
    functions_of,
    origin_of,
    unwrapped,
)

Split = tuple[str, Mapping[Any, Any]]

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.number, np.bool_)
CONTAINERS = (dict, list, set, collections.deque)
MOST_ITEMS = 256

_PRINTED = (range, slice, np.dtype, datetime.date, datetime.timedelta)
_UNFIXED = ("requires_grad", "is_meta")
_GENERATED = ("__init__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__")
_RECENT_SECONDS = 30 * 24 * 3600
_MOST_SEED = 2**64  # Entropy from the system is larger.
# A library's object with one of these is a connection, a file, a meter or the like, and no setting.
_OF_A_RESOURCE = ("close", "__exit__", "reset", "recorded_settings")
# These arguments of a library's objects only say how the work is carried out.
_HOW = {"device", "n_jobs", "num_replicas", "num_workers", "persistent_workers", "pin_memory", "prefetch_factor"}


def is_location(value: Any) -> bool:
    """Tells a path or URL, which a checkpoint must not hold: folders move, and URLs carry secrets."""
    if isinstance(value, str):  # A text may begin with a slash, or hold a link.
        return "\n" not in value and (os.path.isabs(value) or storage.is_url(value.partition(" ")[0]))
    return isinstance(value, os.PathLike)


def is_array(value: Any) -> bool:
    """Tells an array, a table or a tensor that is in memory and is not trained."""
    cls = type(value)
    is_fixed = hasattr(cls, "shape") and not any(getattr(value, name, False) is True for name in _UNFIXED)
    return is_fixed and (hasattr(cls, "tolist") or hasattr(cls, "tocoo") or is_data_frame(value))


def size_of(value: Any, parts: tuple[str, ...]) -> str | None:
    """Returns what `len(value)` or `value.shape[1]` takes of data, if `parts` are such. The rest may then change."""
    if not (is_array(value) or isinstance(value, CONTAINERS)):
        return None
    if parts[:1] == (LENGTH,):
        return str(np.shape(value)[:1] if is_array(value) else len(value))
    return str(tuple(np.shape(value)[1:])) if parts[:2] == (".shape", "[1]") else None


def is_network(value: Any) -> bool:
    """Tells a torch module that has weights."""
    return _is_torch_module(value) and next(value.parameters(), None) is not None


def _is_torch_module(value: Any) -> bool:
    return {"_modules", "_parameters", "_buffers"} <= attributes_of(value).keys()


def is_ours(cls: type) -> bool:
    return any(str(base.__module__).partition(".")[0] in ("estimator", "monitors") for base in cls.__mro__)


def is_options(value: Any, own: Origins) -> bool:
    """Tells what may hold a program's options."""
    return isinstance(value, Mapping) or own.owns(type(value)) or type(value).__name__.endswith("Namespace")


def is_setting(cls: type, name: str, own: Origins) -> bool:
    return _layout(cls, own).counts(name)


def members_of(cls: type) -> dict[str, Any]:
    """A dataclass has the defaults of its fields in place of the methods that were generated from them."""
    members = dict(vars(cls))
    if "__dataclass_fields__" in members:
        members = {name: each for name, each in members.items() if not _is_generated(name, each)}
        for field in dataclasses.fields(cls):
            if field.name in members.get("__annotations__", ()):
                members[field.name] = field.default_factory if field.default is dataclasses.MISSING else field.default
    return members


def _is_generated(name: str, member: Any) -> bool:
    return name in _GENERATED and any(each.__code__.co_filename == "<string>" for each in unwrapped(member))


def spell(value: Any, depth: int = 0) -> str | None:
    """Returns None for what is not plain data."""
    if is_location(value) or depth > 4:
        return None
    if isinstance(value, SCALARS):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, FunctionType | type | np.ufunc) or inspect.isbuiltin(value):
        return value.__name__
    if type(value) is np.ndarray:
        return spell(value.tolist(), depth) if value.size <= MOST_ITEMS else None
    if isinstance(value, dict | list | tuple | set | frozenset) and 0 < len(value) <= MOST_ITEMS:
        items = [spell(item, depth + 1) or "?" for item in (value.items() if isinstance(value, dict) else value)]
        return repr(items if isinstance(value, list | tuple) else sorted(items))
    return None


@functools.singledispatch
def registered(value: Any) -> Split | None:
    """With `registered.register`, a back end says what to call an object of its library, and what settings it has."""
    return None


def split(value: Any, own: Origins) -> Split:
    """Returns what tells a value from others, and the values inside it."""
    try:
        return _split(value, own)
    except Exception:  # Any object may come here, such as a proxy, or an array that has been freed.
        return type(value).__name__, {}


def _split(value: Any, own: Origins) -> Split:
    cls = type(value)
    if is_location(value) or _is_the_time(value):
        return "a place or a time", {}
    if isinstance(value, enum.Enum):
        return value.name, {"value": value.value}
    if isinstance(value, (*SCALARS, type)):
        return str(spell(value)), {}
    if isinstance(value, _PRINTED) or cls.__name__ == "dtype":
        return str(value), {}
    if isinstance(value, np.random.Generator):
        seed = getattr(getattr(value.bit_generator, "seed_seq", None), "entropy", None)
        return str(seed if np.all(np.less(seed or 0, float(_MOST_SEED))) else None), {}
    if isinstance(value, ModuleType):
        members = vars(value).items() if own.owns(value) else ()
        return value.__name__, {name: each for name, each in members if name[0] != "_" and not inspect.ismodule(each)}
    if isinstance(value, Dataset):
        spec = value.spec
        return spec.checksum(), {"order": (spec.shuffle, spec.seed, spec.batch_size), **spec.functions()}
    if cls.__module__.startswith("datasets.") and "_format_kwargs" in attributes_of(value):
        return str(IterableContent(value).checksum), attributes_of(value)["_format_kwargs"] or {}
    if is_array(value):
        return checksum_of([value]), {}
    if isinstance(value, (*CONTAINERS, tuple, frozenset)) or _is_small_mapping(value):
        return _split_container(value)
    if isinstance(value, functools.partial):
        return repr(sorted(value.keywords)), {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    if isinstance(value, MethodType):
        return value.__name__, {"self": value.__self__}
    if inspect.isgenerator(value):
        arguments = value.gi_code.co_varnames[: value.gi_code.co_argcount]
        variables = inspect.getgeneratorlocals(value)
        return value.__name__, {name: variables[name] for name in arguments if is_array(variables.get(name))}
    if isinstance(value, FunctionType) and not own.owns(value) and "<locals>" in value.__qualname__:
        return value.__name__, closure_of(value)  # What a library's factory was given, as for an optax schedule.
    if any(unwrapped(value)) or inspect.isroutine(value) or isinstance(value, np.ufunc):
        return getattr(value, "__name__", cls.__name__), {}
    return registered(value) or _split_object(value, own)


def in_any_order(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.flags.writeable and not value.dtype.hasobject:
        return np.sort(value, axis=None)
    return sorted(checksum_of([_portable(item)]) for item in value) if isinstance(value, list) else value


def _is_the_time(value: Any) -> bool:
    """Tells what a clock has shown of late, as against a date that someone wrote down."""
    if isinstance(value, datetime.datetime):
        return bool(value.microsecond)
    return isinstance(value, float) and not value.is_integer() and 0 <= time.time() - value < _RECENT_SECONDS


def _is_small_mapping(value: Any) -> bool:
    """A large one that is no dict may load its entries when they are asked for."""
    return isinstance(value, Mapping) and not _is_resource(type(value)) and len(value) <= MOST_ITEMS


def _is_resource(cls: type) -> bool:
    return any(hasattr(cls, name) for name in _OF_A_RESOURCE) or cls.__module__ == "os"


def _split_container(value: Any) -> Split:
    if len(value) > MOST_ITEMS:
        items = list(value.items() if isinstance(value, Mapping) else value)
        if _has_places(items[0]):
            items = list(map(_portable, items))
        return checksum_of_many(items if isinstance(value, list | tuple) else sorted(items, key=_sort_key)), {}
    if isinstance(value, Mapping):
        return "entries", {_portable(key): each for key, each in value.items()}
    if hasattr(value, "_asdict"):
        return type(value).__name__, value._asdict()
    if isinstance(value, set | frozenset):
        return checksum_of([{_portable(item) for item in value}]), {}
    if all(isinstance(item, SCALARS) and not is_location(item) and not _is_the_time(item) for item in value):
        return repr([spell(item) for item in redact_data("", list(value))]), {}
    return repr([os.path.basename(item) if is_location(item) else "" for item in value]), dict(enumerate(value))


def _sort_key(item: Any) -> str:
    return str(item[0] if isinstance(item, tuple) and item else item)


def _has_places(item: Any) -> bool:
    """Tells whether an item of a long list is or holds a path or an object, and so needs `_portable`."""
    if isinstance(item, tuple | list | dict):
        return any(map(_has_places, item.values() if isinstance(item, dict) else item))
    return is_location(item) or (bool(attributes_of(item)) and not is_array(item))


def _portable(item: Any, depth: int = 0) -> Any:
    """Returns plain data, in which a file is known by its name without its folder."""
    if is_location(item):
        return os.path.basename(item).partition("?")[0]
    if isinstance(item, SCALARS) or depth > 3:
        return item
    if isinstance(item, tuple | list):
        return tuple(_portable(each, depth + 1) for each in item)
    entries = item if isinstance(item, dict) else attributes_of(item)
    if not entries or callable(item) or is_array(item) or isinstance(item, enum.Enum):
        return item
    return tuple((key, _portable(each, depth + 1)) for key, each in entries.items())


def _split_object(value: Any, own: Origins) -> Split:
    """Leaves out what may be new in each process: what a library keeps for itself, and the weights of a module."""
    layout = _layout(type(value), own)
    attributes = {**attributes_of(value), **{name: getattr(value, name, None) for name in layout.slots}}
    attributes |= attributes.get("__pydantic_extra__") or {}
    parts = {name: each for name, each in attributes.items() if layout.counts(name)}
    if _is_torch_module(value):
        parts |= {name: each for name, each in attributes["_buffers"].items() if name in layout.arguments}
        if is_network(value) or layout.is_closed:  # Else it is such as a criterion, with the weights of its classes.
            parts = {name: each for name, each in parts.items() if not is_array(each)}
        layers = attributes["_modules"]
        trained = [name for name, each in value.named_parameters(recurse=False) if each.requires_grad]
        parts |= {"training": None, "(layers)": list(layers), "(trained)": trained, **layers}
    return type(value).__name__, parts


@dataclasses.dataclass
class _Layout:
    """Which attributes of a class's objects are settings."""

    slots: list[str]
    assigned: set[str]  # By the user's methods.
    arguments: set[str]  # Of the constructors.
    is_open: bool  # Whether every public one is.
    is_closed: bool  # Whether only the user's own are.

    def counts(self, name: str) -> bool:
        if name in self.assigned:
            return True
        if self.is_closed or name in _HOW:
            return False
        is_fitted = name.endswith("_")  # As scikit-learn has it.
        return name.removeprefix("_") in self.arguments or (not name.startswith("_") and (self.is_open or is_fitted))


_layouts: "weakref.WeakKeyDictionary[Origins, dict[type, _Layout]]" = weakref.WeakKeyDictionary()


def _layout(cls: type, own: Origins) -> _Layout:
    known = _layouts.setdefault(own, {})
    if cls not in known:
        known[cls] = _find_layout(cls, own)
    return known[cls]


def _find_layout(cls: type, own: Origins) -> _Layout:
    methods = functions_of(cls)
    origins = set(map(origin_of, methods))
    users = list(filter(own.owns, methods))
    arguments = {"name_or_path", *getattr(cls, "__dataclass_fields__", ())}  # The first is Hugging Face's.
    for signature in (inspect.getargs(each.__code__) for each in methods if each.__name__ == "__init__"):
        arguments.update(signature.args, [signature.varargs or ""])
    is_config = hasattr(cls, "to_dict") or hasattr(cls, "model_dump") or cls.__name__.endswith("Namespace")
    is_machinery = is_ours(cls) or (origins == {PYTHON} and not own.owns(cls))
    is_record = is_config or dataclasses.is_dataclass(cls)
    members = [each for base in cls.__mro__ for each in vars(base).values()]
    return _Layout(
        slots=[each.__name__ for each in members if isinstance(each, MemberDescriptorType)],
        assigned={key_of(path[1]) for each in users for path in summarize(each.__code__).writes if path[1:]},
        arguments=arguments,
        is_open=is_config or own.owns(cls) or origins <= {USER},
        is_closed=(is_machinery and not is_record) or (not users and _is_resource(cls)),
    )
