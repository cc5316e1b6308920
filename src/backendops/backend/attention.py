"""Scaled dot-product attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.backendops.backend.arguments import require_shape
from cython.cimports.backendops.backend.arrays import (
    count_rows,
    get_dtype,
    get_shape,
    get_size,
    replace_last_dim,
)
from cython.cimports.backendops.backend.attention_arguments import (
    broadcast_batch,
    check_float16_cache,
    check_positions,
    check_saved,
    check_settings,
    is_bfloat16_cache,
    is_float16,
)
from cython.cimports.backendops.backend.operands import as_float_operands
from cython.cimports.numpy import import_array

from .arguments import Array, Shape
from .attention_blocks import compute_attention, compute_attention_grad
from .attention_settings import AttentionPositions, AttentionSettings
from .base import BackendBase
from .dropout import DropoutMask
from .matmul import select_gemm_backend
from .reduction import MAX_BROADCAST_GRAD_SIZE, sum_to_shape

if TYPE_CHECKING:
    from . import Backend

import_array()


@cython.annotation_typing(False)
class AttentionOps(BackendBase):
    def attention(
        self: Backend,
        q: Array,
        k: Array,
        v: Array,
        *,
        mask: Array | None = None,
        causal: bool = False,
        scale: float | None = None,
        dropout: DropoutMask | None = None,
        bias: Array | None = None,
        offset: int | Sequence[int] | Array | None = None,
        window: int | None = None,
        cu_seqlens: Sequence[int] | Array | None = None,
        precision: str = "float32",
        return_stats: bool = False,
    ) -> Array:
        """`dropout(softmax(scale * q @ k.T + bias)) @ v`, in any layout.

        The arguments are those of `backendops.attention`, but `dropout` is a `DropoutMask`, and
        `precision` replaces `use_precision`. `k` and `v` may both be float16 if `q` is float32.

        With `return_stats` it returns `(y, stats)`, both for `attention_grad`. `stats` is None if
        the backend would not use it. Otherwise it is each query's logsumexp in two parts,
        `(..., queries, 2)`: a shift, and the sum of `exp(score - shift)`.
        """
        is_bfloat16 = is_bfloat16_cache(self, q, k, v)
        if is_bfloat16:
            q, bias = as_float_operands(self, "q bias", (q, bias), 1)
        elif is_float16(self, "k", k):
            q, bias = as_float_operands(self, "q bias", (q, bias), 1)
            k, v = check_float16_cache(self, q, k, v)
        else:
            q, k, v, bias = as_float_operands(self, "q k v bias", (q, k, v, bias), 1)
        q, k, v = broadcast_batch(self, q, k, v)
        q_shape, k_shape = get_shape(q), get_shape(k)
        causal, positions = check_positions(
            self, q_shape, k_shape, causal, offset, window, cu_seqlens
        )
        settings, bias = check_settings(self, q_shape, k_shape, mask, causal, scale, dropout, bias)
        compute_backend = select_gemm_backend(
            self, precision, get_dtype(q), count_rows(q_shape), k_shape
        )
        if _is_result_zero(q, v, positions):
            results = self.zeros(replace_last_dim(q.shape, v.shape[-1]), q.dtype), None
        elif is_bfloat16:
            results = compute_backend._attention_bfloat16(
                q, k, v, settings, bias, positions, bool(return_stats)
            )
        else:
            results = compute_backend._attention_forward(
                q, k, v, settings, bias, positions, bool(return_stats)
            )
        return results if return_stats else results[0]

    def attention_grad(
        self: Backend,
        dy: Array,
        q: Array,
        k: Array,
        v: Array,
        *,
        mask: Array | None = None,
        causal: bool = False,
        scale: float | None = None,
        dropout: DropoutMask | None = None,
        bias: Array | None = None,
        offset: int | Sequence[int] | Array | None = None,
        window: int | None = None,
        cu_seqlens: Sequence[int] | Array | None = None,
        bias_grad: bool = True,
        precision: str = "float32",
        y: Array | None = None,
        stats: Array | None = None,
    ) -> tuple[Array, ...]:
        """Returns `(dq, dk, dv)`, given the result's gradient and the arguments of `attention`.

        With a `bias` it returns `(dq, dk, dv, dbias)`, where `dbias` is None unless `bias_grad`.
        The attention probabilities are recomputed rather than stored. That is faster given `y` and
        `stats`, the unmodified results of `attention` with `return_stats`.
        """
        operands = as_float_operands(self, "dy q k v bias", (dy, q, k, v, bias), 1)
        dy, original_q, original_k, original_v, bias = operands
        q, k, v = broadcast_batch(self, original_q, original_k, original_v)
        q_shape, k_shape = get_shape(q), get_shape(k)
        causal, positions = check_positions(
            self, q_shape, k_shape, causal, offset, window, cu_seqlens
        )
        settings, bias_view = check_settings(
            self, q_shape, k_shape, mask, causal, scale, dropout, bias
        )
        compute_backend = select_gemm_backend(
            self, precision, get_dtype(q), count_rows(q_shape), k_shape
        )
        require_shape("dy", dy, replace_last_dim(q_shape, get_shape(v)[-1]))
        y, stats = check_saved(self, dy, y, stats)
        dbias = None
        if bias is not None and bias_grad:
            dbias = self.zeros((1,) * (q.ndim - bias.ndim) + bias.shape, q.dtype)
        arguments = dy, q, k, v, settings, bias_view, positions, y, stats, dbias
        if _is_result_zero(q, v, positions):
            dq, dk, dv = [self.zeros(x.shape, x.dtype) for x in operands[1:4]]
        elif q is original_q and k is original_k and v is original_v:
            dq, dk, dv = compute_backend._attention_backward(*arguments)
        else:
            shapes = [x.shape for x in operands[1:4]]
            dq, dk, dv = _compute_broadcast_grads(compute_backend, shapes, arguments)
        if bias is None:
            return dq, dk, dv
        return dq, dk, dv, None if dbias is None else dbias.reshape(bias.shape)

    def _attention(
        self: Backend,
        q: Array,
        k: Array,
        v: Array,
        settings: AttentionSettings,
        bias: Array | None = None,
        offset: int = 0,
    ) -> Array:
        """Return the result, in any layout.

        The operands have the same axes before -3. On that axis `k` and `v` may have fewer heads
        than `q`: query head `h` reads head `h // group`. `bias` is a view in the scores' shape.
        `offset` is 0 unless `settings.causal`, and lies between `-queries` and `keys`. A key that
        `mask`, `causal` or a bias of -inf masks for every query may hold NaN, to no effect.
        """
        return compute_attention(self, q, k, v, settings, bias, offset)

    def _attention_grad(
        self: Backend,
        dy: Array,
        q: Array,
        k: Array,
        v: Array,
        settings: AttentionSettings,
        bias: Array | None = None,
        offset: int = 0,
        dbias: Array | None = None,
    ) -> tuple[Array, Array, Array]:
        """Return `(dq, dk, dv)` in the shapes of `q`, `k` and `v`, in any layout.

        `dbias`, if requested, is C-contiguous zeros with as many axes as the scores. Add their
        gradient to it, summed over each axis where its length is 1.
        """
        return compute_attention_grad(self, dy, q, k, v, settings, bias, offset, dbias)


def _compute_broadcast_grads(
    backend: Backend, shapes: list[Shape], arguments: tuple[Any, ...]
) -> list[Array]:
    """Call `_attention_backward(*arguments)` on broadcast operands; sum its results to `shapes`.

    A large batch is processed in chunks, so that the gradient of shared keys is never fully
    expanded. Dropout prevents that, as its random bits are indexed across the entire batch.
    """
    dy, q, k, v, settings, bias, positions, _, _, dbias = arguments
    axes = range(0 if type(positions.offset) is int else 1, q.ndim - 3)  # offsets index axis 0
    shared_axes = [axis for axis in axes if 0 in (k.strides[axis], v.strides[axis])]
    kv_size = k.size + v.size
    if not shared_axes or settings.dropout is not None or kv_size <= MAX_BROADCAST_GRAD_SIZE:
        grads = backend._attention_backward(*arguments)
        return [sum_to_shape(backend, x, shape) for x, shape in zip(grads, shapes, strict=True)]
    axis = max(shared_axes, key=q.shape.__getitem__)
    chunk_size = max(1, MAX_BROADCAST_GRAD_SIZE * q.shape[axis] // kv_size)
    accumulators = [
        backend.zeros((1,) * (q.ndim - len(shape)) + shape, q.dtype) for shape in shapes
    ]
    for start in range(0, q.shape[axis], chunk_size):
        chunk = (slice(None),) * axis + (slice(start, start + chunk_size),)
        views = [
            x if x is None or x.shape[axis] == 1 else x[chunk]
            for x in (dy, q, k, v, settings.mask, bias, *accumulators, dbias)
        ]
        _accumulate_chunk_grads(backend, views, settings, positions)
    return [grad.reshape(shape) for grad, shape in zip(accumulators, shapes, strict=True)]


def _accumulate_chunk_grads(
    backend: Backend, views: list[Array], settings: AttentionSettings, positions: AttentionPositions
) -> None:
    dy, q, k, v, mask, bias, dq, dk, dv, dbias = views
    chunk_dbias = None if dbias is None else backend.zeros(dbias.shape, q.dtype)
    grads = backend._attention_backward(
        dy, q, k, v, settings._replace(mask=mask), bias, positions, None, None, chunk_dbias
    )
    for accumulator, grad in zip((dq, dk, dv, dbias), (*grads, chunk_dbias), strict=True):
        if accumulator is not None:
            backend.accumulate(accumulator, sum_to_shape(backend, grad, accumulator.shape))


@cython.cfunc
def _is_result_zero(q: Array, v: Array, positions: Any) -> cython.bint:
    """Whether there are no queries or values, or the causal mask covers every key."""
    if not (get_size(q) and get_size(v)):
        return True
    offset = positions.offset
    return type(offset) is int and offset < 0 and offset == -get_shape(q)[-2]
