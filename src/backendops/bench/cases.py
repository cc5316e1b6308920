"""One function per op, which describes its forward call on a Backend. See `Case.using`.

`@_register` adds an op to `every_op`, and thereby to `backendops bench`, asv and the sweep.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import TypeVar

from ..backend import ACTIVATIONS, Shape
from .case import Case, Operand

ADAM_LEARNING_RATE = 0.1  # large, so that a wrong update is visible in the parameters

_Builder = TypeVar("_Builder", bound=Callable[..., Case])
_CASE_FACTORIES: list[Callable[[int, int], Case]] = []


def every_op(rows: int, width: int) -> list[Case]:
    """Return representative cases of every op, of about `rows * width` elements.

    `rows` and `width` must be multiples of 16.
    """
    return [factory(rows, width) for factory in _CASE_FACTORIES]


def _register(*factories: Callable[..., Case]) -> Callable[[_Builder], _Builder]:
    """Register one case per factory, which is called as `factory(builder, rows, width)`.

    The default factory calls `builder((rows, width))`.
    """

    def decorate(builder: _Builder) -> _Builder:
        for factory in factories or [lambda builder, *shape: builder(shape)]:
            _CASE_FACTORIES.append(partial(factory, builder))
        return builder

    return decorate


@_register(lambda builder, rows, width: builder(rows * width // 256, 16, 16, 16))
def addmm_batch(batch: int, m: int, k: int, n: int, *, addend: bool = False) -> Case:
    """`batch` matmuls of `(m, k)` by `(k, n)`. `addend` adds a `c` of shape `(batch, m, n)`."""
    c = [Operand("c", (batch, m, n))] * addend
    return _make_matmul_case("addmm_batch", (batch,), m, k, n, c)


@_register(lambda builder, rows, width: builder(rows, width, width, bias=True))
def gemm(m: int, k: int, n: int, *, bias: bool = False, activation: str | None = None) -> Case:
    """An `(m, k)` by `(k, n)` GEMM, with an optional `bias` and `activation`."""
    return _make_matmul_case(
        "gemm", (), m, k, n, [Operand("c", (n,))] * bias, activation=activation
    )


@_register(lambda builder, rows, width: builder(rows, width, width))
def recompute(m: int, k: int, n: int) -> Case:
    """A `gemm` with a GELU, under activation checkpointing. Only the graph has it."""
    return _make_matmul_case("gemm", (), m, k, n, [], activation="gelu", recompute=True)


@_register(lambda builder, rows, width: builder(width, rows, width))
def gemm_accumulate(m: int, k: int, n: int) -> Case:
    """`c += a @ b`, as backward does for a weight that is used more than once."""
    return _make_matmul_case("gemm_accumulate", (), m, k, n, [Operand("c", (m, n))])


@_register(lambda builder, rows, width: builder(rows, width, width, "gelu"))
def prepare_gemm(m: int, k: int, n: int, activation: str | None = None) -> Case:
    """`gemm` with a bias and an optional `activation`, on weights packed before the timing."""
    return _make_matmul_case(
        "prepare_gemm", (), m, k, n, [Operand("c", (n,))], activation=activation
    )


@_register(lambda builder, rows, width: builder(rows, width, width))
def apply_gemm(m: int, k: int, n: int) -> Case:
    """An `(m, k)` by `(k, n)` GEMM on frozen weights, which are packed before the timing."""
    a, b = Operand("a", (m, k)), Operand("b", (k, n), 1 / math.sqrt(k), constant=True)
    return _make_case("apply_gemm", _format_shape((m, k, n)), (a, b), (m, n), 0, 2 * m * k * n)


def _make_matmul_case(
    op: str, batch: Shape, m: int, k: int, n: int, c: list[Operand], **options: object
) -> Case:
    matrices = Operand("a", (*batch, m, k)), Operand("b", (*batch, k, n), 1 / math.sqrt(k))
    size_label = (
        "".join(f"{count} of " for count in batch) + _format_shape((m, k, n)) + " +c" * len(c)
    )
    flops = 2 * math.prod(batch) * m * k * n
    operands, saved_elements = (*matrices, *c), _count_elements(*matrices)
    return _make_case(op, size_label, operands, (*batch, m, n), saved_elements, flops, **options)


@_register()
def add(shape: Shape, broadcast_shape: Shape | None = None) -> Case:
    """`a + b`. `broadcast_shape` is the shape of `b`, if it differs from `shape`."""
    return _make_elementwise_case("add", "ab", shape, broadcast_shape)


@_register()
def mul(shape: Shape, broadcast_shape: Shape | None = None) -> Case:
    """`a * b`. `broadcast_shape` is the shape of `b`, if it differs from `shape`."""
    return _make_elementwise_case("mul", "ab", shape, broadcast_shape)


@_register()
def mul_mul_add(shape: Shape, broadcast_shape: Shape | None = None) -> Case:
    """`a*b + c*d`. `broadcast_shape` is the shape of `d`, if it differs from `shape`."""
    return _make_elementwise_case("mul_mul_add", "abcd", shape, broadcast_shape)


def _make_elementwise_case(
    op: str, names: str, shape: Shape, broadcast_shape: Shape | None
) -> Case:
    operands = [Operand(name, shape) for name in names[:-1]]
    operands.append(Operand(names[-1], shape if broadcast_shape is None else broadcast_shape))
    size_label = _format_shape(shape)
    if broadcast_shape is not None:
        size_label += f" by {_format_shape(broadcast_shape)}"
    saved_elements = 0 if op == "add" else _count_elements(*operands)
    return _make_case(op, size_label, tuple(operands), shape, saved_elements)


@_register(
    *(partial(lambda name, builder, *shape: builder(shape, name), name) for name in ACTIVATIONS)
)
def activate(shape: Shape, activation: str) -> Case:
    """One of `ACTIVATIONS`."""
    x = Operand("x", shape, 2.0)
    return _make_case("activate", _format_shape(shape), (x,), shape, x.size, activation=activation)


@_register()
def dropout(shape: Shape, p: float = 0.1, shared_axes: tuple[int, ...] = ()) -> Case:
    """Dropout with probability `p`, whose mask is broadcast along `shared_axes`."""
    operands = (Operand("x", shape),)
    return _make_case(
        "dropout", _format_shape(shape), operands, shape, 0, p=p, shared_axes=shared_axes
    )


@_register()
def add_layernorm(shape: Shape, dropout: float = 0.0) -> Case:
    """LayerNorm of `x + residual`. `dropout` requires the graph and backward."""
    return _make_norm_case("add_layernorm", shape, ("gamma", "beta"), dropout)


@_register()
def add_rmsnorm(shape: Shape, dropout: float = 0.0) -> Case:
    """RMSNorm of `x + residual`. `dropout` requires the graph and backward."""
    return _make_norm_case("add_rmsnorm", shape, ("gamma",), dropout)


def _make_norm_case(op: str, shape: Shape, parameters: tuple[str, ...], dropout: float) -> Case:
    x = Operand("x", shape)
    operands = x, Operand("residual", shape), *(Operand(name, shape[-1:]) for name in parameters)
    options = {"dropout": dropout} if dropout else {}
    # Backward rereads x and residual, but writes one gradient for both.
    return _make_case(op, _format_shape(shape), operands, shape, x.size, 0, **options)


@_register()
def glu(shape: Shape, activation: str = "silu") -> Case:
    """A GLU with gate `activation`. Its result has `shape`, and its input is twice as wide."""
    x = Operand("x", (*shape[:-1], 2 * shape[-1]), 2.0)
    return _make_case("glu", _format_shape(shape), (x,), shape, x.size, activation=activation)


@_register(lambda builder, rows, width: builder(_make_attention_shape(rows, width)))
def rotary(shape: Shape, *, interleaved: bool = False) -> Case:
    """Rotary embedding of `(..., length, dim)`. Pairs are `interleaved`, or half a row apart."""
    angles = [Operand(name, (shape[-2], shape[-1] // 2), constant=True) for name in ("cos", "sin")]
    operands = Operand("x", shape), *angles
    return _make_case("rotary", _format_shape(shape), operands, shape, 0, interleaved=interleaved)


@_register()
def lstm_cell(shape: Shape) -> Case:
    """One step of an LSTM whose state is `(batch, width)`."""
    gates, cell = Operand("gates", (shape[0], 4 * shape[1])), Operand("cell", shape)
    element_counts = gates.size + 3 * cell.size, 2 * gates.size + 3 * cell.size
    return Case("lstm_cell", _format_shape(shape), (gates, cell), shape, element_counts)


@_register(lambda builder, rows, width: builder(rows // 16, 16, width // 4))
def lstm(batch: int, length: int, width: int) -> Case:
    """An LSTM over a full sequence, with the input projection already applied."""
    inputs = Operand("inputs", (batch, length, 4 * width))
    weight = Operand("weight", (4 * width, width), 1 / math.sqrt(width))
    shape, flops = (batch, length, width), 2 * batch * length * weight.size
    saved_elements = _count_elements(inputs, weight)
    return _make_case("lstm", _format_shape(shape), (inputs, weight), shape, saved_elements, flops)


@_register()
def softmax(shape: Shape, axis: int = -1) -> Case:
    """Softmax along an `axis`."""
    x = Operand("x", shape, 2.0)
    return _make_case("softmax", _format_shape(shape), (x,), shape, x.size, axis=axis)


@_register(
    lambda builder, rows, width: builder(*_make_attention_shape(rows, width), causal=True),
    lambda builder, rows, width: builder(*_make_attention_shape(rows, width), group=2, bias=True),
    lambda builder, rows, width: builder(1, 8, rows, width // 4, group=4, queries=1),
)
def attention(
    batch: int,
    heads: int,
    length: int,
    dim: int,
    *,
    causal: bool = False,
    group: int = 1,
    bias: bool = False,
    queries: int | None = None,
    window: int | None = None,
    is_float16: bool = False,
) -> Case:
    """Attention over `length` keys, with `group` query heads per KV head.

    `bias` adds a score bias that is broadcast over the batch. `queries` is the query count when the
    keys are a KV cache, and then `causal` must be false. `is_float16` selects that cache's dtype.
    `window` requires `causal`.
    """
    shape = batch, heads, queries or length, dim
    cache_shape = batch, heads // group, length, dim
    keys = [Operand(name, cache_shape, is_float16=is_float16) for name in "kv"]
    operands = Operand("q", shape), *keys, *[Operand("bias", (heads, shape[2], length))] * bias
    score_count = _count_causal_scores(length, window) if causal else shape[2] * length
    size_label = _format_shape(shape) + f" cached {length}" * bool(queries)
    size_label += " float16" * is_float16
    size_label += f" grouped {group}:1" * (group > 1) + " biased" * bias
    flops = 4 * batch * heads * dim * score_count
    options = {"causal": causal} | ({"window": window} if window else {})
    saved_elements = _count_elements(*operands)
    return _make_case("attention", size_label, operands, shape, saved_elements, flops, **options)


@_register(lambda builder, rows, width: builder(_split_tokens(rows), 4, width // 4, causal=True))
def packed_attention(
    lengths: Sequence[int], heads: int, dim: int, *, causal: bool = False, group: int = 1
) -> Case:
    """Attention within each of several sequences of `lengths`, which are stored end to end.

    `causal` and `group` are as in `attention`.
    """
    case = attention(1, heads, sum(lengths), dim, causal=causal, group=group)
    score_count = sum(_count_causal_scores(x) if causal else x * x for x in lengths)
    return replace(
        case,
        size_label=f"{case.size_label} packed {len(lengths)}",
        forward_flops=4 * heads * dim * score_count,
        options=case.options | {"cu_seqlens": tuple(accumulate(lengths, initial=0))},
    )


def _count_causal_scores(length: int, window: int | None = None) -> int:
    return sum(min(query + 1, window or length) for query in range(length))


def _split_tokens(token_count: int) -> list[int]:
    """Return unequal sequence lengths of at most 192, whose sum is `token_count`."""
    pair_length = math.gcd(token_count, 256)
    return [pair_length // 4, 3 * pair_length // 4] * (token_count // pair_length)


@_register(lambda builder, rows, width: builder(*_make_attention_shape(rows, width)))
def write_kv_cache(batch: int, heads: int, length: int, dim: int, is_float16: bool = False) -> Case:
    """Store `length` tokens after the first 16 of a KV cache, which is float16 if `is_float16`."""
    offset = 16
    cache_shape, shape = (batch, heads, offset + length, dim), (batch, heads, length, dim)
    operands = [Operand(name, cache_shape, is_float16=is_float16) for name in ("keys", "values")]
    operands += [Operand(name, shape) for name in "kv"]
    size_label = _format_shape(shape) + " float16" * is_float16
    element_counts = 2 * _count_elements(*operands[2:]), 0
    options = {"offset": offset}
    return Case("write_kv_cache", size_label, (*operands,), cache_shape, element_counts, 0, options)


def _make_attention_shape(rows: int, width: int) -> tuple[int, int, int, int]:
    """Return `(batch, 4, length, dim)` with `rows * width` elements and `length <= 128`."""
    length = math.gcd(rows, 128)
    return rows // length, 4, length, width // 4


@_register(lambda builder, rows, width: builder(rows, width))
def cross_entropy(rows: int, classes: int) -> Case:
    """The mean loss of `rows` rows."""
    logits = Operand("logits", (rows, classes), 2.0)
    operands = logits, Operand("targets", (rows,), index_bound=classes)
    return _make_case("cross_entropy", _format_shape(logits.shape), operands, (), logits.size)


@_register(lambda builder, rows, width: builder(rows // 8, width, 8 * width))
def linear_cross_entropy(rows: int, width: int, classes: int) -> Case:
    """The mean loss of `rows` rows, through a `(classes, width)` weight."""
    x, weight = Operand("x", (rows, width)), Operand("weight", (classes, width), 2 / width**0.5)
    operands = x, weight, Operand("targets", (rows,), index_bound=classes)
    size_label, flops = _format_shape((rows, width, classes)), 2 * rows * width * classes
    return _make_case("linear_cross_entropy", size_label, operands, (), x.size + weight.size, flops)


@_register(lambda builder, rows, width: builder(rows, 1024, width))
def embedding(count: int, rows: int, width: int) -> Case:
    """`count` lookups in a table of `rows` by `width`."""
    table, ids = Operand("table", (rows, width)), Operand("ids", (count,), index_bound=rows)
    element_counts = 2 * count * width, count * width + table.size
    size_label = f"{count} from {_format_shape(table.shape)}"
    return Case("embedding", size_label, (table, ids), (count, width), element_counts)


@_register(
    lambda builder, *shape: builder("sum", shape, 0),
    lambda builder, *shape: builder("mean", shape, -1),
)
def reduce(op: str, shape: Shape, axis: int | None) -> Case:
    """`op` is "sum" or "mean", over one axis or all."""
    result_shape = () if axis is None else shape[:axis] + shape[axis:][1:]
    return _make_case(op, _format_shape(shape), (Operand("x", shape),), result_shape, 0, axis=axis)


@_register(
    lambda builder, rows, width: builder("concat", 2, (rows, width // 2), 1),
    lambda builder, rows, width: builder("stack", 2, (rows, width // 2), 0),
)
def join(op: str, count: int, shape: Shape, axis: int) -> Case:
    """`op` is "concat" or "stack", of `count` arrays of `shape`. `axis` is not negative."""
    operands = tuple(Operand(f"x{index}", shape) for index in range(count))
    trailing_shape = shape[axis:] if op == "stack" else shape[axis + 1 :]
    result_shape = (*shape[:axis], count if op == "stack" else count * shape[axis], *trailing_shape)
    return _make_case(
        op, f"{count} of {_format_shape(shape)}", operands, result_shape, 0, axis=axis
    )


@_register()
def adam(shape: Shape) -> Case:
    """The first Adam step on one parameter."""
    param = Operand("param", shape)
    return Case(
        "adam", _format_shape(shape), (param, Operand("grad", shape)), shape, (7 * param.size, 0)
    )


def _make_case(
    op: str,
    size_label: str,
    operands: tuple[Operand, ...],
    result_shape: Shape,
    saved_elements: int,
    flops: int = 0,
    /,
    **options: object,
) -> Case:
    """Return a case whose backward reads `dy` and `saved_elements`, and writes each gradient."""
    forward_elements = _count_elements(*operands) + math.prod(result_shape)
    element_counts = forward_elements, forward_elements + saved_elements
    return Case(op, size_label, operands, result_shape, element_counts, flops, options)


def _count_elements(*operands: Operand) -> int:
    return sum(x.size for x in operands)


def _format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"
