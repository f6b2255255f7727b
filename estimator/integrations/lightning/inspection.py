"""What a LightningModule is made of. Nothing here imports Lightning, which comes under two names."""

import importlib
import inspect
import itertools
from types import FunctionType, ModuleType
from typing import Any

from estimator.errors import ConfigError
from estimator.run.setup import origins, settings, values
from estimator.run.setup.bytecode import key_of, summarize

LIMITS = ("max_epochs", "max_steps", "estimated_stepping_batches")

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_CORES = tuple(f"{package}.core." for package in _PACKAGES)
_REFUSED_HOOKS = {
    "configure_sharded_model": "Make the layers in __init__, setup or configure_model.",
    "log": "Log through the LightningModule's own, from a method with another name.",
    "training_epoch_end": "Lightning 2 has on_train_epoch_end in its place.",
    "validation_epoch_end": "Lightning 2 has on_validation_epoch_end in its place.",
    "test_epoch_end": "Lightning 2 has on_test_epoch_end in its place.",
}
_REFUSED_ARGUMENTS = {
    "dataloader_iter": "Take `batch`.",
    "optimizer_idx": "Lightning 2 has automatic_optimization = False in its place.",
}


def not_honoured(what: str, cure: str) -> ConfigError:
    return ConfigError(f"LightningEstimator does not support {what}. {cure}")


def base_of(cls: type) -> type | None:
    """Returns the LightningModule class that `cls` derives from."""
    bases = (each for each in cls.__mro__ if each.__name__ == "LightningModule")
    return next((each for each in bases if each.__module__.startswith(_CORES)), None)


def optimizer_tools(module: Any) -> ModuleType:
    """Returns `core.optimizer` from the package that the module belongs to."""
    return importlib.import_module("..optimizer", getattr(base_of(type(module)), "__module__", None))


def overrides(owner: Any, hook: str) -> bool:
    """Tells whether a module or a data module has its own version of a hook."""
    if hook in vars(owner):
        return vars(owner)[hook] is not None
    author = next((each for each in type(owner).__mro__ if hook in vars(each)), None)
    return author is not None and vars(author)[hook] is not None and not author.__module__.startswith(_CORES)


def takes(method: Any, count: int) -> bool:
    """Tells whether a bound method can be given so many positional arguments."""
    try:
        inspect.signature(method).bind_partial(*range(count))
    except TypeError:
        return False
    return True


def check_module(module: Any) -> Any:
    """Returns the module, unless it is none or has a hook that would never be called."""
    base = base_of(type(module))
    if not base:
        raise ConfigError(
            f"module must be a LightningModule, or a function that returns one, not a {type(module).__name__}. "
            "For any other torch module, use TorchEstimator.",
            argument="module",
        )
    name = type(module).__name__
    for hook, cure in _REFUSED_HOOKS.items():
        if overrides(module, hook) and callable(getattr(type(module), hook, None)):
            raise not_honoured(f"{name}.{hook}", cure)
    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        arguments = inspect.signature(getattr(module, step)).parameters if overrides(module, step) else {}
        for argument in _REFUSED_ARGUMENTS.keys() & arguments.keys():
            raise not_honoured(f"the argument {argument} of {name}.{step}", _REFUSED_ARGUMENTS[argument])
    values.registered.register(base, _settings_of)
    return module


def _settings_of(module: Any) -> tuple[str, dict[str, Any]]:
    """`save_hyperparameters` keeps the constructor's arguments where no setting would otherwise be looked for."""
    found = settings.arguments_of(module)
    for path, part in module.named_modules():
        if base_of(type(part)):
            found |= {f"{path}.{key}".lstrip("."): value for key, value in part.hparams.items()}
    return type(module).__name__, found


def limits_read_by(*classes: type) -> set[str]:
    """Returns the trainer's LIMITS that these classes read, or the functions that they call by name."""
    functions = [each for cls in classes for each in origins.functions_of(cls) if not _is_lightnings(each)]
    found = set()
    for function in functions:
        summary = summarize(function.__code__)
        for path in summary.reads:
            pairs = itertools.pairwise(map(key_of, path))
            found |= {name for owner, name in pairs if name in LIMITS and "trainer" in str(owner)}
        if "trainer" in summary.names:  # It may hand the trainer on, or keep it under another name.
            found |= summary.names & {"estimated_stepping_batches"}
        if "self" in function.__code__.co_varnames[:1] or not origins.is_third_party(function):
            called = map(function.__globals__.get, summary.globals)
            functions += [each for each in called if isinstance(each, FunctionType) and each not in functions]
    return found


def _is_lightnings(function: FunctionType) -> bool:
    return str(function.__module__).startswith((*_PACKAGES, "lightning", "torch."))
