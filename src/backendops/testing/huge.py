"""Arrays of more than 2**31 elements, 8.6 GB each. The last row of each result is checked."""

from unittest import SkipTest

import numpy as np

from ..backend import Array, Backend
from . import elementwise, layernorm, loss, matmul, reduction
from .activation import activate
from .check import FLOAT32_ONLY, check
from .context import CheckContext
from .dropout import MASK, compute_multipliers
from .expected import Expected, HostArray
from .softmax import softmax

_ROWS, _WIDTH = 2**21 + 1, 1024

_huge_check = check(huge=True, dtypes=FLOAT32_ONLY)


def _make_overlapping_rows(ctx: CheckContext) -> tuple[Array, HostArray]:
    """Return a huge view with a row stride of one element, and a host copy of its last row."""
    buffer = ctx.normal(_ROWS + _WIDTH - 1)
    strides = buffer.itemsize, buffer.itemsize
    view = ctx.backend.xp.lib.stride_tricks.as_strided(
        ctx.to_device(buffer), (_ROWS, _WIDTH), strides
    )
    return view, buffer[-_WIDTH:]


def _make_contiguous_rows(ctx: CheckContext, hook: str | None = None) -> tuple[Array, HostArray]:
    if hook:
        _skip_if_default_hook(ctx, hook)
    x, last_row = _make_overlapping_rows(ctx)
    return ctx.backend.copy(x), last_row


def _skip_if_default_hook(ctx: CheckContext, hook: str) -> None:
    if getattr(type(ctx.backend), hook) is getattr(Backend, hook):
        raise SkipTest("the default implementation needs several times the memory")


def _compare_last_row(ctx: CheckContext, result: Array, expected: Expected) -> None:
    ctx.compare([result[-1, ...]], [expected])


@_huge_check
def check_add_layernorm(ctx: CheckContext) -> None:
    backend, (x, last_row) = ctx.backend, _make_overlapping_rows(ctx)
    gamma, beta = ctx.normal(2, _WIDTH)
    y, stats = backend.add_layernorm(x, x, ctx.to_device(gamma), ctx.to_device(beta))
    _compare_last_row(
        ctx, y, layernorm.add_layernorm(x=last_row, residual=last_row, gamma=gamma, beta=beta)[0]
    )
    del y
    dy, last_dy = _make_overlapping_rows(ctx)
    dx, _, _ = backend.add_layernorm_grad(dy, x, x, ctx.to_device(gamma), stats)
    expected = layernorm.add_layernorm_grad(dy=last_dy, x=last_row, residual=last_row, gamma=gamma)
    _compare_last_row(ctx, dx, expected[0])


@_huge_check
def check_mul(ctx: CheckContext) -> None:
    x, last_row = _make_contiguous_rows(ctx)
    _compare_last_row(ctx, ctx.backend.mul(x, x, out=x), elementwise.mul(last_row, last_row))


@_huge_check
def check_matmul(ctx: CheckContext) -> None:
    backend, (x, last_row) = ctx.backend, _make_overlapping_rows(ctx)
    b = ctx.normal(2, _WIDTH)
    y = backend.gemm(x[:, :2], ctx.to_device(b))
    _compare_last_row(ctx, y, matmul.gemm(last_row[:2], b))
    last_row = ctx.to_host(y[-1])
    _compare_last_row(
        ctx, backend.gemm(y, ctx.to_device(b), trans_b=True), matmul.gemm(last_row, b.T)
    )
    batch = backend.addmm_batch(y.reshape(_ROWS, 2, -1), ctx.to_device(b.reshape(-1, 4)))
    _compare_last_row(ctx, batch, matmul.addmm_batch(last_row.reshape(2, -1), b.reshape(-1, 4)))


@_huge_check
def check_activation(ctx: CheckContext) -> None:
    x, last_row = _make_contiguous_rows(ctx, "_activate")
    _compare_last_row(ctx, ctx.backend.activate(x, "tanh", out=x), activate(last_row, "tanh"))


@_huge_check
def check_dropout(ctx: CheckContext) -> None:
    x, last_row = _make_contiguous_rows(ctx, "_dropout")
    expected = last_row * compute_multipliers(MASK, last_row.shape, first_block=2**31 // 8)
    _compare_last_row(
        ctx, ctx.backend.dropout(x, MASK, out=x), Expected(expected, 2 * abs(expected))
    )


@_huge_check
def check_softmax(ctx: CheckContext) -> None:
    _skip_if_default_hook(ctx, "_softmax")
    x, last_row = _make_overlapping_rows(ctx)
    _compare_last_row(ctx, ctx.backend.softmax(x), softmax(last_row))


@_huge_check
def check_cross_entropy(ctx: CheckContext) -> None:
    backend, (x, last_row) = ctx.backend, _make_contiguous_rows(ctx, "_cross_entropy_grad")
    targets = ctx.to_device(np.full(_ROWS, 5))
    last_row_arguments = {"logits": last_row, "targets": np.array(5)}
    losses, stats = backend.cross_entropy(x, targets, reduction="none")
    _compare_last_row(ctx, losses, loss.cross_entropy(**last_row_arguments)[0])
    backend.cross_entropy_grad(1.0, x, targets, stats, reduction="sum", out=x)
    _compare_last_row(ctx, x, loss.cross_entropy_grad(ctx.array(1), **last_row_arguments))


@_huge_check
def check_sum_and_embedding(ctx: CheckContext) -> None:
    backend, (x, last_row) = ctx.backend, _make_contiguous_rows(ctx)
    _compare_last_row(ctx, backend.sum(x, 1), reduction.sum(last_row))
    _compare_last_row(ctx, backend.embedding(x, [_ROWS - 1]), Expected(last_row))
    backend.embedding_grad(ctx.to_device(last_row[None]), [_ROWS - 1], _ROWS, add_to=x)
    _compare_last_row(ctx, x, Expected(2 * last_row))
    x.fill(1)
    ctx.assert_close("the sum of every element", backend.sum(x), x.size, 2 * x.size)
