"""What a DataLoader's samplers, or its stream, carry from pass to pass: a count of epochs, a list shuffled in place.

Each pass notes those attributes as it begins, so that a resumed run can begin it alike. Only plain values are seen.
"""

import contextlib
import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator.data.loaders import has_state, parts_of

Values = Mapping[str, str]  # JSON, by the number of the part and the name of its attribute.

_MOST_ITEMS_OF_STREAM = 4096  # A longer list holds its examples.


class CarriedValues:
    def __init__(self) -> None:
        self._first: Values | None = None
        self._after_peek: Values | None = None

    def changes(self, loader: Any) -> Values:
        """Returns what differs from the start of the first pass."""
        now = _values_in(loader)
        if self._first is None:
            self._first = now
        return _differences(self._first, now)

    def note_peek(self, loader: Any) -> None:
        if self._after_peek is None:
            self._after_peek = _values_in(loader)

    def set_by_others(self, loader: Any) -> Values:
        """Returns what has changed since the first batch was read, such as weights that a monitor has restored."""
        return {} if self._after_peek is None else _differences(self._after_peek, _values_in(loader))

    def restore(self, loader: Any, changes: Values) -> None:
        """Undoes what reading the first batch did, and makes these `changes`."""
        first = self._first or {}
        now = _values_in(loader)
        for key, (part, name) in _places(loader, now.keys() - first.keys()).items():
            if key not in changes and hasattr(type(part), name):
                delattr(part, name)
        assign(loader, _differences(now, {**first, **changes}))
        self._first = {key: text for key, text in first.items() if key not in changes}


def assign(loader: Any, values: Values) -> None:
    """Fills a list or an array in place, as others may refer to it."""
    for key, (part, name) in _places(loader, values).items():
        old = getattr(part, name, None)
        new = json.loads(values[key])
        if isinstance(new, dict):
            array = np.array(new["items"], new["dtype"])
            new = sys.modules["torch"].from_numpy(array) if new["is_tensor"] else array
        if type(old) is type(new) and (type(new) is list or getattr(new, "shape", 0) == getattr(old, "shape", None)):
            old[:] = new  # type: ignore[index]
        else:
            vars(part)[name] = new


def _differences(before: Values, now: Values) -> Values:
    return {key: text for key, text in now.items() if before.get(key) != text}


def _parts(loader: Any) -> list[Any]:
    """An indexed dataset has no passes. A part with a `state_dict` resumes through that."""
    if isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset):
        parts = list(parts_of(loader.dataset))
    else:
        datasets = set(map(id, parts_of(loader.dataset)))
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        parts = [each for each in parts_of(sampler) if id(each) not in datasets]
    return [] if any(map(has_state, parts)) else [each for each in parts if hasattr(each, "__dict__")]


def _places(loader: Any, keys: Any) -> dict[str, tuple[Any, str]]:
    parts = {str(number): part for number, part in enumerate(_parts(loader))}
    split = {key: key.split(".", 1) for key in keys}
    return {key: (parts[number], name) for key, (number, name) in split.items() if number in parts}


def _values_in(loader: Any) -> Values:
    is_stream = isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
    most_items = _MOST_ITEMS_OF_STREAM if is_stream else sys.maxsize
    found = {}
    for number, part in enumerate(_parts(loader)):
        for name, value in vars(part).items():
            if value is not loader.dataset:
                with contextlib.suppress(TypeError, ValueError, RuntimeError):
                    found[f"{number}.{name}"] = _to_json(value, most_items)
    return found


def _to_json(value: Any, most_items: int) -> str:
    """Raises for a value that would not come back as it is."""
    is_tensor = type(value) is sys.modules["torch"].Tensor
    if is_tensor or type(value) is np.ndarray:
        array = np.asarray(value)
        if array.ndim == 1 and len(array) <= most_items and array.dtype.kind in "biufU":
            return json.dumps({"items": array.tolist(), "dtype": array.dtype.str, "is_tensor": is_tensor})
    elif type(value) in (int, float) or (type(value) is list and len(value) <= most_items):
        text = json.dumps(value)
        if json.loads(text) == value:
            return text
    raise TypeError
