"""What a cell of a table means, whichever file or container it came in: a word for a missing number, or a code."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

MOST_WORDS = 5  # A column of numbers has no more ways than this to say "missing".

_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
_SPACES = str.maketrans("\u00a0\u2007\u202f", "   ")
_NUMERIC_CODE = re.compile(r"0*(\d+)(?:\.0+|(\.\d+))?", re.ASCII)


class WordsAreMissing(str):
    """The type of a column of numbers that had gaps in training, so that even one word in it is a missing value."""


def truth_value(cell: Any) -> float | None:
    """Returns 1 or 0 for the text TRUE or FALSE in any case, and None for anything else."""
    return _TRUTH_VALUES.get(cell.lower()) if isinstance(cell, str) else None


def is_word(cell: Any) -> bool:
    """Tells whether a cell is text with no digit, such as "unknown" or "-". 2A is a code, and TRUE is a value."""
    return isinstance(cell, str) and not any(map(str.isdigit, cell)) and truth_value(cell) is None


def are_repeated(strays: Counter[Any]) -> bool:
    """Tells whether the cells that are no numbers are few and recur, as mistakes do not."""
    return 0 < len(strays) <= min(MOST_WORDS, strays.total() / 2)


def plain_code(text: str) -> str:
    """Returns what all spellings of a category share: 02134 and 2134.0 are 2134, and a no-break space is a space."""
    text = text.translate(_SPACES).strip(" ")
    number = _NUMERIC_CODE.fullmatch(text)
    return number[1] + (number[2] or "") if number else text


def merge_spellings(counts: Mapping[Any, int]) -> Counter[Any]:
    """Counts all spellings of a category under the commonest one."""
    chosen: dict[Any, Any] = {}
    for cell in sorted(counts, key=lambda cell: (-counts[cell], str(cell))):
        chosen.setdefault(_plain(cell), cell)
    merged: Counter[Any] = Counter()
    for cell, count in counts.items():
        merged[chosen[_plain(cell)]] += count
    return merged


def _plain(cell: Any) -> Any:
    return plain_code(cell) if isinstance(cell, str) else cell
