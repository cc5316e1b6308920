"""The table of element types: what the kernels and cuBLAS need to know about each."""

from dataclasses import dataclass
from typing import Any

import numpy as np

VECTOR_BYTES = 16  # the widest load or store

# cublasComputeType_t, from cublas_api.h.
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77


@dataclass(frozen=True, eq=False, slots=True)
class DeviceDtype:
    """An element type on the device. Instances are compared and hashed by identity."""

    storage: np.dtype[Any]
    """The dtype of a CuPy array that holds its bits."""
    c_name: str
    """The CUDA C++ type in which kernels take it."""
    itemsize: int
    vector_width: int
    """The number of elements in VECTOR_BYTES."""
    cuda_data_type: int
    """Its cudaDataType, from library_types.h."""
    compute_type: int
    """The cublasComputeType_t of a GEMM on it."""
    tf32_compute_type: int
    """The same, where TF32 is allowed."""
    blas_gemm: str | None
    """The name of its GEMM in cuBLAS's classic API, or None if only cuBLASLt takes it."""


FLOAT32 = DeviceDtype(
    storage=np.dtype(np.float32),
    c_name="float",
    itemsize=4,
    vector_width=4,
    cuda_data_type=0,
    compute_type=_COMPUTE_32F,
    tf32_compute_type=_COMPUTE_32F_FAST_TF32,
    blas_gemm="cublasSgemm",
)
FLOAT64 = DeviceDtype(
    storage=np.dtype(np.float64),
    c_name="double",
    itemsize=8,
    vector_width=2,
    cuda_data_type=1,
    compute_type=_COMPUTE_64F,
    tf32_compute_type=_COMPUTE_64F,
    blas_gemm="cublasDgemm",
)
BFLOAT16 = DeviceDtype(
    storage=np.dtype(np.uint16),
    c_name="unsigned short",
    itemsize=2,
    vector_width=8,
    cuda_data_type=14,
    compute_type=_COMPUTE_32F,
    tf32_compute_type=_COMPUTE_32F,
    blas_gemm=None,
)

ARRAY_DTYPES = {dtype.storage: dtype for dtype in (FLOAT32, FLOAT64)}
"""The types that hooks receive and every kernel is instantiated for, by an array's `dtype`."""

GEMM_DTYPES = ARRAY_DTYPES | {BFLOAT16.storage: BFLOAT16}
"""The types of cuBLASLt's operands."""
