"""The default implementation of attention, one block of queries at a time.

Only one block's scores exist, so memory is linear in the length, and under `causal` a block stops
at its last unmasked key. The query heads that share a KV head are stacked as the rows of one
GEMM, so keys and values are read in place. All arithmetic is done by hooks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .arguments import Array
from .base import BackendBase
from .dropout import DropoutMask, generate_random_bits
from .dtypes import FLOAT64, FLOAT_DTYPES, ignore_float_errors
from .operands import broadcast_to
from .reduction import sum_to_shape

if TYPE_CHECKING:
    from . import AttentionSettings, Backend

_MIN_ROWS = 64  # with fewer, a GEMM is bound by reading the keys
_MIN_CAUSAL_ROWS = 256  # with fewer, the extra calls cost more than the masked scores
_CAUSAL_BLOCKS = 8  # enough to skip 7/8 of the masked scores


class ScoreBlock(NamedTuple):
    """A block `(..., rows, columns)` of the scores: some queries, against the first keys."""

    mask: Array | None
    """A view in the block's shape, at any strides. So is `bias`."""
    bias: Array | None
    diagonal: int | None
    """If causal, row `i` attends to columns 0 to `diagonal + i`. It may be negative."""
    dropout: DropoutMask | None
    """Element `(n, i, j)` uses its random value `(n*queries + first_query + i)*keys + j`."""
    first_query: int
    queries: int
    keys: int


class ScoreOrigin(NamedTuple):
    """The location of a call's scores inside larger ones, in which dropout is indexed."""

    start: int
    """The flat index of the call's first score in the larger ones, `(..., queries, keys)`."""
    queries: int
    keys: int


class AttentionBlockOps(BackendBase):
    scores_per_block: int | None = None
    """The number of scores in a block. None means 2**20 on the host, and 2**26 on a device."""

    def _block_softmax(self: Backend, scores: Array, block: ScoreBlock, dropped: Array) -> None:
        """Convert C-contiguous `scores` to probabilities in place, applying the bias and masks.

        With dropout, also write its result to `dropped`, which may be `scores`.
        """
        mask = block.mask
        rows, columns = scores.shape[-2:]
        if block.bias is not None:
            self._add(scores, block.bias, scores)
            mask = _combine_masks(mask, block.bias != -math.inf)
        if block.diagonal:
            triangle = self.xp.tri(rows, columns, block.diagonal, dtype=bool)
            mask = _combine_masks(mask, broadcast_to(self, triangle, scores.shape))
        self._masked_softmax(scores, mask, block.diagonal == 0)
        if block.dropout is None:
            return
        if (rows, columns) == (block.queries, block.keys):
            self._dropout(scores, block.dropout, dropped)
        else:
            origin = ScoreOrigin(0, block.queries, block.keys)
            _apply_dropout(self, scores, block.dropout, origin, block.first_query, dropped)

    def _block_softmax_at(
        self: Backend, scores: Array, block: ScoreBlock, origin: ScoreOrigin, dropped: Array
    ) -> None:
        """`_block_softmax`, with dropout indexed from `origin`, in larger scores than `block`'s."""
        self._block_softmax(scores, block._replace(dropout=None), scores)
        if block.dropout is not None:
            _apply_dropout(self, scores, block.dropout, origin, block.first_query, dropped)

    @ignore_float_errors
    def _masked_softmax(self, scores: Array, mask: Array | None, causal: bool) -> None:
        """Convert C-contiguous `scores` to probabilities in place. A fully masked row is zeros.

        `mask` is None or has their shape. With `causal`, row `i` attends to columns 0 to `i`.
        """
        xp = self.xp
        if mask is not None:
            xp.copyto(scores, -math.inf, where=~mask)
        if causal:
            xp.copyto(scores, -math.inf, where=~xp.tri(*scores.shape[-2:], dtype=bool))
        # A row of -inf is shifted by a finite number, and its sum of 0 divides by 1.
        scores -= xp.maximum(
            scores.max(axis=-1, keepdims=True), float(FLOAT_DTYPES[scores.dtype].min)
        )
        xp.exp(scores, out=scores)
        row_sum = scores.sum(axis=-1, keepdims=True, dtype=FLOAT64)
        scores /= xp.maximum(row_sum, 1).astype(scores.dtype)

    @ignore_float_errors
    def _block_softmax_grad(self, dweights: Array, weights: Array, dropped: Array) -> None:
        """Convert `dweights`, the gradient of `dropped`, to that of the scores, in place.

        All are C-contiguous. `weights` holds the probabilities; where one is 0, `dweights` may be
        NaN and is ignored.
        """
        dweights *= dropped
        self.xp.copyto(dweights, 0, where=weights == 0)
        row_sum = dweights.sum(axis=-1, keepdims=True, dtype=FLOAT64)
        dweights -= weights * row_sum.astype(weights.dtype)

    def _weighted_sum(
        self: Backend, weights: Array, values: Array, alpha: float, out: Array
    ) -> None:
        """`out = alpha * weights @ values`, where a row of `values` with no weight may be NaN.

        `weights` is C-contiguous, or such an array with its last two axes swapped. The three have
        the same batch axes.
        """
        if self.array_type is not np.ndarray:  # on a device, reading the result would synchronize
            used = (weights != 0).any(axis=-2)[..., None]
            self._addmm_batch(weights, self.xp.where(used, values, 0), None, alpha, 0.0, out)
            return
        self._addmm_batch(weights, values, None, alpha, 0.0, out)
        if np.isfinite(out[..., 0, :]).all():  # a non-finite value propagates to every row
            return
        finite, clean = np.isfinite(values), self.empty(out.shape, out.dtype)
        self._addmm_batch(weights, np.where(finite, values, 0), None, alpha, 0.0, clean)
        non_finite_count = (weights != 0).astype(out.dtype) @ (~finite).astype(out.dtype)
        np.copyto(out, clean, where=non_finite_count == 0)


def compute_attention(
    backend: Backend,
    q: Array,
    k: Array,
    v: Array,
    settings: AttentionSettings,
    bias: Array | None,
    offset: int,
    origin: ScoreOrigin | None = None,
) -> Array:
    """The default `_attention`."""
    y = backend.empty(q.shape[:-1] + v.shape[-1:], q.dtype)  # allocated first, to fail early
    q, k, scale = _remove_zero_scale(backend, q, k, settings.scale)
    for rows, columns, block in _iterate_blocks(backend, q, k, settings, bias, offset):
        keys = _slice_rows(k, columns)
        probabilities = _compute_scores(backend, _slice_rows(q, rows), keys, scale)
        _compute_probabilities(backend, probabilities, block, origin, probabilities)
        _multiply_by_values(
            backend, probabilities, _slice_rows(v, columns), 1.0, block, _slice_rows(y, rows)
        )
        del probabilities  # before the next block is allocated
    return y


def compute_attention_grad(
    backend: Backend,
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    settings: AttentionSettings,
    bias: Array | None,
    offset: int,
    dbias: Array | None,
    origin: ScoreOrigin | None = None,
) -> tuple[Array, Array, Array]:
    """The default `_attention_grad`."""
    dq, dk, dv = backend.empty(q.shape, q.dtype), None, None
    q, k, scale = _remove_zero_scale(backend, q, k, settings.scale)
    for rows, columns, block in _iterate_blocks(backend, q, k, settings, bias, offset):
        queries, dy_block, keys = (
            _slice_rows(q, rows),
            _slice_rows(dy, rows),
            _slice_rows(k, columns),
        )
        dropped = probabilities = _compute_scores(backend, queries, keys, scale)
        if block.dropout is not None:
            dropped = backend.empty(probabilities.shape, probabilities.dtype)
        _compute_probabilities(backend, probabilities, block, origin, dropped)
        dv = _accumulate_kv_grad(backend, dv, v, dropped, dy_block, 1.0)
        dscores = _compute_scores(backend, dy_block, _slice_rows(v, columns), 1.0)
        backend._block_softmax_grad(dscores, probabilities, dropped)
        del probabilities, dropped
        _multiply_by_values(backend, dscores, keys, scale, block, _slice_rows(dq, rows))
        dk = _accumulate_kv_grad(
            backend, dk, k, dscores, queries, scale, _may_have_fully_masked_row(block)
        )
        if dbias is not None:
            view = dbias[..., rows if dbias.shape[-2] > 1 else slice(None), columns]
            backend._add(view, sum_to_shape(backend, dscores, view.shape), view)
        del dscores
    return dq, dk, dv


def _remove_zero_scale(
    backend: Backend, q: Array, k: Array, scale: float
) -> tuple[Array, Array, float]:
    """Return operands with the same scores and a nonzero scale, which GEMM hooks require."""
    if scale:
        return q, k, scale
    return backend.zeros(q.shape, q.dtype), backend.zeros(k.shape, k.dtype), 1.0


def _iterate_blocks(
    backend: Backend,
    q: Array,
    k: Array,
    settings: AttentionSettings,
    bias: Array | None,
    offset: int,
) -> Iterator[tuple[slice, slice, ScoreBlock]]:
    """Yield `(query slice, key slice, block)`, widest first, so that later ones reuse memory."""
    mask, causal, _, dropout = settings
    queries, keys = q.shape[-2], k.shape[-2]
    on_host = backend.array_type is np.ndarray
    limit = backend.scores_per_block or (2**20 if on_host else 2**26)
    max_rows = max(limit // (math.prod(q.shape[:-2]) * keys), _MIN_ROWS)
    if causal:
        # On a device, launch overhead dominates a block of less than half the limit.
        min_rows = _MIN_CAUSAL_ROWS if on_host else max(_MIN_CAUSAL_ROWS, max_rows // 2)
        max_rows = min(max_rows, max(math.ceil(queries / _CAUSAL_BLOCKS), min_rows))
    block_rows = (
        max_rows
        if queries <= max_rows
        else 8 * math.ceil(queries / math.ceil(queries / max_rows) / 8)
    )
    for first in reversed(range(0, queries, block_rows)):
        rows = slice(first, min(first + block_rows, queries))
        columns = slice(0, min(max(offset + rows.stop, 1), keys) if causal else keys)
        block = ScoreBlock(
            None if mask is None else mask[..., rows, columns],
            None if bias is None else bias[..., rows, columns],
            offset + first if causal else None,
            *(dropout, first, queries, keys),
        )
        yield rows, columns, block


def _slice_rows(x: Array, rows: slice) -> Array:
    return x if rows.stop - rows.start == x.shape[-2] else x[..., rows, :]


def _stack_head_groups(backend: Backend, x: Array, keys: Array) -> Array:
    """Reshape `x`, which has the query heads, to one matrix for each KV head."""
    shape = x.shape
    if len(shape) == 2 or shape[-3] == keys.shape[-3]:
        return x
    return backend.reshape(x, (*keys.shape[:-2], -1, shape[-1]))


def _compute_scores(backend: Backend, queries: Array, keys: Array, alpha: float) -> Array:
    """`alpha * queries @ keys.T` for each query head."""
    scores = backend.empty((*queries.shape[:-1], keys.shape[-2]), queries.dtype)
    left, out = (
        _stack_head_groups(backend, queries, keys),
        _stack_head_groups(backend, scores, keys),
    )
    backend._addmm_batch(left, keys.swapaxes(-1, -2), None, alpha, 0.0, out)
    return scores


def _compute_probabilities(
    backend: Backend, scores: Array, block: ScoreBlock, origin: ScoreOrigin | None, dropped: Array
) -> None:
    """`_block_softmax`, with dropout indexed from `origin` unless that is None."""
    if origin is None or block.dropout is None:
        backend._block_softmax(scores, block, dropped)
    else:
        backend._block_softmax_at(scores, block, origin, dropped)


def _multiply_by_values(
    backend: Backend,
    coefficients: Array,
    values: Array,
    alpha: float,
    block: ScoreBlock,
    view: Array,
) -> None:
    """`view = alpha * coefficients @ values` for each query head."""
    buffer = view if view.flags.c_contiguous else backend.empty(view.shape, view.dtype)
    coefficients, out = (
        _stack_head_groups(backend, coefficients, values),
        _stack_head_groups(backend, buffer, values),
    )
    if block.mask is None and block.bias is None and block.diagonal is None:
        backend._addmm_batch(coefficients, values, None, alpha, 0.0, out)
    else:
        backend._weighted_sum(coefficients, values, alpha, out)
    if buffer is not view:
        backend._copy(buffer, view)


def _may_have_fully_masked_row(block: ScoreBlock) -> bool:
    """Whether some query may attend to no key. It may then hold NaN, as padding does."""
    return block.mask is not None or block.bias is not None or (block.diagonal or 0) < 0


def _accumulate_kv_grad(
    backend: Backend,
    accumulator: Array | None,
    keys: Array,
    coefficients: Array,
    rows: Array,
    alpha: float,
    skips_zeros: bool = False,
) -> Array:
    """Return the gradient of `keys`: `accumulator` or 0, plus `alpha * coefficients.T @ rows`."""
    left, right = (
        _stack_head_groups(backend, coefficients, keys).swapaxes(-1, -2),
        _stack_head_groups(backend, rows, keys),
    )
    columns = coefficients.shape[-1]
    covers_all_keys = columns == keys.shape[-2]
    if covers_all_keys and accumulator is not None and not skips_zeros:
        backend._addmm_batch(left, right, accumulator, alpha, 1.0, accumulator)
        return accumulator
    out = backend.empty((*keys.shape[:-2], columns, keys.shape[-1]), keys.dtype)
    if skips_zeros:
        backend._weighted_sum(left, right, alpha, out)
    else:
        backend._addmm_batch(left, right, None, alpha, 0.0, out)
    if accumulator is None and covers_all_keys:
        return out
    accumulator = backend.zeros(keys.shape, keys.dtype) if accumulator is None else accumulator
    view = accumulator[..., :columns, :]
    backend._add(view, out, view)
    return accumulator


def _combine_masks(mask: Array | None, other: Array) -> Array:
    return other if mask is None else mask & other


def _apply_dropout(
    backend: Backend,
    scores: Array,
    dropout: DropoutMask,
    origin: ScoreOrigin,
    first_query: int,
    out: Array,
) -> None:
    """`out = dropout(scores)` for one block. A row may start inside a Philox group of eight."""
    xp = backend.xp
    *batch, rows, columns = scores.shape
    row_indices = xp.arange(math.prod(batch))[:, None] * origin.queries + xp.arange(rows)
    starts = origin.start + (first_query + row_indices.ravel()) * origin.keys
    groups = starts[:, None] // 8 + xp.arange(columns // 8 + 2)
    random_bits = generate_random_bits(xp, dropout, groups.astype(xp.uint64).ravel()).reshape(
        len(starts), -1
    )
    random_bits = xp.take_along_axis(random_bits, starts[:, None] % 8 + xp.arange(columns), axis=1)
    multipliers = (random_bits >= dropout.threshold).astype(scores.dtype) * dropout.scale
    backend._mul(scores, multipliers.reshape(scores.shape), out)
