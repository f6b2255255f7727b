"""Spares a save its second copy. An array that comes from a device is a copy already, for the writer to keep."""

import contextlib
import weakref
from collections.abc import Iterator, MutableMapping
from contextvars import ContextVar

import numpy as np

_staged: ContextVar[MutableMapping[int, np.ndarray] | None] = ContextVar("staged", default=None)


@contextlib.contextmanager
def for_save() -> Iterator[None]:
    """A snapshot is taken and given to the writer within this block."""
    token = _staged.set(weakref.WeakValueDictionary())
    try:
        yield
    finally:
        _staged.reset(token)


def is_saving() -> bool:
    return _staged.get() is not None


def stage(array: np.ndarray) -> None:
    """Promises that nothing will change this array. Outside a save it does nothing."""
    staged = _staged.get()
    if staged is not None and array.flags.c_contiguous:
        staged[id(array)] = array


def is_staged(array: np.ndarray) -> bool:
    return id(array) in (_staged.get() or ())
