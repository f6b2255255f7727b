"""Phrases that the canned models' messages share."""

from collections.abc import Collection
from itertools import islice

_MOST_SHOWN = 12


def listed(values: Collection[object]) -> str:
    shown = ", ".join(map(repr, islice(values, _MOST_SHOWN)))
    return shown if len(values) <= _MOST_SHOWN else f"{shown} and {len(values) - _MOST_SHOWN} more"
