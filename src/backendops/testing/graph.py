"""The backend used through the graph, which accumulates into the arrays that hooks return."""

import gc
import tracemalloc

import numpy as np

from .. import graph
from ..graph import Graph, Tensor
from ..registry import use_backend
from .check import FLOAT32_ONLY, FLOAT64_ONLY, check
from .context import CheckContext, trace_host_memory
from .expected import HostArray, require

_SHAPES = {"table": (5, 6), "w": (6, 6), "gamma": (6,), "beta": (6,)}


def _make_leaf(values: HostArray) -> Tensor:
    return Tensor(values, requires_grad=True)


@check()
def check_reused_node(ctx: CheckContext) -> None:
    with use_backend(ctx.backend), Graph() as tape:
        x = _make_leaf(ctx.array(2))
        h = x * x
        y = h * h + h * x
    tape.backward(y)
    ctx.assert_close("dx", x.grad, 44)


@check()
def check_shared_gradient(ctx: CheckContext) -> None:
    with use_backend(ctx.backend), Graph() as tape:
        x, r = _make_leaf(ctx.array(2)), _make_leaf(ctx.array(3))
        y = (x + r) * x
    tape.backward(y)
    ctx.assert_close("dx", x.grad, 7)
    ctx.assert_close("dr", r.grad, 2)


@check()
def check_empty_batch(ctx: CheckContext) -> None:
    with use_backend(ctx.backend), Graph() as tape:
        b, bias = _make_leaf(ctx.normal(3, 4)), _make_leaf(ctx.normal(4))
        y = graph.gemm(ctx.to_device(ctx.normal(0, 3)), b, bias)
        total = y.sum()
    tape.backward(total)
    ctx.assert_close("y", y.data, np.zeros((0, 4)))
    ctx.assert_close("db", b.grad, np.zeros((3, 4)))
    ctx.assert_close("dbias", bias.grad, np.zeros(4))


@check()
def check_broadcast_bias(ctx: CheckContext) -> None:
    for shape, total in (((), 36), ((3, 1), 12), ((3, 3), 4)):
        with use_backend(ctx.backend), Graph() as tape:
            c = _make_leaf(ctx.normal(*shape))
            y = graph.addmm_batch(ctx.normal(2, 3, 4), ctx.normal(4, 3), c, beta=2).sum()
        tape.backward(y)
        ctx.assert_close(f"dc of shape {shape}", c.grad, np.full(shape, total))


@check()
def check_input_overwritten_after_forward(ctx: CheckContext) -> None:
    values = ctx.normal(37)
    b = ctx.to_device(values)
    with use_backend(ctx.backend), Graph() as tape:
        a = _make_leaf(ctx.normal(37))
        y = (a * b).sum()
    b.fill(0)
    tape.backward(y)
    ctx.assert_close("da", a.grad, values)


def _compute_block_loss(weights: dict[str, Tensor]) -> Tensor:
    """Run a small transformer block that uses most ops, and each weight more than once."""
    ids = np.array([[0, 3, 3, 1, 4], [2, 2, 0, 4, 1]])
    table, w, gamma, beta = weights.values()
    x = graph.embedding(table, ids)
    qkv = graph.gemm(x, graph.concat([w, w.T, w * gamma], axis=1), activation="gelu")
    attended = graph.attention(qkv[..., :6], qkv[..., 6:12], qkv[..., 12:], causal=True)
    h, total = graph.add_layernorm(attended, x, gamma, beta, return_sum=True)
    h = graph.mul_mul_add(graph.sigmoid(h), total, graph.softmax(h), beta)
    h = graph.addmm_batch(graph.tanh(h), graph.stack([w, w.T]), beta, alpha=0.5, beta=-2)
    return graph.cross_entropy(graph.gemm(h, table, trans_b=True), ids[::-1])


@check(dtypes=FLOAT64_ONLY)
def check_finite_differences(ctx: CheckContext) -> None:
    values = {name: ctx.normal(*shape, std=0.5) for name, shape in _SHAPES.items()}
    with use_backend(ctx.backend):
        weights = {name: _make_leaf(x) for name, x in values.items()}
        with Graph() as tape:
            loss = _compute_block_loss(weights)
        tape.backward(loss)
        for name, x in values.items():
            step = ctx.normal(*x.shape, std=1e-6)
            plus, minus = (
                float(_compute_block_loss(weights | {name: Tensor(perturbed)}))
                for perturbed in (x + step, x - step)
            )
            predicted = 2 * (ctx.to_host(weights[name].grad) * step).sum()
            require(
                abs(plus - minus - predicted) < 1e-12,
                f"the gradient of {name} predicts a change of {predicted}, not {plus - minus}",
            )


@check(large=True, dtypes=FLOAT32_ONLY)
def check_no_memory_leak(ctx: CheckContext) -> None:
    """With the cyclic garbage collector disabled, training steps must not leak memory."""

    def measure_after_steps(steps: int) -> int:
        for _ in range(steps):
            with Graph() as tape:
                loss = _compute_block_loss(weights)
            tape.backward(loss)
        return tracemalloc.get_traced_memory()[0]

    gc_was_enabled = gc.isenabled()
    with use_backend(ctx.backend):
        weights = {name: _make_leaf(ctx.normal(*shape)) for name, shape in _SHAPES.items()}
        measure_after_steps(1)
        gc.disable()
        try:
            # Python's free lists grow at first, so only the smallest increase is checked.
            with trace_host_memory(ctx.backend):
                sizes = [measure_after_steps(10) for _ in range(8)]
        finally:
            if gc_was_enabled:
                gc.enable()
    growth = np.diff(sizes).min() / 10
    require(growth < 100, f"every training step leaks at least {growth:.0f} bytes")
