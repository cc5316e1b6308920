"""Expected values, and their comparison with results under per-element tolerances."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

HostArray: TypeAlias = Any
"""A NumPy array."""

# The references are computed in float64, so the float64 unit allows for their own rounding error.
_TOLERANCE_UNIT = {np.float32: 2.0**-23, np.float64: 16 * 2.0**-52}


class Expected(NamedTuple):
    value: ArrayLike
    tolerance: ArrayLike = 0.0
    """The absolute tolerance per element, in units of the operands' machine epsilon.

    It is a small multiple of the magnitudes of the element's summands. Infinity accepts any value.
    """
    dtype: DTypeLike | None = None
    """The result's dtype, if it differs from the operands'."""


def as_float64(x: ArrayLike) -> HostArray:
    return np.asarray(x, np.float64)


def compute_flush_tolerance(x: HostArray) -> HostArray:
    """Return the tolerance that covers a backend reading the subnormals of the operand `x` as 0."""
    subnormals = np.where(abs(x) < np.finfo(x.dtype).tiny, abs(as_float64(x)), 0)
    return subnormals / _TOLERANCE_UNIT[x.dtype.type]


def require(condition: object, message: str) -> None:
    """Like `assert`, but not disabled by `python -O`."""
    if not condition:
        raise AssertionError(message)


def require_same_bits(actual: HostArray, expected: HostArray, message: str) -> None:
    require(actual.shape == expected.shape and actual.tobytes() == expected.tobytes(), message)


@np.errstate(all="ignore")
def compare(
    label: str, actual: NDArray[Any], expected: Expected, operand_dtype: np.dtype[Any]
) -> None:
    value = as_float64(expected.value)
    dtype = operand_dtype if expected.dtype is None else np.dtype(expected.dtype)
    if actual.dtype != dtype:
        raise AssertionError(f"{label} has dtype {actual.dtype}, expected {dtype}")
    if actual.shape != value.shape:
        raise AssertionError(f"{label} has shape {actual.shape}, expected {value.shape}")
    # The additive term allows a device to flush subnormal results to zero.
    unit = _TOLERANCE_UNIT[operand_dtype.type]
    max_error = as_float64(expected.tolerance) * unit + 4 * np.finfo(operand_dtype).tiny
    matches = (abs(actual - value) <= max_error) & np.isfinite(value)
    if matches.all():
        return
    matches |= (actual == value) | (np.isnan(actual) & np.isnan(value))
    matches |= np.isinf(max_error) & np.isfinite(value)
    if not matches.all():
        index = tuple(map(int, np.argwhere(~matches)[0]))
        raise AssertionError(
            f"{label} is wrong in {np.count_nonzero(~matches)} of {matches.size} elements:"
            f" at {index} it is {actual[index]}, expected {value[index]}"
            f" within {np.broadcast_to(max_error, value.shape)[index]:.1e}"
        )
