"""add, accumulate, divide, mul and mul_mul_add, with their gradients."""

import itertools
import math

import numpy as np

from ..backend import Shape
from .check import FLOAT64_ONLY, check
from .context import Case, CheckContext, add_error_note, expect_error, make_case
from .contract import register_contract_checks
from .expected import Expected, HostArray, as_float64, require
from .layouts import PaddedArray, get_layout_names
from .reduction import reduce_broadcast

_BROADCAST_SHAPES: list[Shape] = [
    (),
    (1,),
    (19,),
    (5, 1),
    (3, 1, 19),
    (3, 5, 1),
    (1, 5, 19),
    (3, 5, 19),
]


def add(a: HostArray, b: HostArray) -> Expected:
    return Expected(as_float64(a) + b, abs(as_float64(a) + b))


def mul(a: HostArray, b: HostArray) -> Expected:
    return Expected(as_float64(a) * b, abs(as_float64(a) * b))


def divide(a: HostArray, b: HostArray) -> Expected:
    return Expected(as_float64(a) / b, abs(as_float64(a) / b))


def mul_mul_add(a: HostArray, b: HostArray, c: HostArray, d: HostArray) -> Expected:
    first, second = as_float64(a) * b, as_float64(c) * d
    return Expected(first + second, 2 * (abs(first) + abs(second)))


def mul_grad(dy: HostArray, a: HostArray, b: HostArray) -> list[Expected]:
    return [reduce_broadcast(mul(dy, other), x.shape) for x, other in ((a, b), (b, a))]


def mul_mul_add_grad(
    dy: HostArray, a: HostArray, b: HostArray, c: HostArray, d: HostArray
) -> list[Expected]:
    return mul_grad(dy, a, b) + mul_grad(dy, c, d)


def _make_operands(ctx: CheckContext, names: str, *shape: int) -> dict[str, HostArray]:
    return {name: ctx.normal(*shape) for name in names.split()}


@register_contract_checks(out=True)
def make_add_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(add, **_make_operands(ctx, "a b", rows, width))


@register_contract_checks(out=True)
def make_mul_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(mul, **_make_operands(ctx, "a b", rows, width))


@register_contract_checks(out=True)
def make_mul_broadcast_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(mul, a=ctx.normal(2, rows, width), b=ctx.normal(2, 1, width))


@register_contract_checks(out=True)
def make_divide_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(divide, **_make_operands(ctx, "a b", rows, width))


@check()
def check_divide_is_correctly_rounded(ctx: CheckContext) -> None:
    """Multiplying by the divisor's reciprocal is off by one ULP for some of these quotients."""
    divisors, quotients = ctx.array(np.arange(1, 100)), np.arange(1, 20)[:, None]
    y = ctx.backend.divide(ctx.to_device(ctx.array(quotients * divisors)), ctx.to_device(divisors))
    require(bool((ctx.to_host(y) == quotients).all()), "an integer quotient is not exact")


@register_contract_checks(out=True)
def make_mul_mul_add_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(mul_mul_add, **_make_operands(ctx, "a b c d", rows, width))


@register_contract_checks(out=False)
def make_mul_grad_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(mul_grad, **_make_operands(ctx, "dy a b", rows, width))


@register_contract_checks(out=False)
def make_mul_mul_add_grad_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(mul_mul_add_grad, **_make_operands(ctx, "dy a b c d", rows, width))


@check()
def check_broadcasting(ctx: CheckContext) -> None:
    for first, second in itertools.product(_BROADCAST_SHAPES, repeat=2):
        a, b, c, d = (ctx.normal(*shape) for shape in (first, second, second, first[-1:]))
        dy = ctx.normal(*np.broadcast_shapes(first, second))
        ctx.verify(make_case(add, a=a, b=b))
        ctx.verify(make_case(mul, a=a, b=b))
        ctx.verify(make_case(mul_grad, dy=dy, a=a, b=b))
        ctx.verify(make_case(mul_mul_add, a=a, b=b, c=c, d=d))
        ctx.verify(make_case(mul_mul_add_grad, dy=dy, a=a, b=b, c=c, d=d))


@check()
def check_many_axes(ctx: CheckContext) -> None:
    """The operands broadcast on alternating axes, so no adjacent axes can be merged."""
    a, b = ctx.normal(*(2, 1) * 5), ctx.normal(*(1, 2) * 5)
    ctx.verify(make_case(mul_mul_add, a=a, b=b, c=b, d=b).with_layouts(a="fortran", d="reversed"))
    ctx.verify(make_case(mul_grad, dy=ctx.normal(*(2,) * 10), a=a, b=b))


@check()
def check_aliased_operands(ctx: CheckContext) -> None:
    x = ctx.normal(7, 7)
    array = ctx.to_device(x)
    operands = dict.fromkeys("abcd", array)
    ctx.verify(make_case(mul_mul_add, a=x, b=x, c=x, d=x), **operands, out=array)
    array = ctx.to_device(x)
    ctx.verify(make_case(mul, a=x, b=x.T), a=array, b=array.T, out=array)
    array = ctx.to_device(x)
    ctx.verify(make_case(add, a=x, b=x[0]), a=array, b=array[0], out=array)


@check(large=True)
def check_larger_than_cache(ctx: CheckContext) -> None:
    """At this size a kernel may use non-temporal stores, which require aligned addresses."""
    width = 1031
    x = np.tile(ctx.normal(7, width), (12_000_000 // (7 * width * ctx.dtype.itemsize), 1))
    array, squares = ctx.to_device(x), x * x
    for out in (None, ctx.to_device(x, "offset")):
        result = ctx.backend.mul(array, array, out=out)
        require(np.array_equal(ctx.to_host(result), squares), "mul is wrong on 12 MB operands")
    _, result = ctx.backend.mul_grad(array[:, 1:], array[:, 1:], array[:, :-1])
    require(
        np.array_equal(ctx.to_host(result), squares[:, 1:]), "mul_grad is wrong on 12 MB operands"
    )


@check()
def check_non_finite(ctx: CheckContext) -> None:
    values = ctx.array([0, 1, -2, math.inf, -math.inf, math.nan])
    a, b = values.repeat(6), np.tile(values, 6)
    ctx.verify(make_case(add, a=a, b=b))
    ctx.verify(make_case(mul, a=a, b=b))
    ctx.verify(make_case(mul_grad, dy=a, a=b, b=b[::-1]))
    ctx.verify(make_case(mul_mul_add, a=a, b=b, c=b, d=b))


@check()
def check_accumulate(ctx: CheckContext) -> None:
    initial = ctx.normal(3, 5, 19)
    for layout, shape in itertools.product(
        get_layout_names(ctx.backend, writable=True), ((3, 5, 19), (5, 1), ())
    ):
        total, x = PaddedArray(ctx.backend, initial, layout), ctx.normal(*shape)
        with add_error_note(f"accumulate(total={layout}, x={shape})"):
            returned = ctx.backend.accumulate(total.array, ctx.to_device(x))
            require(returned is total.array, "the result is not total")
            ctx.compare([ctx.backend.asarray(returned)], [add(initial, x)])
            total.require_padding_unchanged("memory around total was modified")
    array = ctx.to_device(initial)
    ctx.compare([ctx.backend.accumulate(array, array[::-1])], [add(initial, initial[::-1])])
    total = PaddedArray(ctx.backend, initial)
    with expect_error(ValueError, "x"):
        ctx.backend.accumulate(total.array[0], ctx.to_device(initial))
    total.require_unchanged("total was modified before the error")


@check(dtypes=FLOAT64_ONLY)
def check_finite_differences(ctx: CheckContext) -> None:
    dy = ctx.normal(3, 4, 5)
    operands = {"a": dy + 1, "b": ctx.normal(5), "c": ctx.normal(4, 1), "d": ctx.normal()}
    backward = make_case(mul_mul_add_grad, dy=dy, **operands)
    ctx.check_gradients(make_case(mul_mul_add, **operands), backward, "a b c d")
    del operands["c"], operands["d"]
    ctx.check_gradients(make_case(mul, **operands), make_case(mul_grad, dy=dy, **operands), "a b")


@check()
def check_errors(ctx: CheckContext) -> None:
    x, mismatched, out = ctx.normal(2, 3), ctx.normal(2, 4), ctx.full(7, 2, 3)
    ctx.assert_raises(ValueError, "b", make_case(add, a=x, b=mismatched, out=out))
    ctx.assert_raises(ValueError, "b", make_case(mul, a=x, b=mismatched, out=out))
    ctx.assert_raises(ValueError, "d", make_case(mul_mul_add, a=x, b=x, c=x, d=mismatched, out=out))
    ctx.assert_raises(ValueError, "dy", make_case(mul_grad, dy=mismatched, a=x, b=x))
    ctx.assert_raises(ValueError, "dy", make_case(mul_mul_add_grad, dy=x[0], a=x, b=x, c=x, d=x))
