"""Layer normalization and RMS normalization of a sum."""

from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ..backend import Array, Backend
from .dropout import apply_dropout, create_mask, generate_seed
from .op import Context, Grads, Saved, define_op


@overload
def add_layernorm(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    *,
    eps: float = ...,
    dropout: float = ...,
    return_sum: Literal[False] = ...,
) -> Tensor: ...
@overload
def add_layernorm(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    *,
    eps: float = ...,
    dropout: float = ...,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def add_layernorm(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    *,
    eps: float = 1e-5,
    dropout: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Layer normalization of `s = dropout(x) + residual` over the last axis.

    The arguments are those of `backendops.add_layernorm`, and `dropout` is always active.
    """
    seed = generate_seed("dropout", dropout) if dropout else None
    outputs = _add_layernorm(x, residual, gamma, beta, seed, eps, dropout, return_sum)
    return outputs[:2] if return_sum else outputs[0]


@overload
def add_rmsnorm(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    *,
    eps: float = ...,
    dropout: float = ...,
    return_sum: Literal[False] = ...,
) -> Tensor: ...
@overload
def add_rmsnorm(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    *,
    eps: float = ...,
    dropout: float = ...,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def add_rmsnorm(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    *,
    eps: float = 1e-6,
    dropout: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """RMS normalization of `s = dropout(x) + residual` over the last axis.

    The arguments are those of `backendops.add_rmsnorm`, and `dropout` is always active.
    """
    seed = generate_seed("dropout", dropout) if dropout else None
    outputs = _add_rmsnorm(x, residual, gamma, None, seed, eps, dropout, return_sum)
    return outputs[:2] if return_sum else outputs[0]


def _compute_layernorm(
    backend: Backend, x: Array, residual: Array, gamma: Array, beta: Array, seed: Array,
    eps: float, p: float, return_sum: bool,
) -> tuple[Array, ...]:  # fmt: skip
    if seed is None and not return_sum:
        y, stats = backend.add_layernorm(x, residual, gamma, beta, eps=eps)
        return y, None, stats
    mask = create_mask(seed, p)
    return backend.add_layernorm_sum(x, residual, gamma, beta, eps=eps, dropout=mask)


def _compute_rmsnorm(
    backend: Backend, x: Array, residual: Array, gamma: Array, beta: None, seed: Array,
    eps: float, p: float, return_sum: bool,
) -> tuple[Array, ...]:  # fmt: skip
    if seed is None and not return_sum:
        y, stats = backend.add_rmsnorm(x, residual, gamma, eps=eps)
        return y, None, stats
    return backend.add_rmsnorm_sum(x, residual, gamma, eps=eps, dropout=create_mask(seed, p))


def _create_outputs(
    x: Tensor, residual: Any, gamma: Tensor, beta: Any, seed: Any, eps: float, p: float,
    return_sum: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    residual_sum = None if seed is None and not return_sum else x.new_empty(x.shape)
    return x.new_empty(x.shape), residual_sum, x.new_empty((*x.shape[:-1], 2), dtype=torch.float64)


def _save_summands(
    ctx: Context, outputs: Any, x: Tensor, residual: Any, gamma: Tensor, beta: Any, seed: Any,
    *settings: Any,
) -> Saved:  # fmt: skip
    _, residual_sum, stats = outputs
    ctx.beta_ndim = None if beta is None else beta.ndim
    if residual_sum is None:
        return x, residual, gamma, stats, seed
    return residual_sum, None, gamma, stats, seed


def _compute_grads(
    ctx: Context, dy: Any, dsum: Any, x: Tensor, residual: Any, gamma: Tensor, stats: Tensor,
    seed: Any, eps: float, p: float, return_sum: bool,
) -> Grads:  # fmt: skip
    dgamma = dbeta = None
    if dy is None:
        dx, dresidual = dsum if seed is None else apply_dropout(dsum, seed, p, []), dsum
    else:
        is_centered = ctx.beta_ndim is not None
        dx, dresidual, dgamma, dbeta = _add_norm_grad(
            dy, dsum, x, residual, gamma, stats, seed, p, is_centered
        )
        if is_centered and ctx.beta_ndim != dbeta.ndim:
            dbeta = dbeta.view(-1) if ctx.beta_ndim == 1 else dbeta[None]
    if not ctx.needs_input_grad[1]:
        return dx, None, dgamma, dbeta
    return dx, dx if dresidual is None else dresidual, dgamma, dbeta


def _compute_norm_grad(
    backend: Backend, dy: Array, dsum: Array, x: Array, residual: Array, gamma: Array, stats: Array,
    seed: Array, p: float, is_centered: bool,
) -> tuple[Array, ...]:  # fmt: skip
    """Return `(dx, dresidual, dgamma, dbeta)`. Without dropout `dresidual` is None, for `dx`."""
    method = backend.add_layernorm_sum_grad if is_centered else backend.add_rmsnorm_sum_grad
    grads = method(dy, x, residual, gamma, stats, dsum=dsum, dropout=create_mask(seed, p))
    dresidual = None if seed is None else grads[1]
    return grads[0], dresidual, grads[2], grads[-1] if is_centered else None


def _create_grads(
    dy: Tensor, dsum: Any, x: Tensor, residual: Any, gamma: Tensor, stats: Tensor, seed: Any,
    p: float, is_centered: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    dresidual = None if seed is None else x.new_empty(x.shape)
    dbeta = x.new_empty(gamma.shape) if is_centered else None
    return x.new_empty(x.shape), dresidual, x.new_empty(gamma.shape), dbeta


_add_norm_grad = define_op(
    "add_norm_grad(Tensor dy, Tensor? dsum, Tensor x, Tensor? residual, Tensor gamma, Tensor stats,"
    " Tensor? seed, float p, bool is_centered) -> (Tensor, Tensor?, Tensor, Tensor?)",
    _compute_norm_grad,
    fake=_create_grads,
)
# Both norms have one signature, and return `(y, sum, stats)`. An RMS norm's `beta` is None.
_SIGNATURE = (
    "(Tensor x, Tensor? residual, Tensor gamma, Tensor? beta, Tensor? seed, float eps, float p,"
    " bool return_sum) -> (Tensor, Tensor?, Tensor)"
)
_define_norm = partial(
    define_op, fake=_create_outputs, save=_save_summands, backward=_compute_grads, result_count=2
)
_add_layernorm = _define_norm(f"add_layernorm{_SIGNATURE}", _compute_layernorm)
_add_rmsnorm = _define_norm(f"add_rmsnorm{_SIGNATURE}", _compute_rmsnorm)
