"""Selects BLAS or the native GEMM (the setting `tiles`) for each call.

The native GEMM shares the other kernels' thread pool, and fuses the bias and the activation. On
AVX2 and AVX-512 it is within a few percent of OpenBLAS, which is less than the cost of switching
thread pools unless the call lasts for seconds. The baseline build cannot use the processor's wider
vectors and a BLAS can, so there every large GEMM goes to BLAS.
"""

import functools
import math
import os
from typing import Any

import numpy as np

from ...backend import Array, Backend
from ...errors import BackendError
from ...imports import import_lazily
from ..runtime import threads

VARIABLE = "BACKENDOPS_CPU_MATMUL"
METHODS = ("auto", "blas", "tiles")

# The thresholds of `auto`, on min(M, N, K) and on M*N*K.
_MIN_DIMENSION_AVX = 4096  # below this, the native GEMM is faster
_MIN_MNK_PER_THREAD_AVX = 1 << 38  # OpenBLAS's idle threads then spin for under 2% of the call
_MIN_DIMENSION_BASELINE = 64  # below this, packing costs BLAS more than wider vectors save
_MIN_MNK_BASELINE = 1 << 21
_MAX_DIMENSION = 2**31 - 1  # BLAS integers may have 32 bits

# The OpenBLAS core types with vectors at least as wide as each instruction set. On an unknown
# processor, or under OPENBLAS_CORETYPE, OpenBLAS may select a narrower one.
_AVX512_CORES = {"skylakex", "cooperlake", "sapphirerapids"}
_CORES_BY_ISA = {"avx512": _AVX512_CORES, "avx2": {"haswell", "zen", *_AVX512_CORES}}

# OpenBLAS aborts if it cannot map its buffers, whereas the native GEMM raises MemoryError.
_has_memory_limit = functools.cache(threads.has_memory_limit)


class BlasDispatcher:
    """The dispatch policy for one instruction set. `method` overrides `BACKENDOPS_CPU_MATMUL`."""

    def __init__(self, isa: str, method: str | None) -> None:
        self.method = str(method or os.environ.get(VARIABLE, "")).strip().lower() or "auto"
        if self.method not in METHODS:
            source = "matmul" if method else VARIABLE
            raise BackendError(f"{source} is {self.method!r}, but must be auto, blas or tiles")
        self._avx_cores = _CORES_BY_ISA.get(isa)
        self._min_dimension = {
            "auto": _MIN_DIMENSION_AVX if self._avx_cores else _MIN_DIMENSION_BASELINE,
            "blas": 1,
            "tiles": _MAX_DIMENSION + 1,
        }[self.method]
        self.min_output_size = self._min_dimension**2  # a fast precheck for `should_use_blas`

    def describe(self) -> dict[str, object]:
        """Return the entries for `Backend.describe`, without loading the BLAS."""
        blas = import_lazily("scipy").show_config("dicts")["Build Dependencies"]["blas"]
        policy = f"auto (BLAS for {'huge float32' if self._avx_cores else 'large'} products)"
        return {
            "matmul": policy if self.method == "auto" else self.method,
            "BLAS": f"{blas['name']} {blas.get('version', '')}".strip(),
        }

    def should_use_blas(self, a: Array, out: Array) -> bool:
        """Return True if BLAS should compute `out = a @ b`, for `a` (M, K) and `out` (M, N)."""
        dimensions = (*a.shape[-2:], out.shape[-1])
        if min(dimensions) < self._min_dimension or max(dimensions) > _MAX_DIMENSION:
            return False
        if not threads.has_default_float_mode():  # BLAS's threads would not inherit the mode
            return False
        if self.method == "blas":
            return True
        if not self._avx_cores:
            return math.prod(dimensions) >= _MIN_MNK_BASELINE and not _has_memory_limit()
        thread_count = threads.get_cached_thread_count()
        if math.prod(dimensions) < thread_count * _MIN_MNK_PER_THREAD_AVX or _has_memory_limit():
            return False
        if out.dtype != np.float32:  # in float64 the native GEMM is faster at every size
            return False
        blas = _load_library()
        blas_thread_count = blas.get_thread_count() or 0
        return blas_thread_count >= thread_count and blas.openblas_core in self._avx_cores


def run_blas_gemm(
    backend: Backend, a: Array, b: Array, c: Array | None, alpha: float, beta: float, out: Array
) -> None:
    """Implement `_addmm_batch` with BLAS, for operands that pass `should_use_blas`."""
    blas = _load_library()
    a, b = (x if blas.supports_strides(x) else backend.copy(x) for x in (a, b))
    if c is not None and c is not out:
        backend._copy(c, out)
    blas.gemm(a, b, alpha, 0.0 if c is None else beta, out, threads.get_cached_thread_count())


@functools.cache
def _load_library() -> Any:
    import_lazily("scipy.linalg.cython_blas")
    return import_lazily(f"{__package__}.library")
