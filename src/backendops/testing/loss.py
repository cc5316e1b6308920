"""cross_entropy and cross_entropy_grad."""

import itertools
import math
from typing import Any

import numpy as np

from ..backend import Array, Backend
from .check import FLOAT64_ONLY, check
from .context import Case, CheckContext, expect_error, make_case, register_caller
from .contract import register_contract_checks
from .expected import Expected, HostArray, as_float64

_REDUCTIONS = ("mean", "sum", "none")


class LossState:
    """Each row's log-probabilities and smoothed target distribution, in float64."""

    def __init__(
        self,
        logits: HostArray,
        targets: HostArray,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> None:
        classes = logits.shape[-1]
        self.is_counted = (targets.astype(np.int64) != ignore_index)[..., None]
        self.row_max = as_float64(logits).max(axis=-1, keepdims=True, initial=-math.inf)
        self.log_sum_exp = np.log(np.exp(logits - self.row_max).sum(axis=-1, keepdims=True))
        self.log_p = logits - self.row_max - self.log_sum_exp
        one_hot = np.arange(classes) == targets[..., None]
        self.target_probs = (1 - label_smoothing) * one_hot + label_smoothing / max(classes, 1)
        self.divisor = self.is_counted.sum() if reduction == "mean" else 1
        self.axis = -1 if reduction == "none" else None


def cross_entropy(**arguments: Any) -> list[Expected]:
    state = LossState(**arguments)
    summands = np.where(
        state.is_counted & (state.target_probs > 0), -state.target_probs * state.log_p, 0
    )
    loss, weight = (x.sum(state.axis) / state.divisor for x in (summands, state.is_counted))
    stats = np.concatenate([state.row_max, state.log_sum_exp], axis=-1)
    is_defined = state.is_counted & np.isfinite(stats).all(axis=-1, keepdims=True)
    stats_tolerance = np.where(is_defined, (8 + state.log_sum_exp) * [0, 2], math.inf)
    return [
        Expected(loss, 8 * (loss + weight)),
        Expected(np.where(is_defined, stats, 0), stats_tolerance),
    ]


def _call_forward_and_grad(
    backend: Backend, dloss: Array, out: Array = None, **arguments: Any
) -> Array:
    _, stats = backend.cross_entropy(**arguments)
    return backend.cross_entropy_grad(dloss, stats=stats, out=out, **arguments)


@register_caller(_call_forward_and_grad)
def cross_entropy_grad(dloss: HostArray, **arguments: Any) -> Expected:
    state = LossState(**arguments)
    p, weight = np.exp(state.log_p), as_float64(dloss)[..., None] / state.divisor
    p_tolerance = p * (12 + 2 * np.minimum(-state.log_p, 1e3))
    tolerance = abs(weight) * (p_tolerance + 4 * state.target_probs)
    value = weight * (p - state.target_probs)
    return Expected(np.where(state.is_counted, value, 0), np.where(state.is_counted, tolerance, 0))


def _make_backward(ctx: CheckContext, forward: Case) -> Case:
    per_row = forward.arguments.get("reduction") == "none"
    dloss = ctx.normal(*forward.arguments["targets"].shape if per_row else ())
    return make_case(cross_entropy_grad, dloss=dloss, **forward.arguments)


def _verify_with_grad(ctx: CheckContext, forward: Case) -> None:
    ctx.verify(forward)
    ctx.verify(_make_backward(ctx, forward))


@register_contract_checks(out=False)
def make_cross_entropy_case(ctx: CheckContext, rows: int, width: int) -> Case:
    targets = ctx.rng.integers(0, width, rows) if width else np.full(rows, -100)
    targets[2::3] = -100
    call = make_case(cross_entropy, logits=ctx.normal(rows, width, std=2), targets=targets)
    return call.replace(label_smoothing=0.1 * (width % 2), reduction=_REDUCTIONS[(width + 1) % 3])


@register_contract_checks(out=True)
def make_cross_entropy_grad_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return _make_backward(ctx, make_cross_entropy_case(ctx, rows, width))


@check(reduction=_REDUCTIONS)
def check_every_option(ctx: CheckContext, reduction: str) -> None:
    for shape, smoothing, ignore_index in itertools.product(
        ((), (7,), (2, 5)), (0, 0.2, 1), (-100, 1)
    ):
        targets = np.asarray(ctx.rng.integers(0, 4, shape))
        call = make_case(cross_entropy, logits=ctx.normal(*shape, 19), targets=targets)
        options = {
            "ignore_index": ignore_index,
            "label_smoothing": smoothing,
            "reduction": reduction,
        }
        _verify_with_grad(ctx, call.replace(**options))


@check()
def check_integer_types(ctx: CheckContext) -> None:
    logits = ctx.normal(3, 200)
    for dtype in (np.int8, np.uint8, np.int32, np.uint64):
        _verify_with_grad(
            ctx, make_case(cross_entropy, logits=logits, targets=np.array([0, 127, 5], dtype))
        )


@check(reduction=_REDUCTIONS)
def check_ignored_rows(ctx: CheckContext, reduction: str) -> None:
    """Ignored rows contribute nothing, even with label smoothing or NaN logits."""
    logits = ctx.full(0, 2, 4)
    call = make_case(cross_entropy, logits=logits, targets=np.array([1, -100]))
    call = call.replace(label_smoothing=0.1, reduction=reduction)
    loss = [math.log(4), 0] if reduction == "none" else math.log(4)
    ctx.assert_close("the loss", ctx.run(call)[0], loss, 8)
    logits[1] = math.nan
    _verify_with_grad(ctx, call)
    _verify_with_grad(ctx, call.replace(targets=np.array([-100, -100])))


@check()
def check_extreme_logits(ctx: CheckContext) -> None:
    for width in (3, 37, 1031):
        call = make_case(cross_entropy, targets=np.array([0, 1, width - 1]), reduction="none")
        for mean, std in ((1e4, 1), (-1e4, 1), (0, 1e3)):
            logits = ctx.normal(3, width, mean=mean, std=std)
            _verify_with_grad(ctx, call.replace(logits=logits, label_smoothing=0.1))
        logits = ctx.normal(3, width)
        logits[0, 1:] = logits[1, 1] = -math.inf
        logits[2, 0] = math.nan
        _verify_with_grad(ctx, call.replace(logits=logits))


@check()
def check_many_narrow_rows(ctx: CheckContext) -> None:
    """A backend may vectorize across rows, and a NaN in one must not propagate to the others."""
    for width, smoothing in itertools.product((2, 5, 15, 31), (0, 0.1)):
        logits, targets = ctx.normal(149, width, std=3), ctx.rng.integers(0, width, 149)
        logits[3] = logits[70, 0] = math.nan
        targets[3] = targets[148] = -100
        call = make_case(cross_entropy, logits=logits, targets=targets, label_smoothing=smoothing)
        _verify_with_grad(ctx, call.replace(reduction="none").with_layouts(logits="padded"))
        overwritten = ctx.to_device(logits)
        ctx.verify(_make_backward(ctx, call), logits=overwritten, out=overwritten)


@check(reduction=_REDUCTIONS, dtypes=FLOAT64_ONLY)
def check_finite_differences(ctx: CheckContext, reduction: str) -> None:
    forward = make_cross_entropy_case(ctx, 5, 9).replace(reduction=reduction)
    ctx.check_gradients(forward, _make_backward(ctx, forward), "logits", "dloss")


@check()
def check_host_targets(ctx: CheckContext) -> None:
    forward = make_case(cross_entropy, logits=ctx.normal(3, 5), targets=np.array([4, -100, 0]))
    for call in forward, _make_backward(ctx, forward):
        for host_targets in [4, -100, 0], np.array([4, -100, 0], np.int16):
            ctx.verify(call, targets=host_targets)
        with expect_error(IndexError, "targets"):
            ctx.run(call, targets=np.array([5, -100, 0]))


@check()
def check_errors(ctx: CheckContext) -> None:
    forward = make_case(cross_entropy, logits=ctx.normal(2, 3), targets=np.array([0, 2]))
    for target in (3, -1, 2**32, -(2**32) - 100):
        ctx.assert_raises(IndexError, "targets", forward.replace(targets=np.array([0, target])))
    ctx.assert_raises(TypeError, "targets", forward.replace(targets=ctx.full(0, 2)))
    ctx.assert_raises(ValueError, "targets", forward.replace(targets=np.array([0])))
    ctx.assert_raises(ValueError, "label_smoothing", forward.replace(label_smoothing=1.5))
    ctx.assert_raises(ValueError, "reduction", forward.replace(reduction="max"))
    backward = _make_backward(ctx, forward).replace(out=ctx.full(7, 2, 3))
    ctx.assert_raises(ValueError, "dloss", backward.replace(dloss=ctx.normal(2)))
    logits, stats = ctx.to_device(ctx.normal(2, 3)), ctx.to_device(ctx.normal(2, 2))
    with expect_error(IndexError, "targets"):
        ctx.backend.cross_entropy_grad(1.0, logits, [0, 3], stats)
    with expect_error(ValueError, "stats"):
        ctx.backend.cross_entropy_grad(1.0, logits, [0, 2], stats[:1])
