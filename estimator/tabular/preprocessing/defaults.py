"""What a canned model does where its arguments are None. Once it has studied its data, its state says so."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Defaults:
    """An Ensemble or a sweep gives all its runs the same, under the names by which a Setup records them.

    Attributes:
        standardize: Whether declared numbers are standardised, and the labels of a model with declared columns.
        choose_positive: Whether the positive class follows from names and sizes. Otherwise it is the second.
        leave_out_ids: Whether that is done with whole numbers that differ in every row and are named like an id.
        guess_dates: Whether dates that may have the day or the month first are read all the same, or refused.
        reconcile_cells: Whether text that is numbers and a few words is read as numbers, the spellings of a code are
            one category, and times are read on the local clock and not in UTC.
        scale_words: Whether a network's table of hashed words is smaller if the rows are few.
    """

    infer_dates: bool = True
    infer_text: bool = True
    standardize: bool = True
    choose_positive: bool = True
    leave_out_ids: bool = True
    guess_dates: bool = False
    reconcile_cells: bool = True
    scale_words: bool = True

    @classmethod
    def of(cls, recorded: Mapping[str, Any]) -> "Defaults":
        return cls(**{field.name: recorded[field.name] for field in dataclasses.fields(cls) if field.name in recorded})
