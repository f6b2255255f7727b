"""The global random generators: those of `random`, of `np.random`, and of torch if it has been imported.

Each function also takes `gpus`, the torch generators of any GPUs in use.
"""

import contextlib
import hashlib
import random
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_WORDS = "<625I"  # The state of Python's generator, which is far quicker to save as bytes.


def seed_for(*key: object) -> int:
    text = ("%s " * len(key) % key)[:-1]  # Twice a step, and quicker than `join`.
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def seed(number: int, gpus: Sequence[Any]) -> None:
    for generator in _of_torch(gpus):
        generator.manual_seed(number)  # `torch.manual_seed` visits every kind of device, and is slow.
    random.seed(number)
    np.random.seed(number >> 32)  # Seeded like torch's, it would draw the same numbers.


def state_dict(gpus: Sequence[Any]) -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    return {
        "python": (version, struct.pack(_WORDS, *words), gaussian),
        "numpy": np.random.get_state(legacy=False),
        "torch": [generator.get_state().numpy() for generator in _of_torch(gpus)],
    }


def load_state_dict(state: Mapping[str, Any], gpus: Sequence[Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, struct.unpack(_WORDS, words), gaussian))
    numpy = state["numpy"]
    if numpy["bit_generator"] == "MT19937":  # NumPy reads a list ten times as fast as an array.
        numpy = numpy | {"state": numpy["state"] | {"key": numpy["state"]["key"].tolist()}}
    np.random.set_state(numpy)
    for generator, array in zip(_of_torch(gpus), state["torch"], strict=False):
        if generator in gpus and len(generator.get_state()) != len(array):
            continue  # It was saved on another kind of GPU.
        generator.set_state(sys.modules["torch"].from_numpy(array))


@contextlib.contextmanager
def kept(gpus: Sequence[Any]) -> Iterator[None]:
    """Leaves them as they were before a block."""
    state = state_dict(gpus)
    try:
        yield
    finally:
        load_state_dict(state, gpus)


def _of_torch(gpus: Sequence[Any]) -> Sequence[Any]:
    """A model of any back end may read a DataLoader."""
    cpu = getattr(sys.modules.get("torch"), "default_generator", None)
    return () if cpu is None else (cpu, *gpus)
