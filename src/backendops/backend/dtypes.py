"""The dtypes of operands, and the formats in which prepared weights are stored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

BFLOAT16_BITS = np.dtype(np.uint16, metadata={"format": "bfloat16"})
"""The upper 16 bits of a float32, as NumPy has no bfloat16. Compare it by identity."""

FLOAT_DTYPES = {dtype: np.finfo(dtype) for dtype in (FLOAT32, FLOAT64)}
"""The dtypes that hooks compute in, with their limits."""

PYTHON_DATA = (float, int, bool, list, tuple)
"""The types of operands that have no dtype of their own."""

ignore_float_errors = np.errstate(all="ignore")
"""A decorator for hooks written in NumPy, where infinity and NaN are results and not warnings."""


class WeightFormat(NamedTuple):
    """A low-precision format for a `(K, N)` weight matrix, in its unpacked form."""

    storage_dtype: np.dtype[Any]
    dequantize: Callable[[NDArray[Any], Any, int], NDArray[Any]]
    """Maps `(values, scales, group_size)` to the float32 matrix."""


def widen_bfloat16(values: NDArray[Any]) -> NDArray[Any]:
    """Return the float32 array whose upper 16 bits are the uint16 `values`."""
    return (values.astype(np.uint32) << 16).view(FLOAT32)


def _dequantize_bfloat16(values: NDArray[Any], scales: None, group_size: int) -> NDArray[Any]:
    return widen_bfloat16(values)


def _dequantize_int8(values: NDArray[Any], scales: NDArray[Any], group_size: int) -> Any:
    """`scales` has one row for every `group_size` rows of `values`."""
    return values * scales.repeat(group_size, axis=0)[: len(values)]


WEIGHT_FORMATS = {
    "bfloat16": WeightFormat(np.dtype(np.uint16), _dequantize_bfloat16),
    "int8": WeightFormat(np.dtype(np.int8), _dequantize_int8),
}
"""Each format, by the name that `prepare_gemm` takes as `precision`."""
