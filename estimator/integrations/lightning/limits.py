"""The run's limits decide the weights of a module that reads them, as a schedule may. Then a rerun must keep them."""

import contextlib
import itertools
from collections.abc import Mapping
from types import FunctionType

from estimator.errors import EstimatorError
from estimator.run import Run
from estimator.run.checkpoints.format import OPTIMIZER
from estimator.run.setup import calls, origins
from estimator.run.setup.bytecode import key_of
from estimator.run.setup.changes import INPUT

_LIMITS = ("max_epochs", "max_steps", "estimated_stepping_batches")
_LIBRARIES = ("lightning.", "pytorch_lightning.", "torch.")


def read_by(*classes: type) -> set[str]:
    """Returns the trainer's limits that these classes may read, or the functions that they call by name."""
    methods = itertools.chain.from_iterable(map(origins.functions_of, classes))
    functions = [each for each in methods if not str(each.__module__).startswith(_LIBRARIES)]
    found = set()
    for summary in calls.reached_from(functions, _is_method_or_users):
        for path in summary.reads:
            pairs = itertools.pairwise(map(key_of, path))
            found |= {name for owner, name in pairs if name in _LIMITS and "trainer" in str(owner)}
        if "trainer" in summary.names:  # It may keep the trainer under another name.
            found |= summary.names & {"estimated_stepping_batches"}
    return found


def _is_method_or_users(function: FunctionType) -> bool:
    return "self" in function.__code__.co_varnames[:1] or not origins.is_third_party(function)


def as_setting(name: str) -> str:
    return f"the trainer's {name}"


def changed_but_unread(run: Run, today: Mapping[str, int | None]) -> list[str]:
    """Returns the limits that differ from the run's, and that it has not come to read, as in a branch not taken."""
    with contextlib.suppress(EstimatorError):  # `fit` deals with a damaged run.
        setup = run.setup()
        saved = setup.settings.get(INPUT, {}) if setup else {}
        changed = [name for name, value in today.items() if saved.get(as_setting(name), str(value)) != str(value)]
        if changed and (checkpoint := run.read("latest", (OPTIMIZER,))):
            read = checkpoint.parts[OPTIMIZER].state()["lightning"]["limits_read"]
            return [name for name in changed if name not in read]
    return []
