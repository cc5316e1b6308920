"""bfloat16 and int8 compute. Tolerances are derived from the operands; exact results pass."""

import itertools
import math
import pickle
from collections.abc import Iterator

import numpy as np

from ..backend import ACTIVATIONS
from ..backend.precision import use_precision
from ..graph import Graph, Tensor
from ..registry import use_backend
from .attention_reference import attention, attention_grad
from .check import FLOAT32_ONLY, FLOAT64_ONLY, check
from .context import Case, CheckContext, make_case
from .expected import Expected, HostArray, as_float64, require, require_same_bits
from .lstm import lstm, lstm_grad
from .matmul import MAX_ACTIVATION_DERIVATIVE, addmm_batch, gemm
from .prepared import apply_gemm_grad, prepare_gemm

_EPS, _TINY = 2.0**-23, 2.0**-126  # of float32
_BFLOAT16_ROUNDOFF = 2.0**-8  # the maximum relative error of rounding a normal number to bfloat16
_SIZES = (1, 70, 9), (13, 37, 35), (67, 131, 99)
_DISTRIBUTIONS = (
    "ordinary",
    "outliers",
    "zeros",
    "tiny",
    "huge",
    "representable",
    "nearly_representable",
)


def _round_significand(x: HostArray, bits: int, to_integer: np.ufunc) -> HostArray:
    fraction, exponent = np.frexp(x)
    return np.ldexp(to_integer(fraction * 2**bits) / 2**bits, exponent)


def round_to_bfloat16(x: HostArray) -> HostArray:
    """Round to 8 significant bits, and flush subnormals to 0."""
    return np.where(abs(x) < _TINY, 0, _round_significand(x, 8, np.rint))


def _generate_operands(
    ctx: CheckContext, distribution: str
) -> Iterator[tuple[HostArray, HostArray]]:
    for rows, inner, columns in _SIZES:
        a, b = ctx.normal(rows, inner), ctx.normal(inner, columns)
        if distribution == "outliers":
            a[:, 3] *= 1000
            b[5, ::2] *= 1000
        elif distribution == "zeros":
            a[0], b[:, 1], b[:32] = 0, 0, 0
        elif distribution == "tiny":  # a's first row is subnormal
            a, b = a * 1e-30, b * 1e3
            a[0] *= 1e-10
        elif distribution == "huge":
            a, b = a * 1e36, b * 1e-3
        elif distribution == "representable":  # only the accumulation has rounding error
            a, b = round_to_bfloat16(a), round_to_bfloat16(b)
        elif distribution == "nearly_representable":  # the worst case for truncation
            a, b = (np.nextafter(round_to_bfloat16(abs(x)), np.float32(0)) for x in (a, b))
        yield a, b


def _bound_gemm_error(
    a: HostArray, b: HostArray, a_error: HostArray, b_error: HostArray
) -> HostArray:
    """Bound the error of `a @ b`, in epsilons, from operand errors and flushed subnormals."""
    return (
        a_error @ abs(as_float64(b)) + (abs(a) + a_error) @ b_error + _TINY * a.shape[-1]
    ) / _EPS


def _bound_bfloat16_error(a: HostArray, b: HostArray) -> HostArray:
    """Allow bfloat16 rounding or TF32, which has 3 more bits but may be truncated."""
    a_error, b_error = (
        np.maximum(
            abs(as_float64(round_to_bfloat16(x)) - x),
            abs(as_float64(_round_significand(x, 11, np.trunc)) - x),
        )
        for x in (a, b)
    )
    return _bound_gemm_error(a, b, a_error, b_error)


def _bound_int8_error(a: HostArray, b: HostArray) -> HostArray:
    """Allow one quantization step at the coarsest scales: per row of `a`, per tensor for `b`."""
    a_step = as_float64(abs(a).max(axis=-1, keepdims=True)) / 127 + _TINY
    b_step = as_float64(abs(b).max()) / 127
    return _bound_gemm_error(a, b, np.broadcast_to(a_step, a.shape), np.full(b.shape, b_step))


def _widen_tolerances(call: Case, *errors: HostArray) -> list[Expected]:
    pairs = zip(call.compute_expected(), errors, strict=True)
    return [Expected(exact.value, as_float64(exact.tolerance) + error) for exact, error in pairs]


def _make_gemm_cases(ctx: CheckContext, a: HostArray, b: HostArray) -> list[Case]:
    """Return one case per kind of GEMM. None amplifies an error in `a @ b`."""
    c = ctx.normal(b.shape[1])
    return [
        make_case(gemm, a=a, b=b),
        make_case(gemm, a=a, b=b, c=c, alpha=0.7, activation="relu").with_layouts(b="transposed"),
        make_case(addmm_batch, a=np.stack([a, -a]), b=b[None], c=c, beta=1.3).with_layouts(
            a="transposed"
        ),
        make_case(prepare_gemm, a=a, b=b, c=c),
    ]


@check(dtypes=FLOAT32_ONLY, distribution=_DISTRIBUTIONS)
def check_bfloat16_gemm(ctx: CheckContext, distribution: str) -> None:
    for a, b in _generate_operands(ctx, distribution):
        for call in _make_gemm_cases(ctx, a, b):
            ctx.verify(
                call.replace(precision="bfloat16"),
                _widen_tolerances(call, _bound_bfloat16_error(a, b)),
            )


@check(dtypes=FLOAT32_ONLY, distribution=_DISTRIBUTIONS[:5])
def check_int8_gemm(ctx: CheckContext, distribution: str) -> None:
    for a, b in _generate_operands(ctx, distribution):
        call = make_case(prepare_gemm, a=a, b=b, c=ctx.normal(b.shape[1]))
        ctx.verify(call.replace(precision="int8"), _widen_tolerances(call, _bound_int8_error(a, b)))


@check(dtypes=FLOAT32_ONLY, precision=("bfloat16", "int8"), distribution=_DISTRIBUTIONS[:5])
def check_prepared_gradient(ctx: CheckContext, precision: str, distribution: str) -> None:
    bound_error = _bound_int8_error if precision == "int8" else _bound_bfloat16_error
    for dy, b in _generate_operands(ctx, distribution):
        call = make_case(apply_gemm_grad, dy=dy, b=b, trans_b=True, alpha=-0.7)
        ctx.verify(call.replace(precision=precision), _widen_tolerances(call, bound_error(dy, b)))


@check(dtypes=FLOAT32_ONLY, activation=ACTIVATIONS)
def check_activations(ctx: CheckContext, activation: str) -> None:
    """`b` is small relative to `c`, so that the int8 tolerance distinguishes GELU from SiLU."""
    a, b = ctx.normal(35, 37), ctx.normal(37, 35, std=0.02)
    for reference, precision, error in (
        (gemm, "bfloat16", _bound_bfloat16_error(a, b)),
        (prepare_gemm, "bfloat16", _bound_bfloat16_error(a, b)),
        (prepare_gemm, "int8", _bound_int8_error(a, b)),
    ):
        call = make_case(reference, a=a, b=b, c=ctx.normal(35), activation=activation)
        ctx.verify(
            call.replace(precision=precision),
            _widen_tolerances(call, MAX_ACTIVATION_DERIVATIVE * error),
        )


@check(large=True, dtypes=FLOAT32_ONLY)
def check_int8_sums_do_not_overflow(ctx: CheckContext) -> None:
    a, b = ctx.full(1, 9, 140_000), ctx.full(-1, 140_000, 17)  # 127 * 127 * 140,000 > 2**31
    call = make_case(prepare_gemm, a=a, b=b)
    ctx.verify(call.replace(precision="int8"), _widen_tolerances(call, _bound_int8_error(a, b)))


@check(dtypes=FLOAT32_ONLY, precision=("bfloat16", "int8"))
def check_prepared_rows_are_independent(ctx: CheckContext, precision: str) -> None:
    a, b = ctx.normal(13, 70), ctx.normal(70, 35)
    prepared = ctx.backend.prepare_gemm(ctx.to_device(b), precision=precision)
    error = (_bound_int8_error if precision == "int8" else _bound_bfloat16_error)(a, b)
    expected = _widen_tolerances(make_case(gemm, a=a, b=b), error)
    (before,) = ctx.compare([prepared(ctx.to_device(a))], expected)
    ctx.compare([pickle.loads(pickle.dumps(prepared))(ctx.to_device(a))], expected)
    a[0] *= 1e6
    a[1, 7], a[2, 69] = math.nan, math.inf
    after = ctx.to_host(prepared(ctx.to_device(a)))
    require_same_bits(after[3:], before[3:], "a row's result depends on the other rows")
    require(not np.isfinite(after[1:3]).any(), "a NaN or an infinity did not propagate to its row")


@check(dtypes=FLOAT32_ONLY, distribution=_DISTRIBUTIONS[:5], causal=(False, True))
def check_bfloat16_attention(ctx: CheckContext, distribution: str, causal: bool) -> None:
    q, k, v, dy = (ctx.normal(2, 75, 64) for _ in range(4))
    if distribution == "outliers":
        v[:, 3] *= 1000
        k[..., 5] *= 4
    elif distribution == "zeros":
        q[:, 0], k[:, 1], v[:, 2] = 0, 0, 0
    elif distribution != "ordinary":
        magnitude = 1e-25 if distribution == "tiny" else 1e25
        q, k, v = q * magnitude, k / magnitude, v * magnitude**0.25
    forward = make_case(attention, q=q, k=k, v=v, causal=causal)
    backward = make_case(attention_grad, dy=dy, **forward.arguments)
    # With the identity matrix as v, attention returns its probabilities.
    probs = as_float64(forward.replace(v=np.eye(75, dtype=np.float32)).compute_expected()[0].value)
    q, k, v, dy = (abs(as_float64(x)) for x in (q, k, v, dy))
    scale, gemm_error = 0.125, 2.01 * _BFLOAT16_ROUNDOFF
    softmax_error = np.expm1(2 * gemm_error * (scale * q @ k.mT).max(axis=-1, keepdims=True))
    probs_error = ((1 + softmax_error) * (1 + gemm_error) - 1) * probs
    weighted_dprobs = probs * (dy @ v.mT)
    magnitudes = scale * (weighted_dprobs + probs * weighted_dprobs.sum(axis=-1, keepdims=True))
    score_error = ((1 + softmax_error) ** 2 * (1 + gemm_error) ** 3 - 1) * magnitudes
    errors = [probs_error @ v], [score_error @ k, score_error.mT @ q, probs_error.mT @ dy]
    for call, extra in zip((forward, backward), errors, strict=True):
        ctx.verify(
            call.replace(precision="bfloat16"), _widen_tolerances(call, *(x / _EPS for x in extra))
        )


@check(dtypes=FLOAT32_ONLY)
def check_bfloat16_attention_options(ctx: CheckContext) -> None:
    """Grouped heads, bias, offset and non-finite masked keys, at bfloat16's machine epsilon."""
    dy, q = ctx.normal(2, 4, 40, 32)
    k, v = ctx.normal(2, 2, 70, 32)
    mask = np.arange(70) % 32 != 3
    k[:, ~mask], v[:, ~mask] = math.nan, math.inf
    bias = ctx.normal(4, 40, 70, std=2)
    forward = make_case(attention, q=q, k=k, v=v, mask=mask, bias=bias, causal=True, offset=30)
    for call in (forward, make_case(attention_grad, dy=dy, **forward.arguments)):
        expected = [
            Expected(x.value, 2**16 * as_float64(x.tolerance)) for x in call.compute_expected()
        ]
        ctx.verify(call.replace(precision="bfloat16"), expected)


def _make_lstm_case(ctx: CheckContext, length: int) -> Case:
    state = {name: ctx.normal(32, 64) for name in ("hidden", "cell")}
    weight = ctx.normal(256, 64, std=0.125)
    return make_case(lstm, inputs=ctx.normal(32, length, 256), weight=weight, **state)


@check(dtypes=FLOAT32_ONLY)
def check_bfloat16_lstm(ctx: CheckContext) -> None:
    """One time step. A gate's error is scaled by a derivative of at most 1, or 1/4 for sigmoid."""
    call = _make_lstm_case(ctx, 1)
    hidden, cell, weight = (call.arguments[name] for name in ("hidden", "cell", "weight"))
    i, f, g, o = np.split(_bound_bfloat16_error(hidden, weight.T), 4, axis=1)
    cell_error = (i + f * abs(cell)) / 4 + g
    errors = (cell_error + o / 4)[:, None], cell_error + o / 4, cell_error
    ctx.verify(call.replace(precision="bfloat16"), _widen_tolerances(call, *errors))


def _make_all_cases(ctx: CheckContext) -> list[Case]:
    q, k, v, dy = (ctx.normal(2, 64, 64) for _ in range(4))
    return [
        *_make_gemm_cases(ctx, q[0], k[0]),
        make_case(attention, q=q, k=k, v=v),
        make_case(attention_grad, dy=dy, q=q, k=k, v=v),
        make_case(
            lstm_grad,
            doutputs=None,
            dhidden=dy[0, :32],
            dcell=None,
            **_make_lstm_case(ctx, 3).arguments,
        ),
    ]


@check(dtypes=FLOAT32_ONLY)
def check_precision_does_not_persist(ctx: CheckContext) -> None:
    calls = _make_all_cases(ctx)
    for call in calls:
        ctx.run(call.replace(precision="bfloat16"))
        ctx.verify(call)
    ctx.run(calls[3].replace(precision="int8"))
    with use_precision("bfloat16"):  # affects only graph ops, not Backend methods
        for call in calls:
            ctx.verify(call)


@check(dtypes=FLOAT64_ONLY)
def check_float64_is_never_lowered(ctx: CheckContext) -> None:
    calls = _make_all_cases(ctx)
    for call in calls:
        ctx.verify(call.replace(precision="bfloat16"))
    ctx.verify(calls[3].replace(precision="int8"))


@check(dtypes=FLOAT32_ONLY)
def check_backward_uses_forward_precision(ctx: CheckContext) -> None:
    x, w, dy = (ctx.normal(64, 64) for _ in range(3))
    for forward, backward in itertools.permutations(("float32", "bfloat16")):
        with use_backend(ctx.backend):
            a, b = Tensor(x, requires_grad=True), Tensor(w, requires_grad=True)
            with use_precision(forward), Graph() as graph:
                y = a @ b
            with use_precision(backward):
                graph.backward(y, dy)
        require(y.backend is ctx.backend, "a result belongs to another backend")
        for result, left, right in (y.data, x, w), (a.grad, dy, w.T), (b.grad, x.T, dy):
            error = _bound_bfloat16_error(left, right) if forward == "bfloat16" else 0
            ctx.compare([result], _widen_tolerances(make_case(gemm, a=left, b=right), error))


@check()
def check_errors(ctx: CheckContext) -> None:
    invalid_precisions = "float16", None, np.float32, "int8"
    for call, precision in itertools.product(_make_all_cases(ctx), invalid_precisions):
        if precision != "int8" or call.reference is not prepare_gemm:
            ctx.assert_raises(ValueError, "precision", call.replace(precision=precision))
