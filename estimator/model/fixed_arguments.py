"""A constructor makes a model's parts from its arguments once, so assigning to one later would change only the record.

Such an assignment is refused. Those that training reads anew each time are the class's `assignable_settings`.
"""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from estimator.errors import ConfigError
from estimator.run.setup.settings import describe, is_model_dir
from estimator.run_config import RunConfig

Constructor = TypeVar("Constructor", bound=Callable[..., None])

_OF_CONFIG = ("model_dir", "tf_config", "deterministic", "cluster")  # What a constructor makes parts from.


@dataclasses.dataclass(frozen=True)
class FixedArgument:
    """The `value` that a constructor was given, and whether that `is_kept` in an attribute of the same name."""

    value: Any
    is_kept: bool


def fixes_arguments(constructor: Constructor) -> Constructor:
    """Notes the model's `fixed_arguments`. The constructor gets copies of lists and dicts, which callers may change."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def construct(model: Any, *args: Any, **kwargs: Any) -> None:
        args = tuple(map(_own, args))
        kwargs = {name: _own(value) for name, value in kwargs.items()}
        if type(model).__init__ is construct:
            model.constructor_call = args, kwargs
        release(model, *signature.parameters)
        earlier = set(vars(model))
        constructor(model, *args, **kwargs)

        kept = vars(model).keys() - earlier
        call = signature.bind(model, *args, **kwargs)
        call.apply_defaults()
        fixed = {
            name: FixedArgument(value, name in kept)
            for name, value in call.arguments.items()
            if name not in ("self", "options", *model.assignable_settings)
        }
        model.fixed_arguments = {**model.fixed_arguments, **fixed}

    return cast(Constructor, construct)


def assign(model: Any, name: str, value: Any, *, by_own_method: bool) -> None:
    """Assigns to a fixed argument's name. One that the base class has no attribute for is free for a subclass's use."""
    fixed = model.fixed_arguments[name]
    if name == "config" and _is_made_alike(model.config, value):
        vars(model)[name] = value
    elif _is_unchanged(model, name, value):
        vars(model).setdefault(name, value)
    elif by_own_method and not fixed.is_kept:
        release(model, name)
        vars(model)[name] = value
    elif name in model.adjustable_settings:
        model.adjust_setting(name, value)
        model.fixed_arguments = {**model.fixed_arguments, name: dataclasses.replace(fixed, value=value)}
        vars(model)[name] = value
    else:
        kind = type(model).__name__
        raise ConfigError(
            f"This {kind} was made with {name}={fixed.value!r}, which cannot be changed to {value!r} afterwards. "
            f"Make a new model, and give {name} to its constructor.",
            argument=name,
        )


def release(model: Any, *names: str) -> None:
    model.fixed_arguments = {name: each for name, each in model.fixed_arguments.items() if name not in names}


def _is_unchanged(model: Any, name: str, value: Any) -> bool:
    given = model.fixed_arguments[name].value
    if name == "model_dir":  # A setting's text is the same for all paths.
        return value == given or is_model_dir(model, value)
    return describe({name: value}) in (describe({name: each}) for each in (given, vars(model).get(name, given)))


def _is_made_alike(config: RunConfig, other: Any) -> bool:
    """Each `fit` reads the rest of a config anew."""
    return isinstance(other, RunConfig) and all(getattr(config, name) == getattr(other, name) for name in _OF_CONFIG)


def _own(argument: Any) -> Any:
    return copy.copy(argument) if type(argument) in (list, dict) else argument
