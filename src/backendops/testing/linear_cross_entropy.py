"""linear_cross_entropy and linear_cross_entropy_grad."""

import itertools
import math
import tracemalloc
from typing import Any

import numpy as np

from ..backend import Array, Backend
from . import loss
from .check import FLOAT32_ONLY, FLOAT64_ONLY, check
from .context import Case, CheckContext, expect_error, make_case, register_caller, trace_host_memory
from .contract import register_contract_checks
from .expected import Expected, HostArray, as_float64, compute_flush_tolerance, require

_REDUCTIONS = ("mean", "sum", "none")
_MAX_RELATIVE_ERROR = {"float32": 1e-4, "bfloat16": 0.02, "int8": 0.04}


def _compute_logits(
    x: HostArray, weight: HostArray, bias: HostArray | None
) -> tuple[HostArray, HostArray]:
    """Return the float64 logits, and the largest tolerance of a finite logit in each row."""
    x, weight, bias = as_float64(x), as_float64(weight), as_float64(0 if bias is None else bias)
    magnitudes = abs(x) @ abs(weight).T + abs(bias)
    tolerance = 8 * magnitudes.max(axis=-1, initial=0, where=np.isfinite(magnitudes))
    return x @ weight.T + bias, tolerance


def linear_cross_entropy(
    x: HostArray, weight: HostArray, bias: HostArray | None = None, **options: Any
) -> Expected:
    logits, logit_tolerance = _compute_logits(x, weight, bias)
    value, tolerance, _ = loss.cross_entropy(logits=logits, **options)[0]
    state = loss.LossState(logits, **options)
    propagated = np.where(state.is_counted, 2 * logit_tolerance[..., None], 0)
    return Expected(value, tolerance + propagated.sum(state.axis) / state.divisor)


def _call_grad(backend: Backend, **arguments: Any) -> tuple[Array, ...]:
    """Return the gradients that are not None."""
    return tuple(x for x in backend.linear_cross_entropy_grad(**arguments)[1:] if x is not None)


@register_caller(_call_grad)
def linear_cross_entropy_grad(
    dloss: HostArray,
    x: HostArray,
    weight: HostArray,
    bias: HostArray | None = None,
    x_grad: bool = True,
    weight_grad: bool = True,
    bias_grad: bool = True,
    **options: Any,
) -> list[Expected]:
    logits, logit_tolerance = _compute_logits(x, weight, bias)
    value, tolerance, _ = loss.cross_entropy_grad(dloss, logits=logits, **options)
    state = loss.LossState(logits, **options)
    p, row_scale = np.exp(state.log_p), abs(as_float64(dloss)[..., None]) / state.divisor
    # A device may flush a subnormal probability, or its product with `row_scale`, to zero.
    p_flush, grad_flush = (compute_flush_tolerance(np.asarray(y, x.dtype)) for y in (p, value))
    p_tolerance = 2 * p * logit_tolerance[..., None] + p_flush
    propagated = np.where(state.is_counted, row_scale * p_tolerance + grad_flush, 0)
    pair = as_float64(value), tolerance + propagated + 8 * np.abs(value)
    row_count = math.prod(x.shape[:-1])
    dlogits, bounds = (each.reshape(row_count, len(weight)) for each in pair)
    rows = as_float64(np.where(state.is_counted, x, 0)).reshape(row_count, x.shape[-1])
    grads = (
        Expected(pair[0] @ as_float64(weight), pair[1] @ abs(as_float64(weight))),
        Expected(dlogits.T @ rows, bounds.T @ abs(rows)),
        Expected(dlogits.sum(axis=0), bounds.sum(axis=0)),
    )
    return list(itertools.compress(grads, (x_grad, weight_grad, bias_grad and bias is not None)))


def _make_forward(ctx: CheckContext, rows: int, width: int, classes: int) -> Case:
    targets = ctx.rng.integers(0, classes, rows) if classes else np.full(rows, -100)
    targets[2::3] = -100
    x, weight = ctx.normal(rows, width), ctx.normal(classes, width, std=2 / math.sqrt(width + 1))
    return make_case(
        linear_cross_entropy, x=x, weight=weight, targets=targets, bias=ctx.normal(classes)
    )


def _make_backward(ctx: CheckContext, forward: Case, **flags: bool) -> Case:
    per_row = forward.arguments.get("reduction") == "none"
    dloss = ctx.normal(*forward.arguments["targets"].shape if per_row else ())
    return make_case(linear_cross_entropy_grad, dloss=dloss, **forward.arguments, **flags)


def _verify_with_grads(ctx: CheckContext, forward: Case) -> None:
    """Verify the loss, and the gradients with trainable and with frozen parameters."""
    (expected_loss,) = forward.compute_expected()
    ctx.verify(forward, [expected_loss])
    for is_trainable in True, False:
        backward = _make_backward(ctx, forward, weight_grad=is_trainable, bias_grad=is_trainable)
        ctx.verify(backward)
        arrays = {name: ctx.to_device(x) for name, x in backward.arrays.items()}
        results = ctx.backend.linear_cross_entropy_grad(**backward.arguments | arrays)
        ctx.compare(results[:1], [expected_loss])


@register_contract_checks(out=False)
def make_linear_cross_entropy_case(ctx: CheckContext, rows: int, width: int) -> Case:
    call = _make_forward(ctx, rows, 1 + (rows + width) % 11, width)
    return call.replace(label_smoothing=0.1 * (width % 2), reduction=_REDUCTIONS[(width + 1) % 3])


@register_contract_checks(out=False)
def make_linear_cross_entropy_grad_case(ctx: CheckContext, rows: int, width: int) -> Case:
    forward = make_linear_cross_entropy_case(ctx, rows, width)
    return _make_backward(ctx, forward, weight_grad=width < 2000, bias_grad=width < 2000)


@check(reduction=_REDUCTIONS)
def check_every_option(ctx: CheckContext, reduction: str) -> None:
    for shape, classes, smoothing in itertools.product(((), (2, 5)), (19, 2500), (0, 0.2, 1)):
        call = _make_forward(ctx, 1, 7, classes).replace(
            x=ctx.normal(*shape, 7),
            targets=np.asarray(ctx.rng.integers(0, 4, shape)),
            ignore_index=1,
            label_smoothing=smoothing,
            reduction=reduction,
        )
        _verify_with_grads(ctx, call)
        _verify_with_grads(ctx, call.replace(bias=None))


@check()
def check_each_gradient_alone(ctx: CheckContext) -> None:
    forward, names = _make_forward(ctx, 5, 7, 2500), ("x_grad", "weight_grad", "bias_grad")
    for selected in names:
        ctx.verify(_make_backward(ctx, forward, **{name: name == selected for name in names}))


@check()
def check_zero_width(ctx: CheckContext) -> None:
    for classes in 3, 2500:
        _verify_with_grads(ctx, _make_forward(ctx, 4, 0, classes))


@check(reduction=_REDUCTIONS)
def check_ignored_rows(ctx: CheckContext, reduction: str) -> None:
    """A NaN in an ignored row of `x` reaches no result."""
    call = _make_forward(ctx, 4, 5, 2500).replace(label_smoothing=0.1, reduction=reduction)
    call.arguments["x"][2] = math.nan
    _verify_with_grads(ctx, call)
    _verify_with_grads(ctx, call.replace(targets=np.full(4, -100)))


@check()
def check_extreme_logits(ctx: CheckContext) -> None:
    """The maximum may be in any block of classes, and entire blocks may be masked by the bias."""
    call = _make_forward(ctx, 4, 5, 9000)
    call = call.replace(targets=np.array([8999, 5000, 8192, 6000]), reduction="none")
    ramp = ctx.array(np.linspace(-300, 300, 9000))
    masked, dominant = ctx.full(0, 9000), ctx.full(0, 9000)
    masked[:5000], dominant[5000] = -math.inf, 200
    for bias in ramp, -ramp, masked, dominant, ctx.full(-1e4, 9000):
        _verify_with_grads(ctx, call.replace(bias=bias))


@check(large=True, dtypes=FLOAT32_ONLY)
def check_many_blocks(ctx: CheckContext) -> None:
    call = _make_forward(ctx, 1600, 6, 1100).replace(label_smoothing=0.1, reduction="none")
    _verify_with_grads(ctx, call)


@check(reduction=_REDUCTIONS, dtypes=FLOAT64_ONLY)
def check_finite_differences(ctx: CheckContext, reduction: str) -> None:
    forward = _make_forward(ctx, 5, 4, 9).replace(reduction=reduction, label_smoothing=0.1)
    ctx.check_gradients(forward, _make_backward(ctx, forward), "x weight bias", "dloss")


def _require_relative_error(
    ctx: CheckContext, results: tuple[Array, ...], expected: list[Expected], precision: str
) -> None:
    for index, (result, (value, _, _)) in enumerate(zip(results, expected, strict=False)):
        error = np.linalg.norm(ctx.to_host(result) - value) / np.linalg.norm(as_float64(value))
        message = f"result {index} has a relative error of {error:.1e} in {precision}"
        require(error <= _MAX_RELATIVE_ERROR[precision], message)


@check(precision=_MAX_RELATIVE_ERROR)
def check_prepared_weight(ctx: CheckContext, precision: str) -> None:
    """The logits are `layer(x) + bias`, with the layer's own `alpha`, `beta` and `c`."""
    for rows, classes, bias_grad in (
        (40, 19, False),
        (40, 2049, False),
        (1, 4300, False),
        (5, 2049, True),
    ):
        forward = _make_forward(ctx, rows, 70, classes).replace(label_smoothing=0.1)
        forward.arguments["targets"][0] = classes - 1
        backward = _make_backward(ctx, forward, weight_grad=False, bias_grad=bias_grad)
        expected = forward.compute_expected() + backward.compute_expected()
        arrays = {name: ctx.to_device(x) for name, x in backward.arrays.items()}
        weight, bias = backward.arguments["weight"], backward.arguments["bias"]
        arrays["bias"] = ctx.to_device(bias / 2)
        arrays["weight"] = ctx.backend.prepare_gemm(
            ctx.to_device(weight / 2), ctx.to_device(bias * 2), alpha=2, beta=0.25, trans_b=True,
            precision=precision,
        )  # fmt: skip
        arguments: dict[str, Any] = backward.arguments | arrays | {"weight_grad": True}
        loss_value, dx, dweight, dbias = ctx.backend.linear_cross_entropy_grad(**arguments)
        require(dweight is None, "dweight of a PreparedGemm must be None")
        _require_relative_error(ctx, (loss_value, dx, dbias), expected, precision)
        del arrays["dloss"]
        loss_value = ctx.backend.linear_cross_entropy(**forward.arguments | arrays)
        _require_relative_error(ctx, (loss_value,), expected, precision)


@check(dtypes=FLOAT32_ONLY)
def check_bfloat16(ctx: CheckContext) -> None:
    forward = _make_forward(ctx, 60, 64, 1500).replace(precision="bfloat16")
    _require_relative_error(ctx, tuple(ctx.run(forward)), forward.compute_expected(), "bfloat16")
    for is_trainable in True, False:
        call = _make_backward(ctx, forward, weight_grad=is_trainable, bias_grad=is_trainable)
        _require_relative_error(ctx, tuple(ctx.run(call)), call.compute_expected(), "bfloat16")


@check(large=True, dtypes=FLOAT32_ONLY)
def check_memory(ctx: CheckContext) -> None:
    """The limit allows for the temporaries of default hooks, on a block of the logits."""
    rows, classes = 1000, 10_000
    x, weight = ctx.to_device(ctx.normal(rows, 4)), ctx.to_device(ctx.normal(classes, 4))
    with trace_host_memory(ctx.backend):
        for weight_grad in True, False:
            ctx.backend.linear_cross_entropy_grad(
                1.0, x, weight, np.arange(rows), weight_grad=weight_grad
            )
        peak_bytes = tracemalloc.get_traced_memory()[1]
    logit_bytes = rows * classes * ctx.dtype.itemsize
    require(
        peak_bytes < 0.6 * logit_bytes, f"allocated {peak_bytes} of the logits' {logit_bytes} bytes"
    )


@check()
def check_errors(ctx: CheckContext) -> None:
    forward = _make_forward(ctx, 2, 4, 3)
    for call in forward, _make_backward(ctx, forward):
        ctx.assert_raises(IndexError, "targets", call.replace(targets=np.array([0, 3])))
        for name, value in (
            ("targets", np.array([0])), ("x", ctx.normal()), ("x", ctx.normal(2, 5)),
            ("weight", ctx.normal(4)), ("bias", ctx.normal(2, 3)), ("label_smoothing", 1.5),
            ("reduction", "max"), ("precision", "int8"),
        ):  # fmt: skip
            ctx.assert_raises(ValueError, name, call.replace(**{name: value}))
    ctx.assert_raises(ValueError, "dloss", call.replace(dloss=ctx.normal(2)))
    b = ctx.to_device(ctx.normal(4, 3))
    for name, value in ("activation", "relu"), ("trans_a", True), ("c", b[:2]):
        options: dict[str, Any] = {name: value}
        with expect_error(ValueError, name):
            ctx.run(forward, weight=ctx.backend.prepare_gemm(b, **options))
