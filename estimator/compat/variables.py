"""TensorFlow's names for our variables, and warm starts that are given in those names."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import estimator
from estimator.compat.columns import Towers
from estimator.compat.tensors import as_text
from estimator.errors import ConfigError, listed, unknown_variable


def table_of(embedding: Any) -> str:
    return f"dnn/input_from_feature_columns/{embedding.name}/weights"


def variable_names(towers: Towers, hidden_layers: int) -> dict[str, str]:
    """Returns our name for each of tf.estimator's. Ours are those of tf.contrib.learn."""
    names = {}
    for column in towers.ours["linear"]:
        ending = "weight" if column.kind == "numeric" else "weights"
        names[f"linear/linear_model/{column.name}/weights"] = f"linear/{column.name}/{ending}"
        names["linear/linear_model/bias_weights"] = "linear/bias_weight"
    for column in towers.ours["dnn"]:
        if column.kind == "embedding":
            names[f"dnn/input_from_feature_columns/input_layer/{column.name}/embedding_weights"] = table_of(column)
    for layer in [*(f"hiddenlayer_{i}" for i in range(hidden_layers)), "logits"] if towers.ours["dnn"] else ():
        names |= {f"dnn/{layer}/kernel": f"dnn/{layer}/weights", f"dnn/{layer}/bias": f"dnn/{layer}/biases"}
    return names


def every_variable(path: Any, names: Iterable[str]) -> estimator.WarmStartSettings:
    """Returns settings under which it is an error if the source lacks one of `names`, as it was in TensorFlow."""
    return estimator.WarmStartSettings(as_text(path), [f"{re.escape(name)}$" for name in names])


def warm_start(given: Any, names: Mapping[str, str]) -> estimator.WarmStartSettings | None:
    """Translates a path or settings, whose patterns and keys are in the terms of `names`."""
    if not isinstance(given, estimator.WarmStartSettings):
        return None if given is None else every_variable(given, names.values())
    patterns = [given.vars_to_warm_start] if isinstance(given.vars_to_warm_start, str) else given.vars_to_warm_start
    chosen = []
    for pattern in patterns or ():
        if not (matched := [ours for name, ours in names.items() if re.match(pattern, name)]):
            raise ConfigError(f"The pattern {pattern!r} in vars_to_warm_start matches none of {listed(names)}.")
        chosen += matched
    vocabularies, previous = given.var_name_to_vocab_info or {}, given.var_name_to_prev_var_name or {}
    if unknown := [name for name in (*vocabularies, *previous) if name not in names]:
        raise unknown_variable(unknown[0], names, "the model that is being warm-started")
    path = given.ckpt_to_initialize_from
    saved = dict(estimator.list_variables(path)) if previous else {}
    return estimator.WarmStartSettings(
        path,
        every_variable(path, chosen).vars_to_warm_start,
        {names[name]: info for name, info in vocabularies.items()},
        {names[name]: old if old in saved else _ours(old) for name, old in previous.items()},
    )


def _ours(name: str) -> str:
    """Spells the name of a variable of another model, which was trained here."""
    name = re.sub(r"/(input_layer|linear_model)/", "/", name)
    for theirs, ours in {"kernel": "weights", "bias": "biases", "embedding_weights": "weights"}.items():
        name = re.sub(f"/{theirs}$", f"/{ours}", name)
    return name.replace("/bias_weights", "/bias_weight")
