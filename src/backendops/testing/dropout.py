"""dropout and its random number generator."""

import math
from collections.abc import Sequence

import numpy as np

from ..backend import DropoutMask, Shape
from .check import FLOAT64_ONLY, check
from .context import Case, CheckContext, make_case
from .contract import register_contract_checks
from .expected import Expected, HostArray, as_float64, require

MASK = DropoutMask(0.3, seed=0x299F31D0_A4093822, offset=0x03707344_13198A2E)
"""All 32-bit words of its Philox key and counter are distinct."""

# Counter, key and output of Philox4x32-10, from `kat_vectors` in D. E. Shaw Research's Random123.
_KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def _compute_philox(counters: HostArray, key: Sequence[int]) -> HostArray:
    """Return Philox4x32-10 of each counter, a row of four 32-bit words."""
    words, keys = np.array(counters, "<u4"), np.array(key, "<u4")
    for _ in range(10):
        products = words[:, [2, 0]] * np.array([0xCD9E8D57, 0xD2511F53], np.uint64)
        words[:, ::2] = (products >> 32).astype("<u4") ^ words[:, 1::2] ^ keys
        words[:, 1::2] = products.astype("<u4")
        keys += np.array([0x9E3779B9, 0xBB67AE85], "<u4")
    return words


def compute_multipliers(mask: DropoutMask | None, shape: Shape, first_block: int = 0) -> HostArray:
    """Return dropout's per-element multipliers, starting at element `8 * first_block`."""
    if mask is None:
        return np.ones(shape)
    size = math.prod(shape)
    counters = np.full((size // 8 + 1, 2), mask.offset, "<u8")
    counters[:, 0] = first_block + np.arange(len(counters))
    samples = _compute_philox(counters.view("<u4"), divmod(mask.seed, 2**32)[::-1]).view("<u2")
    keep_mask = samples.ravel()[:size].reshape(shape).astype(int) >= round(mask.p * 2**16)
    return keep_mask * (1 / (1 - mask.p) if mask.p < 1 else 0.0)


def dropout(x: HostArray, mask: DropoutMask, shared_axes: tuple[int, ...] = ()) -> Expected:
    shape = list(x.shape)
    for axis in shared_axes:
        shape[axis] = 1
    y = as_float64(x) * compute_multipliers(mask, tuple(shape))
    return Expected(y, 2 * abs(y))


@register_contract_checks(out=True)
def make_dropout_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(dropout, x=ctx.normal(rows, width), mask=MASK)


@check()
def check_known_answers(ctx: CheckContext) -> None:
    """Two of the counters are beyond any array's length, so they validate only the reference."""
    for counter, key, words in _KNOWN_ANSWERS:
        require(tuple(_compute_philox([counter], key)[0]) == words, "the reference Philox is wrong")
    samples = np.array(_KNOWN_ANSWERS[0][2], "<u4").view("<u2").astype(int)
    for threshold in (*samples, *samples + 1):
        p = int(threshold) / 2**16
        call = make_case(dropout, x=ctx.full(1, 8), mask=DropoutMask(p, seed=0))
        ctx.verify(call, [Expected((samples >= threshold) / (1 - p), 2 / (1 - p))])


@check()
def check_seeds_and_offsets(ctx: CheckContext) -> None:
    x = ctx.normal(3, 67)
    for value in (1, 2**31, 2**32, 2**63, 2**64 - 1):
        ctx.verify(make_case(dropout, x=x, mask=DropoutMask(0.5, seed=value)))
        ctx.verify(make_case(dropout, x=x, mask=DropoutMask(0.5, seed=7, offset=value)))


@check()
def check_extreme_probabilities(ctx: CheckContext) -> None:
    for p in (0, 1e-9, 0.01, 0.99, 0.99999, 1):
        ctx.verify(make_case(dropout, x=ctx.full(1, 9, 67), mask=DropoutMask(p, seed=3)))


@check(large=True)
def check_all_dropped_at_p_one(ctx: CheckContext) -> None:
    """Enough elements for the sample 0xFFFF to occur, which a 16-bit threshold would keep."""
    x = ctx.full(1, 400_000)
    ctx.verify(make_case(dropout, x=x, mask=DropoutMask(1, seed=3)), [Expected(0 * x)])


@check()
def check_shared_axes(ctx: CheckContext) -> None:
    x = ctx.normal(3, 5, 19)
    for axes in ((0,), (1,), (-1,), (0, 2), (0, 1, 2)):
        call = make_case(dropout, x=x, mask=MASK, shared_axes=axes)
        ctx.verify(call.with_layouts(x="fortran"))
        array = ctx.to_device(x)
        ctx.verify(call, x=array, out=array)


@check()
def check_non_finite(ctx: CheckContext) -> None:
    for value in (math.nan, math.inf):
        ctx.verify(make_case(dropout, x=ctx.full(value, 67), mask=MASK))


@check(dtypes=FLOAT64_ONLY)
def check_finite_differences(ctx: CheckContext) -> None:
    forward, dy = make_case(dropout, x=ctx.normal(4, 9), mask=MASK), ctx.normal(4, 9)
    ctx.check_gradients(forward, forward.replace(x=dy), "x", dy="x")


@check()
def check_errors(ctx: CheckContext) -> None:
    call = make_case(dropout, x=ctx.normal(2, 3), mask=MASK, out=ctx.full(7, 2, 3))
    ctx.assert_raises(TypeError, "mask", call.replace(mask=0.5))
    ctx.assert_raises(ValueError, "shared_axes", call.replace(shared_axes=(2,)))
