"""The `numpy` backend: the six hooks in plain NumPy, and the default of every other hook."""

import numpy as np

from . import Array, Backend
from .dtypes import FLOAT64, ignore_float_errors

_MAX_K_BLOCK = 8192  # for some shapes and strides, matmul keeps one running float32 sum


class NumpyBackend(Backend):
    """Every op in plain NumPy: slow, but short enough to read, and a start for a plugin."""

    def describe(self) -> dict[str, object]:
        return {"numpy": np.__version__}

    @ignore_float_errors
    def _addmm_batch(
        self, a: Array, b: Array, c: Array | None, alpha: float, beta: float, out: Array
    ) -> None:
        addend = None if c is None else beta * c  # before out is written: c may be out
        if a.shape[-1] <= _MAX_K_BLOCK or a.dtype == FLOAT64:
            np.matmul(a, b, out=out)
        else:
            total = np.zeros(out.shape, FLOAT64)
            for start in range(0, a.shape[-1], _MAX_K_BLOCK):
                k_block = slice(start, start + _MAX_K_BLOCK)
                total += np.matmul(a[..., k_block], b[..., k_block, :], out=out)
            out[...] = total
        if alpha != 1:
            out *= alpha
        if addend is not None:
            out += addend

    _gemm = _addmm_batch

    @ignore_float_errors
    def _mul(self, a: Array, b: Array, out: Array) -> None:
        np.multiply(a, b, out=out)

    @ignore_float_errors
    def _mul_mul_add(self, a: Array, b: Array, c: Array, d: Array, out: Array) -> None:
        np.add(a * b, c * d, out=out)

    @ignore_float_errors
    def _add_layernorm(
        self, x: Array, residual: Array | None, gamma: Array, beta: Array, eps: float, out: Array
    ) -> Array:
        total = x if residual is None else x + residual
        mean = total.mean(axis=1, keepdims=True, dtype=FLOAT64)
        mean += (total - mean).mean(axis=1, keepdims=True)  # exact for a constant row
        centered = total - mean
        inverse_sigma = 1 / np.sqrt((centered * centered).mean(axis=1, keepdims=True) + eps)
        out[...] = centered * inverse_sigma * gamma + beta
        return np.hstack([mean, inverse_sigma])

    @ignore_float_errors
    def _add_layernorm_grad(
        self, dy: Array, x: Array, residual: Array | None, gamma: Array, stats: Array
    ) -> tuple[Array, Array, Array]:
        mean, inverse_sigma = stats[:, :1], stats[:, 1:]
        xhat = ((x if residual is None else x + residual) - mean) * inverse_sigma
        g = dy * gamma.astype(FLOAT64)
        dx = g - g.mean(axis=1, keepdims=True) - xhat * (g * xhat).mean(axis=1, keepdims=True)
        return (
            (dx * inverse_sigma).astype(x.dtype, order="C"),
            (dy * xhat).sum(axis=0).astype(x.dtype),
            dy.sum(axis=0, dtype=FLOAT64).astype(x.dtype),
        )
