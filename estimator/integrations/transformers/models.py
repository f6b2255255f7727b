"""What has to be known of a Hugging Face or PEFT model, and the optimizer that Trainer would give it."""

import contextlib
import dataclasses
import inspect
import logging
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_NOT_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")


@dataclasses.dataclass(frozen=True)
class Traits:
    """Those of a model.

    Attributes:
        inputs: The names of the arguments of its `forward`.
        is_causal: Whether each position predicts the next one's label.
        is_encoder_decoder: If so, it makes its decoder's input from the labels.
    """

    inputs: tuple[str, ...]
    is_causal: bool
    is_encoder_decoder: bool

    @classmethod
    def of(cls, module: nn.Module) -> "Traits":
        base = without_peft(module)
        is_encoder_decoder = base.config.is_encoder_decoder
        inputs = tuple(inspect.signature(base.forward).parameters)
        return cls(inputs, base.can_generate() and not is_encoder_decoder, is_encoder_decoder)


@contextlib.contextmanager
def reporting_once(reported: set[str]) -> Iterator[None]:
    """A model is made more than once, and transformers would warn each time of the same new head."""
    before = frozenset(reported)

    def is_new(record: logging.LogRecord) -> bool:
        reported.add(record.getMessage())
        return record.getMessage() not in before

    with contextlib.ExitStack() as undo:
        for handler in logging.getLogger("transformers").handlers:
            handler.addFilter(is_new)
            undo.callback(handler.removeFilter, is_new)
        yield


def without_peft(module: Any) -> Any:
    """Returns the model inside PEFT's wrapper, with its adapters still in it. Any other model is returned as it is."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def is_multi_label(module: nn.Module) -> bool:
    """Unless its config says so, a model learns this from its first labels."""
    return getattr(without_peft(module).config, "problem_type", None) == "multi_label_classification"


def adopt_special_tokens(module: nn.Module, tokenizer: Any) -> None:
    """Tells the model of a token that the tokenizer was given, such as the padding that GPT-2 lacks."""
    base = without_peft(module)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    for config in filter(None, [base.config.get_text_config(), getattr(base, "generation_config", None)]):
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            token = getattr(tokenizer, name, None)
            known = getattr(config, name, None)
            if token is None or token == known:
                continue
            if not isinstance(known, list):
                setattr(config, name, token)
            elif token not in known:  # Any of several tokens may end a text.
                setattr(config, name, [token, *known])


def adamw(module: nn.Module, learning_rate: float, weight_decay: float) -> torch.optim.Optimizer:
    """Biases and the scales of normalisation layers are not decayed."""
    norms = {each for layer in module.modules() if isinstance(layer, nn.LayerNorm) for each in layer.parameters()}
    by_decay: dict[float, list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point():
            is_exempt = parameter in norms or _NOT_DECAYED.search(name.lower())
            by_decay.setdefault(0 if is_exempt else weight_decay, []).append(parameter)
    groups = [{"params": parameters, "weight_decay": decay} for decay, parameters in by_decay.items()]
    return torch.optim.AdamW(groups, lr=learning_rate, fused=True)
