"""Signatures: what a served model takes and gives, in TensorFlow Serving's terms.

An export from `estimator.compat`, before that wrote SavedModels, has `signatures` in its section, as JSON data:

    {name: {"method": "predict" | "classify" | "regress",
            "inputs": {key: {"dtype", "shape", "feature"}} or {key: {"dtype", "shape", "examples": {feature: spec}}},
            "outputs": {key: {"from": prediction, "dtype", "shape"}}}}

A dtype is NumPy's name or "string", and a shape starts with -1. An input with `examples` is serialized Examples, whose
features each have a `dtype`, a `shape` (None if the length varies) and a `default`. An output may also be from
"class_ids", "all_class_ids" or "all_classes". An export with none gets one signature that serves every method.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from estimator.data import FixedLenFeature, VarLenFeature
from estimator.inference.predictor import Metadata

DEFAULT = "serving_default"

_TENSORFLOW_TYPES = {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An input or an output. `name` is ours for it, and a `dtype` or `shape` of None is unknown."""

    name: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    examples: Mapping[str, FixedLenFeature | VarLenFeature] | None = None

    @classmethod
    def from_plain(cls, key: str, fields: Mapping[str, Any]) -> "Tensor":
        examples = fields.get("examples") and {
            name: VarLenFeature(spec["dtype"])
            if spec.get("shape") is None
            else FixedLenFeature(spec["shape"], spec["dtype"], spec.get("default"))
            for name, spec in fields["examples"].items()
        }
        shape = None if fields.get("shape") is None else tuple(fields["shape"])
        return cls(fields.get("feature") or fields.get("from") or key, fields.get("dtype"), shape, examples)

    def metadata(self, key: str) -> dict[str, Any]:
        dtype = _TENSORFLOW_TYPES.get(self.dtype or "", (self.dtype or "invalid").upper())
        sizes = [{"size": str(size), "name": ""} for size in self.shape or ()]
        shape = {"dim": sizes, "unknown_rank": self.shape is None}
        return {"dtype": f"DT_{dtype}", "tensor_shape": shape, "name": f"{key}:0"}


@dataclasses.dataclass(frozen=True)
class Signature:
    """With no `method` it serves all three. With no `inputs` or `outputs`, it takes or gives whatever there is."""

    method: str | None
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]

    @classmethod
    def from_plain(cls, fields: Mapping[str, Any]) -> "Signature":
        inputs, outputs = (
            {k: Tensor.from_plain(k, v) for k, v in fields[side].items()} for side in ("inputs", "outputs")
        )
        return cls(fields["method"], inputs, outputs)

    def metadata(self) -> dict[str, Any]:
        return {
            "inputs": {key: tensor.metadata(key) for key, tensor in self.inputs.items()},
            "outputs": {key: tensor.metadata(key) for key, tensor in self.outputs.items()},
            "method_name": f"tensorflow/serving/{self.method or 'predict'}",
        }


def signatures_of(section: Mapping[str, Any], metadata: Metadata) -> dict[str, Signature]:
    if section.get("signatures"):
        return {name: Signature.from_plain(fields) for name, fields in section["signatures"].items()}
    inputs = {
        name: Tensor(name, "string" if dtype == "object" else dtype, (-1, *shape))
        for name, (dtype, shape) in section.get("features", {}).items()
    }
    widths = metadata.input_widths
    for name, dtype in metadata.input_types.items():
        inputs[name] = Tensor(name, dtype, (-1, widths[name]) if name in widths else (-1,))
    return {DEFAULT: Signature(None, inputs, {})}
