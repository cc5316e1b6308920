"""embedding and embedding_grad."""

import numpy as np

from .check import FLOAT32_ONLY, FLOAT64_ONLY, check
from .context import Case, CheckContext, expect_error, make_case
from .contract import register_contract_checks
from .expected import Expected, HostArray, as_float64, require
from .layouts import PaddedArray, get_layout_names

_ROWS = 7


def embedding(table: HostArray, ids: HostArray) -> Expected:
    return Expected(table.take(ids.astype(int), axis=0))


def embedding_grad(dy: HostArray, ids: HostArray, rows: int, add_to: HostArray = 0) -> Expected:
    one_hot = as_float64(np.arange(rows)[:, None] == ids.ravel())
    dy = dy.reshape(ids.size, dy.shape[-1])
    return Expected(one_hot @ dy + add_to, 4 * (one_hot @ abs(dy) + abs(add_to)))


@register_contract_checks(out=True)
def make_embedding_case(ctx: CheckContext, rows: int, width: int) -> Case:
    return make_case(
        embedding, table=ctx.normal(_ROWS, width), ids=ctx.rng.integers(0, _ROWS, rows)
    )


@register_contract_checks(out=False)
def make_embedding_grad_case(ctx: CheckContext, rows: int, width: int) -> Case:
    ids = ctx.rng.integers(0, _ROWS, rows)
    return make_case(embedding_grad, dy=ctx.normal(rows, width), ids=ids, rows=_ROWS)


@check()
def check_id_shapes_and_dtypes(ctx: CheckContext) -> None:
    table = ctx.normal(120, 19)
    for shape in ((), (5,), (2, 3, 4), (2, 0)):
        for dtype in (np.int8, np.uint8, np.int32, np.uint64):
            ids = np.asarray(ctx.rng.integers(0, 120, shape), dtype)
            ctx.verify(make_case(embedding, table=table, ids=ids).with_layouts(ids="fortran"))
            ctx.verify(make_case(embedding_grad, dy=ctx.normal(*shape, 19), ids=ids, rows=120))


@check()
def check_add_to(ctx: CheckContext) -> None:
    initial = ctx.normal(_ROWS, 19)
    call = make_embedding_grad_case(ctx, _ROWS, 19).replace(add_to=initial)
    for layout in get_layout_names(ctx.backend, writable=True):
        total = PaddedArray(ctx.backend, initial, layout)
        (result,) = ctx.run(call, add_to=total.array)
        require(result is total.array, f"the result is not add_to ({layout})")
        ctx.compare([ctx.backend.asarray(result)], call.compute_expected())
        total.require_padding_unchanged(f"memory around add_to ({layout}) was modified")
    array = ctx.to_device(initial)
    ctx.verify(call.replace(dy=initial), dy=array, add_to=array)


@check(large=True)
def check_long_rows(ctx: CheckContext) -> None:
    table = ctx.normal(5, 8195)
    for count, layout in ((1, "transposed"), (3, "padded"), (530, "contiguous")):
        ids = ctx.rng.integers(0, 5, count)
        ctx.verify(make_case(embedding, table=table, ids=ids).with_layouts(table=layout))


@check(large=True)
def check_repeated_ids(ctx: CheckContext) -> None:
    call = make_case(embedding_grad, dy=ctx.full(1, 100_000, 2), ids=np.zeros(100_000, int), rows=2)
    ctx.verify(call, [Expected([[100_000, 100_000], [0, 0]])])


@check(large=True, dtypes=FLOAT32_ONLY)
def check_long_sum_accuracy(ctx: CheckContext) -> None:
    """A sequential float32 sum has 1% error here, and loses every summand added to 2**22."""
    count, tenth = 2**20, float(np.float32(0.1))
    ids = np.ones(count, int)
    ids[::1024] = 0
    call = make_case(embedding_grad, dy=ctx.full(tenth, count, 3), ids=ids, rows=2)
    sums = np.bincount(ids)[:, None] * np.full(3, tenth)
    ctx.verify(call, [Expected(sums, 64 * sums)])
    initial = ctx.full(2**22, 2, 3)
    ctx.verify(
        call, [Expected(initial + sums, 64 * (initial + sums))], add_to=ctx.to_device(initial)
    )


@check()
def check_host_ids(ctx: CheckContext) -> None:
    for call in make_embedding_case(ctx, 12, 5), make_embedding_grad_case(ctx, 12, 5):
        ids = call.arguments["ids"]
        for host_ids in ids, ids.astype(np.uint8), ids.tolist():
            ctx.verify(call, ids=host_ids)
        with expect_error(IndexError, "ids"):
            ctx.run(call, ids=ids + _ROWS)


@check(dtypes=FLOAT64_ONLY)
def check_finite_differences(ctx: CheckContext) -> None:
    backward = make_embedding_grad_case(ctx, 12, 5)
    forward = make_case(embedding, table=ctx.normal(_ROWS, 5), ids=backward.arguments["ids"])
    ctx.check_gradients(forward, backward, "table")


@check()
def check_errors(ctx: CheckContext) -> None:
    forward = make_embedding_case(ctx, 37, 3).replace(out=ctx.full(7, 37, 3))
    backward = make_embedding_grad_case(ctx, 37, 3).replace(add_to=ctx.full(7, _ROWS, 3))
    for call in (forward, backward):
        for invalid_id in (_ROWS, -1, 2**32):
            ctx.assert_raises(
                IndexError, "ids", call.replace(ids=np.array([0] * 36 + [invalid_id]))
            )
        ctx.assert_raises(TypeError, "ids", call.replace(ids=ctx.full(0, 37)))
    ctx.assert_raises(ValueError, "table", forward.replace(table=ctx.normal(_ROWS)))
    ctx.assert_raises(ValueError, "dy", backward.replace(dy=ctx.normal(36, 3)))
    ctx.assert_raises(ValueError, "add_to", backward.replace(rows=_ROWS + 1))
