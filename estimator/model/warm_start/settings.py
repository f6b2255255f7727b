"""The public settings of a warm start."""

import dataclasses
import numbers
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from estimator import storage
from estimator.errors import ConfigError, check_count
from estimator.storage import PathArg


@dataclasses.dataclass(frozen=True)
class VocabInfo:
    """Says that the entries along one axis of a variable are the lines of a vocabulary file, which has changed.

    A file has one token a line, spaces included, in UTF-8. A blank line and a repeated token are errors.

    Args:
        new_vocab_size: How many lines of `new_vocab` the variable uses.
        num_oov_buckets: How many out-of-vocabulary entries follow them. These start afresh.
        old_vocab_size: How many lines of `old_vocab` the saved variable used; -1 means all.
        backup_initializer: The values for entries without an old one: a number, or a function of the variable's shape.
            By default they keep what the model's `build` gave them.
        axis: 0 for the rows of an embedding or for a bias, 1 for the columns of an output layer.
    """

    new_vocab: PathArg
    new_vocab_size: int
    num_oov_buckets: int
    old_vocab: PathArg
    old_vocab_size: int = -1
    backup_initializer: float | Callable[..., Any] | None = None
    axis: int = 0

    def __post_init__(self) -> None:
        check_count("VocabInfo: new_vocab_size", self.new_vocab_size)
        check_count("VocabInfo: num_oov_buckets", self.num_oov_buckets, least=0)
        check_count("VocabInfo: axis", self.axis, least=0)
        check_count("VocabInfo: old_vocab_size", self.old_vocab_size, least=-1)
        if not (isinstance(backup := self.backup_initializer, numbers.Real | None) or callable(backup)):
            raise ConfigError(
                f"backup_initializer must be a number or a function of a shape, not {backup!r}.",
                argument="backup_initializer",
            )
        _resolve_paths(self, "new_vocab", "old_vocab")


@dataclasses.dataclass(frozen=True)
class WarmStartSettings:
    """Chooses which variables start from saved values, and from which.

    Args:
        ckpt_to_initialize_from: A model_dir or a checkpoint; an export or a SavedModel, or their parent for the newest;
            a TensorFlow folder or prefix; a .safetensors file; or Lightning's .ckpt.
        vars_to_warm_start: One or more regular expressions for the start of the model's variable names, trainable or
            not. The variables in the two mappings are always included; None chooses only those.
        var_name_to_prev_var_name: The source's name for each variable that has been renamed.
    """

    ckpt_to_initialize_from: PathArg
    vars_to_warm_start: str | Sequence[str] | None = ".*"
    var_name_to_vocab_info: Mapping[str, VocabInfo] | None = None
    var_name_to_prev_var_name: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        _resolve_paths(self, "ckpt_to_initialize_from")
        for field, kind in (("var_name_to_vocab_info", VocabInfo), ("var_name_to_prev_var_name", str)):
            given = getattr(self, field) or {}
            if not isinstance(given, Mapping) or not all(isinstance(value, kind) for value in given.values()):
                raise ConfigError(
                    f"{field} must map each variable's name to a {kind.__name__}, but is {given!r}.", argument=field
                )
        try:
            for pattern in patterns_of(self):
                re.match(pattern, "")
        except (re.error, TypeError) as error:
            raise ConfigError(
                f"vars_to_warm_start must be regular expressions, and {self.vars_to_warm_start!r} is not: {error}.",
                argument="vars_to_warm_start",
            ) from None


def as_settings(given: PathArg | WarmStartSettings | None) -> WarmStartSettings | None:
    if not isinstance(given, str | os.PathLike | WarmStartSettings | None):
        raise ConfigError(f"warm_start_from must be a path or WarmStartSettings, not {given!r}.")
    return given if given is None or isinstance(given, WarmStartSettings) else WarmStartSettings(given)


def patterns_of(settings: WarmStartSettings) -> list[str]:
    patterns = settings.vars_to_warm_start
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def named_in(settings: WarmStartSettings) -> list[str]:
    return [*(settings.var_name_to_vocab_info or ()), *(settings.var_name_to_prev_var_name or ())]


def chosen_by(settings: WarmStartSettings, names: Collection[str]) -> list[str]:
    named = named_in(settings)
    patterns = patterns_of(settings)
    return [name for name in names if name in named or any(re.match(pattern, name) for pattern in patterns)]


def _resolve_paths(settings: Any, *fields: str) -> None:
    for field in fields:
        if not isinstance(path := getattr(settings, field), str | os.PathLike) or not path:
            raise ConfigError(f"{field} must be a path, not {path!r}.", argument=field)
        vars(settings)[field] = storage.resolve(path)
