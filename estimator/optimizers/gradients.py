"""NumPy gradients, dense or sparse: their norm, clipping, and the test for NaN and infinity."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from estimator.errors import ConfigError


class SparseRows(NamedTuple):
    """The gradient of a table that is zero but for some rows: `values[i]` adds to row `indices[i]`."""

    indices: np.ndarray
    values: np.ndarray


class Coalesced(SparseRows):
    """SparseRows whose maker vouches for sorted, distinct indices of type `intp`, so that nothing checks them again."""

    __slots__ = ()
    _make = SparseRows._make  # type: ignore[assignment]  # What `_replace` returns is checked.


Gradients = Mapping[str, np.ndarray | SparseRows]


def coalesced(rows: SparseRows) -> SparseRows:
    """Returns the same gradient with sorted, distinct indices. It shares memory if they already are so."""
    if type(rows) is Coalesced:
        return rows
    indices = np.asarray(rows.indices)
    values = np.asarray(rows.values)
    if indices.ndim != 1 or indices.shape != values.shape[:1] or (indices.size and indices.dtype.kind not in "iu"):
        raise ValueError(
            f"SparseRows needs one integer index for each row of values, but the indices are {indices.dtype} "
            f"of shape {indices.shape} and the values have shape {values.shape}."
        )
    indices = indices.astype(np.intp, copy=False)
    if (indices[1:] > indices[:-1]).all():
        return SparseRows(indices, values)
    order = np.argsort(indices, kind="stable")
    indices = indices[order]
    starts = np.flatnonzero(np.concatenate([[True], indices[1:] != indices[:-1]]))
    return SparseRows(indices[starts], np.add.reduceat(values[order], starts, axis=0))


def add_gradients(one: Any, other: Any) -> np.ndarray | SparseRows:
    """Returns a sum that is sparse if both are. Sparse rows are added to a dense gradient in place."""
    if isinstance(one, SparseRows) and isinstance(other, SparseRows):
        return SparseRows(*map(np.concatenate, zip(one, other, strict=True)))
    dense, rest = (other, one) if isinstance(one, SparseRows) else (one, other)
    if isinstance(rest, SparseRows):
        np.add.at(dense, rest.indices, rest.values)
        return dense
    return dense + rest


def global_norm(gradients: Gradients) -> float:
    """Returns the Euclidean norm of all the gradients together. A NaN or infinite entry makes it non-finite."""
    return math.hypot(*norms(gradients).values())


def norms(gradients: Gradients) -> dict[str, float]:
    """Returns the Euclidean norm of each gradient. Sparse rows with the same index are added up first."""
    return {name: _norm(coalesced(g).values if isinstance(g, SparseRows) else g) for name, g in gradients.items()}


def clip_by_global_norm(gradients: Gradients, max_norm: float, norm: float | None = None) -> dict[str, Any]:
    """Returns the gradients scaled down to a global norm of at most `max_norm`, leaving the given arrays as they are.

    Pass `norm` if it is already known. Non-finite gradients come back unscaled, so the culprit can still be found.
    """
    if not max_norm > 0:
        raise ConfigError(f"Gradients can only be clipped to a norm above 0, not {max_norm!r}.")
    norm = global_norm(gradients) if norm is None else norm
    if not max_norm < norm < math.inf:
        return dict(gradients)
    return scaled(gradients, float(max_norm / norm))


def scaled(gradients: Gradients, factor: float) -> dict[str, Any]:
    """Returns the gradients times `factor`, in new arrays."""
    return {
        name: SparseRows(g.indices, g.values * factor) if isinstance(g, SparseRows) else g * factor
        for name, g in gradients.items()
    }


def _norm(array: np.ndarray) -> float:
    flat = np.asarray(array).ravel("K")
    squares = float(np.vdot(flat, flat))
    if math.isinf(squares) and math.isfinite(peak := float(np.abs(flat).max())):  # Only the squares overflowed.
        return peak * _norm(flat.astype(np.float64) / peak)
    return math.sqrt(squares)


def is_finite(value: Any) -> bool:
    """Tells whether an array, or the values of a sparse one, is free of NaN and infinity. Text is."""
    array = np.asarray(value if isinstance(value, np.ndarray) else getattr(value, "values", value))
    if array.dtype in (np.float32, np.float64):  # One pass and no temporary array, unless the squares overflow.
        with np.errstate(all="ignore"):
            return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())
    return array.dtype.kind not in "fcV" or bool(np.isfinite(array).all())
