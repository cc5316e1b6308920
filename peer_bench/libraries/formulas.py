"""Formulas that several libraries share."""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any


def rotary(xp: Any, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else xp.split(x, 2, -1)
    rotated = a * cos - b * sin, b * cos + a * sin
    return xp.stack(rotated, -1).reshape(x.shape) if interleaved else xp.concatenate(rotated, -1)


def lstm_cell(
    xp: Any, sigmoid: Callable[[Array], Array], gates: Array, cell: Array
) -> tuple[Array, Array]:
    i, f, g, o = xp.split(gates, 4, -1)
    cell = sigmoid(f) * cell + sigmoid(i) * xp.tanh(g)
    return sigmoid(o) * xp.tanh(cell), cell


def compute_attention_scores(q: Array, k: Array, bias: Array | None) -> Array:
    """The query heads of one KV head are multiplied together, so keys are never repeated."""
    scores = grouped_matmul(q * q.shape[-1] ** -0.5, k.swapaxes(-1, -2))
    return scores if bias is None else scores + bias


def grouped_matmul(a: Array, b: Array) -> Array:
    return (a.reshape(*b.shape[:-2], -1, a.shape[-1]) @ b).reshape(*a.shape[:-1], -1)


def build_causal_mask(length: int, window: int | None = None) -> Array:
    """Return a NumPy array that is True for the keys that each query attends to."""
    return np.tri(length, dtype=bool) & ~np.tri(length, k=-(window or length), dtype=bool)


def attend_packed(
    xp: Any, attend: Callable[..., Array], *operands: Array, cu_seqlens: Any, **options: Any
) -> Array:
    """Call `attend` on each sequence, which is faster than masking all pairs of tokens."""
    sequences = zip(*(xp.split(x, cu_seqlens[1:-1], -2) for x in operands), strict=True)
    return xp.concatenate([attend(*sequence, **options) for sequence in sequences], -2)


def write_kv_cache(keys: Array, values: Array, k: Array, v: Array, offset: int) -> Array:
    keys[:, :, offset:], values[:, :, offset:] = k, v
    return keys
