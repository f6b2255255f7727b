"""Finds what an input holds in its attributes, such as the random generators of a dataset's transforms."""

import collections
import inspect
import json
import random
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_MOST_OBJECTS = 2000
_MOST_ITEMS = 100  # A longer container holds examples.


def attributes(root: Any, skip: Any = None) -> Iterator[tuple[str, Any]]:
    """Yields `root` and the objects within it, nearest first, each with its path. `skip` and models are left out."""
    queue = collections.deque([("", root)])
    seen = {id(skip)}
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        if id(value) in seen or isinstance(value, str | int | float | type | types.ModuleType):
            continue
        seen.add(id(value))
        yield path, value
        if len(members := _members(value)) <= _MOST_ITEMS:
            items = members.items() if isinstance(members, dict) else enumerate(members)
            queue.extend((f"{path}.{name}", item) for name, item in items)


def _members(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return value
    if inspect.isgenerator(value):
        return inspect.getgeneratorlocals(value)
    return () if hasattr(type(value), "fit") else getattr(value, "__dict__", ())


def generators_in(root: Any, skip: Any = None) -> dict[str, Any]:
    """Returns the random generators of torch, NumPy and Python among the `attributes`, by path."""
    kinds = (sys.modules["torch"].Generator, np.random.Generator, np.random.RandomState, random.Random)
    found = {path: value for path, value in attributes(root, skip) if isinstance(value, kinds)}
    return {path: value for path, value in found.items() if not isinstance(value, random.SystemRandom)}


def state_of(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        state: Any = generator.getstate()
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    elif isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        return generator.get_state().numpy().tobytes()
    return json.dumps(state, default=np.ndarray.tolist).encode()


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, random.Random):
        version, words, gaussian = json.loads(state)
        generator.setstate((version, tuple(words), gaussian))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(json.loads(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(state)
    else:
        generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(state, np.uint8).copy()))


def states_of(generators: Mapping[str, Any]) -> dict[str, bytes]:
    return {path: state_of(each) for path, each in generators.items()}


def set_states(generators: Mapping[str, Any], states: Mapping[str, bytes]) -> None:
    for path in generators.keys() & states.keys():
        set_state(generators[path], states[path])


def reseed(generator: Any, *key: object) -> None:
    seed = random.Random(repr(key)).getrandbits(64)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(seed >> 32)
    else:
        generator.manual_seed(seed)
