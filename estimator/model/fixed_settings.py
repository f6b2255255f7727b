"""A constructor makes a model's parts from some settings once, so assigning one later would change only the record."""

import operator
from collections.abc import Mapping
from typing import Any

from estimator.errors import ConfigError
from estimator.run.setup.settings import describe


def own_list(argument: Any) -> Any:
    """Copies a list, which the caller may go on to change."""
    return argument.copy() if isinstance(argument, list) else argument


def refuse_assigned(fixed: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
    """Raises ConfigError if a model has an attribute of one of the `fixed` names, with another value."""
    for name in sorted(fixed.keys() & attributes.keys()):
        if not _is_same(fixed[name], attributes[name]):
            raise ConfigError(
                f"{name} was changed after the model was made, which has no effect on training. "
                f"Make a new model, and give {name} to its constructor.",
                argument=name,
            )


def _is_same(old: Any, new: Any) -> bool:
    """Lists of the very same columns are not described, as a vocabulary may be large."""
    are_lists = isinstance(old, list) and isinstance(new, list)
    if are_lists and len(old) == len(new) and all(map(operator.is_, old, new)):
        return True
    return describe({"value": old}) == describe({"value": new})
