"""Tells which 64-bit values a back end would spoil by computing in fewer bits."""

from typing import Any

import numpy as np

from estimator.errors import DataError

REFUSES_ROUNDING = "refuses_rounding"  # Among a run's defaults: whether training asks `loses_digits`.

_EXACT = 2**24  # Up to here, float32 holds every whole number.
_ROWS_FOR_SPREAD = 8


def wraps(array: np.ndarray, dtype: Any) -> bool:
    """Tells whether integers are outside the range of another integer type."""
    if array.dtype.kind not in "iu" or array.dtype == dtype or not array.size:
        return False
    limits = np.iinfo(dtype)
    return int(array.min()) < limits.min or int(array.max()) > limits.max


def loses_digits(array: Any) -> bool:
    """Tells whether float32 would spoil a column of float64, as it does ids and timestamps.

    Those lie close together, far from zero. Amounts, such as prices, vary so widely that rounding does them no harm.
    """
    if not isinstance(array, np.ndarray) or array.dtype != np.float64 or not array.ndim:
        return False
    if not (np.abs(array) > _EXACT).any():
        return False
    with np.errstate(all="ignore"):
        error = np.fmax.reduce(np.abs(array - array.astype(np.float32)))
        is_whole = ~(array % 1 > 0).any(axis=0)
    spread = np.fmax.reduce(array) - np.fmin.reduce(array)
    if len(array) < _ROWS_FOR_SPREAD:  # A few amounts may be close by chance.
        is_narrow = spread < 10 * error
    else:
        is_narrow = (spread < 1000 * error) | (is_whole & (spread < np.fmax.reduce(np.abs(array)) / 100))
    return bool(np.any(np.isinf(error) | ((error > 0) & (spread > 0) & is_narrow)))


class Withholding(dict[str, Any]):
    """Features of which some are too large to be given to the model. It may ignore those, but not read them."""

    withheld: tuple[str, ...] = ()

    def withhold(self, name: str) -> None:
        self[name] = None  # The name stays, so that a model which takes all the features does not miss it unawares.
        self.withheld += (name,)

    def __getitem__(self, name: str) -> Any:
        if name in self.withheld:
            raise too_large(f"The input {name!r}")
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def too_large(subject: str) -> DataError:
    return DataError(
        f"{subject} holds numbers that 32 bits cannot keep, as large ids and timestamps are. Make them smaller in the "
        "model's `transform`, as by subtracting a start, or compute in 64 bits: with jax_enable_x64, or a torch module "
        "in float64. If rounding does no harm, convert them to float32 yourself."
    )
