"""Which of two named classes is the positive one, that `logistic`, precision, recall and a threshold are about."""

import re
from collections.abc import Mapping
from typing import Any

from estimator.metrics.charts import class_names

_YES = {"yes", "true", "positive", "pos", "ja", "oui", "si", "sí"}
_YES_AND_NO = {("y", "n"), ("t", "f"), ("+", "-"), ("on", "off")}  # Alone, each may stand for something else.
_NEGATION = r"(no|not|non)[\W_]*"
_NUMBER = r"[-+]?\d+(\.\d*)?"


def positive_last(counts: Mapping[Any, int]) -> list[Any]:
    """Returns the classes in the order of their ids, from the number of rows in each.

    That is sorted, but of two named classes the last is the one that says yes, or else the rarer.
    """
    keys = sorted(counts)
    if len(keys) != 2 or not isinstance(keys[0], str | bytes):
        return keys
    first, second = (name.strip().lower() for name in class_names(keys))
    if re.fullmatch(_NUMBER, first) and re.fullmatch(_NUMBER, second):  # As if a reader had made numbers of them.
        is_first = float(first) > float(second)
    elif _says_yes(first, second) != _says_yes(second, first):
        is_first = _says_yes(first, second)
    else:
        is_first = counts[keys[0]] < counts[keys[1]]
    return keys[::-1] if is_first else keys


def _says_yes(name: str, other: str) -> bool:
    return name in _YES or (name, other) in _YES_AND_NO or bool(re.fullmatch(_NEGATION + re.escape(name), other))
