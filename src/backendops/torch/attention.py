"""Scaled dot-product attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backend import Array, Backend
from .dropout import create_mask, generate_seed
from .op import Context, Grads, Saved, define_op, get_precision
from .operands import Integers, call_upcast, convert_integers, needs_grad


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Integers | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    bias: Tensor | None = None,
    offset: int | Integers | None = None,
    window: int | None = None,
    cu_seqlens: Integers | None = None,
) -> Tensor:
    """`dropout(softmax(scale * q @ k.T + bias)) @ v` on `(..., length, dim)` operands.

    The arguments are those of `backendops.attention`, and `dropout` is always active. A float16 `k`
    and `v` are read in place. If `q` is a transposed `(..., length, heads, dim)`, so is the result.
    """
    offsets = None
    if offset is not None and not isinstance(offset, (int, torch.SymInt)):
        offset, offsets = None, convert_integers(offset)
    if mask is not None:
        mask = convert_integers(mask)
    if cu_seqlens is not None:
        cu_seqlens = convert_integers(cu_seqlens)
    seed = generate_seed("dropout", dropout) if dropout else None
    needs_stats = torch.is_grad_enabled() and (
        needs_grad(q) or needs_grad(k) or needs_grad(v) or needs_grad(bias)
    )
    return _attention(
        q, k, v, bias, mask, offsets, cu_seqlens, seed, causal, scale, dropout, offset, window,
        get_precision(), needs_stats,
    )[0]  # fmt: skip


def create_like_heads(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Return an empty tensor, stored as `(..., length, heads, dim)` if `x` is."""
    if x.ndim > 2 and 0 < x.stride(-3) < x.stride(-2):
        return x.new_empty((*shape[:-3], shape[-2], shape[-3], shape[-1])).transpose(-2, -3)
    return x.new_empty(shape)


def _compute_attention(
    backend: Backend, q: Array, k: Array, v: Array, bias: Array, mask: Array, offsets: Array,
    cu_seqlens: Array, seed: Array, causal: bool, scale: float | None, p: float,
    offset: int | None, window: int | None, precision: str, needs_stats: bool,
) -> tuple[Array, Array | None]:  # fmt: skip
    """Return `(y, stats)`. Requested `stats` are NaN if the backend computes none."""
    outputs = backend.attention(
        q, k, v, mask=mask, causal=causal, scale=scale, dropout=create_mask(seed, p), bias=bias,
        offset=offset if offsets is None else offsets, window=window, cu_seqlens=cu_seqlens,
        precision=precision, return_stats=needs_stats,
    )  # fmt: skip
    if not needs_stats:
        return outputs, None
    y, stats = outputs
    if stats is None:  # the outputs must be those of `_create_outputs` on every backend
        stats = backend.empty((*y.shape[:-1], 2), y.dtype)
        stats.fill(math.nan)
    return y, stats


def _create_outputs(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> tuple[Tensor, Tensor | None]:
    batches = [q.shape[:-2], k.shape[:-2], v.shape[:-2]]
    if q.ndim > 2 and q.shape[-3] != 1:  # `k` and `v` may have fewer heads
        batches[1:] = [(*batch[:-1], 1) for batch in batches[1:]]
    rows = (*torch.broadcast_shapes(*batches), q.shape[-2])
    return create_like_heads(q, (*rows, v.shape[-1])), q.new_empty((*rows, 2)) if args[-1] else None


def _upcast_except_cache(
    function: Callable[..., Any],
    cast_count: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Any,
    *args: Any,
) -> Any:
    """`call_upcast`, but the backend reads a float16 `k` and `v` in place."""
    if not (k.dtype is v.dtype is torch.float16 and q.dtype in (torch.float16, torch.float32)):
        return call_upcast(function, cast_count, q, k, v, bias, *args)
    if q.dtype is torch.float32 and bias is None:
        return function(q, k, v, bias, *args)
    return call_upcast(lambda q, *args: function(q, k, v, *args), cast_count, q, bias, *args)


def _save_outputs_and_operands(ctx: Context, outputs: Any, *args: Any) -> Saved:
    return *outputs, *args[:8]


def _compute_grads(ctx: Context, dy: Tensor, *args: Any) -> Grads:
    return _attention_grad(dy, *args[:-1], ctx.needs_input_grad[3])


def _compute_attention_grad(
    backend: Backend, dy: Array, y: Array, stats: Array, q: Array, k: Array, v: Array, bias: Array,
    mask: Array, offsets: Array, cu_seqlens: Array, seed: Array, causal: bool, scale: float | None,
    p: float, offset: int | None, window: int | None, precision: str, bias_grad: bool,
) -> tuple[Array, ...]:  # fmt: skip
    if stats is not None and (not stats.size or math.isnan(stats.flat[0])):
        stats = None
    grads = backend.attention_grad(
        dy, q, k, v, mask=mask, causal=causal, scale=scale, dropout=create_mask(seed, p), bias=bias,
        offset=offset if offsets is None else offsets, window=window, cu_seqlens=cu_seqlens,
        bias_grad=bias_grad, precision=precision, y=y, stats=stats,
    )  # fmt: skip
    return (*grads, None) if bias is None else grads


def _create_grads(
    dy: Tensor, y: Tensor, stats: Any, q: Tensor, k: Tensor, v: Tensor, bias: Any, *args: Any
) -> tuple[Tensor | None, ...]:
    dbias = bias.new_empty(bias.shape) if args[-1] else None
    return *[create_like_heads(x, x.shape) for x in (q, k, v)], dbias


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, Tensor? offsets, Tensor? cu_seqlens,"
    " Tensor? seed, bool causal, float? scale, float p, SymInt? offset, SymInt? window,"
    " str precision"
)
_attention_grad = define_op(
    f"attention_grad(Tensor dy, Tensor y, Tensor? stats, {_ARGUMENTS}, bool bias_grad)"
    " -> (Tensor, Tensor, Tensor, Tensor?)",
    _compute_attention_grad,
    fake=_create_grads,
    is_contiguous=False,
)
_attention = define_op(
    f"attention({_ARGUMENTS}, bool needs_stats) -> (Tensor, Tensor?)",
    _compute_attention,
    fake=_create_outputs,
    save=_save_outputs_and_operands,
    backward=_compute_grads,
    is_contiguous=False,
    upcast=_upcast_except_cache,
)
