"""Says what to install when a back end's libraries are missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(f"This back end needs {error.name}: pip install 'estimator-kit[{extra}]'") from error
