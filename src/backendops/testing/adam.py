"""adam_step."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..backend import AdamSettings, Array, Shape
from .check import FLOAT32_ONLY, check
from .context import CheckContext, add_error_note, expect_error
from .expected import Expected, HostArray, as_float64, compare, require, require_same_bits
from .layouts import PaddedArray, get_layout_names

_SETTINGS = AdamSettings(lr=0.1, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.2, max_grad_norm=2.0)

Settings = AdamSettings | list[AdamSettings]
State = list[HostArray]
"""`[param, grad, exp_avg, exp_avg_sq]`."""


def compute_adam_step(
    state: State, step: int, settings: AdamSettings, norm: float
) -> list[Expected]:
    """AdamW (Loshchilov and Hutter, 2019), after clipping as PyTorch does."""
    param, grad, exp_avg, exp_avg_sq = map(as_float64, state)
    (beta1, beta2), clipped = settings.betas, grad
    if settings.max_grad_norm is not None:
        clipped = grad * min(1, settings.max_grad_norm / (norm + 1e-6))
    exp_avg_magnitude = beta1 * abs(exp_avg) + (1 - beta1) * abs(clipped)
    exp_avg = beta1 * exp_avg + (1 - beta1) * clipped
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * clipped**2
    step_size = (
        settings.lr / (1 - beta1**step) / (np.sqrt(exp_avg_sq / (1 - beta2**step)) + settings.eps)
    )
    updated = param - settings.lr * settings.weight_decay * param - step_size * exp_avg
    return [
        Expected(updated, 3 * abs(param) + 12 * step_size * exp_avg_magnitude),
        Expected(grad),
        Expected(exp_avg, 6 * exp_avg_magnitude),
        Expected(exp_avg_sq, 10 * exp_avg_sq),
    ]


def _make_state(ctx: CheckContext, shape: Shape) -> State:
    return [*(ctx.normal(*shape) for _ in range(3)), np.asarray(ctx.normal(*shape) ** 2)]


def _run_step(
    ctx: CheckContext,
    operands: list[list[PaddedArray]],
    steps: list[int],
    settings: Settings,
    **options: Array,
) -> Array:
    params, grads, means, squares = (
        [x.array for x in arrays] for arrays in zip(*operands, strict=True)
    )
    return ctx.backend.adam_step(params, grads, means, squares, steps, settings, **options)


def _verify_step(
    ctx: CheckContext,
    states: Sequence[State],
    settings: Settings,
    layout: str = "contiguous",
    skipped_count: int = 0,
) -> list[HostArray]:
    """Verify one update of `states`, each at a different step. Return the last one's arrays."""
    operands = [[PaddedArray(ctx.backend, x, layout) for x in state] for state in states]
    steps = [1 + 3 * index for index in range(len(states))]
    options = {"skipped": ctx.to_device(as_float64(skipped_count))} if skipped_count else {}
    returned = _run_step(
        ctx, operands, [step + skipped_count for step in steps], settings, **options
    )
    require(
        not skipped_count or ctx.to_host(options["skipped"]) == skipped_count,
        "a step with finite gradients changed skipped",
    )
    all_settings = settings if isinstance(settings, list) else [settings] * len(states)
    norm = math.sqrt(sum((as_float64(state[1]) ** 2).sum() for state in states))
    if all_settings[0].max_grad_norm is None:
        require(returned is None, "a step that does not clip must return None")
    else:
        ctx.compare([returned], [Expected(norm, 4 * norm, np.float64)])
    for state, arrays, step, param_settings in zip(
        states, operands, steps, all_settings, strict=True
    ):
        with add_error_note(f"state of shape {state[0].shape}, {layout}, with {param_settings}"):
            results = [ctx.to_host(ctx.backend.asarray(x.array)) for x in arrays]
            for actual, expected in zip(
                results, compute_adam_step(state, step, param_settings, norm), strict=True
            ):
                compare("an array", actual, expected, state[0].dtype)
            for x in arrays:
                x.require_padding_unchanged("memory around an array was modified")
    return results


@check()
def check_widths(ctx: CheckContext) -> None:
    shapes: list[Shape] = [*((width,) for width in range(71)), (), (3, 1031), (2, 3, 4)]
    _verify_step(ctx, [_make_state(ctx, shape) for shape in shapes], _SETTINGS)


@check()
def check_hyperparameters(ctx: CheckContext) -> None:
    states = [_make_state(ctx, (5, 19)), _make_state(ctx, (37,))]
    for param_settings in (
        AdamSettings(),
        replace(_SETTINGS, max_grad_norm=1e6),
        replace(_SETTINGS, max_grad_norm=math.inf),
        replace(_SETTINGS, betas=(0.0, 0.0)),
        replace(_SETTINGS, lr=0.0),
    ):
        _verify_step(ctx, states, param_settings)


@check()
def check_parameter_groups(ctx: CheckContext) -> None:
    """Each parameter has its own settings, and all are clipped together."""
    other = replace(_SETTINGS, lr=0.7, betas=(0.5, 0.6), eps=0.1, weight_decay=0.0)
    states = [_make_state(ctx, shape) for shape in [(5, 19), (0,), (37,), (3,)]]
    _verify_step(ctx, states, [_SETTINGS, _SETTINGS, other, _SETTINGS])


@check(dtypes=FLOAT32_ONLY)
def check_mixed_dtypes(ctx: CheckContext) -> None:
    states = [
        _make_state(ctx, (9,)),
        [*map(as_float64, _make_state(ctx, (37,)))],
        _make_state(ctx, (5,)),
    ]
    _verify_step(ctx, states, _SETTINGS)


@check()
def check_non_finite_gradients_skip_the_step(ctx: CheckContext) -> None:
    skipped = ctx.to_device(as_float64(0))
    for value, options in (np.nan, {}), (np.nan, {"skipped": skipped}), (-np.inf, {}):
        states = [_make_state(ctx, (5, 19)), _make_state(ctx, (37,))]
        states[1][1][-1] = value
        operands = [[PaddedArray(ctx.backend, x) for x in state] for state in states]
        norm = _run_step(ctx, operands, [1, 4], _SETTINGS, **options)
        ctx.compare([norm], [Expected(abs(value), 0, np.float64)])
        for x in operands[0] + operands[1]:
            x.require_unchanged(f"a step with a gradient of {value} modified an array")
    require(ctx.to_host(skipped) == 1, "skipped did not count the step")


@check()
def check_skipped_steps_do_not_count(ctx: CheckContext) -> None:
    for param_settings in _SETTINGS, AdamSettings():
        _verify_step(
            ctx,
            [_make_state(ctx, (5, 19)), _make_state(ctx, (37,))],
            param_settings,
            skipped_count=2,
        )


@check()
def check_squared_gradient_underflow(ctx: CheckContext) -> None:
    """A constant gradient far above `eps` changes `param` by `lr` per step, at any magnitude."""
    root = math.sqrt(np.finfo(ctx.dtype).tiny)
    grad = ctx.array([0, 9 * root, -9 * root, root / 50, -root * 1e-7, 1] * 7)
    for eps in 0.0, 1e-50 * root, 1e-12 * root:
        operands = [PaddedArray(ctx.backend, x) for x in (0 * grad, grad, 0 * grad, 0 * grad)]
        for step in 1, 2, 3:
            _run_step(ctx, [operands], [step], AdamSettings(lr=0.5, eps=eps))
            param = ctx.to_host(operands[0].array)
            require(
                np.allclose(param, -0.5 * step * np.sign(grad), rtol=1e-3, atol=0),
                f"{step} steps of 0.5 with eps={eps} and gradients {grad[:6]} gave {param[:6]}",
            )


@check()
def check_first_step(ctx: CheckContext) -> None:
    """With zero moments, the result exposes a `1 - beta` computed from a rounded `beta`."""
    zeros = ctx.full(0, 37)
    _verify_step(ctx, [[zeros, ctx.normal(37), zeros, zeros]], AdamSettings())
    _verify_step(ctx, [[ctx.normal(37), zeros, zeros, zeros]], _SETTINGS)


@check()
def check_layouts(ctx: CheckContext) -> None:
    for layout in get_layout_names(ctx.backend, writable=True):
        _verify_step(ctx, [_make_state(ctx, (5, 19)), _make_state(ctx, (64,))], _SETTINGS, layout)


@check(dtypes=FLOAT32_ONLY)
def check_norm_beyond_float32(ctx: CheckContext) -> None:
    """The squared gradients overflow float32, but the gradients and their norm do not."""
    state = _make_state(ctx, (37,))
    state[1] *= 1e25
    _verify_step(ctx, [state], _SETTINGS)


@check(large=True)
def check_large(ctx: CheckContext) -> None:
    states = [_make_state(ctx, (7,)), _make_state(ctx, (401, 515))]
    first, second = _verify_step(ctx, states, _SETTINGS), _verify_step(ctx, states, _SETTINGS)
    for expected, actual in zip(first, second, strict=True):
        require_same_bits(actual, expected, "adam_step is not deterministic")


@check()
def check_subnormal_moments_are_flushed(ctx: CheckContext) -> None:
    """Otherwise a decaying moment stalls at a subnormal value, where arithmetic is slow."""
    tiny = ctx.full(np.finfo(ctx.dtype).tiny, 37)
    state = [ctx.normal(37), 0 * tiny, -tiny, tiny]
    _, _, exp_avg, exp_avg_sq = _verify_step(ctx, [state], AdamSettings())
    require(not (exp_avg.any() or exp_avg_sq.any()), "a moment is subnormal, expected 0")


@check()
def check_errors(ctx: CheckContext) -> None:
    """Invalid state for the last parameter must leave the first parameter unmodified."""
    invalid_cases: list[tuple[type[Exception], str, int, HostArray]] = [
        (ValueError, "grad", 1, ctx.normal(3, 2)),
        (ValueError, "mean", 2, ctx.normal(3)),
        (ValueError, "square", 3, ctx.normal(6)),
        (TypeError, "mean", 2, np.zeros((2, 3), np.float16)),
        (ValueError, "step", 0, ctx.normal(2, 3)),
    ]
    for error_type, name, index, array in invalid_cases:
        states = [_make_state(ctx, (4,)), _make_state(ctx, (2, 3))]
        states[1][index] = array
        operands = [[PaddedArray(ctx.backend, x) for x in state] for state in states]
        with expect_error(error_type, name):
            _run_step(ctx, operands, [1, 0 if name == "step" else 1], _SETTINGS)
        for x in operands[0] + operands[1]:
            x.require_unchanged(f"an array was modified before the error about {name}")
