"""From examples to batches, as Trainer makes them: unused columns are dropped, and a collator joins the rest."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import transformers
from torch.utils import data

from estimator.errors import ConfigError, DataError, check_count, listed
from estimator.integrations.transformers.fingerprint import known_by_content

Collator = Callable[[list[Any]], Any]

_PADDERS: Any = (transformers.PreTrainedTokenizerBase, transformers.SequenceFeatureExtractor)
_LABELS = ("label", "label_ids", "labels")  # A collator gives the model any of these as `labels`.
_TOKENIZE = (
    "Tokenize them first, as with dataset.map(lambda rows: tokenizer(rows['text'], truncation=True), batched=True), "
    "or give a collator that does."
)


@dataclasses.dataclass(frozen=True)
class Collate:
    """A DataLoader's `collate_fn`. `inputs` are the columns that the model takes."""

    inputs: tuple[str, ...]
    tokenizer: Any
    collator: Collator | None

    def __call__(self, examples: list[Any]) -> Any:
        if isinstance(examples[0], Mapping):
            examples = self._without_unused(examples)
        if self.collator:
            return self.collator(examples)
        _check_for_default_collator(examples)
        if isinstance(self.tokenizer, _PADDERS):
            return transformers.DataCollatorWithPadding(self.tokenizer)(examples)
        return transformers.default_data_collator(examples)

    def _without_unused(self, examples: list[Any]) -> list[Any]:
        """Examples that hold none of the model's inputs are raw, and so go whole to a collator of the user's."""
        used = [name for name in examples[0] if name in self.inputs or name in _LABELS]
        if set(used).difference(_LABELS):
            return [{name: example[name] for name in used} for example in examples]
        if not self.collator:
            raise DataError(
                f"The examples have the columns {listed(list(examples[0]))}, but the model takes {self.inputs[0]!r}. "
                f"{_TOKENIZE}"
            )
        return examples


def refuse_own_seed(collator: Any) -> None:
    """Such a collator makes its generator at its first call, and anew in each process."""
    if isinstance(collator, transformers.DataCollatorForLanguageModeling) and collator.seed is not None:
        raise ConfigError(
            f"With seed={collator.seed}, {type(collator).__name__} would draw other masks after a resume. Remove that "
            "argument: the run's seed, RunConfig(tf_random_seed=), decides them."
        )


def is_examples(x: Any) -> bool:
    """Tells whether the `x` of a call is a collection of single examples, and not arrays or a DataLoader."""
    if _is_from_datasets(x, "DatasetDict", "IterableDatasetDict"):
        raise ConfigError(f"This input holds several splits ({listed(list(x))}). Give one, such as dataset['train'].")
    if isinstance(x, list | tuple):
        return not x or isinstance(x[0], Mapping | str)
    return isinstance(x, data.Dataset) or _is_from_datasets(x, "Dataset", "IterableDataset")


def is_unbatched(result: Any) -> bool:
    """Tells the same of what an `input_fn` has returned. There, dicts that hold arrays are batches."""
    if isinstance(result, Sequence) and result and isinstance(result[0], Mapping):
        return not any(hasattr(value, "shape") for value in result[0].values())
    return _is_from_datasets(result, "Dataset")


def loader(examples: Any, collate: Collate, batch_size: int, *, shuffle: bool) -> data.DataLoader[Any]:
    """A stream keeps its own order."""
    is_stream = isinstance(examples, data.IterableDataset)
    if not is_stream and not len(examples):
        raise DataError("The dataset has no examples.")
    check_count("batch_size", batch_size)
    if _is_from_datasets(examples, "Dataset"):
        examples = known_by_content(examples)
    return data.DataLoader(examples, batch_size, shuffle=shuffle and not is_stream, collate_fn=collate)


def in_batches(input_fn: Callable[[], Any], collate: Collate, batch_size: int) -> Any:
    """Returns what `input_fn` does, with single examples put into batches in their order."""
    result = input_fn()
    return loader(result, collate, batch_size, shuffle=False) if is_unbatched(result) else result


def _check_for_default_collator(examples: list[Any]) -> None:
    if isinstance(examples[0], str):
        raise DataError(f"The examples are texts, and the model takes tokens. {_TOKENIZE}")
    if not isinstance(examples[0], Mapping):
        return
    for name in examples[0].keys() & _LABELS:
        labels = [example[name] for example in examples]
        if isinstance(labels[0], str):
            raise DataError(
                f"The column {name!r} holds text, such as {labels[0]!r}, and the model takes numbers. Convert classes "
                f"with dataset.class_encode_column({name!r}), or tokenize a text that the model is to write."
            )
        if isinstance(labels[0], list) and len(set(map(len, labels))) > 1:
            raise DataError(
                f"The column {name!r} has rows of unequal length, which the default collator does not pad. Give "
                "collator=DataCollatorForTokenClassification(tokenizer), or for a model that writes text, "
                "DataCollatorForSeq2Seq(tokenizer)."
            )


def _is_from_datasets(value: Any, *class_names: str) -> bool:
    datasets = sys.modules.get("datasets")  # Whoever has one has imported it.
    return isinstance(value, tuple(getattr(datasets, name) for name in class_names if hasattr(datasets, name)))
