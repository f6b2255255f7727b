"""Splits nested state into JSON and arrays and joins it again, so that nothing needs pickle.

Whatever JSON would change or refuse (tuples, bytes, integer keys, infinities, NumPy scalars) becomes an object with
a single key that starts with `$`. State therefore comes back with the types it had.
"""

import base64
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.errors import CheckpointError
from estimator.run.checkpoints.large_arrays import Remote

Arrays = dict[str, np.ndarray]

# Each back end's class of arrays by name, with functions to a list that begins with a NumPy array, and back.
TENSORS: dict[str, tuple[type, Callable[[Any], list[Any]], Callable[[Any, list[Any]], Any]]] = {}


def split(state: Any, owner: str = "state") -> tuple[Any, Arrays]:
    """Returns a JSON-ready skeleton and the arrays it names, which are not copied."""
    arrays: Arrays = {}

    def store(array: Any, path: str) -> str:
        name = path if path not in arrays else f"{path}#{len(arrays)}"
        arrays[name] = array
        return name

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            if array.dtype.kind in "OSU":
                if isinstance(value, np.generic):
                    return encode(value.item(), path)
                return {"$objects": [array.dtype.str, list(array.shape), encode(array.ravel().tolist(), path)]}
            if array.dtype.kind in "biuf" or array.dtype.name == "bfloat16":
                return {"$array" if isinstance(value, np.ndarray) else "$scalar": store(array, path)}
        elif isinstance(value, float):
            return value if math.isfinite(value) else {"$float": repr(value)}
        elif value is None or isinstance(value, int | str):
            return value
        elif isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        elif isinstance(value, list | tuple):
            items = list(value) if _is_plain(value) else [encode(v, f"{path}/{i}") for i, v in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        elif isinstance(value, Mapping):
            pairs = [[encode(key, path), encode(item, f"{path}/{key}".lstrip("/"))] for key, item in value.items()]
            plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
            return dict(pairs) if plain else {"$dict": pairs}
        elif isinstance(value, Remote):
            return {"$array": store(value, path)}
        for name, (cls, read, _) in TENSORS.items():
            if isinstance(value, cls):
                return {"$tensor": [name, encode(read(value), path)]}
        raise CheckpointError(
            f"The {owner} cannot be saved: {path or 'it'!r} is a {type(value).__name__}. "
            "A state_dict may hold numbers, text, bytes, None, arrays, tensors, and lists, tuples and dicts of those."
        )

    skeleton = encode(state, "")
    found = dict(arrays)
    arrays.clear()  # `encode` refers to itself, and that cycle would keep them alive until the next collection.
    return skeleton, found


def join(skeleton: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Undoes `split`."""
    match skeleton:
        case list():
            return list(skeleton) if _is_plain(skeleton) else [join(item, arrays) for item in skeleton]
        case {"$array": name}:
            return arrays[name]
        case {"$scalar": name}:
            return arrays[name][()]
        case {"$objects": [dtype, shape, items]}:
            return np.array(join(items, arrays), dtype=dtype).reshape(shape)
        case {"$tensor": [name, parts]} if name in TENSORS:
            cls, _, make = TENSORS[name]
            return make(cls, join(parts, arrays))
        case {"$tensor": [_, parts]}:  # Without its back end, as when a run is only inspected.
            return join(parts[0], arrays)
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$tuple": items}:
            return tuple(join(items, arrays))
        case {"$dict": pairs}:
            return dict(join(pairs, arrays))
        case dict():
            return {key: join(item, arrays) for key, item in skeleton.items()}
    return skeleton


def copy(state: Any, owner: str = "state") -> Any:
    """Returns what saving and loading `state` would give, and raises what saving it would raise."""
    skeleton, arrays = split(state, owner)
    return join(skeleton, {name: array.copy() for name, array in arrays.items()})


def _is_plain(items: Sequence[Any]) -> bool:
    """Tells whether JSON holds the items as they are, which spares a vocabulary a call for each of its ids."""
    return set(map(type, items)) <= {str, int}
