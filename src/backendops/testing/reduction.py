"""sum and sum_to."""

import itertools
import math
from typing import Any

import numpy as np

from ..backend import Shape
from .check import FLOAT32_ONLY, check
from .context import Case, CheckContext, make_case
from .contract import register_contract_checks
from .expected import Expected, HostArray, as_float64


def sum(x: HostArray, axis: Any = None, keepdims: bool = False, scale: float = 1.0) -> Expected:
    value, magnitude = (y.sum(axis, keepdims=keepdims) for y in (as_float64(x), abs(as_float64(x))))
    return Expected(scale * value, 4 * abs(scale) * magnitude)


def sum_to(x: HostArray, shape: Shape, scale: float = 1.0) -> Expected:
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    value, tolerance, _ = sum(x, axes, scale=scale)
    return Expected(np.reshape(value, shape), np.reshape(tolerance, shape))


def reduce_broadcast(expected: Expected, shape: Shape) -> Expected:
    """Sum a full-size gradient and its tolerance to the `shape` of a broadcast operand."""
    value, tolerance = as_float64(expected.value), as_float64(expected.tolerance)
    return Expected(sum_to(value, shape).value, sum_to(tolerance, shape, 4).value)


@register_contract_checks(out=False)
def make_sum_rows_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(sum, x=ctx.normal(rows, width), axis=-1, scale=-0.75)


@register_contract_checks(out=False)
def make_sum_to_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(sum_to, x=ctx.normal(2, rows, width), shape=(width,))


@check()
def check_every_set_of_axes(ctx: CheckContext) -> None:
    x = ctx.normal(3, 1, 5, 2, 7)
    for count in range(6):
        for axes in itertools.combinations(range(5), count):
            ctx.verify(make_case(sum, x=x, axis=axes, keepdims=count % 2 == 0, scale=1.5))
    ctx.verify(make_case(sum, x=x))
    ctx.verify(make_case(sum, x=ctx.normal()))


@check()
def check_broadcast_bias(ctx: CheckContext) -> None:
    for shape, total in (((), 36), ((3, 1), 12), ((3, 3), 4)):
        call = make_case(sum_to, x=ctx.full(1, 2, 3, 3), shape=shape, scale=2)
        ctx.verify(call, [Expected(np.full(shape, total))])


@check()
def check_non_finite(ctx: CheckContext) -> None:
    x = ctx.normal(37, 37)
    x[0, 0], x[36, 36], x[5, 5], x[5, 6] = math.nan, math.inf, math.inf, -math.inf
    for axis in (0, 1):
        ctx.verify(make_case(sum, x=x, axis=axis))


@check(large=True, dtypes=FLOAT32_ONLY)
def check_long_sums(ctx: CheckContext) -> None:
    """A sequential float32 sum would lose the low bits of the later summands."""
    x = ctx.normal(400_000, 3, mean=10)
    for axis in (None, 0):
        ctx.verify(make_case(sum, x=x, axis=axis))
    ctx.verify(make_case(sum, x=x.T, axis=1))


@check(large=True)
def check_large_middle_axis(ctx: CheckContext) -> None:
    for shape in ((3, 70, 1100), (40, 30, 70), (3, 30011, 1)):
        call = make_case(sum, x=ctx.normal(*shape), axis=1, scale=0.5)
        expected = call.compute_expected()
        for layout in ("contiguous", "fortran", "interleaved"):
            ctx.verify(call.with_layouts(x=layout), expected)


@check(large=True)
def check_large_views(ctx: CheckContext) -> None:
    for shape, axis in itertools.product(((9001, 3), (61, 70), (131, 70), (5, 9001)), (None, 0, 1)):
        call = make_case(sum, x=ctx.normal(*shape, mean=1), axis=axis)
        expected = call.compute_expected()
        for layout in ("transposed", "padded", "strided", "reversed"):
            ctx.verify(call.with_layouts(x=layout), expected)


@check()
def check_broadcast_views(ctx: CheckContext) -> None:
    shape = 6, 7, 50
    for base_shape, axis in itertools.product(((), (7, 1), (6, 1, 50)), (None, 1, (0, 2))):
        x = ctx.normal(*base_shape)
        call = make_case(sum, x=np.broadcast_to(x, shape), axis=axis, scale=0.5)
        ctx.verify(call, x=ctx.backend.xp.broadcast_to(ctx.to_device(x), shape))


@check()
def check_errors(ctx: CheckContext) -> None:
    x = ctx.normal(2, 3)
    for axis in (2, -3, (0, 0)):
        ctx.assert_raises(ValueError, "axis", make_case(sum, x=x, axis=axis))
    ctx.assert_raises(TypeError, "scale", make_case(sum, x=x, scale="2"))
    ctx.assert_raises(ValueError, "shape", make_case(sum_to, x=x, shape=(2,)))
