"""What a rerun compares of a Keras layer that was made outside `build`.

Its names are left out, as Keras numbers them within the process, and so is what building and training add to it.
"""

import inspect
import sys
from typing import Any

from torch import nn

from estimator.backends.torch import keras_layout

_NOT_SETTINGS = {"self", "name", "layers", "inputs", "outputs", "input_tensor", "dtype"}
_NOT_OF_A_SUBCLASS = {"name", "built", "training", "supports_jit", "compiled"}  # Keras and torch keep these in it.


def of(layer: Any) -> dict[str, Any]:
    keras = sys.modules["keras"]
    own = vars(layer)
    constructors = [vars(cls)["__init__"] for cls in type(layer).__mro__[:-1] if "__init__" in vars(cls)]
    arguments = {name for each in constructors for name in inspect.signature(each).parameters} - _NOT_SETTINGS
    given = {name: value for name, value in own.items() if name.removeprefix("_") in arguments}
    settings = {name: _as_given(value) for name, value in given.items() if not isinstance(value, nn.Module)}
    if not type(layer).__module__.startswith("keras."):
        plain = {name: value for name, value in own.items() if isinstance(value, bool | int | float | str)}
        settings |= {name: value for name, value in plain.items() if name not in _NOT_OF_A_SUBCLASS and name[0] != "_"}
    settings["dtype"] = layer.dtype_policy.name
    if isinstance(layer, keras.Function):
        settings["graph"] = _graph_of(layer)
    parts = layer.layers if isinstance(layer, keras.Sequential) else keras_layout.parts_of(layer)
    return settings | {"layers": list(parts)}


def _as_given(value: Any) -> Any:
    """An initializer that is given no seed draws one."""
    if isinstance(value, sys.modules["keras"].Initializer) and type(value).__module__.startswith("keras."):
        return type(value).__name__, value.get_config()
    return value


def _graph_of(model: Any) -> list[Any]:
    """Returns each call in a functional model, with its arguments. A tensor goes by the order in which it is made."""
    keras = sys.modules["keras"]
    by_depth = vars(model)["_nodes_by_depth"]
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
    places = {id(tensor): place for place, tensor in enumerate(each for node in nodes for each in node.outputs)}

    def described(value: Any) -> Any:
        return f"tensor {places.get(id(value))}" if isinstance(value, keras.KerasTensor) else value

    def operation_of(node: Any) -> Any:
        if keras_layout.is_layer(node.operation):
            return node.operation
        options = {name: value for name, value in vars(node.operation).items() if name != "name" and name[0] != "_"}
        return type(node.operation).__name__, options

    calls = [[operation_of(node), node.arguments.args, node.arguments.kwargs] for node in nodes]
    return [list(map(described, keras.tree.flatten(each))) for each in (model.inputs, *calls, model.outputs)]
