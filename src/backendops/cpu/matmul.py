"""The `cpu` hooks for GEMMs, which dispatch to BLAS or to the native kernel."""

from ..backend import Array
from . import kernels
from .base import CpuBase
from .blas.dispatch import run_blas_gemm


class MatmulHooks(CpuBase):
    _kernels = kernels  # for the stubs: mypy does not inherit a module alias

    def _gemm(
        self, a: Array, b: Array, c: Array | None, alpha: float, beta: float, out: Array
    ) -> None:
        if out.size >= self._blas.min_output_size and self._blas.should_use_blas(a, out):
            run_blas_gemm(self, a, b, c, alpha, beta, out)
        else:
            self._kernels.matmul.gemm(a, b, c, alpha, beta, None, out)

    _addmm_batch = _gemm

    def _gemm_activate(
        self,
        a: Array,
        b: Array,
        c: Array | None,
        alpha: float,
        beta: float,
        activation: str,
        out: Array,
    ) -> None:
        if out.size >= self._blas.min_output_size and self._blas.should_use_blas(a, out):
            super()._gemm_activate(a, b, c, alpha, beta, activation, out)
        else:
            self._kernels.matmul.gemm(a, b, c, alpha, beta, activation, out)
