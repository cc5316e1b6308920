"""lstm and lstm_grad. The references iterate over the padded batch, without packing."""

import itertools
import math
from typing import Any

import numpy as np

from ..backend import Array, Backend
from .check import FLOAT64_ONLY, check
from .context import Case, CheckContext, make_case, register_caller
from .expected import Expected, HostArray, as_float64, require
from .layernorm import add_layernorm, add_layernorm_grad
from .layouts import get_layout_names
from .lstm_cell import lstm_cell, lstm_cell_grad


def _call_lstm(
    backend: Backend,
    hidden: Array = None,
    cell: Array = None,
    gamma: Array = None,
    beta: Array = None,
    projection_weight: Array = None,
    projection_bias: Array = None,
    **arguments: Any,
) -> tuple[Any, ...]:
    state = None if hidden is None else (hidden, cell)
    norm = None if gamma is None else (gamma, beta)
    projection = None if projection_weight is None else (projection_weight, projection_bias)
    return backend.lstm(**arguments, state=state, norm=norm, projection=projection)


def _call_lstm_flattened(backend: Backend, **arguments: Any) -> tuple[Array, ...]:
    outputs, state, _ = _call_lstm(backend, **arguments)
    return outputs, *state


def _call_lstm_grad_flattened(
    backend: Backend, doutputs: Array, dhidden: Array, dcell: Array, **arguments: Any
) -> tuple[Array, ...]:
    saved = _call_lstm(backend, **arguments)[2]
    grads = backend.lstm_grad(
        doutputs,
        (dhidden, dcell),
        arguments["weight"],
        saved,
        projection_weight=arguments.get("projection_weight"),
    )
    return *grads[:2], *grads[2], *(grads[3] or ()), *itertools.chain(*grads[4:])


class _UnrolledLstm:
    """The forward pass in float64, with each time step's inputs saved for backward."""

    def __init__(
        self,
        inputs: HostArray,
        weight: HostArray,
        hidden: HostArray = None,
        cell: HostArray = None,
        gamma: HostArray = None,
        beta: HostArray = None,
        lengths: list[int] | None = None,
        reverse: bool = False,
        projection_weight: HostArray = None,
        projection_bias: HostArray = None,
    ) -> None:
        if projection_weight is not None:
            inputs = as_float64(inputs) @ as_float64(projection_weight).T
            inputs += 0 if projection_bias is None else projection_bias
        (batch, length, _), width = inputs.shape, weight.shape[1]
        self.hidden, self.cell = (
            np.zeros((batch, width)) + (0 if x is None else x) for x in (hidden, cell)
        )
        self.outputs, self.steps = np.zeros((batch, length, width)), []
        for t in reversed(range(length)) if reverse else range(length):
            rows = np.flatnonzero(t < np.array([length] * batch if lengths is None else lengths))
            hidden, cell = self.hidden[rows], self.cell[rows]
            gates = prenorm_gates = inputs[rows, t] + hidden @ as_float64(weight).T
            if gamma is not None:
                normalized, _ = add_layernorm(x=gates, residual=None, gamma=gamma, beta=beta)
                gates = normalized.value
            self.hidden[rows], self.cell[rows] = (x.value for x in lstm_cell(gates, cell))
            self.outputs[rows, t] = self.hidden[rows]
            self.steps.append((t, rows, hidden, cell, prenorm_gates, gates))


def _make_expected(value: HostArray, relative_tolerance: int) -> Expected:
    """Errors propagate across time steps and columns, so use one tolerance for the array."""
    return Expected(value, relative_tolerance * np.nanmax(abs(value), initial=0.5))


@register_caller(_call_lstm_flattened)
def lstm(**arguments: Any) -> list[Expected]:
    unrolled = _UnrolledLstm(**arguments)
    return [_make_expected(x, 64) for x in (unrolled.outputs, unrolled.hidden, unrolled.cell)]


@register_caller(_call_lstm_grad_flattened)
def lstm_grad(
    doutputs: HostArray, dhidden: HostArray, dcell: HostArray, **arguments: Any
) -> list[Expected]:
    unrolled = _UnrolledLstm(**arguments)
    weight = as_float64(arguments["weight"])
    gamma = arguments.get("gamma")
    doutputs, dhidden, dcell = (
        np.zeros(like.shape) + (0 if x is None else x)
        for x, like in (
            (doutputs, unrolled.outputs),
            (dhidden, unrolled.hidden),
            (dcell, unrolled.cell),
        )
    )
    dinputs, dweight = np.zeros((*doutputs.shape[:2], len(weight))), np.zeros(weight.shape)
    dnorm = np.zeros((0, 0) if gamma is None else (2, *gamma.shape))
    for t, rows, hidden, cell, prenorm_gates, gates in reversed(unrolled.steps):
        grads = lstm_cell_grad(dhidden[rows] + doutputs[rows, t], dcell[rows], gates, cell)
        dgates, dcell[rows] = (x.value for x in grads)
        if gamma is not None:
            grads = add_layernorm_grad(dy=dgates, x=prenorm_gates, residual=None, gamma=gamma)
            dgates = grads[0].value
            dnorm += [x.value for x in grads[1:]]
        dinputs[rows, t], dhidden[rows] = dgates, dgates @ weight
        dweight += as_float64(dgates).T @ hidden
    dprojection = []
    if (projection_weight := arguments.get("projection_weight")) is not None:
        dprojection = [np.zeros(projection_weight.shape), dinputs.sum((0, 1))]
        for t, rows, *_ in unrolled.steps:
            dprojection[0] += dinputs[rows, t].T @ arguments["inputs"][rows, t]
        dinputs = dinputs @ as_float64(projection_weight)
    return [
        _make_expected(x, 128) for x in (dinputs, dweight, dhidden, dcell, *dnorm, *dprojection)
    ]


def _make_forward(
    ctx: CheckContext, batch: int, length: int, width: int, norm: bool = False
) -> Case:
    call = make_case(
        lstm,
        inputs=ctx.normal(batch, length, 4 * width),
        weight=ctx.normal(4 * width, width, std=max(width, 1) ** -0.5),
        hidden=ctx.normal(batch, width),
        cell=ctx.normal(batch, width),
    )
    gamma, beta = ctx.normal(4 * width, mean=1, std=0.2), ctx.normal(4 * width, std=0.5)
    return call.replace(gamma=gamma, beta=beta) if norm else call


def _add_projection(ctx: CheckContext, forward: Case, feature_count: int) -> Case:
    batch, length, gate_count = forward.arguments["inputs"].shape
    return forward.replace(
        inputs=ctx.normal(batch, length, feature_count),
        projection_weight=ctx.normal(gate_count, feature_count, std=max(feature_count, 1) ** -0.5),
        projection_bias=ctx.normal(gate_count),
    )


def _make_backward(ctx: CheckContext, forward: Case) -> Case:
    (batch, length, _), (_, width) = (forward.arguments[x].shape for x in ("inputs", "weight"))
    return make_case(
        lstm_grad,
        doutputs=ctx.normal(batch, length, width),
        dhidden=ctx.normal(batch, width),
        dcell=ctx.normal(batch, width),
        **forward.arguments,
    )


def _verify_with_grad(ctx: CheckContext, forward: Case) -> list[HostArray]:
    return ctx.verify(forward) + ctx.verify(_make_backward(ctx, forward))


@check(norm=(False, True))
def check_sizes(ctx: CheckContext, norm: bool) -> None:
    empty = (0, 3, 4), (2, 0, 4), (2, 3, 0)
    for size in (*empty, (1, 1, 1), (1, 9, 64), (2, 4, 3), (7, 3, 19), (13, 2, 33), (33, 2, 16)):
        _verify_with_grad(ctx, _make_forward(ctx, *size, norm))


@check(norm=(False, True))
def check_projection_sizes(ctx: CheckContext, norm: bool) -> None:
    empty = (0, 3, 4, 2), (2, 0, 4, 2), (2, 3, 0, 2), (2, 3, 4, 0)
    for batch, length, width, feature_count in (*empty, (1, 1, 1, 1), (7, 3, 19, 5), (2, 9, 3, 70)):
        forward = _add_projection(
            ctx, _make_forward(ctx, batch, length, width, norm), feature_count
        )
        _verify_with_grad(ctx, forward)
        _verify_with_grad(ctx, forward.replace(projection_bias=None))


@check(norm=(False, True), reverse=(False, True), projection=(False, True))
def check_unequal_lengths(ctx: CheckContext, norm: bool, reverse: bool, projection: bool) -> None:
    """Padding positions are never read, and their outputs and gradients are exactly 0."""
    for lengths in ([3, 5, 0, 1, 5, 2], [2, 2, 2], [0, 0], [1, 2, 3, 4]):
        forward = _make_forward(ctx, len(lengths), 5, 9, norm).replace(
            lengths=lengths, reverse=reverse
        )
        forward = _add_projection(ctx, forward, 7) if projection else forward
        padding = np.arange(5) >= np.array(lengths)[:, None]
        forward.arguments["inputs"][padding] = math.nan
        backward = _make_backward(ctx, forward)
        backward.arguments["doutputs"][padding] = math.nan
        outputs, dinputs = ctx.verify(forward)[0], ctx.verify(backward)[0]
        require(not (outputs[padding].any() or dinputs[padding].any()), "padding must be 0")


@check()
def check_optional_operands(ctx: CheckContext) -> None:
    forward = _make_forward(ctx, 3, 4, 5).replace(hidden=None, cell=None, lengths=[2, 4, 3])
    ctx.verify(forward)
    for missing in itertools.combinations(("doutputs", "dhidden", "dcell"), 2):
        ctx.verify(_make_backward(ctx, forward).replace(**dict.fromkeys(missing)))
    _verify_with_grad(ctx, forward.replace(gamma=ctx.normal(1, 20), beta=ctx.normal(1, 20)))


@check(projection=(False, True))
def check_input_layouts(ctx: CheckContext, projection: bool) -> None:
    forward = _make_forward(ctx, 3, 4, 5, True).replace(lengths=[2, 4, 3])
    call = _make_backward(ctx, _add_projection(ctx, forward, 7) if projection else forward)
    expected = call.compute_expected()
    for layout in get_layout_names(ctx.backend):
        ctx.verify(call.with_layouts(**dict.fromkeys(call.arrays, layout)), expected)


@check()
def check_nan_propagation(ctx: CheckContext) -> None:
    forward = _make_forward(ctx, 3, 4, 5)
    forward.arguments["inputs"][1, 2, 7] = math.nan
    ctx.verify(forward)


@check(norm=(False, True), large=True)
def check_multithreaded_sizes(ctx: CheckContext, norm: bool) -> None:
    for batch, length, width in ((41, 9, 70), (1, 12, 263), (3, 6, 256)):
        lengths = [length, *ctx.rng.integers(0, length + 1, batch - 1).tolist()]
        forward = _make_forward(ctx, batch, length, width, norm).replace(lengths=lengths)
        for call in (forward, _make_backward(ctx, forward)):
            ctx.verify_twice(call)


@check(norm=(False, True), dtypes=FLOAT64_ONLY)
def check_finite_differences(ctx: CheckContext, norm: bool) -> None:
    forward = _make_forward(ctx, 3, 4, 3, norm).replace(lengths=[2, 4, 0], reverse=True)
    backward = _make_backward(ctx, forward)
    ctx.check_gradients(forward, backward, " ".join(forward.arrays), "doutputs dhidden dcell")


@check()
def check_errors(ctx: CheckContext) -> None:
    forward = _make_forward(ctx, 3, 4, 5, True)
    backward = _make_backward(ctx, forward)
    for name, x in backward.arrays.items():
        ctx.assert_raises(ValueError, name, backward.replace(**{name: x[..., 1:]}))
        ctx.assert_raises(TypeError, name, backward.replace(**{name: x.astype(np.float16)}))
    for lengths in ([1, 2], [1, 2, 5], [1, 2, -1], 3):
        ctx.assert_raises(ValueError, "lengths", forward.replace(lengths=lengths))
    ctx.assert_raises(TypeError, "lengths", forward.replace(lengths=[1.0, 2.0, 3.0]))
    ctx.assert_raises(TypeError, "state", forward.replace(cell=None))
    ctx.assert_raises(TypeError, "norm", forward.replace(beta=None))
    projected = _add_projection(ctx, forward, 7)
    for name in ("projection_weight", "projection_bias"):
        x = projected.arguments[name]
        ctx.assert_raises(ValueError, "projection", projected.replace(**{name: x[..., 1:]}))
        ctx.assert_raises(TypeError, name, projected.replace(**{name: x.astype(np.float16)}))
    ctx.assert_raises(ValueError, "inputs", projected.replace(inputs=ctx.normal(3, 7)))
