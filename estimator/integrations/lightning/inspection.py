"""What a LightningModule is made of. Nothing here imports Lightning, which comes under two names."""

import importlib
import inspect
from types import ModuleType
from typing import Any

from estimator.errors import ConfigError
from estimator.run.setup import settings, values

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_CORES = tuple(f"{package}.core." for package in _PACKAGES)
_REFUSED_HOOKS = {
    "configure_sharded_model": "Make the layers in __init__, setup or configure_model.",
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


def import_for(owner: Any, name: str) -> ModuleType:
    """Imports a part of Lightning, such as "core.optimizer", from the package of a module or a data module."""
    homes = [each.__module__ for each in type(owner).__mro__]
    package = next(package for home in homes for package in _PACKAGES if home.startswith(f"{package}.core."))
    return importlib.import_module(f"{package}.{name}")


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
        if overrides(module, hook):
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
