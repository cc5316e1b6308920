"""addmm_batch and gemm."""

import itertools
import math

import numpy as np

from ..backend import ACTIVATIONS, Shape
from .activation import activate
from .check import FLOAT32_ONLY, check
from .context import Case, CheckContext, make_case
from .contract import add_out_argument, register_contract_checks
from .expected import Expected, HostArray, as_float64
from .layouts import copy_with_huge_stride

# (M, K, N)
SMALL_SIZES = [
    *itertools.product((1, 2, 13), (1, 3, 37), (1, 2, 35)),
    *[(side, side, side) for side in (4, 8, 16, 32, 64)],
    *[(rows, 9, 49) for rows in range(3, 18)],
    (1, 130, 70),
    (70, 130, 1),
    (3, 1031, 5),
    (67, 45, 71),
]
LARGE_SIZES = [
    (1, 1100, 515),
    (515, 1100, 1),
    (7, 515, 1100),
    (1100, 515, 7),
    (33, 384, 384),
    (515, 1, 515),
    (515, 3, 515),
    (19, 20011, 23),
    (1, 100_003, 1),
    (389, 531, 401),
    (200, 500, 1100),
]
MAX_ACTIVATION_DERIVATIVE = 1.2  # an upper bound on the derivative of every activation
_OPERAND_LAYOUTS = list(itertools.product(("contiguous", "transposed"), repeat=2))


def addmm_batch(
    a: HostArray, b: HostArray, c: HostArray | None = None, alpha: float = 1.0, beta: float = 1.0
) -> Expected:
    a, b = (as_float64(x) if alpha else np.zeros(x.shape) for x in (a, b))
    addend = 0 if c is None or beta == 0 else beta * as_float64(c)
    magnitude = abs(alpha) * (abs(a) @ abs(b)) + abs(addend)
    return Expected(alpha * (a @ b) + addend, 6 * magnitude)


def gemm(
    a: HostArray,
    b: HostArray,
    c: HostArray | None = None,
    *,
    trans_a: object = False,
    trans_b: object = False,
    activation: str | None = None,
    **scalars: float,
) -> Expected:
    a = a.swapaxes(-1, -2) if trans_a and a.ndim > 1 else a
    result = addmm_batch(a, b.T if trans_b else b, c, **scalars)
    if activation is None:
        return result
    value, tolerance, _ = activate(result.value, activation)
    return Expected(
        value, as_float64(tolerance) + MAX_ACTIVATION_DERIVATIVE * as_float64(result.tolerance)
    )


def _choose_inner_size(width: int) -> int:
    """Return K: `width` if that is small, so that `b` is square and `out` can alias `a`."""
    return width if width < 300 else 5


@register_contract_checks(out=True)
def make_addmm_batch_case(ctx: CheckContext, rows: int, width: int) -> Case:
    a = ctx.normal(2, rows, _choose_inner_size(width))
    b = ctx.normal(2, _choose_inner_size(width), width)
    return make_case(addmm_batch, a=a, b=b, c=ctx.normal(2, rows, width), alpha=0.7, beta=-1.3)


@register_contract_checks(out=True)
def make_gemm_case(ctx: CheckContext, rows: int, width: int) -> Case:
    a, b = ctx.normal(rows, _choose_inner_size(width)), ctx.normal(_choose_inner_size(width), width)
    return make_case(gemm, a=a, b=b, c=ctx.normal(rows, width), alpha=-0.6, beta=1.7)


@register_contract_checks(out=True)
def make_gemm_bias_activation_case(ctx: CheckContext, rows: int, width: int) -> Case:
    a, b = ctx.normal(rows, _choose_inner_size(width)), ctx.normal(width, _choose_inner_size(width))
    return make_case(gemm, a=a, b=b, c=ctx.normal(width), trans_b=True, activation="relu")


def _verify_transpositions(
    ctx: CheckContext, sizes: list[tuple[int, int, int]], batch: Shape
) -> None:
    for index, (rows, inner, columns) in enumerate(sizes):
        a, b = ctx.normal(*batch, rows, inner), ctx.normal(*batch, inner, columns)
        call = make_case(addmm_batch if batch else gemm, a=a, b=b)
        # Cycle through no `c`, a bias vector, and a full `c` that is also `out`.
        addend = (None, (columns,), (*batch, rows, columns))[index % 3]
        if addend:
            call = call.replace(c=ctx.normal(*addend), alpha=-0.5, beta=1.5 if index % 2 else 1.0)
        expected = call.compute_expected()
        call = call.replace(out=ctx.full(math.nan, *batch, rows, columns))
        for a_layout, b_layout in _OPERAND_LAYOUTS:
            accumulator = ctx.to_device(call.arguments["c"]) if index % 3 == 2 else None
            overrides = {} if accumulator is None else {"c": accumulator, "out": accumulator}
            ctx.verify(call.with_layouts(a=a_layout, b=b_layout), expected, **overrides)


@check()
def check_small_sizes(ctx: CheckContext) -> None:
    _verify_transpositions(ctx, SMALL_SIZES, ())
    _verify_transpositions(ctx, SMALL_SIZES[1:], (3,))


@check()
def check_batches_of_tiny_matrices(ctx: CheckContext) -> None:
    """A backend may vectorize across the batch, with one matrix per SIMD lane."""
    _verify_transpositions(ctx, [(1, 1, 1), (3, 5, 2), (5, 2, 4), (1, 9, 7), (9, 4, 1)], (35,))
    a, b = ctx.normal(2, 19, 5, 3), ctx.normal(2, 19, 3, 4)
    for shape in ((), (5, 1), (19, 1, 4), (2, 1, 5, 4)):
        call = make_case(addmm_batch, a=a, b=b, c=ctx.normal(*shape), alpha=2, beta=-3)
        ctx.verify(call.replace(a=a[0, 0]).with_layouts(b="reversed"))
        ctx.verify(call.replace(b=b[:, :1]).with_layouts(a="padded"))
        ctx.verify(call.with_layouts(a="fortran", b="strided"))


@check(large=True)
def check_large_sizes(ctx: CheckContext) -> None:
    _verify_transpositions(ctx, LARGE_SIZES, ())


@check(large=True)
def check_large_batches(ctx: CheckContext) -> None:
    _verify_transpositions(ctx, [(4, 4, 4), (9, 17, 15), (3, 33, 1)], (601,))
    _verify_transpositions(ctx, [(65, 32, 65), (64, 64, 33), (50, 70, 60)], (3, 5))
    _verify_transpositions(ctx, [(1, 700, 300), (11, 5003, 9), (261, 259, 263)], (2,))
    # A batch of 3 divides evenly among threads only if each matrix is partitioned too.
    _verify_transpositions(ctx, [(3, 9001, 5), (130, 140, 150), (13, 20011, 17)], (3,))


@check(large=True, dtypes=FLOAT32_ONLY)
def check_batch_past_grid_limit(ctx: CheckContext) -> None:
    a, b, c = ctx.normal(65537, 2, 3), ctx.normal(65537, 3, 2), ctx.normal(2)
    ctx.verify(make_case(addmm_batch, a=a, b=b, c=c))


@check()
def check_batch_broadcasting(ctx: CheckContext) -> None:
    batches: list[Shape] = [(), (1,), (3,), (2, 1), (2, 3)]
    for first, second in itertools.product(batches, repeat=2):
        call = make_case(addmm_batch, a=ctx.normal(*first, 4, 6), b=ctx.normal(*second, 6, 5))
        ctx.verify(call)
        ctx.verify(call.replace(c=ctx.normal(*first, 1, 5), beta=2).with_layouts(a="interleaved"))


@check()
def check_addend_broadcasting(ctx: CheckContext) -> None:
    a, b = ctx.normal(2, 3, 4), ctx.normal(4, 3)
    for shape in ((), (1,), (3,), (1, 3), (3, 1), (3, 3), (2, 1, 1), (2, 1, 3), (2, 3, 3)):
        for reference in (addmm_batch, gemm):
            call = make_case(reference, a=a, b=b, c=ctx.normal(*shape), alpha=2, beta=-3)
            ctx.verify(add_out_argument(ctx, call))
            if len(shape) < 3:
                ctx.verify(call.replace(a=a[0]))


@check()
def check_ranks_and_transpose_flags(ctx: CheckContext) -> None:
    for shape, trans_a, trans_b in itertools.product(
        ((5,), (5, 5), (3, 5, 5), (2, 3, 5, 5)), (False, 1, 2), (0, True, -1)
    ):
        b = ctx.normal(*((7, 5) if trans_b else (5, 7)))
        call = make_case(gemm, a=ctx.normal(*shape), b=b, c=ctx.normal(7))
        ctx.verify(call.replace(trans_a=trans_a, trans_b=trans_b))


@check(activation=ACTIVATIONS)
def check_activations(ctx: CheckContext, activation: str) -> None:
    """The activation is applied once, after the full reduction over K and the addition of `c`."""
    for rows, inner, columns in ((1, 8, 33), (13, 7, 1), (15, 20, 50), (9, 1031, 17)):
        a, b = ctx.normal(rows, inner), ctx.normal(inner, columns, std=inner**-0.5)
        call = make_case(gemm, a=a, b=b, activation=activation)
        ctx.verify(call)
        ctx.verify(call.replace(c=ctx.normal(rows, columns), alpha=-1.5, beta=0.5))


@check(large=True)
def check_long_inner_axis(ctx: CheckContext) -> None:
    """A split-K kernel must apply `c` and the activation exactly once."""
    for rows, inner, columns in ((2, 30011, 5), (37, 9001, 2), (35, 9001, 37)):
        a, b = ctx.normal(rows, inner), ctx.normal(inner, columns, std=inner**-0.5)
        call = make_case(gemm, a=a, b=b, c=ctx.normal(rows, 1), beta=0.5, activation="tanh")
        expected = call.compute_expected()
        for a_layout, b_layout in (*_OPERAND_LAYOUTS, ("reversed", "reversed")):
            ctx.verify(call.with_layouts(a=a_layout, b=b_layout), expected)


@check(large=True, dtypes=FLOAT32_ONLY)
def check_leading_dimension_past_32_bits(ctx: CheckContext) -> None:
    """A GEMM large enough to be dispatched to BLAS, whose integers may be 32-bit."""
    a, b = ctx.normal(3, 700), ctx.normal(700, 600)
    call = make_case(gemm, a=a, b=b)
    transposed = make_case(gemm, a=b, b=a, trans_a=True, trans_b=True)
    for stride in (2**31 - 1, 2**31, 2**32 + 1024):
        strided = copy_with_huge_stride(ctx.backend, a, 0, stride)
        ctx.verify(
            call, a=strided, out=copy_with_huge_stride(ctx.backend, ctx.full(7, 3, 600), 0, stride)
        )
        ctx.verify(transposed, b=strided)


def _verify_zero_scalars(ctx: CheckContext, side: int) -> None:
    ones, nans = ctx.full(1, 2, side, side), ctx.full(math.nan, 2, side, side)
    for reference, b in ((addmm_batch, ones), (gemm, ones[0])):
        call = make_case(reference, a=ones, b=b, c=nans, beta=0, out=nans)
        ctx.verify(call, [Expected(ones * side)])
        array = ctx.to_device(nans)
        ctx.verify(call, [Expected(ones * side)], c=array, out=array)
        ctx.verify(call.replace(a=nans, c=ones, alpha=0, beta=2), [Expected(ones * 2)])
        ctx.verify(call.replace(a=nans, alpha=0), [Expected(ones * 0)])
        ctx.verify(call.replace(b=b * math.nan, alpha=0), [Expected(ones * 0)])


@check()
def check_zero_alpha_and_beta(ctx: CheckContext) -> None:
    """As in BLAS, `a` and `b` are not read if `alpha` is 0, and `c` is not if `beta` is 0."""
    for side in (1, 3, 17, 64):
        _verify_zero_scalars(ctx, side)


@check(large=True)
def check_zero_alpha_and_beta_large(ctx: CheckContext) -> None:
    _verify_zero_scalars(ctx, 300)


@check()
def check_empty_inner_axis(ctx: CheckContext) -> None:
    a, b, c = ctx.normal(2, 3, 0), ctx.normal(2, 0, 4), ctx.full(1, 2, 3, 4)
    ctx.verify(make_case(addmm_batch, a=a, b=b, c=c, beta=3), [Expected(3 * c)])
    ctx.verify(add_out_argument(ctx, make_case(addmm_batch, a=a, b=b)))
    ctx.verify(make_case(gemm, a=a, b=b[0], c=ctx.normal(4), activation="sigmoid"))
    ctx.verify(make_case(addmm_batch, a=ctx.normal(0, 3, 2), b=ctx.normal(2, 4)))


@check()
def check_non_finite(ctx: CheckContext) -> None:
    """A NaN propagates to its own row or column only, even when multiplied by 0."""
    for rows, inner, columns in ((1, 5, 9), (9, 5, 1), (15, 19, 37)):
        a, b = ctx.normal(rows, inner), ctx.normal(inner, columns)
        a[:, 2], b[2, -1] = 0, math.nan
        ctx.verify(make_case(gemm, a=a, b=b, activation="relu"))
        ctx.verify(make_case(addmm_batch, a=b.T[None], b=a.T[None]))


@check(large=True)
def check_squared_in_place(ctx: CheckContext) -> None:
    ones = ctx.full(1, 2, 256, 256)
    a = ctx.to_device(ones)
    ctx.verify(make_case(addmm_batch, a=ones, b=ones), [Expected(256 * ones)], a=a, b=a, out=a)


@check()
def check_gram_matrix(ctx: CheckContext) -> None:
    x = ctx.normal(21, 34)
    a = ctx.to_device(x)
    ctx.verify(make_case(gemm, a=x, b=x, trans_b=True), a=a, b=a)
    ctx.verify(make_case(gemm, a=x, b=x, trans_a=True), a=a, b=a)


@check()
def check_errors(ctx: CheckContext) -> None:
    a, b, out = ctx.normal(2, 3, 4), ctx.normal(4, 5), ctx.full(7, 2, 3, 5)
    for reference in (addmm_batch, gemm):
        call = make_case(reference, a=a, b=b, out=out)
        ctx.assert_raises(ValueError, "b", call.replace(b=b.T))
        ctx.assert_raises(ValueError, "b", call.replace(b=ctx.normal(3, 4, 5)))
        ctx.assert_raises(ValueError, "a", call.replace(a=ctx.normal()))
        ctx.assert_raises(ValueError, "c", call.replace(c=ctx.normal(4)))
        ctx.assert_raises(ValueError, "c", call.replace(c=out[None], beta=0))
        ctx.assert_raises(TypeError, "alpha", call.replace(alpha=1j))
        ctx.assert_raises(TypeError, "beta", call.replace(beta=None))
    ctx.assert_raises(
        ValueError, "activation", make_case(gemm, a=a, b=b, activation="swish", out=out)
    )
