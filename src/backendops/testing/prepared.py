"""prepare_gemm, and apply_gemm with its gradient."""

import copy
import itertools
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..backend import ACTIVATIONS, GRAD_READS_INPUT, Array, Backend
from .activation import activate, activate_grad
from .check import check
from .context import Case, CheckContext, add_error_note, make_case, register_caller
from .contract import add_out_argument, register_contract_checks
from .expected import Expected, HostArray, as_float64, require_same_bits
from .matmul import LARGE_SIZES, SMALL_SIZES, gemm, make_gemm_bias_activation_case


def _prepare_and_call(backend: Backend, a: Array, out: Array = None, **constants: Any) -> Array:
    return backend.prepare_gemm(**constants)(a, out=out)


@register_caller(_prepare_and_call)
def prepare_gemm(**arguments: Any) -> Expected:
    return gemm(**arguments)


def _prepare_and_apply(backend: Backend, x: Array, out: Array = None, **constants: Any) -> Array:
    return backend.apply_gemm(backend.prepare_gemm(**constants), x, out=out)


@register_caller(_prepare_and_apply)
def apply_gemm(x: HostArray, **constants: Any) -> Expected:
    return gemm(x, **constants)


def _prepare_and_differentiate(
    backend: Backend, dy: Array, x: Array = None, out: Array = None, **constants: Any
) -> Array:
    return backend.apply_gemm_grad(dy, backend.prepare_gemm(**constants), x, out=out)


@register_caller(_prepare_and_differentiate)
def apply_gemm_grad(
    dy: HostArray, b: HostArray, x: Any = None, activation: str | None = None, **options: Any
) -> Expected:
    dz, dz_tolerance = as_float64(dy), np.zeros(dy.shape)
    if activation is not None:
        z, z_tolerance = map(as_float64, gemm(x, b, **options)[:2])
        saved = z if activation in GRAD_READS_INPUT else activate(z, activation).value
        dz, dz_tolerance = map(as_float64, activate_grad(dy, as_float64(saved), activation)[:2])
        # No second derivative exceeds 1 in magnitude, but the derivative of ReLU jumps at 0.
        derivative_error = z_tolerance + 12
        if activation == "relu":
            eps = np.finfo(dy.dtype).eps
            derivative_error = as_float64(abs(z) < z_tolerance * eps) / eps
        dz_tolerance = dz_tolerance + abs(dy) * derivative_error
    b, alpha = as_float64(b if options.get("trans_b") else b.T), options.get("alpha", 1.0)
    dx, tolerance = map(as_float64, gemm(dz, b, alpha=alpha)[:2])
    tolerance = tolerance + abs(alpha) * (dz_tolerance @ abs(b))
    if options.get("trans_a") and dy.ndim > 1:
        return Expected(dx.mT, tolerance.mT)
    return Expected(dx, tolerance)


@register_contract_checks(out=True)
def make_prepare_gemm_case(ctx: CheckContext, rows: int, width: int) -> Case:
    arguments = make_gemm_bias_activation_case(ctx, rows, width).arguments
    return make_case(prepare_gemm, **arguments).replace(alpha=0.7, beta=-1.3)


@register_contract_checks(out=True)
def make_apply_gemm_case(ctx: CheckContext, rows: int, width: int) -> Case:
    arguments = make_prepare_gemm_case(ctx, rows, width).arguments
    return make_case(apply_gemm, x=arguments.pop("a"), **arguments)


@register_contract_checks(out=True)
def make_apply_gemm_grad_case(ctx: CheckContext, rows: int, width: int) -> Case:
    arguments = make_apply_gemm_case(ctx, rows, width).arguments
    return make_case(apply_gemm_grad, dy=ctx.normal(rows, width), **arguments)


def _verify_sizes(ctx: CheckContext, sizes: list[tuple[int, int, int]]) -> None:
    for (rows, inner, columns), activation in zip(sizes, itertools.cycle((None, *ACTIVATIONS))):
        a, b = ctx.normal(rows, inner), ctx.normal(inner, columns, std=inner**-0.5)
        call = make_case(prepare_gemm, a=a, b=b, c=ctx.normal(columns), activation=activation)
        expected = call.compute_expected()
        ctx.verify(call, expected)
        ctx.verify(call.replace(a=a.T, b=b.T, trans_a=True, trans_b=True), expected)
        ctx.verify(make_case(apply_gemm_grad, dy=ctx.normal(rows, columns), b=b))


@check()
def check_small_sizes(ctx: CheckContext) -> None:
    _verify_sizes(ctx, SMALL_SIZES)


@check(large=True)
def check_large_sizes(ctx: CheckContext) -> None:
    _verify_sizes(ctx, LARGE_SIZES)


@check()
def check_addends_and_ranks(ctx: CheckContext) -> None:
    call = make_case(prepare_gemm, a=ctx.normal(2, 3, 4), b=ctx.normal(4, 5), alpha=2, beta=3)
    for shape in ((), (5,), (3, 1), (3, 5), (2, 1, 5)):
        ctx.verify(call.replace(c=ctx.normal(*shape)))
    ctx.verify(add_out_argument(ctx, call))
    ctx.verify(call.replace(a=ctx.normal(4)))
    ctx.verify(call.replace(c=ctx.full(math.nan, 5), beta=0))
    ctx.verify(call.replace(b=ctx.full(math.nan, 4, 5), c=ctx.normal(5), alpha=0))
    ctx.verify(call.replace(a=ctx.normal(3, 0), b=ctx.normal(0, 5), c=ctx.normal(5)))


@check(activation=("none", *ACTIVATIONS))
def check_gradient_options(ctx: CheckContext, activation: str) -> None:
    constants: dict[str, Any] = {"b": ctx.normal(5, 4), "c": ctx.normal(5), "trans_b": True}
    constants |= {"alpha": 0.7, "beta": -1.3}
    constants["activation"] = None if activation == "none" else activation
    for batch, trans_a in itertools.product(((), (3,), (2, 3)), (False, True)):
        x = ctx.normal(*batch, 4)
        forward = make_case(apply_gemm, x=x.mT if trans_a and batch else x, **constants)
        forward = forward.replace(trans_a=trans_a)
        backward = make_case(apply_gemm_grad, dy=ctx.normal(*batch, 5), **forward.arguments)
        ctx.verify(forward)
        ctx.verify(backward)
        ctx.verify(add_out_argument(ctx, backward))
        ctx.verify(backward.replace(alpha=0))
        if ctx.dtype == np.float64:
            ctx.check_gradients(forward, backward, "x")


@check()
def check_copies_operands(ctx: CheckContext) -> None:
    a, b, c, dy = ctx.normal(3, 19), ctx.normal(19, 37), ctx.normal(37), ctx.normal(3, 37)
    weights, bias = ctx.to_device(b), ctx.to_device(c)
    prepared = ctx.backend.prepare_gemm(weights, bias, alpha=0.5, activation="tanh")
    weights.fill(0)
    bias.fill(0)
    expected = gemm(a, b, c, alpha=0.5, activation="tanh")
    for layer in (prepared, prepared, pickle.loads(pickle.dumps(prepared))):
        ctx.compare([layer(ctx.to_device(a))], [expected])
        dx = ctx.backend.apply_gemm_grad(ctx.to_device(dy), layer, ctx.to_device(a))
        ctx.compare([dx], [apply_gemm_grad(dy, b, a, "tanh", c=c, alpha=0.5)])


@check(precision=("float32", "bfloat16", "int8"))
def check_pickle_is_bitwise_identical(ctx: CheckContext, precision: str) -> None:
    """Unpickling must restore the same packed weights, with no further quantization error.

    `deepcopy` runs the same `__reduce__` as pickle. Its memo keeps the backend instance, because an
    unpickled backend may select other kernels, such as those of a wider instruction set.
    """
    for (rows, inner, columns), options in (
        ((1, 70, 9), {}),
        ((13, 37, 35), {"alpha": 0.7, "beta": -1.3, "activation": "silu"}),
        ((67, 131, 99), {"activation": "relu"}),
    ):
        a, b = ctx.to_device(ctx.normal(rows, inner)), ctx.normal(inner, columns)
        b[5, ::2] *= 1000
        b[:, 1] = 0
        constants: dict[str, Any] = {"b": ctx.to_device(b), "c": ctx.to_device(ctx.normal(columns))}
        original = ctx.backend.prepare_gemm(**constants | options, precision=precision)
        with add_error_note(f"prepare_gemm(b=<{b.shape}>, {precision=}) with {options}"):
            restored = copy.deepcopy(original, memo={id(ctx.backend): ctx.backend})
            actual = ctx.to_host(restored(a))
            require_same_bits(actual, ctx.to_host(original(a)), "pickling changed the result")


@check(large=True)
def check_shared_between_threads(ctx: CheckContext) -> None:
    b, inputs = ctx.normal(130, 150), [ctx.normal(rows, 130) for rows in range(1, 100, 3)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(ctx.backend.prepare_gemm(ctx.to_device(b)), map(ctx.to_device, inputs))
    ctx.compare(list(results), [gemm(a, b) for a in inputs])


@check(large=True)
def check_concurrent_first_gradients(ctx: CheckContext) -> None:
    b, grads = ctx.normal(530, 450), [ctx.normal(rows, 450) for rows in range(1, 50, 3)]
    layers = itertools.repeat(ctx.backend.prepare_gemm(ctx.to_device(b)))
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(ctx.backend.apply_gemm_grad, [*map(ctx.to_device, grads)], layers)
    ctx.compare(list(results), [apply_gemm_grad(dy, b) for dy in grads])


@check()
def check_gradient_errors(ctx: CheckContext) -> None:
    call = make_case(apply_gemm_grad, dy=ctx.normal(3, 5), b=ctx.normal(4, 5))
    call = add_out_argument(ctx, call, 7)
    ctx.assert_raises(ValueError, "dy", call.replace(dy=ctx.normal(3, 4)))
    ctx.assert_raises(ValueError, "dy", call.replace(dy=ctx.normal()))
    ctx.assert_raises(ValueError, "x", call.replace(activation="relu"))
    ctx.assert_raises(ValueError, "x", call.replace(x=ctx.normal(2, 4)))
    ctx.assert_raises(ValueError, "x", call.replace(x=ctx.normal(3, 5)))
    ctx.assert_raises(ValueError, "out", call.replace(trans_a=True))


@check()
def check_errors(ctx: CheckContext) -> None:
    call = add_out_argument(ctx, make_case(prepare_gemm, a=ctx.normal(3, 4), b=ctx.normal(4, 5)), 7)
    ctx.assert_raises(ValueError, "a", call.replace(a=ctx.normal(3, 5)))
    ctx.assert_raises(ValueError, "b", call.replace(b=ctx.normal(1, 4, 5)))
    ctx.assert_raises(ValueError, "c", call.replace(c=ctx.normal(4)))
    ctx.assert_raises(ValueError, "c", call.replace(c=ctx.normal(2, 5)))
    ctx.assert_raises(ValueError, "activation", call.replace(activation="swish"))
