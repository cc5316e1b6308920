"""rotary and rotary_grad. The reference uses complex multiplication."""

import itertools

import numpy as np

from .check import FLOAT64_ONLY, check
from .context import Case, CheckContext, make_case
from .contract import register_contract_checks
from .expected import Expected, HostArray, as_float64


def rotary(x: HostArray, cos: HostArray, sin: HostArray, interleaved: bool = False) -> Expected:
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else np.split(x, 2, axis=-1)
    rotated = (as_float64(a) + 1j * as_float64(b)) * (as_float64(cos) + 1j * as_float64(sin))
    magnitudes = abs(a * cos) + abs(b * sin), abs(b * cos) + abs(a * sin)
    axis = -1 if interleaved else -2
    return Expected(
        np.stack([rotated.real, rotated.imag], axis).reshape(x.shape),
        2 * np.stack(magnitudes, axis).reshape(x.shape),
    )


def rotary_grad(
    dy: HostArray, cos: HostArray, sin: HostArray, interleaved: bool = False
) -> Expected:
    return rotary(dy, cos, -sin, interleaved)


def _make_forward(ctx: CheckContext, shape: tuple[int, ...], table_shape: tuple[int, ...]) -> Case:
    """`cos` and `sin` are independent: with scaled tables, cos² + sin² is not 1."""
    return make_case(
        rotary, x=ctx.normal(*shape), cos=ctx.normal(*table_shape), sin=ctx.normal(*table_shape)
    )


def _make_backward(forward: Case) -> Case:
    arguments = dict(forward.arguments)
    return make_case(rotary_grad, dy=arguments.pop("x"), **arguments)


@register_contract_checks(out=True)
def make_rotary_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return _make_forward(ctx, (2, rows, 2 * width), (rows, width))


@register_contract_checks(out=True)
def make_interleaved_grad_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return _make_backward(
        _make_forward(ctx, (rows, 2 * width), (rows, width)).replace(interleaved=True)
    )


@check(interleaved=(False, True))
def check_broadcast_tables(ctx: CheckContext, interleaved: bool) -> None:
    for pairs in (1, 3, 7, 19, 32):
        table_shapes = (), (pairs,), (5, 1), (5, pairs), (2, 1, 5, pairs), (3, 1, pairs)
        for table_shape in table_shapes:
            forward = _make_forward(ctx, (2, 3, 5, 2 * pairs), table_shape).replace(
                interleaved=interleaved
            )
            ctx.verify(forward)
            ctx.verify(_make_backward(forward.replace(sin=ctx.normal(pairs))))
    for shape, table_shape in ((6,), (3,)), ((3, 301, 64), (301, 32)):  # one head spans threads
        ctx.verify(_make_forward(ctx, shape, table_shape).replace(interleaved=interleaved))


@check()
def check_fused_qkv_view(ctx: CheckContext) -> None:
    """`x` is a view of one `(batch, length, 3, heads, dim)` projection."""
    fused = ctx.normal(2, 9, 3, 4, 16)
    host, view = (x.transpose(2, 0, 3, 1, 4)[1] for x in (fused, ctx.to_device(fused)))
    for table_shape, interleaved in itertools.product(((9, 8), (2, 1, 9, 8)), (False, True)):
        forward = _make_forward(ctx, host.shape, table_shape).replace(
            x=host, interleaved=interleaved
        )
        ctx.verify(forward, x=view)


@check(interleaved=(False, True), dtypes=FLOAT64_ONLY)
def check_finite_differences(ctx: CheckContext, interleaved: bool) -> None:
    forward = _make_forward(ctx, (2, 5, 6), (5, 3)).replace(interleaved=interleaved)
    ctx.check_gradients(forward, _make_backward(forward.replace(x=ctx.normal(2, 5, 6))), "x")


@check()
def check_errors(ctx: CheckContext) -> None:
    forward = _make_forward(ctx, (5, 6), (5, 3)).replace(out=ctx.full(7, 5, 6))
    ctx.assert_raises(ValueError, "x", forward.replace(x=ctx.normal(5, 7)))
    ctx.assert_raises(ValueError, "x", forward.replace(x=ctx.normal()))
    ctx.assert_raises(ValueError, "cos", forward.replace(cos=ctx.normal(5, 6)))
    ctx.assert_raises(ValueError, "sin", forward.replace(sin=ctx.normal(2, 5, 3)))
