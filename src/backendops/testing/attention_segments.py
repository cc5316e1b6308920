"""attention with `cu_seqlens`, a `window`, an `offset` for each row, or a 16-bit KV cache."""

import itertools
import math
from typing import Any
from unittest import SkipTest

import numpy as np

from ..backend.dtypes import BFLOAT16_BITS
from .attention import make_backward, make_forward, make_grouped, verify_with_grad
from .attention_reference import attention
from .check import FLOAT32_ONLY, FLOAT64_ONLY, check
from .context import Case, CheckContext, make_case
from .contract import register_contract_checks
from .dropout import MASK
from .expected import Expected, require, require_same_bits
from .layouts import get_layout_names

# Queries, keys and the head's width.
_CACHE_SIZES = (
    (1, 1, 64), (1, 601, 64), (1, 37, 48), (2, 300, 19), (3, 70, 32), (40, 45, 8), (2, 2, 0)
)  # fmt: skip
_HEAD_COUNTS = 2, 4, 6, 8, 14


def _verify_with_options(ctx: CheckContext, forward: Case) -> None:
    """Verify both passes of `forward` alone, with a mask and a bias, and with dropout as well."""
    shape = *forward.arguments["q"].shape[:-1], forward.arguments["k"].shape[-2]
    bias_shape = [length if ctx.rng.random() < 0.7 else 1 for length in shape]
    masked = forward.replace(mask=ctx.rng.random(shape[-2:]) < 0.8, bias=ctx.normal(*bias_shape))
    for call in (forward, masked, masked.replace(dropout=MASK)):
        verify_with_grad(ctx, call)


def _cast_cache(forward: Case) -> Case:
    return forward.replace(**{name: forward.arguments[name].astype(np.float16) for name in "kv"})


@register_contract_checks(out=False)
def make_packed_case(ctx: CheckContext, rows: int, width: int) -> Case:
    tokens = min(rows, 150)
    cu_seqlens = [0, tokens // 3, tokens // 3, tokens]
    forward = make_forward(ctx, tokens, tokens, min(width, 300), 2)
    return forward.replace(causal=True, window=3, cu_seqlens=cu_seqlens)


@register_contract_checks(out=False)
def make_packed_grad_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_backward(ctx, make_packed_case(ctx, rows, width))


@check(causal=(False, True))
def check_packed_sequences(ctx: CheckContext, causal: bool) -> None:
    for lengths in ([9], [1, 1, 1], [0, 5, 0, 0, 1, 37, 2, 0], [0]):
        cu_seqlens = [0, *itertools.accumulate(lengths)]
        forward = make_grouped(ctx, sum(lengths), sum(lengths), 8, 4, 2)
        _verify_with_options(ctx, forward.replace(causal=causal, cu_seqlens=cu_seqlens))
    for batch in ((), (3,)):
        forward = make_forward(ctx, 7, 7, 4, *batch).replace(k=ctx.normal(7, 4), causal=causal)
        _verify_with_options(ctx, forward.replace(cu_seqlens=(0, 3, 7)))
    zeros, v = ctx.full(0, 3, 1), ctx.array([[1], [2], [6]])
    forward = make_case(attention, q=zeros, k=zeros, v=v, causal=causal, cu_seqlens=[0, 1, 3])
    ctx.verify(forward, [Expected([[1], [2 if causal else 4], [4]], 12)])


@check(has_dropout=(False, True))
def check_packed_sequences_are_isolated(ctx: CheckContext, has_dropout: bool) -> None:
    """NaN in one sequence must not reach the outputs or the gradients of another."""
    forward = make_grouped(ctx, 20, 20, 8, 4, 2).replace(causal=True, cu_seqlens=[0, 7, 12, 20])
    forward = forward.replace(dropout=MASK if has_dropout else None)
    other_tokens = np.r_[:7, 12:20]
    for call in (forward, make_backward(ctx, forward)):
        arrays = {name: x.copy() for name, x in call.arrays.items()}
        for x in arrays.values():
            x[..., 7:12, :] = math.nan
        for clean, actual in zip(ctx.verify(call), ctx.run(call.replace(**arrays)), strict=True):
            require_same_bits(
                ctx.to_host(actual)[..., other_tokens, :],
                clean[..., other_tokens, :],
                "NaN in one sequence changed another",
            )


@check()
def check_windows(ctx: CheckContext) -> None:
    sizes = (1, 40, 39), (1, 40, 20), (3, 40, 37), (37, 37, 0), (37, 5, 0), (35, 37, -4)
    for (queries, keys, offset), window in itertools.product(sizes, (1, 2, 17, 2**40)):
        forward = make_grouped(ctx, queries, keys, 8, 4, 2)
        _verify_with_options(ctx, forward.replace(causal=True, offset=offset, window=window))
    zeros, v = ctx.full(0, 3, 1), ctx.array([[1], [3], [7]])
    forward = make_case(attention, q=zeros, k=zeros, v=v, causal=True, window=2)
    ctx.verify(forward, [Expected([[1], [2], [5]], 12)])


@check(large=True)
def check_long_segments(ctx: CheckContext) -> None:
    """Several query blocks, key panels and key chunks, starting at unaligned positions."""
    cases: tuple[tuple[int, int, dict[str, Any]], ...] = (
        (300, 300, {"window": 70}),
        (330, 330, {"window": 100, "cu_seqlens": [0, 61, 330]}),
        (5, 900, {"window": 601, "offset": [895, 300]}),
    )
    for queries, keys, options in cases:
        forward = make_grouped(ctx, queries, keys, 8, 2, 1)
        _verify_with_options(ctx, forward.replace(causal=True, **options))
    verify_with_grad(ctx, make_forward(ctx, 1100, 1100, 4).replace(causal=True, window=33))


@check(window=(None, 4))
def check_row_offsets(ctx: CheckContext, window: int | None) -> None:
    for queries, offset in itertools.product((1, 5), ([30, 3], (7, 7), [-2, 0], [-9, 1], [-9, -9])):
        forward = make_grouped(ctx, queries, 37, 8, 4, 2)
        _verify_with_options(ctx, forward.replace(causal=True, offset=offset, window=window))
    # The first batch axis may also be that of grouped heads, or one that k and v broadcast along.
    for kv_batch in ((6,), (2,), (1,), ()):
        forward = make_forward(ctx, 3, 9, 4, *kv_batch).replace(q=ctx.normal(6, 3, 4))
        offsets = np.array([6, 2, 2, 2, 0, 5], np.int32)
        _verify_with_options(ctx, forward.replace(causal=True, offset=offsets, window=window))
    verify_with_grad(ctx, forward.replace(causal=True, offset=np.array(4), window=window))


@check()
def check_unused_cache_positions(ctx: CheckContext) -> None:
    """Keys past a row's last query, or before its first window, may hold NaN."""
    for queries, dropout in itertools.product((1, 4), (None, MASK)):
        forward = make_grouped(ctx, queries, 40, 8, 4, 2)
        for name, (row, offset) in itertools.product("kv", enumerate((21, 6))):
            x = forward.arguments[name]
            x[row, :, : offset - 4] = x[row, :, offset + queries :] = math.nan
        forward = forward.replace(causal=True, offset=[21, 6], window=5, dropout=dropout)
        results = verify_with_grad(ctx, forward)
        require(all(np.isfinite(x).all() for x in results), "an unused key reached a result")


@check(dtypes=FLOAT32_ONLY)
def check_float16_cache(ctx: CheckContext) -> None:
    for (queries, keys, dim), heads in itertools.product(_CACHE_SIZES, _HEAD_COUNTS):
        forward = _cast_cache(make_grouped(ctx, queries, keys, dim, heads, 2))
        ctx.verify(forward)
        forward = forward.replace(causal=True, offset=[keys - queries, 0])
        ctx.verify(forward.replace(window=20, bias=ctx.normal(keys), dropout=MASK))
        is_masked = np.arange(keys) % 5 == 3
        forward.arguments["k"][..., is_masked, :] = math.inf
        forward.arguments["v"][..., is_masked, :] = math.nan
        ctx.verify(forward.replace(mask=~is_masked))
    forward = _cast_cache(make_grouped(ctx, 1, 21, 32, 4, 2))
    for layout in get_layout_names(ctx.backend):
        for names in ("q", "k", "v", "qkv"):
            ctx.verify(forward.with_layouts(**dict.fromkeys(names, layout)))
    ctx.verify(_cast_cache(make_grouped(ctx, 3, 0, 8, 4, 2)))


@check(dtypes=FLOAT32_ONLY)
def check_every_float16_value(ctx: CheckContext) -> None:
    """With one key the result is its value, which float32 holds exactly."""
    v = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 1, 64)
    q, k = ctx.full(0, 1, 64), np.zeros((1, 64), np.float16)
    (y,) = ctx.run(make_case(attention, q=q, k=k, v=v))
    require(np.array_equal(ctx.to_host(y), v, equal_nan=True), "a float16 value was misread")


@check(dtypes=FLOAT32_ONLY)
def check_bfloat16_cache(ctx: CheckContext) -> None:
    if ctx.backend.array_type is not np.ndarray:
        raise SkipTest("only a backend on host arrays gets a bfloat16 KV cache")
    for (queries, keys, dim), heads in itertools.product(_CACHE_SIZES, _HEAD_COUNTS):
        forward, caches = make_grouped(ctx, queries, keys, dim, heads, 2), {}
        for name in "kv":
            bits = forward.arguments[name].view(np.uint32)
            bits &= 0xFFFF0000
            caches[name] = (bits >> 16).astype(BFLOAT16_BITS)
        ctx.verify(forward, None, **caches)
        forward = forward.replace(causal=True, offset=[keys - queries, 0], window=20)
        ctx.verify(forward.replace(mask=np.arange(keys) % 5 != 3), None, **caches)
        ctx.verify(forward, None, **{name: np.asfortranarray(x) for name, x in caches.items()})


@check(dtypes=FLOAT64_ONLY)
def check_finite_differences(ctx: CheckContext) -> None:
    forward = make_grouped(ctx, 7, 7, 4, 4, 2).replace(
        causal=True, window=3, bias=ctx.normal(7, 7), dropout=MASK
    )
    for call in (forward.replace(cu_seqlens=[0, 2, 7]), forward.replace(offset=[0, -2])):
        ctx.check_gradients(call, make_backward(ctx, call), "q k v bias")


@check()
def check_errors(ctx: CheckContext) -> None:
    forward = make_forward(ctx, 5, 5, 4, 2)
    backward = make_backward(ctx, forward)
    for call in (forward, backward):
        for cu_seqlens in ([], [5], [2, 5], [0, 4], [0, 6], [0, 4, 3, 5], [0, -1, 5], [[0, 5]], 5):
            ctx.assert_raises(ValueError, "cu_seqlens", call.replace(cu_seqlens=cu_seqlens))
        ctx.assert_raises(TypeError, "cu_seqlens", call.replace(cu_seqlens=[0.0, 5.0]))
        longer_keys = call.replace(k=ctx.normal(6, 4), v=ctx.normal(6, 4))
        ctx.assert_raises(ValueError, "cu_seqlens", longer_keys.replace(cu_seqlens=[0, 5]))
        ctx.assert_raises(ValueError, "causal", call.replace(window=2))
        ctx.assert_raises(ValueError, "causal", call.replace(offset=[0, 0]))
        causal = call.replace(causal=True)
        ctx.assert_raises(ValueError, "offset", causal.replace(cu_seqlens=[0, 5], offset=0))
        ctx.assert_raises(ValueError, "window", causal.replace(window=0))
        ctx.assert_raises(TypeError, "window", causal.replace(window=2.0))
        ctx.assert_raises(TypeError, "offset", causal.replace(offset=[0.0, 0.0]))
        for offset in ([0], [0, 0, 0], [[0, 0]], [0, 1]):
            ctx.assert_raises(ValueError, "offset", causal.replace(offset=offset))
            ctx.assert_raises(ValueError, "offset", causal.replace(offset=np.array(offset)))
    float16 = _cast_cache(forward)
    ctx.assert_raises(TypeError, "v", float16.replace(v=forward.arguments["v"]))
    ctx.assert_raises(TypeError, "q", float16.replace(q=np.ones((5, 4))))
    ctx.assert_raises(TypeError, "k", _cast_cache(backward))
