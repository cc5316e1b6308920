"""The `cpu` hooks for attention."""

from ..backend import Array, AttentionPositions, AttentionSettings
from ..backend.operands import empty_like_heads
from . import kernels
from .base import CpuBase


class AttentionHooks(CpuBase):
    _kernels = kernels  # for the stubs: mypy does not inherit a module alias

    def _attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        settings: AttentionSettings,
        bias: Array | None = None,
        offset: int = 0,
    ) -> Array:
        # Not through `self`: in a subclass, `_attention_forward` may call this hook.
        positions = AttentionPositions(int(offset), None, None)
        return AttentionHooks._attention_forward(self, q, k, v, settings, bias, positions, False)[0]

    def _attention_grad(
        self,
        dy: Array,
        q: Array,
        k: Array,
        v: Array,
        settings: AttentionSettings,
        bias: Array | None = None,
        offset: int = 0,
        dbias: Array | None = None,
    ) -> tuple[Array, Array, Array]:
        positions = AttentionPositions(int(offset), None, None)
        return AttentionHooks._attention_backward(
            self, dy, q, k, v, settings, bias, positions, None, None, dbias
        )

    def _attention_forward(
        self,
        q: Array,
        k: Array,
        v: Array,
        settings: AttentionSettings,
        bias: Array | None,
        positions: AttentionPositions,
        needs_stats: bool,
    ) -> tuple[Array, Array | None]:
        y = empty_like_heads(self, q, v.shape[-1])
        stats = self.empty((*q.shape[:-1], 2), q.dtype) if needs_stats else None
        operands = q, k, v, settings.mask, bias, stats, y
        self._kernels.attention.attend(operands, settings, positions, self._bfloat16_gemm)
        return y, stats

    _attention_bfloat16 = _attention_forward

    def _attention_backward(
        self,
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
        has_row_offsets = type(positions.offset) is not int
        has_segments = has_row_offsets or positions.cu_seqlens is not None
        if (has_segments and dbias is not None) or (has_row_offsets and len(q) != len(k)):
            # Several segments add to the same elements of dbias, or of dk and dv.
            return super()._attention_backward(
                dy, q, k, v, settings, bias, positions, y, stats, dbias
            )
        dq, dk, dv = empty_like_heads(self, q), empty_like_heads(self, k), empty_like_heads(self, v)
        operands = q, k, v, settings.mask, bias, stats, y, dy, dq, dk, dv, dbias
        self._kernels.attention.attend(operands, settings, positions, self._bfloat16_gemm)
        return dq, dk, dv
