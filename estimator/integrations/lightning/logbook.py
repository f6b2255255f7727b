"""What a module gives to `self.log`: the values of a step, and their totals over an epoch."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from estimator.distribute import Distribution
from estimator.errors import ConfigError
from estimator.integrations.lightning.inspection import not_honoured
from estimator.metrics.torch_metric import is_torchmetrics

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


class _Entry(NamedTuple):
    """One call of `log`. `metric` is the path in the module of a torchmetrics object."""

    name: str
    value: Any
    weight: int
    on_step: bool
    on_epoch: bool
    reduction: str
    metric: str | None


@dataclasses.dataclass
class _Total:
    reduction: str
    metric: str | None = None
    is_forked: bool = False  # Whether it is logged by step too, so that its name gets a suffix.
    value: Any = 0.0
    weight: int = 0

    def add(self, value: Any, weight: int) -> None:
        if self.reduction == "mean":
            self.value = self.value + value * weight
        elif self.reduction == "sum":
            self.value = self.value + value
        else:
            choose = max if self.reduction == "max" else min
            self.value = choose(self.value, value) if self.weight else value
        self.weight += weight

    def result(self) -> float:
        if not self.weight:
            return math.nan
        return float(self.value / self.weight if self.reduction == "mean" else self.value)


class Logbook:
    """Serves training, or one evaluation. Its values are always those of all the workers together.

    Attributes:
        latest: The last value under each name, as in `trainer.callback_metrics`.
        weight: The size of the batch under way, or 0 if it is an idle worker's dummy. Between batches it is 1.
        stated_size: The `batch_size` that `log` was last given.
        is_training_batch: Whether values go by step, and not by epoch, unless `log` is told otherwise.
    """

    def __init__(self, module: torch.nn.Module, workers: Distribution, latest: Mapping[str, Any] | None = None) -> None:
        self.latest = dict(latest or {})
        self.weight = 1
        self.stated_size: int | None = None
        self.is_training_batch = False
        self._module = module
        self._workers = workers
        self._entries: list[_Entry] = []
        self._totals: dict[str, _Total] = {}
        self._results: dict[str, float] = {}
        self._paths: dict[torch.nn.Module, str] = {}
        self._computed: set[str] = set()

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Has the signature of `LightningModule.log`. Every value is charted, and is reduced over the workers."""
        reduction = _REDUCTIONS.get(str(getattr(reduce_fx, "__name__", reduce_fx)).lower())
        if not reduction:
            raise not_honoured(f"self.log({name!r}, reduce_fx={reduce_fx!r})", "Use mean, sum, max or min.")
        metric = None
        if isinstance(value, torch.nn.Module) and is_torchmetrics(value, "Metric"):
            metric = metric_attribute or self._path_of(name, value)
            value = vars(value)["_forward_cache"]
        by_step = self.is_training_batch if on_step is None else on_step
        by_epoch = not self.is_training_batch if on_epoch is None else on_epoch
        if metric and not (by_step and value is not None):
            by_step = False
            value = 0.0
        if batch_size is not None:
            self.stated_size = int(batch_size)
        weight = self.weight and (self.weight if batch_size is None else int(batch_size))
        self._entries.append(_Entry(name, _scalar(name, value), weight, by_step, by_epoch, reduction, metric))

    def settle(self) -> dict[str, Any]:
        """Adds what was logged since the last call to the totals, and returns the values that go by step."""
        entries = self._entries
        self._entries = []
        if self._workers.num_replicas > 1:
            own: list[Any] = [tuple(each._replace(value=float(each.value))) for each in entries]
            entries = [_Entry(*each) for theirs in self._workers.gather(own, "share their logs") for each in theirs]
        of_step: dict[str, _Total] = {}
        for name, value, weight, on_step, on_epoch, reduction, metric in entries:
            if on_epoch:
                if name not in self._totals:
                    self._totals[name] = _Total(reduction, metric, on_step)
                if weight:
                    self._totals[name].add(value, weight)
            if on_step and weight:
                of_step.setdefault(name, _Total(reduction, is_forked=on_epoch)).add(value, weight)
        values = {
            name: total.value / total.weight if total.reduction == "mean" else total.value
            for name, total in of_step.items()
        }
        self.latest |= values
        self.latest |= {f"{name}_step": values[name] for name, total in of_step.items() if total.is_forked}
        return values

    def sum_up(self) -> None:
        """Works out the epoch's values. A metric is computed once, as the module's last hook may reset it."""
        self.settle()
        for name, total in self._totals.items():
            if name in self._computed:
                continue
            if total.metric:
                value = float(_scalar(name, self._module.get_submodule(total.metric).compute()))  # type: ignore[operator]
                self._computed.add(name)
            else:
                value = total.result()
            key = f"{name}_epoch" if total.is_forked else name
            self._results[key] = value
            self.latest |= {name: value, key: value}

    def end_epoch(self) -> dict[str, float]:
        """Returns the epoch's values, and resets the metrics that were logged."""
        self.sum_up()
        results = self._results
        for total in self._totals.values():
            if total.metric:
                self._module.get_submodule(total.metric).reset()  # type: ignore[operator]
        self._totals = {}
        self._results = {}
        self._computed = set()
        return results

    def state_dict(self) -> dict[str, Any]:
        return {
            "latest": {name: float(value) for name, value in self.latest.items()},
            "totals": {name: vars(each) | {"value": float(each.value)} for name, each in self._totals.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.latest = dict(state["latest"])
        self._entries = []
        self._totals = {name: _Total(**fields) for name, fields in state["totals"].items()}

    def _path_of(self, name: str, metric: torch.nn.Module) -> str:
        if metric not in self._paths:
            self._paths = {part: path for path, part in self._module.named_modules()}
        if metric not in self._paths:
            raise ConfigError(f"The metric that is logged as {name!r} must be an attribute of the module.")
        return self._paths[metric]


def _scalar(name: str, value: Any) -> Any:
    """A value on a GPU stays there, so that logging does not wait for it."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().double().reshape(()) if value.is_cuda else value.item()
    if isinstance(value, torch.Tensor) or not hasattr(value, "__float__"):
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
        raise ConfigError(f"self.log takes a single number or a metric that gives one, but {name!r} is {found}.")
    return float(value)
