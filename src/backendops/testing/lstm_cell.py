"""lstm_cell and lstm_cell_grad."""

import math

import numpy as np
from scipy.special import expit

from .check import FLOAT64_ONLY, check
from .context import Case, CheckContext, make_case
from .contract import register_contract_checks
from .expected import Expected, HostArray, as_float64


def _activate_gates(gates: HostArray) -> list[HostArray]:
    i, f, g, o = np.split(as_float64(gates), 4, axis=-1)
    return [expit(i), expit(f), np.tanh(g), expit(o)]


def lstm_cell(gates: HostArray, cell: HostArray) -> list[Expected]:
    i, f, g, o = _activate_gates(gates)
    new_cell, tolerance = f * cell + i * g, 8 * (abs(cell) + abs(g))
    return [Expected(o * np.tanh(new_cell), 12 + tolerance), Expected(new_cell, tolerance)]


def lstm_cell_grad(
    dhidden: HostArray, dcell: HostArray, gates: HostArray, cell: HostArray
) -> list[Expected]:
    dhidden, dcell = (np.zeros(cell.shape) if x is None else x for x in (dhidden, dcell))
    i, f, g, o = _activate_gates(gates)
    tanh_cell = np.tanh(f * cell + i * g)
    dnew_cell = dcell + dhidden * o * (1 - tanh_cell**2)
    dgates = (
        *(dnew_cell * g * (i - i * i), dnew_cell * cell * (f - f * f)),
        *(dnew_cell * i * (1 - g * g), dhidden * tanh_cell * (o - o * o)),
    )
    tolerance = 12 * (abs(dcell) + abs(dhidden) * (2 + abs(cell))) * (1 + abs(cell))
    return [
        Expected(np.concatenate(dgates, axis=-1), np.concatenate([tolerance] * 4, axis=-1)),
        Expected(dnew_cell * f, tolerance),
    ]


def _make_backward(ctx: CheckContext, forward: Case) -> Case:
    shape = forward.arguments["cell"].shape
    dhidden, dcell = ctx.normal(*shape), ctx.normal(*shape)
    return make_case(lstm_cell_grad, dhidden=dhidden, dcell=dcell, **forward.arguments)


@register_contract_checks(out=False)
def make_lstm_cell_case(ctx: CheckContext, rows: int, width: int) -> Case:
    gates = ctx.normal(rows, 4 * width, std=2)
    return make_case(lstm_cell, gates=gates, cell=ctx.normal(rows, width))


@register_contract_checks(out=False)
def make_lstm_cell_grad_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return _make_backward(ctx, make_lstm_cell_case(ctx, rows, width))


@check()
def check_missing_gradients(ctx: CheckContext) -> None:
    for shape in ((37,), (5, 64), (2, 3, 19)):
        gates = ctx.normal(*shape[:-1], 4 * shape[-1])
        forward = make_case(lstm_cell, gates=gates, cell=ctx.normal(*shape))
        ctx.verify(forward)
        for missing in (["dhidden"], ["dcell"], ["dhidden", "dcell"]):
            ctx.verify(_make_backward(ctx, forward).replace(**dict.fromkeys(missing)))


@check()
def check_saturated_gates(ctx: CheckContext) -> None:
    """An infinite gate input saturates, and a NaN propagates to its own column only."""
    extreme = ctx.rng.choice([-math.inf, -1e30, -100, 0.5, 100, 1e30, math.inf], (9, 4 * 37))
    forward = make_lstm_cell_case(ctx, 9, 37).replace(gates=ctx.array(extreme))
    ctx.verify(_make_backward(ctx, forward))
    forward.arguments["gates"][np.arange(4), 36 * np.arange(1, 5)] = math.nan
    ctx.verify(forward)


@check(dtypes=FLOAT64_ONLY)
def check_finite_differences(ctx: CheckContext) -> None:
    forward = make_lstm_cell_case(ctx, 3, 5)
    ctx.check_gradients(forward, _make_backward(ctx, forward), "gates cell", "dhidden dcell")


@check()
def check_errors(ctx: CheckContext) -> None:
    forward = make_lstm_cell_case(ctx, 3, 5)
    backward = _make_backward(ctx, forward)
    for call in (forward, backward):
        ctx.assert_raises(ValueError, "gates", call.replace(gates=ctx.normal(3, 15)))
        ctx.assert_raises(ValueError, "gates", call.replace(gates=ctx.normal(2, 20)))
        ctx.assert_raises(ValueError, "cell", call.replace(cell=ctx.normal()))
    for name in ("dhidden", "dcell"):
        ctx.assert_raises(ValueError, name, backward.replace(**{name: ctx.normal(5)}))
