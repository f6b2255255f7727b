"""What a program that runs in IPython or Jupyter needs. This never imports either. `estimator` uses it too."""

import sys
import threading
import traceback
from pathlib import Path
from typing import Any

_PACKAGES = [Path(__file__).parents[1] / name for name in ("estimator", "monitors")]


def is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel.")


def cell_number() -> int | None:
    """Returns a number that differs for each execution of a cell. Other threads go on through many, and get None."""
    shell = _shell()
    return shell.execution_count if shell and threading.current_thread() is threading.main_thread() else None


class LiveLine:
    """A line of a cell's output that is replaced in place. What is printed meanwhile goes below it."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, text: str) -> None:
        content = {"text/plain": text}
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = sys.modules["IPython.display"].display(content, raw=True, display_id=True)


def brief_traceback(error: BaseException) -> list[str]:
    """Returns the lines of a traceback without our own frames. IPython shows an error's `_render_traceback_()`."""
    whole = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = whole
    while part:
        part.stack[:] = [frame for frame in part.stack if not _is_machinery(Path(frame.filename))]
        part = part.__cause__ or part.__context__
    return "".join(whole.format()).splitlines()


def shorten_traceback(error: BaseException) -> None:
    """Has IPython show the `brief_traceback` of an error whose class is not ours."""
    if _shell():
        vars(error)["_render_traceback_"] = brief_traceback(error).copy


def _is_machinery(file: Path) -> bool:
    return file.name == "contextlib.py" or "IPython" in file.parts or any(map(file.is_relative_to, _PACKAGES))


def _shell() -> Any:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()
