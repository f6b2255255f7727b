"""`torch.compile`, with each batch's kernels chosen by its shape alone.

By itself, torch compiles for the first shape that a process sees, and after a second serves all shapes from new
kernels, which round in another way. A resumed run would then be back on the first.
"""

from collections.abc import Callable
from typing import Any

import torch

from estimator.backends.torch.convert import map_leaves

_COUNTERS = r".*context.*\.(step|epoch)$"  # Or a process's first kernels would have them as constants.


def compiled_by_shape(objective: Callable[..., Any], backend: str, usual: list[Any]) -> Callable[..., Any]:
    """Features of the `usual` shapes get kernels made for just those. All others share kernels for any size."""
    for_usual = torch.compile(objective, backend=backend)
    for_others = torch.compile(objective, backend=backend, dynamic=True)
    dynamo: Any = torch._dynamo  # noqa: SLF001
    config: Any = torch.compiler.config
    for_others = dynamo.config.patch(automatic_dynamic_shapes=False)(for_others)  # It teaches `for_usual` no shapes.
    if hasattr(config, "dynamic_sources"):
        for_usual = config.patch(dynamic_sources=f"{config.dynamic_sources},{_COUNTERS}")(for_usual)
    # Inductor may have been imported since the flag was set, and chooses kernels by the clock unless it is told.
    torch.use_deterministic_algorithms(True, warn_only=torch.is_deterministic_algorithms_warn_only_enabled())

    def call(module: Any, features: Any, labels: Any, context: Any) -> Any:
        if shapes_of(features) != usual:
            return for_others(module, features, labels, context)
        # Whatever shapes an earlier model in this process has had.
        map_leaves(lambda leaf: torch.is_tensor(leaf) and dynamo.mark_static(leaf), features)
        return for_usual(module, features, labels, context)

    return call


def shapes_of(features: Any) -> list[Any]:
    shapes = []
    map_leaves(lambda leaf: shapes.append(getattr(leaf, "shape", None)), features)
    return shapes
