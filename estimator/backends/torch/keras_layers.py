"""Does for the Keras layers in a module what Keras' own `fit` would: modes, seeds, added losses and constraints.

The hooks stay on a layer, but outside an estimator's calls they only keep to eval mode.
"""

import contextlib
import dataclasses
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from estimator.backends.torch import attributes, keras_layout, keras_settings, modes
from estimator.errors import ConfigError
from estimator.estimator import Estimator
from estimator.model import generators
from estimator.model.attributes import kinds
from estimator.model.context import Context, Objective, as_objective
from estimator.model.protocol import inherits
from estimator.run.setup.values import registered
from estimator.training.unused_options import names_read_by_user

_GLOBAL_STATE = "keras.src.backend.common.global_state"
_GLOBAL_GENERATOR = "global_seed_generator"
_TORCHS = "Give it one of those, as in optimizer=functools.partial(torch.optim.Adam, lr=1e-3)."
_OF_KERAS_FIT = {"train_step": "train_step", "compute_loss": "loss or objective"}  # With what takes its place here.
_SEEDS = 2**30  # A generator adds a count to its seed, in 32 bits.
# What Keras notes in a layer as it is called or put into a model. No weight depends on it.
_BOOKKEEPING = (
    *("_losses", "_loss_ids", "_losses_override", "_called", "_path", "_parent_path", "_tracker", "_torch_params"),
    *("_inbound_nodes", "_outbound_nodes", "_nodes", "_nodes_by_depth", "_operations_by_depth"),
)


@dataclasses.dataclass
class _Call:
    """One call to the model, with the update that follows it.

    Attributes:
        added: The terms that layers have given to `add_loss`. Keras itself forgets them when it is called again.
        read: The weights' penalties that the user's code has got from a layer's `losses`, or None if it has not asked.
        is_settled: Whether the losses have been added for the user.
    """

    layers: "KerasLayers"
    training: bool
    has_run: bool = False
    added: list[torch.Tensor] = dataclasses.field(default_factory=list)
    read: list[torch.Tensor] | None = None
    is_settled: bool = False


class _Current(threading.local):
    call: _Call | None = None


_current = _Current()
_reseeded: weakref.WeakSet[Any] = weakref.WeakSet()  # The layers' seed generators, which no checkpoint needs.


class KerasLayers:
    """The Keras layers of a module that has been through `adopt`. Most modules have none."""

    def __init__(self, module: nn.Module | None = None) -> None:
        layers = keras_layout.layers_in(module)
        variables = {id(each): each for layer in layers for each in keras_layout.own_variables(layer)}.values()
        self._layers = layers
        self.unbuilt = {layer for layer in layers if not layer.built}
        self.regularized = [each for each in variables if each.regularizer is not None]
        self.constrained = [each for each in variables if each.constraint is not None]
        self._generators = [each for layer in layers for each in vars(layer)["_seed_generators"]]
        _reseeded.update(self._generators)

    def begin(self, seed: int, *, training: bool) -> None:
        """Starts a call to the model. Its draws depend on `seed` alone, so no generator's state needs saving."""
        if not is_imported():
            return
        if training and _current.call:
            _refuse_lost_losses(_current.call)
        _current.call = _Call(self, training) if self._layers else None
        _global_state().set_global_attribute(_GLOBAL_GENERATOR, None)  # The next one takes its seed from `random`.
        for index, generator in enumerate(self._generators):
            given = vars(generator)["_initial_seed"]  # Layers with one seed draw alike, as for an image and its mask.
            key = ("place", index) if given is None else ("seed", given)
            generator.state.value.data = torch.tensor(
                [generators.seed_for(seed, *key) % _SEEDS, 0], dtype=generator.state.value.dtype
            )

    def with_losses(self, objective: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the objective of training, so that it includes what the layers' regularizers and `add_loss` give."""
        if not self._layers:
            return objective
        return lambda *arguments: self._add_losses(as_objective(objective(*arguments)))

    def _add_losses(self, objective: Objective) -> Objective:
        call = _current.call
        assert call is not None
        if call.read is not None and _depends_on(objective.loss, call.read + call.added):
            raise ConfigError(
                "The loss includes a Keras layer's `losses`, which are added for you, so they would count twice. "
                "Leave them out of your penalty or objective."
            )
        call.is_settled = True
        terms = call.added + [each.regularizer(each) for each in self.regularized if each.value.requires_grad]
        return dataclasses.replace(objective, loss=sum((term.sum() for term in terms), objective.loss))


def adopt(module: Any, model: Any, features: Any, context: Context, device: torch.device) -> None:
    """Readies the Keras layers in what `model.build` has returned, if there are any."""
    layers = keras_layout.layers_in(module)
    if not layers:
        return
    _refuse_old_keras()
    if isinstance(model, Estimator) and not all(layer.built for layer in layers):
        _build_by_calling(module, model, features, context)
        layers = keras_layout.layers_in(module)
    _register()
    for layer in layers:
        _refuse_options(layer, model)
        keras_layout.lay_out(layer, device)
        if _before_call not in vars(layer)["_forward_pre_hooks"].values():
            layer.register_forward_pre_hook(_before_call, with_kwargs=True)
            layer.register_load_state_dict_post_hook(_after_load)
            vars(layer)["add_loss"] = functools.partial(_add_loss, layer)
            vars(layer)["_get_regularization_losses"] = functools.partial(_read_losses, layer)
    if not list(module.parameters()) and not all(layer.built for layer in layers):
        raise _unbuilt(next(layer for layer in layers if not layer.built))


@contextlib.contextmanager
def running(device: torch.device) -> Iterator[None]:
    """Has Keras compute on `device` for a block, and ends any call that has begun in it."""
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _current, "call", _current.call)
        _current.call = None
        keras = sys.modules.get("keras")
        if keras and is_imported() and keras.backend.backend() == "torch":
            stack.enter_context(keras.device(str(device)))
            state = _global_state()
            stack.callback(state.set_global_attribute, _GLOBAL_GENERATOR, state.get_global_attribute(_GLOBAL_GENERATOR))
        yield


def refuse_compiled(module: nn.Module) -> None:
    """For an estimator that has been given no optimizer, and would pass over the one in Keras' `compile`."""
    if keras_layout.is_layer(module) and (optimizer := getattr(module, "optimizer", None)) is not None:
        raise ConfigError(
            f"The Keras model is compiled with {type(optimizer).__name__}, but an estimator trains with torch's "
            f"optimizers. {_TORCHS}"
        )


def refuse_own_training(module: nn.Module, model: object) -> None:
    """For an estimator with no `train_step`. Only Keras' `fit` calls these methods, unless the user's code does."""
    if not keras_layout.is_layer(module):
        return
    for name, cure in _OF_KERAS_FIT.items():
        defined_in = getattr(getattr(type(module), name, None), "__module__", "keras.")
        if not defined_in.startswith("keras.") and name not in names_read_by_user(type(model).mro()):
            raise ConfigError(
                f"The Keras model {type(module).__name__} has its own {name}, which an estimator does not call, so "
                f"it would be trained without it. Move that code out of it, into the estimator's {cure}."
            )


def refuse_keras_optimizer(given: Any) -> None:
    """Takes an optimizer, its class, or a partial of that."""
    maker = given.func if isinstance(given, functools.partial) else given
    cls = maker if isinstance(maker, type) else type(maker)
    if issubclass(cls, getattr(sys.modules.get("keras"), "Optimizer", ())):
        raise ConfigError(f"An estimator trains with torch's optimizers, and this {cls.__name__} is Keras'. {_TORCHS}")


def is_imported() -> bool:
    """Tells whether the user has imported Keras 3."""
    return _GLOBAL_STATE in sys.modules


def _global_state() -> Any:
    return sys.modules[_GLOBAL_STATE]


def _build_by_calling(module: nn.Module, model: Estimator, features: Any, context: Context) -> None:
    if inherits(model, Estimator, "forward"):
        return
    found = modes.modes_of(module)
    modes.restore(dict.fromkeys(found, False))
    try:
        with torch.no_grad():
            model.forward(module, features, context)
    finally:
        modes.restore(found)


def _refuse_old_keras() -> None:
    """Before 3.16, a hook cannot tell a layer's default for `training` from one that the user has passed."""
    version = sys.modules["keras"].__version__
    if tuple(map(int, version.split(".")[:2])) < (3, 16):
        raise ConfigError(
            f"Keras {version} would not follow train and eval mode, which takes 3.16 or later. "
            "Upgrade it with: pip install --upgrade keras"
        )


def _refuse_options(layer: Any, model: Any) -> None:
    if getattr(model, "fsdp", False):
        raise ConfigError("fsdp cannot shard Keras layers, which hold on to their own weights. Remove fsdp=True.")
    if layer.dtype_policy.name == "mixed_float16" and getattr(model, "autocast", None) != "float16":
        raise ConfigError(
            f"The Keras layer {layer.name!r} has the policy mixed_float16, whose gradients need loss scaling. "
            'Give the estimator autocast="float16".'
        )


def _unbuilt(layer: Any) -> ConfigError:
    return ConfigError(
        f"The Keras layer {layer.name!r} has no weights when build returns, nor after forward has run outside "
        "training, so they would be neither trained nor saved. In build, call it once, or its own `build`."
    )


def _refuse_lost_losses(call: _Call) -> None:
    has_losses = call.added or any(each.value.requires_grad for each in call.layers.regularized)
    if call.has_run and has_losses and not call.is_settled and call.read is None:
        raise ConfigError(
            "The Keras layers have regularizers or call add_loss, and a step that is written by hand has not used "
            "their losses. Add sum(module.losses) to its loss."
        )


def _depends_on(loss: torch.Tensor, terms: list[torch.Tensor]) -> bool:
    sought = {term.grad_fn for term in terms} - {None}
    seen = set()
    pending = [loss.grad_fn]
    while sought and pending:
        node = pending.pop()
        if node in sought:
            return True
        if node is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return False


# Hooks.


@registered.register(nn.Module)
def _settings_of(module: nn.Module) -> tuple[str, dict[str, Any]] | None:
    return (type(module).__name__, keras_settings.of(module)) if keras_layout.is_layer(module) else None


@functools.cache
def _register() -> None:
    keras = sys.modules["keras"]
    register_optimizer_step_post_hook(_constrain)
    kinds.register(kinds.Kind(is_open=True, is_left_alone=_reseeded.__contains__), keras.random.SeedGenerator)
    kinds.register(dataclasses.replace(attributes.LAYER, transient=_BOOKKEEPING), keras.Layer)


def _before_call(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A `training` that the user passes holds, except in a part that has been left in eval mode."""
    is_open = kwargs.get("training") is None
    if call := _current.call:
        if layer in call.layers.unbuilt and layer.weights:
            raise _unbuilt(layer)
        call.has_run |= call.training and torch.is_grad_enabled()
        follows_mode = is_open or (call.training and not layer.training)
    else:  # As after `get_module`. Keras would run a torch module that it wraps in train mode.
        follows_mode = is_open and not layer.training
    if follows_mode and vars(layer)["_call_has_training_arg"]:
        return args, kwargs | {"training": layer.training}
    return args, kwargs


def _after_load(layer: Any, mismatches: Any) -> None:
    if isinstance(layer, sys.modules["keras"].layers.Normalization):  # It computes with copies of its weights.
        layer.finalize_state()


def _add_loss(layer: Any, loss: Any) -> None:
    type(layer).add_loss(layer, loss)
    if (call := _current.call) and call.training:
        call.added += sys.modules["keras"].tree.flatten(loss)


def _read_losses(layer: Any) -> list[torch.Tensor]:
    terms = type(layer)._get_regularization_losses(layer)  # noqa: SLF001
    if call := _current.call:
        call.read = (call.read or []) + terms
    return terms


def _constrain(optimizer: Any, args: Any, kwargs: Any) -> None:
    """Follows every optimizer's step, so it serves a Step of the user's own too."""
    if (call := _current.call) and call.layers.constrained:
        updated = {id(each) for group in optimizer.param_groups for each in group["params"] if each.requires_grad}
        with torch.no_grad():
            for variable in call.layers.constrained:
                if id(variable.value) in updated:
                    variable.assign(variable.constraint(variable))
