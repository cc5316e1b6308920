"""The default `_attention_forward` and `_attention_backward`, on rectangles of the scores.

Packed sequences, per-row offsets and a sliding window each reduce to a list of segments. Scores
outside the segments are masked, and are never computed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .arguments import Array
from .attention_blocks import ScoreOrigin, compute_attention, compute_attention_grad
from .attention_settings import AttentionPositions, AttentionSettings
from .base import BackendBase
from .dtypes import widen_bfloat16
from .operands import broadcast_to, empty_like_heads, remove_broadcast
from .signatures import restore_default_hook

if TYPE_CHECKING:
    from . import Backend

# Queries per `_attention` call under a window. A device needs more to amortize its launches.
_HOST_TILE_QUERIES = 128
_DEVICE_TILE_QUERIES = 1024


class _Segment(NamedTuple):
    """A nonempty rectangle of the scores. Each slice has an explicit start and stop."""

    batch: slice | None
    """The indices of axis 0 of `q`, or None for all of them."""
    queries: slice
    keys: slice
    offset: int
    """If causal, query `i` of the segment attends to its keys up to `offset + i`. Nonnegative."""
    window: int | None
    """Unless None, it attends only to keys above `offset + i - window`."""

    def select_queries(self, x: Array) -> Array:
        """Return the segment's view of an array with the leading axes of `q`."""
        return (
            x[..., self.queries, :] if self.batch is None else x[self.batch, ..., self.queries, :]
        )

    def select_scores(self, x: Array | None) -> Array | None:
        """Return the segment's view of an array with the scores' axes, some perhaps of length 1."""
        if x is None:
            return None
        if self.batch is not None and x.shape[0] > 1:
            x = x[self.batch]
        queries = self.queries if x.shape[-2] > 1 else slice(None)
        return x[..., queries, self.keys if x.shape[-1] > 1 else slice(None)]

    def select_operands(
        self, q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None
    ) -> tuple[Any, ...]:
        """Return the segment's views of the arguments, in order."""
        batch, queries, keys, _, _ = self
        mask, bias = self.select_scores(mask), self.select_scores(bias)
        if batch is None:
            return q[..., queries, :], k[..., keys, :], v[..., keys, :], mask, bias
        kv_index = _get_kv_batch(batch, q, k), ..., keys, slice(None)
        return q[batch, ..., queries, :], k[kv_index], v[kv_index], mask, bias

    def get_origin(self, q: Array, k: Array) -> ScoreOrigin:
        """Return the segment's location in the scores of all of `q` and `k`."""
        first_head = 0 if self.batch is None else self.batch.start * math.prod(q.shape[1:-2])
        first_row = first_head * q.shape[-2] + self.queries.start
        return ScoreOrigin(first_row * k.shape[-2] + self.keys.start, q.shape[-2], k.shape[-2])


def _get_kv_batch(batch: slice, q: Array, k: Array) -> slice:
    """Convert a slice of axis 0 of `q` to one of `k`, which is shorter for grouped heads."""
    if len(q) == len(k):
        return batch
    group_size = len(q) // len(k)
    return slice(batch.start // group_size, -(-batch.stop // group_size))


class AttentionSegmentOps(BackendBase):
    def __init_subclass__(cls, **options: Any) -> None:
        """Restore the default hooks that call a subclass's `_attention` or `_attention_grad`."""
        super().__init_subclass__(**options)
        restore_default_hook(cls, AttentionSegmentOps, "_attention_forward", "_attention")
        restore_default_hook(cls, AttentionSegmentOps, "_attention_bfloat16", "_attention_forward")
        restore_default_hook(cls, AttentionSegmentOps, "_attention_backward", "_attention_grad")

    def _attention_forward(
        self: Backend,
        q: Array,
        k: Array,
        v: Array,
        settings: AttentionSettings,
        bias: Array | None,
        positions: AttentionPositions,
        needs_stats: bool,
    ) -> tuple[Array, Array | None]:
        """`_attention` at any `positions`. Return `(y, stats)`.

        `k` and `v` may both be float16 if `q` is float32. Dropout is indexed in the shape of all
        the scores. A NaN in one sequence or row must not reach another.

        `stats` may be None, and is unless `needs_stats`. Otherwise it is C-contiguous, of shape
        `(..., queries, 2)` and the dtype of `q`. It holds a finite shift near each query's maximum
        score, and the sum of `exp(score - shift)` before dropout. Both are 0 if no key is unmasked.
        """
        if _is_single_rectangle(positions) and k.dtype == q.dtype:
            return self._attention(q, k, v, settings, bias, positions.offset), None
        segments = _list_segments(self, q, k, settings.causal, positions)
        y, masks = _allocate_query_output(self, q, v.shape[-1], segments), _WindowMasks(self)
        for segment in segments:
            queries, keys, values, mask, segment_bias = segment.select_operands(
                q, k, v, settings.mask, bias
            )
            if keys.dtype != q.dtype:
                keys, values = keys.astype(q.dtype, order="C"), values.astype(q.dtype, order="C")
            segment_settings = settings._replace(mask=masks.combine(queries, keys, mask, segment))
            arguments = queries, keys, values, segment_settings, segment_bias, segment.offset
            if settings.dropout is None:
                result = self._attention(*arguments)
            else:
                result = compute_attention(self, *arguments, segment.get_origin(q, k))
            self._copy(result, segment.select_queries(y))
        return y, None

    def _attention_bfloat16(
        self: Backend,
        q: Array,
        k: Array,
        v: Array,
        settings: AttentionSettings,
        bias: Array | None,
        positions: AttentionPositions,
        needs_stats: bool,
    ) -> tuple[Array, Array | None]:
        """`_attention_forward` on the host, for a float32 `q` and a bfloat16 KV cache.

        `k` and `v` are uint16, and hold the upper 16 bits of each float32 value.
        """
        k, v = widen_bfloat16(k), widen_bfloat16(v)
        return self._attention_forward(q, k, v, settings, bias, positions, needs_stats)

    def _attention_backward(
        self: Backend,
        dy: Array,
        q: Array,
        k: Array,
        v: Array,
        settings: AttentionSettings,
        bias: Array | None,
        positions: AttentionPositions,
        y: Array | None,
        stats: Array | None,
        dbias: Array | None,
    ) -> tuple[Array, Array, Array]:
        """`_attention_grad` at any `positions`. No operand is float16.

        `y` and `stats` are both None, or both results of `_attention_forward`. They may be ignored.
        """
        if _is_single_rectangle(positions):
            return self._attention_grad(dy, q, k, v, settings, bias, positions.offset, dbias)
        segments = _list_segments(self, q, k, settings.causal, positions)
        dq, masks = _allocate_query_output(self, q, q.shape[-1], segments), _WindowMasks(self)
        dk, dv = empty_like_heads(self, k), empty_like_heads(self, v)
        shares_keys = _have_shared_keys(q, k, segments)
        if shares_keys or not _covers_rows(k, [(x.batch, x.keys) for x in segments]):
            dk.fill(0)
            dv.fill(0)
        for segment in segments:
            queries, keys, values, mask, segment_bias = segment.select_operands(
                q, k, v, settings.mask, bias
            )
            dq_view, dk_view, dv_view, dbias_view, _ = segment.select_operands(
                dq, dk, dv, dbias, None
            )
            segment_dbias = None if dbias is None else self.zeros(dbias_view.shape, q.dtype)
            segment_settings = settings._replace(mask=masks.combine(queries, keys, mask, segment))
            operands = segment.select_queries(dy), queries, keys, values
            arguments = *operands, segment_settings, segment_bias, segment.offset, segment_dbias
            if settings.dropout is None:
                grads = self._attention_grad(*arguments)
            else:
                grads = compute_attention_grad(self, *arguments, segment.get_origin(q, k))
            self._copy(grads[0], dq_view)
            for grad, view in zip(grads[1:], (dk_view, dv_view), strict=True):
                if shares_keys:
                    self._add(view, grad, view)
                else:
                    self._copy(grad, view)
            if dbias is not None:
                self._add(dbias_view, segment_dbias, dbias_view)
        return dq, dk, dv


def _is_single_rectangle(positions: AttentionPositions) -> bool:
    """Whether `_attention` can express `positions`."""
    offset, window, cu_seqlens = positions
    return type(offset) is int and window is None and cu_seqlens is None


def _list_segments(
    backend: Backend, q: Array, k: Array, causal: bool, positions: AttentionPositions
) -> list[_Segment]:
    """Return segments that cover the unmasked scores. No two of them share a query."""
    offset, window, cu_seqlens = positions
    query_count, key_count = q.shape[-2], k.shape[-2]
    segments = []
    if cu_seqlens is not None:
        for start, stop in itertools.pairwise(cu_seqlens.tolist()):
            segments += _create_causal_segment(None, start, stop, start, stop, 0, window)
    elif not causal:
        segments.append(_Segment(None, slice(0, query_count), slice(0, key_count), 0, None))
    else:
        for batch, row_offset in _group_offsets(backend, offset, len(q) == len(k)):
            segments += _create_causal_segment(
                batch, 0, query_count, 0, key_count, row_offset, window
            )
    return list(_split_windows(backend, segments))


def _group_offsets(
    backend: Backend, offset: int | Array, merges_rows: bool
) -> Iterator[tuple[slice | None, int]]:
    """Yield `(slice of axis 0, offset)` for each row, or with `merges_rows` each run of equals."""
    if not isinstance(offset, int):
        offset = (offset if type(offset) is np.ndarray else backend.to_numpy(offset)).tolist()
    if isinstance(offset, int):
        yield None, offset
        return
    start = 0
    for stop in range(1, len(offset) + 1):
        if not merges_rows or stop == len(offset) or offset[stop] != offset[start]:
            yield slice(start, stop), offset[start]
            start = stop


def _create_causal_segment(
    batch: slice | None,
    query_start: int,
    query_stop: int,
    key_start: int,
    key_stop: int,
    offset: int,
    window: int | None,
) -> list[_Segment]:
    """Return the rectangle without its fully masked queries and keys: one segment, or none."""
    if offset < 0:
        query_start, offset = query_start - offset, 0
    key_stop = min(key_stop, key_start + offset + query_stop - query_start)
    if window is not None:
        skipped_keys = max(offset + 1 - window, 0)
        key_start, offset = key_start + skipped_keys, offset - skipped_keys
        query_stop = min(query_stop, query_start + key_stop - key_start - offset + window - 1)
        if offset + query_stop - query_start <= window:
            window = None
    if query_start >= query_stop or key_start >= key_stop:
        return []
    queries, keys = slice(query_start, query_stop), slice(key_start, key_stop)
    return [_Segment(batch, queries, keys, offset, window)]


def _split_windows(backend: Backend, segments: Sequence[_Segment]) -> Iterator[_Segment]:
    """Split each segment with a window into tiles of queries, which skip the keys before it."""
    step = _HOST_TILE_QUERIES if backend.array_type is np.ndarray else _DEVICE_TILE_QUERIES
    for segment in segments:
        batch, queries, keys, offset, window = segment
        if window is None:
            yield segment
            continue
        for start in range(queries.start, queries.stop, step):
            stop, tile_offset = min(start + step, queries.stop), offset + start - queries.start
            yield from _create_causal_segment(
                batch, start, stop, keys.start, keys.stop, tile_offset, window
            )


def _allocate_query_output(
    backend: Backend, q: Array, dim: int, segments: Sequence[_Segment]
) -> Array:
    """Allocate y or dq. The rows of queries outside `segments` are zeros."""
    output = empty_like_heads(backend, q, dim)
    if not _covers_rows(q, [(segment.batch, segment.queries) for segment in segments]):
        output.fill(0)
    return output


def _have_shared_keys(q: Array, k: Array, segments: Sequence[_Segment]) -> bool:
    """Whether two segments may read the same key of the same KV head."""
    return (len(q) != len(k) and any(x.batch is not None for x in segments)) or any(
        a.batch == b.batch and a.keys.stop > b.keys.start for a, b in itertools.pairwise(segments)
    )


def _covers_rows(x: Array, regions: list[tuple[slice | None, slice]]) -> bool:
    """Whether disjoint `regions`, each a slice of axis 0 and one of axis -2, cover all of `x`."""
    batch_size, row_count = x.shape[0], 0
    for batch, rows in regions:
        row_count += (batch.stop - batch.start if batch else batch_size) * (rows.stop - rows.start)
    return bool(row_count == batch_size * x.shape[-2])


class _WindowMasks:
    """Converts the windows of one call to masks. Equal segments share one copy to the device."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.band_key: tuple[Any, ...] = ()
        self.band: Array = None

    def combine(self, q: Array, k: Array, mask: Array | None, segment: _Segment) -> Array | None:
        """Return `mask` and the segment's window as one mask. The arrays are its views."""
        if segment.window is None:
            return mask
        shape = q.shape[-2], k.shape[-2]
        if (shape, segment.offset, segment.window) != self.band_key:
            self.band_key = shape, segment.offset, segment.window
            band = ~np.tri(*shape, segment.offset - segment.window, dtype=bool)
            self.band = self.backend._from_host(band & np.tri(*shape, segment.offset, dtype=bool))
        combined = self.band
        if mask is not None:  # the hooks have only float arithmetic
            operands = (x.astype(q.dtype, order="C") for x in (remove_broadcast(mask), combined))
            combined = self.backend.mul(*operands).astype(bool, order="C")
        return broadcast_to(self.backend, combined, (*q.shape[:-1], k.shape[-2]))
