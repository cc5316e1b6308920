"""A backendops backend on NumExpr, which evaluates a fused expression in one threaded pass."""

import numexpr
import numpy as np

from backendops.backend import Array, Backend


def evaluate(expression: str, out: Array | None = None, **operands: Array) -> Array:
    # Without "order", the result would inherit a transposed operand's layout.
    return numexpr.evaluate(expression, operands, out=out, order="C", casting="same_kind")


class NumexprBackend(Backend):
    @np.errstate(all="ignore")  # infinities and NaNs are valid results
    def _addmm_batch(
        self, a: Array, b: Array, c: Array | None, alpha: float, beta: float, out: Array
    ) -> None:
        if c is None:
            evaluate("alpha * ab", out, alpha=alpha, ab=np.matmul(a, b, out=out))
        else:  # c may alias out, so a @ b needs a temporary
            evaluate("alpha * ab + beta * c", out, alpha=alpha, ab=a @ b, beta=beta, c=c)

    _gemm = _addmm_batch

    def _mul(self, a: Array, b: Array, out: Array) -> None:
        evaluate("a * b", out, a=a, b=b)

    def _mul_mul_add(self, a: Array, b: Array, c: Array, d: Array, out: Array) -> None:
        evaluate("a * b + c * d", out, a=a, b=b, c=c, d=d)

    @np.errstate(all="ignore")
    def _add_layernorm(
        self, x: Array, residual: Array | None, gamma: Array, beta: Array, eps: float, out: Array
    ) -> Array:
        s = x if residual is None else evaluate("x + r", x=x, r=residual)
        mean = s.mean(axis=1, keepdims=True, dtype=np.float64)
        # A second pass corrects the rounding error of the mean.
        mean += evaluate("s - mean", s=s, mean=mean).mean(axis=1, keepdims=True)
        variance = evaluate("(s - mean) ** 2", s=s, mean=mean).mean(axis=1, keepdims=True)
        rstd = 1 / np.sqrt(variance + eps)
        evaluate("(s - mean) * rstd * g + b", out, s=s, mean=mean, rstd=rstd, g=gamma, b=beta)
        return np.hstack([mean, rstd])

    @np.errstate(all="ignore")
    def _add_layernorm_grad(
        self, dy: Array, x: Array, residual: Array | None, gamma: Array, stats: Array
    ) -> tuple[Array, Array, Array]:
        s = x if residual is None else evaluate("x + r", x=x, r=residual)
        rstd = stats[:, 1:]
        xhat = evaluate("(s - mean) * rstd", s=s, mean=stats[:, :1], rstd=rstd)
        g = evaluate("dy * gamma", dy=dy, gamma=gamma.astype(np.float64))
        shift, slope = g.mean(axis=1)[:, None], np.vecdot(g, xhat)[:, None] / x.shape[1]
        dx = self.empty(x.shape, x.dtype)
        operands = {"g": g, "shift": shift, "xhat": xhat, "slope": slope, "rstd": rstd}
        evaluate("(g - shift - xhat * slope) * rstd", dx, **operands)
        dgamma, dbeta = np.einsum("ij,ij->j", dy, xhat), dy.sum(axis=0, dtype=np.float64)
        return dx, dgamma.astype(x.dtype), dbeta.astype(x.dtype)
