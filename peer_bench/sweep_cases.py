"""Samples the sweep's random cases, which no kernel was tuned for."""

import math
import random
from itertools import cycle, islice

from backendops.backend import ACTIVATIONS, Shape
from backendops.bench import Case, cases, exists

from .workloads import TorchCase

MATMUL_OPS = ("addmm_batch", "gemm", "gemm_accumulate", "prepare_gemm", "apply_gemm")
OPS = [*dict.fromkeys(case.op for case in cases.every_op(16, 16))]
_NOT_IN_TORCH = "gemm_accumulate", "prepare_gemm", "sum", "mean", "concat", "stack"
_CONTIGUOUS_OPERANDS = {
    "adam": ("param", "grad"),
    "gemm_accumulate": ("c",),
    "write_kv_cache": ("keys", "values"),
}

# Sampled round-robin. The ops with the most options appear more than once.
_OP_PRECISIONS = [(op, "float32") for op in OPS]
_OP_PRECISIONS += [(op, "float32") for op in ("addmm_batch", "gemm", "activate", "add_layernorm")]
_OP_PRECISIONS += [(f"{kind} attention", "float32") for kind in ("cached", "packed")]
_OP_PRECISIONS += [(op, "int8") for op in ("prepare_gemm", "apply_gemm")]
_OP_PRECISIONS += [
    (op, "bfloat16")
    for op in ("addmm_batch", "gemm", "prepare_gemm", "apply_gemm", "linear_cross_entropy")
]

_MAX_ELEMENTS = 1 << 24  # 64 MiB per operand, more than the last-level cache
_MAX_FLOPS = 4e9


class CaseSampler(random.Random):
    def sample_size(self, low: float, high: float) -> int:
        """Sample a log-uniform size, rounded down to a power of two with probability 1/3."""
        exponent = self.uniform(math.log2(low), math.log2(max(low, high)))
        return max(int(low), 2 ** int(exponent) if self.sample_bool(1 / 3) else round(2**exponent))

    def sample_bool(self, p: float) -> bool:
        return self.random() < p

    def sample_matrix_shape(self, min_width: int = 1) -> tuple[int, int]:
        elements = self.sample_size(16, _MAX_ELEMENTS)
        widths = [(min_width, 16), (16, 4096), (16, 4096), (16, 4096), (4096, 1 << 20)]
        low, high = self.choice(widths)
        width = self.sample_size(low, min(high, elements))
        return max(1, elements // width), width


def sample_cases(seed: int, count: int) -> list[tuple[Case, bool]]:
    """Return each case and whether it is single-threaded. A larger `count` only appends."""
    sampler = CaseSampler(seed)
    op_precisions = islice(cycle(_OP_PRECISIONS), count)
    return [
        (_sample_case(sampler, op, precision), sampler.sample_bool(0.25))
        for op, precision in op_precisions
    ]


def _sample_case(sampler: CaseSampler, op: str, precision: str) -> Case:
    case = _sample_sizes(sampler, op)
    while case.forward_flops > _MAX_FLOPS or max(x.size for x in case.inputs) > _MAX_ELEMENTS:
        case = _sample_sizes(sampler, op)
    case = case.with_layouts(**_sample_layouts(sampler, case)).with_precision(precision)
    allows_float64 = precision == "float32" and not any(x.is_float16 for x in case.operands)
    dtype = "float64" if allows_float64 and sampler.sample_bool(0.2) else "float32"
    candidates = [
        candidate
        for graph, backward in ((False, False), (True, False), (True, True))
        if exists(candidate := case.using(graph=graph, backward=backward, dtype=dtype))
        and not (backward and op == "cached attention")
    ]
    if case.op not in _NOT_IN_TORCH and "recompute" not in case.options:
        candidates += [TorchCase.from_case(x) for x in candidates if x.graph]
    return sampler.choice(candidates)


def _sample_sizes(sampler: CaseSampler, op: str) -> Case:
    sample_size, sample_bool = sampler.sample_size, sampler.sample_bool
    activation = sampler.choice(ACTIVATIONS)
    shape = rows, width = sampler.sample_matrix_shape(min_width=3 if op == "add_layernorm" else 2)
    match op:
        case "addmm_batch":
            max_dimension = sampler.choice([32, 32, 256])
            dimensions = [sample_size(1, max_dimension) for _ in range(3)]
            return cases.addmm_batch(sample_size(1, 4096), *dimensions, addend=sample_bool(0.3))
        case "gemm" if sample_bool(0.1):
            return cases.recompute(*(sample_size(8, 4096) for _ in range(3)))
        case "gemm":
            dimensions = [sample_size(1, 8192) for _ in range(3)]
            return cases.gemm(
                *dimensions, bias=sample_bool(0.5), activation=sampler.choice([activation, None])
            )
        case "gemm_accumulate":
            return cases.gemm_accumulate(
                sample_size(4, 4096), sample_size(1, 16384), sample_size(4, 4096)
            )
        case "apply_gemm":
            return cases.apply_gemm(
                sample_size(1, 1024), sample_size(8, 4096), sample_size(8, 4096)
            )
        case "prepare_gemm":
            dimensions = [sample_size(1, 256), sample_size(8, 4096), sample_size(8, 4096)]
            return cases.prepare_gemm(*dimensions, sampler.choice([activation, None]))
        case "add" | "mul" | "mul_mul_add":
            broadcast_shape: Shape | None = sampler.choice(
                [None, None, None, (width,), (rows, 1), ()]
            )
            return getattr(cases, op)(shape, broadcast_shape)
        case "activate":
            return cases.activate(shape, activation)
        case "dropout":
            return cases.dropout(shape, sampler.choice([0.1, 0.5]), (0,) * sample_bool(0.25))
        case "softmax":
            return cases.softmax(shape, 0 if rows > 1 and sample_bool(0.25) else -1)
        case "add_layernorm" | "add_rmsnorm" if rows * width >= 1024:
            return getattr(cases, op)(shape, sampler.choice([0, 0, 0, 0.1]))
        case "attention" | "cached attention" | "packed attention":
            return _sample_attention(sampler, op)
        case "write_kv_cache":
            sizes = sample_size(1, 8), sample_size(1, 8), sample_size(1, 512), sample_size(32, 128)
            return cases.write_kv_cache(*sizes, is_float16=sample_bool(0.5))
        case "rotary":
            sizes = (
                sample_size(1, 32),
                sample_size(1, 32),
                sample_size(1, 2048),
                2 * sample_size(2, 64),
            )
            return cases.rotary(sizes, interleaved=sample_bool(0.3))
        case "glu":
            return cases.glu(shape, activation)
        case "lstm":
            return cases.lstm(sample_size(1, 128), sample_size(2, 128), sample_size(8, 1024))
        case "cross_entropy":
            return cases.cross_entropy(rows, width)
        case "linear_cross_entropy":
            sizes = sample_size(1, 1024), sample_size(16, 1024), sample_size(256, 32768)
            return cases.linear_cross_entropy(*sizes)
        case "embedding":
            return cases.embedding(rows, sample_size(2, min(65536, _MAX_ELEMENTS // width)), width)
        case "sum" | "mean":
            return cases.reduce(op, shape, sampler.choice([None, 0, -1]))
        case "concat" | "stack":
            count = sample_size(2, 16)
            return cases.join(op, count, (max(1, rows // count), width), sampler.choice([0, 1]))
    return getattr(cases, op)(shape)


def _sample_attention(sampler: CaseSampler, op: str) -> Case:
    sample_size, sample_bool = sampler.sample_size, sampler.sample_bool
    group = sampler.choice([1, 1, 2, 3, 4])
    if op == "cached attention":
        batch, heads = sample_size(1, 8), group * sample_size(1, 32 // group)
        sizes = batch, heads, sample_size(16, 32768), sample_size(32, 128)
        queries = sampler.choice([1, 1, sample_size(2, 16)])
        return cases.attention(*sizes, group=group, queries=queries, is_float16=sample_bool(0.3))
    heads, dim = group * sample_size(1, 12 // group), sample_size(4, 128)
    if op == "packed attention":
        lengths = [sample_size(2, 512) for _ in range(sample_size(2, 8))]
        return cases.packed_attention(lengths, heads, dim, causal=sample_bool(0.6), group=group)
    batch, length = sample_size(1, 32), sample_size(2, 2048)
    window = {"causal": True, "window": sample_size(1, length)}
    options = sampler.choice([{}, {"causal": True}, {"causal": True}, {"bias": True}, window])
    return cases.attention(batch, heads, length, dim, group=group, **options)


def _sample_layouts(sampler: CaseSampler, case: Case) -> dict[str, str]:
    """Transpose matmul operands at random, and make one operand non-contiguous in 1/3 of cases."""
    layouts = {}
    if case.op in MATMUL_OPS:
        layouts = {name: sampler.choice(["contiguous", "transposed"]) for name in "ab"}
    outputs = _CONTIGUOUS_OPERANDS.get(case.op, ())
    views = [x.name for x in case.operands if len(x.shape) > 1 and x.name not in outputs]
    if views and sampler.sample_bool(1 / 3):
        layouts[sampler.choice(views)] = sampler.choice(
            ["transposed", "strided", "sliced", "repeated"]
        )
    return layouts
