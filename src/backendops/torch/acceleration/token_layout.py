"""Removes a batch's padding, and runs attention on the tokens that remain."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..attention import attention


class AttentionSettings(NamedTuple):
    scale: float | None
    dropout: float
    causal: bool
    window: int | None = None


class TokenLayout:
    """Maps `(batch, length, ...)` to `(tokens, ...)`, which has only the computed positions.

    `key_mask` is `(batch, past + length)`, or None if every key is attended to. `required` marks
    padded positions that are computed too, because something reads their outputs. `starts` marks
    the first token of each sequence, where rows without padding hold several.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        key_mask: NDArray[np.bool_] | None,
        required: NDArray[np.bool_] | None = None,
        starts: NDArray[np.bool_] | None = None,
    ) -> None:
        self.shape = shape
        self.key_mask = key_mask
        self.starts = starts
        self.computed: NDArray[np.bool_] | None = None  # None means every position
        self.has_padded_queries = False
        if key_mask is not None:
            is_token = key_mask[:, -shape[1] :]
            computed = is_token if required is None else is_token | required
            self.has_padded_queries = not np.array_equal(computed, is_token)
            self.computed = None if computed.all() else computed.copy()

    @cached_property
    def _indices(self) -> Tensor:
        assert self.computed is not None
        return torch.from_numpy(np.flatnonzero(self.computed))

    @cached_property
    def _cu_seqlens(self) -> NDArray[Any]:
        if self.starts is not None:
            return np.append(np.flatnonzero(self.starts), self.starts.size)
        assert self.computed is not None
        return np.append(0, self.computed.sum(axis=1).cumsum())

    @cached_property
    def _has_gaps(self) -> bool:
        """Whether a row has padding between two tokens."""
        if self.computed is None:
            return False
        edge_counts = np.diff(self.computed, prepend=False, append=False).sum(axis=1)
        return bool((edge_counts > 2).any())

    def select(self, is_read: NDArray[np.bool_] | None) -> tuple["TokenLayout", Tensor | None]:
        """Return the layout of some computed positions, and their tokens' indices. None is all."""
        if is_read is None:
            return self, None
        is_selected = is_read if self.computed is None else is_read[self.computed]
        return TokenLayout(self.shape, is_read), torch.from_numpy(np.flatnonzero(is_selected))

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.expand(*self.shape, *padded.shape[2:]).flatten(0, 1)
        return rows if self.computed is None else rows.index_select(0, self._indices)

    def unpack(self, packed: Tensor, padding: Tensor | None = None) -> Tensor:
        """The inverse of `pack`, with `padding` or zeros at the other positions."""
        if self.computed is not None:
            rows = packed.new_zeros(self.computed.size, *packed.shape[1:])
            rows = rows if padding is None else rows.copy_(padding)
            packed = rows.index_copy_(0, self._indices, packed)
        return packed.view(*self.shape, *packed.shape[1:])

    def unpack_heads(self, packed: Tensor) -> Tensor:
        """From `(tokens, heads, width)` to `(batch, heads, length, width)`."""
        return self.unpack(packed).transpose(1, 2)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings) -> Tensor:
        """Self-attention from `(tokens, heads, width)`, to `(tokens, heads * width)`."""
        is_dense = self.computed is None and self.starts is None
        # A window counts padded positions, so their removal must not move two tokens closer.
        if is_dense or self.has_padded_queries or (settings.window and self._has_gaps):
            return self.attend_padded(q, self.unpack_heads(k), self.unpack_heads(v), settings)
        q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        y = attention(q, k, v, cu_seqlens=self._cu_seqlens, **settings._asdict())
        return y.transpose(0, 1).flatten(1)

    def attend_padded(self, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings) -> Tensor:
        """`attend`, for `k` and `v` of `(batch, heads, keys, width)` that end with these tokens."""
        mask, query_start = self.get_mask_and_offset(k.shape[2])
        offset = query_start if settings.causal else None
        y = attention(self.unpack_heads(q), k, v, mask=mask, offset=offset, **settings._asdict())
        return self.pack(y.transpose(1, 2)).flatten(1)

    def get_mask_and_offset(self, key_count: int) -> tuple[NDArray[np.bool_] | None, int]:
        """Return attention's `mask` and causal `offset`, for the last `key_count` positions."""
        mask = None if self.key_mask is None else self.key_mask[:, None, None, -key_count:]
        return mask, key_count - self.shape[1]
