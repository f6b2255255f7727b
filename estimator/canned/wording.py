"""Phrases that the canned models' messages share."""

from collections.abc import Collection
from itertools import islice


def listed(values: Collection[object], most: int = 12) -> str:
    shown = ", ".join(map(repr, islice(values, most)))
    return shown if len(values) <= most else f"{shown} and {len(values) - most} more"
