"""What is particular to PyTorch's DataLoader. Nothing here imports torch."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from estimator.data.attributes import attributes, set_state
from estimator.data.containers import is_loader

_MAX_WRAPPERS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class LoaderInput:
    """The input_fn of a DataLoader that was given bare. Unlike a user's function, `fit` repeats it."""

    loader: Iterable[Any]

    def __call__(self) -> Iterable[Any]:
        return self.loader


@functools.singledispatch
def callable_input(value: Any) -> Any:
    """Returns a bare DataLoader as an input_fn, and anything else as it is, unless its type is registered."""
    return LoaderInput(value) if is_loader(value) else value


def torch_generators(loader: Any) -> list[Any]:
    """Returns the generators that a DataLoader was given. Their state carries over from one epoch to the next."""
    if not is_loader(loader):
        return []
    owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    found = (getattr(owner, "generator", None) for owner in owners)
    return list(dict.fromkeys(each for each in found if isinstance(each, sys.modules["torch"].Generator)))


def from_its_seeds(input_fn: Callable[[], Any]) -> Callable[[], Any]:
    """Returns an input_fn whose first DataLoader shuffles as if its generators had never been used.

    A run knows a generator only by its seed, so an earlier run or a look at a batch must not decide the order.
    """
    calls = itertools.count()

    def opened() -> Any:
        batches = input_fn()
        if next(calls) == 0:
            for generator in torch_generators(batches):
                generator.manual_seed(generator.initial_seed())
        return batches

    return opened


def given_generator(loader: Any) -> Any:
    """Returns a DataLoader's `generator` argument, or None."""
    return loader.generator if is_loader(loader) else None


def rewind(loader: Any, states: list[bytes]) -> None:
    """Takes back what `iter` has drawn from a DataLoader's generators, with any persistent workers that it seeded."""
    for generator, state in zip(torch_generators(loader), states, strict=False):
        set_state(generator, state)
    if is_loader(loader) and loader.persistent_workers:
        vars(loader)["_iterator"] = None


def with_set_epoch(batches: Any) -> list[Any]:
    """Returns those of an iterable, its samplers and its datasets that have `set_epoch`, outermost first."""
    found = {id(part): part for part in parts_of(batches) if callable(getattr(part, "set_epoch", None))}
    return list(found.values())


def user_parts(loader: Any) -> dict[str, Any]:
    """Returns what makes and orders a DataLoader's examples, by name."""
    found = {"collate_fn": loader.collate_fn, "dataset": list(parts_of(loader.dataset))}
    found["sampler"] = list(parts_of(loader.batch_sampler)) if loader.batch_size is None else []
    found["sampler"].append(loader.sampler)
    for name in ("transform", "target_transform"):  # As torchvision calls them.
        found[name] = [vars(each)[name] for each in found["dataset"] if name in getattr(each, "__dict__", ())]
    return found


def has_state(owner: Any) -> bool:
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")


def stateful_datasets(dataset: Any) -> list[Any]:
    """Returns the parts of a dataset that have a state. Those of a stream would not tell which is being read."""
    is_stream = isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset)
    return list(filter(has_state, [dataset] if is_stream else parts_of(dataset)))


def has_partial_state(batches: Any) -> bool:
    """Tells whether an input holds a shuffled Hugging Face stream, whose state leaves out the shuffle buffer."""
    return any(type(each).__name__ == "BufferShuffledExamplesIterable" for _, each in attributes(batches))


def why_inexact(batches: Any) -> str | None:
    """Says why an iterable that is read again may not give the same batches, and what to do, if that is known."""
    for _, loader in attributes(batches):
        if is_loader(loader) and loader.num_workers and not getattr(loader, "in_order", True):
            return "its DataLoader yields batches as they happen to be ready. Set in_order=True"
        if is_loader(loader) and loader.persistent_workers:
            return (
                "its DataLoader's persistent workers cannot be seeded. Set persistent_workers=False, or give a new run "
                "a plain DataLoader with nothing around it"
            )
    return None


def parts_of(owner: Any, depth: int = _MAX_WRAPPERS) -> Iterator[Any]:
    """Yields `owner`, and the samplers and datasets within it."""
    if owner is None or not depth:
        return
    yield owner
    inner = [getattr(owner, name, None) for name in ("batch_sampler", "sampler", "dataset")]
    several = getattr(owner, "datasets", None)
    if isinstance(several, list | tuple):  # ConcatDataset and its kin.
        inner += several
    for part in inner:
        yield from parts_of(part, depth - 1)
