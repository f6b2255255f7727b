"""Follows calls by name, to tell what some code may read without running it."""

from collections.abc import Callable, Iterable, Iterator
from types import FunctionType

from estimator.run.setup import origins
from estimator.run.setup.bytecode import Summary, summarize


def reached_from(
    functions: Iterable[FunctionType], follows: Callable[[FunctionType], bool] = lambda _: True
) -> Iterator[Summary]:
    """Yields a Summary of each function, and of those that it names. `follows` chooses whose calls are followed."""
    found = list(functions)
    for function in found:
        summary = summarize(function.__code__)
        yield summary
        if follows(function):
            named = [*map(function.__globals__.get, summary.globals), *origins.closure_of(function).values()]
            found += [each for each in named if isinstance(each, FunctionType) and each not in found]
