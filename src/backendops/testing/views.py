"""copy, reshape and concat."""

import numpy as np

from ..backend import Array, Backend
from .check import check
from .context import Case, CheckContext, make_case, register_caller
from .contract import register_contract_checks
from .expected import Expected, HostArray, require
from .layouts import LAYOUTS


def copy(x: HostArray) -> Expected:
    return Expected(x, dtype=x.dtype)


def reshape(x: HostArray, shape: tuple[int, ...]) -> Expected:
    return Expected(x.reshape(shape))


def _call_concat(backend: Backend, axis: int, **arrays: Array) -> Array:
    return backend.concat(list(arrays.values()), axis)


@register_caller(_call_concat)
def concat(axis: int, **arrays: HostArray) -> Expected:
    return Expected(np.concatenate(list(arrays.values()), axis))


@check()
def check_copy(ctx: CheckContext) -> None:
    for layout in LAYOUTS:
        for shape in ((), (0, 3), (37,), (3, 5, 19), (67, 70)):
            (result,) = ctx.run(make_case(copy, x=(x := ctx.normal(*shape))).with_layouts(x=layout))
            ctx.assert_close(f"the copy of a {layout} array", result, x)
            require(result.flags.c_contiguous, f"the copy of a {layout} array is not contiguous")
    ctx.verify(make_case(copy, x=np.arange(6).reshape(2, 3)).with_layouts(x="fortran"))
    array = ctx.to_device(ctx.normal(5))
    shared = ctx.backend.xp.may_share_memory(array, ctx.backend.copy(array))
    require(not shared, "a copy shares memory with its source")


@check(large=True)
def check_large_copies(ctx: CheckContext) -> None:
    x = ctx.normal(3, 301, 263)
    for layout in LAYOUTS:
        ctx.verify(make_case(copy, x=x).with_layouts(x=layout))
        ctx.verify(make_case(reshape, x=x, shape=(-1, 263)).with_layouts(x=layout))


@check()
def check_reshape(ctx: CheckContext) -> None:
    x = ctx.normal(4, 6, 10)
    for layout in LAYOUTS:
        for shape in ((-1,), (24, 10), (4, -1), (2, 2, 6, 5, 2), (10, 6, 4)):
            ctx.verify(make_case(reshape, x=x, shape=shape).with_layouts(x=layout))
    array = ctx.to_device(x)
    shared = ctx.backend.xp.may_share_memory(array, ctx.backend.reshape(array, (24, 10)))
    require(shared, "reshape copied a contiguous array")


@register_contract_checks(out=False)
def make_concat_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(concat, arrays=ctx.normal(rows, width), axis=-1)


@check()
def check_concat_on_every_axis(ctx: CheckContext) -> None:
    for axis in range(-3, 3):
        a, b, c = (ctx.normal(size, 5, 19).swapaxes(0, axis) for size in (3, 0, 8))
        for layout in LAYOUTS:
            ctx.verify(
                make_case(concat, a=a, b=b, c=c, axis=axis).with_layouts(a=layout, c="padded")
            )


@check(large=True)
def check_concat_large(ctx: CheckContext) -> None:
    for rows, widths in ((9001, (3, 1, 18)), (2, (70001, 5, 333)), (1001, (4099, 7, 300))):
        expected = np.arange(rows * sum(widths), dtype=ctx.dtype).reshape(rows, -1)
        a, b, c = np.split(expected, np.cumsum(widths[:2]), axis=1)
        call = make_case(concat, a=a, b=b, c=c, axis=1)
        for layout_case in call, call.with_layouts(a="transposed", c="strided"):
            ctx.verify(layout_case, [Expected(expected)])


@check()
def check_errors(ctx: CheckContext) -> None:
    call = make_case(concat, a=ctx.normal(2, 3), b=ctx.normal(2, 4), axis=0)
    ctx.assert_raises(ValueError, "arrays", call)
    ctx.assert_raises(ValueError, "axis", call.replace(axis=2))
    ctx.assert_raises(ValueError, "arrays", make_case(concat, axis=0))
