"""Gets the loaders of a LightningDataModule, or of a LightningModule that has its own."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from estimator.data.containers import is_loader
from estimator.data.loaders import callable_input
from estimator.distribute import Distribution
from estimator.errors import ConfigError
from estimator.integrations.lightning.driver import TRANSFER_HOOKS, Driver
from estimator.integrations.lightning.inspection import base_of, not_honoured, overrides
from estimator.integrations.lightning.trainer import Plan
from estimator.model import generators
from estimator.run.setup import code
from estimator.run.setup.bytecode import digest

_HOOKS = {
    "fit": "train_dataloader",
    "validate": "val_dataloader",
    "test": "test_dataloader",
    "predict": "predict_dataloader",
}


class DataSource(abc.ABC):  # noqa: B024
    """A data module or a module, of either of Lightning's packages."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return all(hasattr(other, hook) for hook in _HOOKS.values())


@dataclasses.dataclass(frozen=True, eq=False)
class DataInput:
    """A DataSource as an input_fn, as a YAML file gives it. A LightningEstimator takes the loader that it needs.

    Attributes:
        held_out: A validation loader that was given beside the training loader, which is then the `source`.
    """

    source: Any
    held_out: Any = None

    def __call__(self) -> Any:
        """Serves a caller that only wants to recognise the data."""
        with generators.kept(()):
            self.source.prepare_data()
            generators.seed(generators.seed_for("setup"), ())
            self.source.setup("fit")
            hooks = (hook for hook in _HOOKS.values() if overrides(self.source, hook))
            return getattr(self.source, next(hooks, "train_dataloader"))()


callable_input.register(DataSource, DataInput)


def has_loader(source: Any, stage: str) -> bool:
    return overrides(source, _HOOKS[stage])


def code_of_hooks(datamodule: Any) -> dict[str, str]:
    """Fingerprints the hooks by which a data module changes its batches, which no loader shows."""
    found = {}
    for hook in TRANSFER_HOOKS if datamodule is not None else ():
        if overrides(datamodule, hook):
            fingerprint = code.fingerprint({hook: getattr(datamodule, hook)})
            compiler = fingerprint.pop(code.INTERPRETER, "")  # Another one's digests cannot be compared.
            found[f"{hook} ({compiler})"] = f"#{digest(repr(sorted(fingerprint.items())))}"
    return found


def open_source(
    model: Any, source: Any, stages: list[str], workers: Distribution, plan: Plan, *, has_validators: bool = False
) -> None:
    """Prepares the data, and adds the loaders for these stages to `plan`. Only the first stage must have one.

    The generators have a fixed seed meanwhile, so that a random split is the same in every process and call. Several
    validation loaders are left to the user's validators, if there are any.
    """
    is_module = base_of(type(source)) is not None
    if not has_loader(source, stages[0]):
        raise ConfigError(f"{type(source).__name__} has no {_HOOKS[stages[0]]}. Give a DataLoader or a data module.")
    plan.datamodule = None if is_module else source
    driver = Driver(model, source if is_module else torch.nn.Module(), stages[0], plan, workers)
    with generators.kept(()), driver.attached():
        for rank in range(workers.num_replicas):  # In turn, as they may or may not share a disk.
            if rank == workers.rank:
                generators.seed(generators.seed_for("prepare"), ())
                source.prepare_data()
            workers.any(False, "prepare the data")
        set_up = driver.set_up if is_module else source.setup
        for stage in ["fit", "validate"] if stages[0] == "validate" else stages[:1]:  # Most know only "fit".
            generators.seed(generators.seed_for("setup"), ())
            set_up(stage)
        for stage in stages:
            loaders = getattr(source, _HOOKS[stage])() if has_loader(source, stage) else None
            if stage == "validate" and has_validators and len(_loaders_in(loaders)) > 1:
                continue
            if (loader := single(loaders, stage)) is not None:
                plan.loaders[stage] = loader
    if stages[0] not in plan.loaders:
        raise ConfigError(f"{type(source).__name__}.{_HOOKS[stages[0]]} has returned no loader.")


def single(loaders: Any, stage: str) -> Any:
    """Returns the one loader, or None. Lightning also takes several in a list or a dict."""
    parts = _loaders_in(loaders)
    if not parts:  # It is one loader, or a list of batches.
        return None if isinstance(loaders, list | tuple | Mapping) and not loaders else loaders
    if len(parts) > 1 or stage == "fit":
        raise not_honoured(
            f"several loaders from {_HOOKS[stage]}",
            "Join their datasets. To validate on each, give fit a ValidationMonitor with a name for each.",
        )
    return parts[0]


def _loaders_in(given: Any) -> list[Any]:
    if not isinstance(given, list | tuple | Mapping):
        return []
    parts = list(given.values() if isinstance(given, Mapping) else given)
    return parts if any(map(is_loader, parts)) else []
