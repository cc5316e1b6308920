"""LayerNorm and RMSNorm, with and without the residual sum output, and their gradients."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np

from ..backend import Array, Backend, DropoutMask
from .check import FLOAT32_ONLY, FLOAT64_ONLY, check
from .context import Case, CheckContext, expect_error, make_case, register_caller
from .contract import register_contract_checks
from .dropout import MASK, compute_multipliers
from .expected import Expected, HostArray, as_float64, require
from .layouts import get_layout_names

_NORMS = "layernorm", "rmsnorm"


def _compute_row_mean(x: HostArray) -> HostArray:
    return x.sum(axis=-1, keepdims=True) / max(x.shape[-1], 1)


class _NormState:
    """The intermediate values of LayerNorm in float64, or of RMSNorm if not `centered`."""

    def __init__(
        self,
        x: HostArray,
        residual: HostArray,
        eps: float,
        dropout: DropoutMask | None,
        centered: bool,
    ) -> None:
        self.dropout_multipliers = compute_multipliers(dropout, x.shape)
        dropped, residual = x * self.dropout_multipliers, 0 if residual is None else residual
        self.residual_sum = as_float64((dropped + residual).astype(x.dtype))
        self.sum_tolerance = 2 * (abs(dropped) + abs(residual)) * (dropout is not None)
        self.mean = _compute_row_mean(self.residual_sum if centered else np.zeros(x.shape))
        self.rstd = 1 / np.sqrt(_compute_row_mean((self.residual_sum - self.mean) ** 2) + eps)
        self.xhat = (self.residual_sum - self.mean) * self.rstd
        # The sensitivity of xhat to rounding errors in the mean and the residual sum.
        magnitude = abs(self.mean) + self.sum_tolerance.max(axis=-1, keepdims=True, initial=0)
        self.sensitivity = magnitude * self.rstd
        self.xhat_tolerance = (6 + self.sensitivity) * (1 + abs(self.xhat))


def add_layernorm_sum(
    x: HostArray,
    residual: HostArray,
    gamma: HostArray,
    beta: HostArray,
    eps: float = 1e-5,
    dropout: DropoutMask | None = None,
    centered: bool = True,
) -> list[Expected]:
    state = _NormState(x, residual, eps, dropout, centered)
    gamma, beta = gamma.ravel(), beta.ravel()
    stats = np.concatenate([state.mean, state.rstd * bool(x.size)], axis=-1)
    stats_magnitude = np.concatenate([1 / state.rstd, state.rstd], axis=-1)
    stats_tolerance = stats_magnitude * (6 + state.sensitivity)
    return [
        Expected(gamma * state.xhat + beta, abs(gamma) * state.xhat_tolerance + 2 * abs(beta)),
        Expected(state.residual_sum, state.sum_tolerance),
        Expected(stats, stats_tolerance, np.float64),
    ]


def add_layernorm(**arguments: Any) -> list[Expected]:
    return add_layernorm_sum(**arguments)[::2]


def add_rmsnorm_sum(eps: float = 1e-6, **arguments: Any) -> list[Expected]:
    return add_layernorm_sum(**arguments, beta=np.zeros(()), eps=eps, centered=False)


def add_rmsnorm(**arguments: Any) -> list[Expected]:
    return add_rmsnorm_sum(**arguments)[::2]


def _call_forward_and_sum_grad(
    op: str, backend: Backend, dy: Array, x: Array, residual: Array, gamma: Array, **options: Any
) -> Any:
    """Call the method `op`, and then its gradient. `eps` is passed only to `op`."""
    mask, beta = options.get("dropout"), [gamma] * (op == "add_layernorm_sum")
    eps = {"eps": options.pop("eps")} if "eps" in options else {}
    _, residual_sum, stats = getattr(backend, op)(x, residual, gamma, *beta, dropout=mask, **eps)
    if mask is not None:
        x, residual = residual_sum, None
    return getattr(backend, f"{op}_grad")(dy, x, residual, gamma, stats, **options)


@register_caller(partial(_call_forward_and_sum_grad, "add_layernorm_sum"))
def add_layernorm_sum_grad(
    dy: HostArray,
    x: HostArray,
    residual: HostArray,
    gamma: HostArray,
    eps: float = 1e-5,
    dsum: HostArray = None,
    dropout: DropoutMask | None = None,
    separate: bool = False,
    centered: bool = True,
) -> list[Expected]:
    state = _NormState(x, residual, eps, dropout, centered)
    dy, dsum = as_float64(dy), 0 if dsum is None else dsum
    row_axes = tuple(range(x.ndim - 1))
    g = dy * gamma.ravel()
    shift = _compute_row_mean(g) if centered else 0
    ds = (g - shift - state.xhat * _compute_row_mean(g * state.xhat)) * state.rstd + dsum
    mean_magnitude = _compute_row_mean(abs(g) * (1 + abs(state.xhat)))
    tolerance = (6 + state.sensitivity) * abs(g) + state.xhat_tolerance * mean_magnitude
    tolerance = tolerance * state.rstd + 2 * abs(dsum)
    dgamma, dgamma_tolerance, dbeta, dbeta_tolerance = (
        summands.sum(axis=row_axes).reshape(gamma.shape)
        for summands in (dy * state.xhat, abs(dy) * state.xhat_tolerance, dy, 4 * abs(dy))
    )
    return [
        Expected(ds * state.dropout_multipliers, tolerance * state.dropout_multipliers),
        Expected(ds, tolerance),
        Expected(dgamma, dgamma_tolerance),
        Expected(dbeta, dbeta_tolerance),
    ]


@register_caller(partial(_call_forward_and_sum_grad, "add_rmsnorm_sum"))
def add_rmsnorm_sum_grad(eps: float = 1e-6, **arguments: Any) -> Any:
    return add_layernorm_sum_grad(**arguments, eps=eps, centered=False)[:3]


def _call_forward_and_grad(op: str, backend: Backend, dy: Array, **arguments: Any) -> Any:
    beta = {"beta": arguments["gamma"]} if op == "add_layernorm" else {}
    _, stats = getattr(backend, op)(**arguments, **beta)
    arguments.pop("eps", None)
    return getattr(backend, f"{op}_grad")(dy, **arguments, stats=stats)


@register_caller(partial(_call_forward_and_grad, "add_layernorm"))
def add_layernorm_grad(**arguments: Any) -> Any:
    return add_layernorm_sum_grad(**arguments)[1:]


@register_caller(partial(_call_forward_and_grad, "add_rmsnorm"))
def add_rmsnorm_grad(**arguments: Any) -> Any:
    return add_rmsnorm_sum_grad(**arguments)[1:]


def _make_forward(ctx: CheckContext, norm: str, *shape: int) -> Case:
    x, residual = ctx.normal(*shape, mean=1.5), ctx.normal(*shape, std=2)
    operands = {"x": x, "residual": residual, "gamma": ctx.normal(shape[-1])}
    if norm == "rmsnorm":
        return make_case(add_rmsnorm_sum, **operands)
    return make_case(add_layernorm_sum, **operands, beta=ctx.normal(shape[-1]))


def _make_identity_affine(
    ctx: CheckContext, x: HostArray, norm: str = "layernorm", **options: Any
) -> Case:
    operands = {"x": x, "residual": np.zeros_like(x), "gamma": ctx.full(1, x.shape[-1])}
    if norm == "rmsnorm":
        return make_case(add_rmsnorm, **operands).replace(**options)
    return make_case(add_layernorm, **operands, beta=ctx.full(0, x.shape[-1])).replace(**options)


def _make_backward(ctx: CheckContext, forward: Case, with_sum: bool = True, **options: Any) -> Case:
    arguments = dict(forward.arguments, dy=ctx.normal(*forward.arguments["x"].shape))
    if arguments.pop("beta", None) is None:
        return make_case(
            add_rmsnorm_sum_grad if with_sum else add_rmsnorm_grad, **arguments | options
        )
    return make_case(
        add_layernorm_sum_grad if with_sum else add_layernorm_grad, **arguments | options
    )


@register_contract_checks(out=True)
def make_add_layernorm_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(add_layernorm, **_make_forward(ctx, "layernorm", rows, width).arguments)


@register_contract_checks(out=True)
def make_add_layernorm_sum_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return _make_forward(ctx, "layernorm", rows, width).replace(dropout=MASK)


@register_contract_checks(out=False)
def make_add_layernorm_grad_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return _make_backward(ctx, _make_forward(ctx, "layernorm", rows, width), with_sum=False)


@register_contract_checks(out=False)
def make_add_layernorm_sum_grad_case(ctx: CheckContext, rows: int, width: int) -> Case:
    forward = make_add_layernorm_sum_case(ctx, rows, width)
    return _make_backward(ctx, forward, dsum=ctx.normal(rows, width))


@register_contract_checks(out=True)
def make_add_rmsnorm_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(add_rmsnorm, **_make_forward(ctx, "rmsnorm", rows, width).arguments)


@register_contract_checks(out=False)
def make_add_rmsnorm_sum_grad_case(ctx: CheckContext, rows: int, width: int) -> Case:
    forward = _make_forward(ctx, "rmsnorm", rows, width)
    return _make_backward(ctx, forward, dsum=ctx.normal(rows, width), dropout=MASK)


@check(norm=_NORMS)
def check_every_option(ctx: CheckContext, norm: str) -> None:
    for shape in (37,), (2, 3, 37), (5, 64), (2, 1031):
        for residual in (None, ctx.normal(shape[-1]), ctx.normal(*shape)):
            no_dropout = _make_forward(ctx, norm, *shape).replace(residual=residual, eps=0.1)
            ctx.verify(_make_backward(ctx, no_dropout, with_sum=False))
            for mask in None, MASK, DropoutMask(1, seed=5):
                ctx.verify(forward := no_dropout.replace(dropout=mask))
                ctx.verify(_make_backward(ctx, forward, separate=True))
                ctx.verify(_make_backward(ctx, forward, dsum=ctx.normal(*shape)))


@check(norm=_NORMS)
def check_parameters_as_rows(ctx: CheckContext, norm: str) -> None:
    forward = _make_identity_affine(ctx, ctx.normal(3, 7), norm, residual=None, eps=0)
    forward = forward.replace(**{x: ctx.normal(1, 7) for x in forward.arrays if x != "x"})
    ctx.verify(forward)
    ctx.verify(_make_backward(ctx, forward))


@check(norm=_NORMS)
def check_separate_gradients(ctx: CheckContext, norm: str) -> None:
    grads = ctx.run(_make_backward(ctx, _make_forward(ctx, norm, 3, 7), separate=True))
    for first, second in itertools.combinations(grads, 2):
        require(not ctx.backend.xp.may_share_memory(first, second), "two gradients share memory")


@check()
def check_rmsnorm_known_values(ctx: CheckContext) -> None:
    """The mean is not subtracted, and a row of zeros gives zeros."""
    x, gamma = ctx.array([[3, 4], [5, 5], [0, 0]]), ctx.array([1, -2])
    y, _ = ctx.run(make_case(add_rmsnorm, x=x, residual=None, gamma=gamma, eps=1e-30))
    ctx.assert_close("y", y, [[3 / 12.5**0.5, -8 / 12.5**0.5], [1, -2], [0, 0]], 16)


@check()
def check_stats_layouts(ctx: CheckContext) -> None:
    """Backward must accept the documented `stats` from any source, in any layout."""
    forward = make_add_layernorm_case(ctx, 5, 19)
    backward, stats = _make_backward(ctx, forward), forward.compute_expected()[1].value
    arrays = {name: ctx.to_device(x) for name, x in backward.arrays.items()}
    for layout in get_layout_names(ctx.backend):
        grads = ctx.backend.add_layernorm_sum_grad(**arrays, stats=ctx.to_device(stats, layout))
        ctx.compare(grads, backward.compute_expected())


@check()
def check_large_mean(ctx: CheckContext) -> None:
    """Computing the variance as `E[s^2] - mean^2` suffers catastrophic cancellation here."""
    y, _ = ctx.run(_make_identity_affine(ctx, ctx.array(5e4 + np.arange(4))))
    ctx.assert_close("y", y, (np.arange(4) - 1.5) / math.sqrt(1.25 + 1e-5), 8)
    for width in (37, 256, 1031, 9001):
        forward = _make_identity_affine(
            ctx, ctx.normal(3, width, mean=3e3), gamma=ctx.normal(width)
        )
        ctx.verify(forward)
        ctx.verify(_make_backward(ctx, forward))


@check(norm=_NORMS, dtypes=FLOAT32_ONLY)
def check_variance_outside_float32_range(ctx: CheckContext, norm: str) -> None:
    """A variance that overflows would map a diverging row to `beta`, with no NaN to report it."""
    for width, (std, eps) in itertools.product((4, 37, 1031), ((1e20, 1e-5), (1e-25, 0))):
        forward = _make_identity_affine(ctx, ctx.normal(3, width, std=std), norm, eps=eps)
        ctx.verify(forward)
        ctx.verify(_make_backward(ctx, forward.replace(residual=None), with_sum=False))
        ctx.verify(_make_backward(ctx, forward))


@check()
def check_outlier_first(ctx: CheckContext) -> None:
    """Shifting by a row's first element instead of its mean also causes cancellation."""
    x = ctx.normal(3, 4099)
    x[:, 0] = 1e4
    ctx.verify(_make_identity_affine(ctx, x))


@check()
def check_constant_row(ctx: CheckContext) -> None:
    """With a tiny `eps`, any rounding error in the mean is amplified in `y` and `dgamma`."""
    for width, value in itertools.product((1, 7, 300, 1031, 9001), (777.7, 0, -1e-3, 1e30)):
        beta, label = ctx.normal(width), f"a row of {width} elements equal to {value}"
        forward = _make_identity_affine(ctx, ctx.full(value, 1, width), beta=beta, eps=1e-9)
        ctx.assert_close(f"y of {label}", ctx.run(forward)[0], beta[None], 4)
        ctx.assert_close(
            f"dgamma of {label}", ctx.run(_make_backward(ctx, forward))[2], 0 * beta, 4
        )


@check()
def check_zero_gamma(ctx: CheckContext) -> None:
    """`xhat` cannot be recovered from `y`."""
    forward = _make_identity_affine(ctx, ctx.array([0, 1, 2]), gamma=ctx.array([0, -1, 1]))
    _, _, dgamma, _ = ctx.verify(_make_backward(ctx, forward, dy=ctx.full(1, 3)))
    require(np.allclose(dgamma, [-1.2247, 0, 1.2247], atol=1e-4), f"dgamma is {dgamma}")


@check()
def check_gradient_through_the_sum(ctx: CheckContext) -> None:
    dsum = ctx.normal(3, 37)
    backward = _make_backward(ctx, make_add_layernorm_case(ctx, 3, 37), dy=0 * dsum, dsum=dsum)
    ctx.assert_close("dx", ctx.run(backward)[0], dsum)


@check(norm=_NORMS)
def check_non_finite(ctx: CheckContext, norm: str) -> None:
    """A NaN or an infinity propagates to its own row only."""
    x = ctx.normal(6, 37)
    x[1, 0] = x[3, 36] = math.nan
    x[4, 17] = math.inf if norm == "layernorm" else 0
    call = _make_identity_affine(ctx, x, norm)
    ctx.compare(ctx.run(call)[:1], call.compute_expected()[:1])


@check(norm=_NORMS, large=True, dtypes=FLOAT32_ONLY)
def check_long_parameter_sums(ctx: CheckContext, norm: str) -> None:
    """More rows than a CUDA grid's y axis allows, with summands that do not cancel."""
    forward = _make_identity_affine(ctx, ctx.normal(65537, 8) + ctx.array(range(8)), norm)
    ctx.verify(forward)
    ctx.verify(_make_backward(ctx, forward, dy=ctx.normal(65537, 8, mean=10)))


@check(norm=_NORMS, dtypes=FLOAT64_ONLY)
def check_finite_differences(ctx: CheckContext, norm: str) -> None:
    for mask in (None, MASK):
        forward = _make_forward(ctx, norm, 4, 9).replace(dropout=mask)
        backward = _make_backward(ctx, forward, dsum=ctx.normal(4, 9))
        ctx.check_gradients(forward, backward, " ".join(forward.arrays), "dy dsum")


@check(norm=_NORMS)
def check_errors(ctx: CheckContext, norm: str) -> None:
    forward = _make_forward(ctx, norm, 2, 3).replace(dropout=MASK)
    names, backward = list(forward.arrays)[1:], _make_backward(ctx, forward)
    forward = forward.replace(out=ctx.full(7, 2, 3))
    for name in names:
        ctx.assert_raises(ValueError, name, forward.replace(**{name: ctx.normal(2)}))
    ctx.assert_raises(TypeError, "gamma", forward.replace(gamma=None))
    ctx.assert_raises(ValueError, "x", forward.replace(x=ctx.normal()))
    ctx.assert_raises(ValueError, "eps", forward.replace(eps=-1e-5))
    ctx.assert_raises(TypeError, "dropout", forward.replace(dropout=0.1))
    for name in ("dy", "dsum"):
        ctx.assert_raises(ValueError, name, backward.replace(**{name: ctx.normal(3)}))
    x, gamma = ctx.to_device(ctx.normal(2, 3)), ctx.to_device(ctx.normal(3))
    with expect_error(ValueError, "stats"):
        getattr(ctx.backend, f"add_{norm}_grad")(x, x, None, gamma, ctx.to_device(np.ones((1, 2))))
