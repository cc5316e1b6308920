"""Layer normalization and RMS normalization of a sum."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.backendops.backend.arguments import (
    check_real,
    require_broadcast,
    require_min_ndim,
    require_shape,
)
from cython.cimports.backendops.backend.arrays import (
    get_dtype,
    get_ndim,
    get_shape,
    get_size,
    has_shape,
    is_float32,
    replace_last_dim,
    reshape_view,
)
from cython.cimports.backendops.backend.operands import (
    as_contiguous,
    as_float_operands,
    as_rows,
    broadcast_to,
)
from cython.cimports.backendops.backend.outputs import copy_to_out, get_output_buffer
from cython.cimports.numpy import import_array

from .arguments import Array
from .base import BackendBase
from .dropout import DropoutMask, require_dropout_mask
from .dtypes import FLOAT64, ignore_float_errors

if TYPE_CHECKING:
    from . import Backend

import_array()


@cython.annotation_typing(False)
class LayerNormOps(BackendBase):
    def add_layernorm(
        self: Backend,
        x: Array,
        residual: Array | None,
        gamma: Array,
        beta: Array,
        *,
        eps: float = 1e-5,
        out: Array | None = None,
    ) -> tuple[Array, Array]:
        """Normalize `x + residual` over its last axis. Returns `(y, stats)`.

        `stats` is float64, with each row's mean and `1/sqrt(var + eps)` along its last axis.
        `residual` may be None. `gamma` and `beta` are the vectors that scale and shift a row. `y`
        goes into `out` if that is given.
        """
        return _normalize(self, True, x, residual, gamma, beta, eps, None, False, out)

    def add_layernorm_sum(
        self: Backend,
        x: Array,
        residual: Array | None,
        gamma: Array,
        beta: Array,
        *,
        eps: float = 1e-5,
        dropout: DropoutMask | None = None,
        out: Array | None = None,
    ) -> tuple[Array, Array, Array]:
        """Normalize `s = dropout(x) + residual`. Returns `(y, s, stats)`.

        `dropout` is a `DropoutMask` or None. The other arguments are those of `add_layernorm`.
        """
        return _normalize(self, True, x, residual, gamma, beta, eps, dropout, True, out)

    def add_layernorm_grad(
        self: Backend, dy: Array, x: Array, residual: Array | None, gamma: Array, stats: Array
    ) -> tuple[Array, Array, Array]:
        """Returns `(dx, dgamma, dbeta)`, given `y`'s gradient. `dx` serves `x` and `residual`."""
        return self.add_layernorm_sum_grad(dy, x, residual, gamma, stats)[1:]

    def add_layernorm_sum_grad(
        self: Backend,
        dy: Array,
        x: Array,
        residual: Array | None,
        gamma: Array,
        stats: Array,
        *,
        dsum: Array | None = None,
        dropout: DropoutMask | None = None,
        separate: bool = False,
    ) -> tuple[Array, Array, Array, Array]:
        """Returns `(dx, dresidual, dgamma, dbeta)`, given the gradients of `y` and of the sum.

        `x + residual` must be the sum that was normalized, so after dropout pass `s` and None. `dx`
        and `dresidual` are one array unless there is dropout or `separate` is true. `dy` is the
        gradient of `y`, and `dsum` that of the sum, or None.
        """
        return _normalize_grad(self, True, dy, x, residual, gamma, stats, dsum, dropout, separate)

    def add_rmsnorm(
        self: Backend,
        x: Array,
        residual: Array | None,
        gamma: Array,
        *,
        eps: float = 1e-6,
        out: Array | None = None,
    ) -> tuple[Array, Array]:
        """`gamma * s / sqrt(mean(s²) + eps)` over the last axis of `s = x + residual`.

        Returns `(y, stats)`. `stats` is as from `add_layernorm`, with 0 for each mean. `y` goes
        into `out` if that is given.
        """
        return _normalize(self, False, x, residual, gamma, None, eps, None, False, out)

    def add_rmsnorm_sum(
        self: Backend,
        x: Array,
        residual: Array | None,
        gamma: Array,
        *,
        eps: float = 1e-6,
        dropout: DropoutMask | None = None,
        out: Array | None = None,
    ) -> tuple[Array, Array, Array]:
        """As `add_rmsnorm`, of `s = dropout(x) + residual`. Returns `(y, s, stats)`.

        `dropout` is a `DropoutMask` or None. The other arguments are those of `add_rmsnorm`.
        """
        return _normalize(self, False, x, residual, gamma, None, eps, dropout, True, out)

    def add_rmsnorm_grad(
        self: Backend, dy: Array, x: Array, residual: Array | None, gamma: Array, stats: Array
    ) -> tuple[Array, Array]:
        """Returns `(dx, dgamma)`, given the gradient of `y`. `dx` serves `x` and `residual`."""
        return self.add_rmsnorm_sum_grad(dy, x, residual, gamma, stats)[1:]

    def add_rmsnorm_sum_grad(
        self: Backend,
        dy: Array,
        x: Array,
        residual: Array | None,
        gamma: Array,
        stats: Array,
        *,
        dsum: Array | None = None,
        dropout: DropoutMask | None = None,
        separate: bool = False,
    ) -> tuple[Array, Array, Array]:
        """Returns `(dx, dresidual, dgamma)`. The arguments are `add_layernorm_sum_grad`'s."""
        return _normalize_grad(self, False, dy, x, residual, gamma, stats, dsum, dropout, separate)

    @abstractmethod
    def _add_layernorm(
        self, x: Array, residual: Array | None, gamma: Array, beta: Array, eps: float, out: Array
    ) -> Array:
        """Fill `out`, and return a float64 `(rows, 2)` array of each mean and `1/sqrt(var + eps)`.

        `x` and `residual` are matrices with contiguous rows at any row stride. `gamma` and `beta`
        are contiguous vectors. The sum is rounded to the operands' dtype before it is normalized.
        """

    @abstractmethod
    def _add_layernorm_grad(
        self, dy: Array, x: Array, residual: Array | None, gamma: Array, stats: Array
    ) -> tuple[Array, Array, Array]:
        """Return new arrays `(dx, dgamma, dbeta)`. Layouts are as in `_add_layernorm`."""

    def _add_layernorm_sum(
        self: Backend,
        x: Array,
        residual: Array | None,
        gamma: Array,
        beta: Array,
        eps: float,
        dropout: DropoutMask | None,
        total: Array,
        out: Array,
    ) -> Array:
        """As `_add_layernorm`, with dropout on `x`, and the sum written to `total`."""
        _write_sum(self, x, residual, dropout, total)
        return self._add_layernorm(total, None, gamma, beta, eps, out)

    def _add_layernorm_sum_grad(
        self: Backend,
        dy: Array,
        dsum: Array | None,
        x: Array,
        residual: Array | None,
        gamma: Array,
        stats: Array,
        dropout: DropoutMask | None,
        separate: bool,
    ) -> tuple[Array, Array, Array, Array]:
        """Return `(dx, dresidual, dgamma, dbeta)`. The first two differ only if `separate`."""
        dresidual, dgamma, dbeta = self._add_layernorm_grad(dy, x, residual, gamma, stats)
        dx = _compute_summand_grads(self, dresidual, dsum, dropout, separate)
        return dx, dresidual, dgamma, dbeta

    @ignore_float_errors
    def _add_rmsnorm(
        self: Backend,
        x: Array,
        residual: Array | None,
        gamma: Array,
        eps: float,
        dropout: DropoutMask | None,
        total: Array | None,
        out: Array,
    ) -> Array:
        """As `_add_layernorm_sum`, with no `beta` and each mean taken to be 0.

        `total` is None if the sum is not requested, and then so is `dropout`.
        """
        if total is None:
            total = x if residual is None else x + residual
        else:
            _write_sum(self, x, residual, dropout, total)
        sum64, stats = total.astype(FLOAT64), self.zeros((len(x), 2), FLOAT64)
        stats[:, 1] = 1 / self.xp.sqrt((sum64 * sum64).mean(axis=1) + eps)
        out[...] = sum64 * stats[:, 1:] * gamma
        return stats

    @ignore_float_errors
    def _add_rmsnorm_grad(
        self: Backend,
        dy: Array,
        dsum: Array | None,
        x: Array,
        residual: Array | None,
        gamma: Array,
        stats: Array,
        dropout: DropoutMask | None,
        separate: bool,
    ) -> tuple[Array, Array, Array]:
        """Return `(dx, dresidual, dgamma)`, as `_add_layernorm_sum_grad` does."""
        scale = stats[:, 1:]
        xhat = (x if residual is None else x + residual) * scale
        g = dy * gamma.astype(FLOAT64)
        dresidual = self.empty(x.shape, x.dtype)
        dresidual[...] = (g - xhat * (g * xhat).mean(axis=1, keepdims=True)) * scale
        dgamma = (dy * xhat).sum(axis=0).astype(x.dtype)
        return _compute_summand_grads(self, dresidual, dsum, dropout, separate), dresidual, dgamma


def _write_sum(
    backend: Backend, x: Array, residual: Array | None, dropout: DropoutMask | None, total: Array
) -> None:
    if dropout is not None:
        backend._dropout(x, dropout, total)
        x = total
    if residual is not None:
        backend._add(x, residual, total)
    elif x is not total:
        backend._copy(x, total)


def _compute_summand_grads(
    backend: Backend,
    grad: Array,
    dsum: Array | None,
    dropout: DropoutMask | None,
    separate: cython.bint,
) -> Array:
    """Add `dsum` to the gradient through the norm, which makes it `dresidual`. Returns `dx`."""
    if dsum is not None:
        backend._add(grad, dsum, grad)
    if dropout is not None:
        return backend.dropout(grad, dropout)
    return backend.copy(grad) if separate else grad


@cython.cfunc
def _normalize(
    backend: Backend,
    is_layernorm: cython.bint,
    x: Array,
    residual: Array,
    gamma: Array,
    beta: Array,
    eps: Any,
    mask: Any,
    with_sum: cython.bint,
    out: Array,
) -> Any:
    """Return `(y, stats)` of a layer norm or an RMS norm, or `(y, sum, stats)` if `with_sum`."""
    x, gamma, beta, residual = operands = as_float_operands(
        backend, "x gamma beta residual", (x, gamma, beta, residual), 1 if is_layernorm else 2
    )
    eps = check_real("eps", eps, 0.0)
    shape, dtype = get_shape(x), get_dtype(x)
    residual = _check_residual(backend, x, shape, residual, mask)
    gamma = as_norm_parameter(backend, "gamma", gamma, shape[-1])
    if is_layernorm:
        beta = as_norm_parameter(backend, "beta", beta, shape[-1])
    buffer = get_output_buffer(backend, out, shape, dtype, (), operands)
    residual_sum = backend.empty(shape, dtype) if with_sum else None
    if get_size(x):
        x, residual = as_rows(backend, x), as_rows(backend, residual)
        rows, sum_rows = as_rows(backend, buffer), as_rows(backend, residual_sum)
        if not is_layernorm:
            stats = backend._add_rmsnorm(x, residual, gamma, eps, mask, sum_rows, rows)
        elif with_sum:
            stats = backend._add_layernorm_sum(x, residual, gamma, beta, eps, mask, sum_rows, rows)
        else:
            stats = backend._add_layernorm(x, residual, gamma, beta, eps, rows)
        if len(shape) != 2:
            stats = reshape_view(stats, replace_last_dim(shape, 2))
    else:
        stats = backend.zeros(replace_last_dim(shape, 2), FLOAT64)
    y = copy_to_out(backend, buffer, out)
    return (y, residual_sum, stats) if with_sum else (y, stats)


@cython.cfunc
def _normalize_grad(
    backend: Backend,
    is_layernorm: cython.bint,
    dy: Array,
    x: Array,
    residual: Array,
    gamma: Array,
    stats: Array,
    dsum: Array,
    mask: Any,
    separate: cython.bint,
) -> Any:
    """Return `(dx, dresidual, dgamma)`, and `dbeta` if `is_layernorm`."""
    dy, x, gamma, residual, dsum = as_float_operands(
        backend, "dy x gamma residual dsum", (dy, x, gamma, residual, dsum), 2
    )
    shape, dtype = get_shape(x), get_dtype(x)
    residual = _check_residual(backend, x, shape, residual, mask)
    gamma_vector = as_norm_parameter(backend, "gamma", gamma, shape[-1])
    require_shape("dy", dy, shape)
    if dsum is not None:
        require_shape("dsum", dsum, shape)
    (stats,) = as_float_operands(backend, "stats", (stats,))
    if is_float32(get_dtype(stats)) or not has_shape(stats, replace_last_dim(shape, 2)):
        raise ValueError(
            f"stats must be the float64 array of shape {replace_last_dim(shape, 2)} that the"
            f" forward call returned, got {stats.dtype} of shape {stats.shape}"
        )
    separate |= mask is not None
    if get_size(x):
        hook = backend._add_layernorm_sum_grad if is_layernorm else backend._add_rmsnorm_grad
        grads = hook(
            as_rows(backend, dy),
            as_rows(backend, dsum),
            as_rows(backend, x),
            as_rows(backend, residual),
            gamma_vector,
            as_rows(backend, as_contiguous(backend, stats)),
            mask,
            separate,
        )
        dx, dresidual, dgamma, dbeta = grads[0], grads[1], grads[2], grads[-1]
    else:
        dx, dresidual = backend.empty(shape, dtype), backend.empty(shape, dtype)
        dgamma, dbeta = backend.zeros(shape[-1:], dtype), backend.zeros(shape[-1:], dtype)
    if len(shape) != 2:
        dx = reshape_view(dx, shape)
        dresidual = reshape_view(dresidual, shape) if separate else None
    if get_ndim(gamma) != 1:
        dgamma, dbeta = dgamma.reshape(gamma.shape), dbeta.reshape(gamma.shape)
    if not separate:
        dresidual = dx
    return (dx, dresidual, dgamma, dbeta) if is_layernorm else (dx, dresidual, dgamma)


@cython.cfunc
def _check_residual(
    backend: Backend, x: Array, shape: tuple[int, ...], residual: Array, mask: Any
) -> Array:
    """Validate the summands of `dropout(x) + residual`, and broadcast `residual` to `shape`."""
    require_min_ndim("x", x, 1)
    if mask is not None:
        require_dropout_mask("dropout", mask)
    if residual is None or has_shape(residual, shape):
        return residual
    require_broadcast("residual", residual, shape)
    return broadcast_to(backend, residual, shape)


@cython.ccall
def as_norm_parameter(backend: Backend, name: str, x: Array, width: Any) -> Array:
    """Return `gamma` or `beta` as a contiguous vector."""
    if not has_shape(x, (width,)):
        if not has_shape(x, (1, width)):
            raise ValueError(f"{name} must have shape ({width},) or (1, {width}), got {x.shape}")
        x = x[0]
    return as_contiguous(backend, x)
