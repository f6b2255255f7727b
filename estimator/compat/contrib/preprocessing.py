"""tf.contrib.learn.preprocessing: texts as rows of word ids."""

import collections
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from estimator.compat.unsupported import missing_from

_ACRONYM = "[A-Z]{2,}(?![a-z])"
_CAMEL_CASE_PART = "[A-Z][a-z]+(?=[A-Z])"
_WORD = re.compile(rf"{_ACRONYM}|{_CAMEL_CASE_PART}|[\w'-]+")


class VocabularyProcessor:
    """Numbers words from 1, as they appear, or by frequency given `min_frequency`. 0 is padding or an unknown word."""

    def __init__(self, max_document_length: int, min_frequency: int = 0, *, tokenizer_fn: Any = None) -> None:
        self.max_document_length = max_document_length
        self.min_frequency = min_frequency
        self.vocabulary_ = {"<UNK>": 0}
        self._tokenize = tokenizer_fn or (lambda texts: map(_WORD.findall, texts))

    def fit(self, raw_documents: Iterable[str], unused_y: Any = None) -> "VocabularyProcessor":
        """As in TensorFlow, the vocabulary is frozen once it has words."""
        if len(self.vocabulary_) > 1:
            return self
        counts = collections.Counter(word for words in self._tokenize(raw_documents) for word in words)
        kept = [word for word, count in counts.items() if count > self.min_frequency]
        if self.min_frequency:
            kept.sort(key=lambda word: (-counts[word], word))
        for word in kept:
            self.vocabulary_.setdefault(word, len(self.vocabulary_))
        return self

    def transform(self, raw_documents: Iterable[str]) -> Iterator[np.ndarray]:
        """Without a `fit`, these documents give the vocabulary."""
        documents = list(raw_documents)
        self.fit(documents)
        for words in self._tokenize(documents):
            ids = [self.vocabulary_.get(word, 0) for word in words[: self.max_document_length]]
            yield np.array(ids + [0] * (self.max_document_length - len(ids)), np.int64)

    def fit_transform(self, raw_documents: Iterable[str], unused_y: Any = None) -> Iterator[np.ndarray]:
        documents = list(raw_documents)
        return self.fit(documents).transform(documents)


__getattr__ = missing_from("tf.contrib.learn.preprocessing")
