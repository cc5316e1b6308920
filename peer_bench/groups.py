"""The benchmark groups: their workloads and thresholds."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from asv_bench.workloads import LSTM, SMALL, TINY
from backendops.bench import Case, cases

from .pretrained_models import BYTES_PER_WEIGHT, MiniLMInference, SmolLMGeneration
from .thresholds import Threshold
from .workloads import BiLSTM, InterleavedCalls, MulChain, PreparedLayers, ScalingPair, TorchCase


@dataclass(frozen=True)
class Group:
    name: str
    """Groups whose names have the same prefix before a hyphen are reported in one table."""
    title: str
    workloads: list[Any]
    thresholds: list[Threshold]
    method: str = "measure_time"
    """The `BenchmarkSession` method that measures each workload."""

    @property
    def section(self) -> str:
        return self.name.partition("-")[0]


def add_backward(workloads: Iterable[Case]) -> list[Case]:
    return [case.using(graph=True, backward=True) for case in workloads]


def _expand_transposes(workloads: Iterable[Case]) -> list[Case]:
    layouts = "contiguous", "transposed"
    return [case.with_layouts(a=a, b=b) for case in workloads for a in layouts for b in layouts]


def _make_fused_op_group(name: str, op: Any, mean_speedup: float) -> Group:
    shapes = (16, 256), (64, 512), (256, 512), (1024, 768), (4096, 1024), (16384, 1024)
    workloads = add_backward(map(op, shapes))
    return Group(name, f"{workloads[0].op} f+b", workloads, [Threshold("mean", mean_speedup)])


def _make_rotary_case(size: tuple[int, int]) -> Case:
    """Return a case of `(tokens, width)`, with head size 64 and sequence length up to 1,024."""
    tokens, width = size
    return cases.rotary((-(-tokens // 1024), width // 64, min(tokens, 1024), 64))


def _make_minilm_group(precision: str, *thresholds: Threshold) -> Group:
    workloads = [MiniLMInference(*shape, precision) for shape in ((1, 16), (1, 128), (32, 64))]
    return Group(f"minilm-{precision}", f"MiniLM, {precision}", workloads, list(thresholds))


def _make_smollm_group(
    name: str, title: str, workload: SmolLMGeneration, speedup: float, **options: Any
) -> Group:
    precision = workload.precision
    thresholds = [Threshold("floor", speedup, "llama", **options), Threshold("KL", 0.01)]
    return Group(
        f"smollm-{name}-{precision}", f"SmolLM2 {title}, {precision}", [workload], thresholds
    )


def _make_low_precision_group(precision: str, *extra_cases: Case) -> Group:
    sizes = (256, 576, 3072), (2048, 384, 1536), (2048, 2048, 2048)
    workloads = [
        case.with_precision(precision)
        for case in [*(cases.prepare_gemm(*x) for x in sizes), *extra_cases]
    ]
    return Group(f"low_precision-{precision}", f"Large GEMMs, {precision}", workloads, [])


_SMALL_BATCHES = (4096, 4, 4, 4), (2048, 8, 8, 8), (1024, 16, 16, 16), (512, 13, 27, 21)
_SMALL_BATCHES += (256, 32, 32, 32), (16, 32, 16, 32)
_LARGE_GEMMS = [
    cases.addmm_batch(96, 64, 64, 64),
    cases.addmm_batch(64, 128, 64, 128).with_layouts(b="transposed"),
    cases.addmm_batch(64, 128, 128, 64),
    cases.addmm_batch(64, 128, 128, 64).with_layouts(a="transposed"),
    cases.addmm_batch(12, 512, 64, 512).with_layouts(b="transposed"),
    cases.gemm(128, 128, 128),
    cases.gemm(256, 256, 256),
    cases.gemm(512, 512, 512),
    cases.gemm(1000, 777, 1001),
    cases.gemm(2048, 2048, 2048),
    cases.gemm(2048, 256, 1024, bias=True).with_layouts(b="transposed"),
    cases.gemm(32, 256, 1024).with_layouts(b="transposed"),
    cases.gemm(256, 16384, 256).with_layouts(a="transposed"),
    cases.gemm_accumulate(1024, 32, 256).with_layouts(a="transposed"),
    cases.gemm_accumulate(4096, 256, 1024).with_layouts(a="transposed"),
]
_ATTENTION = [
    cases.attention(4, 9, 128, 64, causal=True, group=3),
    cases.attention(1, 16, 1024, 64, causal=True, group=4),
    cases.attention(2, 8, 512, 128, group=4),
    cases.attention(16, 8, 64, 32, bias=True),
    cases.attention(4, 12, 256, 64, bias=True),
]
_PACKED_ATTENTION = [
    cases.packed_attention((41, 188, 96, 77, 130, 68), 9, 64, causal=True, group=3),
    cases.packed_attention((700, 90, 310, 948), 16, 64, causal=True, group=4),
    cases.packed_attention(range(12, 128, 7), 12, 64),
]
_LOSSES = add_backward(
    [cases.linear_cross_entropy(512, 576, 49152), cases.linear_cross_entropy(256, 896, 151936)]
)
_PREPARED = [
    cases.prepare_gemm(1, 256, 1024, "tanh"),
    cases.prepare_gemm(1, 768, 768, "relu"),
    cases.prepare_gemm(4, 384, 1536, "gelu"),
    cases.prepare_gemm(8, 768, 3072, "gelu"),
    cases.prepare_gemm(16, 384, 384, "relu"),
    cases.prepare_gemm(16, 1536, 384, "relu"),
    cases.prepare_gemm(32, 512, 2048, "gelu"),
]
SMALL_CALLS = [
    cases.addmm_batch(2, 4, 8, 8),
    cases.gemm(4, 16, 16, bias=True),
    cases.mul((4, 16)),
    cases.mul_mul_add((4, 16)),
    cases.add_layernorm((4, 16)),
    cases.activate((4, 16), "tanh"),
    cases.dropout((4, 16)),
]
_BASELINE_STEP = replace(TINY, length=128)
_SCALING_PAIRS = [
    ScalingPair(
        "transformer step, batch 8 to 80", _BASELINE_STEP, replace(_BASELINE_STEP, batch=80)
    ),
    ScalingPair(
        "transformer step, width 64 to 640",
        _BASELINE_STEP,
        replace(_BASELINE_STEP, width=640),
        # The layers' float32 weight gradients, which grow with the square of the width.
        extra_bytes=4 * 12 * _BASELINE_STEP.layer_count * (640**2 - 10 * 64**2),
    ),
    ScalingPair(
        "transformer step, length 128 to 1280", _BASELINE_STEP, replace(_BASELINE_STEP, length=1280)
    ),
    ScalingPair(
        "transformer step, 2 to 20 layers", _BASELINE_STEP, replace(_BASELINE_STEP, layer_count=20)
    ),
    ScalingPair(
        "attention f+b, length 512 to 5120",
        *add_backward(cases.attention(1, 4, length, 64, causal=True) for length in (512, 5120)),
    ),
    ScalingPair("tape of 5,000 to 50,000 small ops", MulChain(5_000), MulChain(50_000)),
    ScalingPair("tape of 20,000 to 200,000 small ops", MulChain(20_000), MulChain(200_000)),
]

# A group without thresholds is only measured.
CPU_GROUPS = [
    _make_fused_op_group("layernorm", cases.add_layernorm, 4.5),
    _make_fused_op_group("layernorm-rms", cases.add_rmsnorm, 4.5),
    _make_fused_op_group("mul_mul_add", cases.mul_mul_add, 3.5),
    _make_fused_op_group("mul", cases.mul, 3.3),
    _make_fused_op_group("dropout", cases.dropout, 12),
    _make_fused_op_group("gates-glu", cases.glu, 3.3),
    # A cell has four gates for each element of its state.
    _make_fused_op_group(
        "gates-lstm_cell", lambda size: cases.lstm_cell((size[0], size[1] // 4)), 3.3
    ),
    _make_fused_op_group("attention-rotary", _make_rotary_case, 3.3),
    Group(
        "attention-grouped",
        "attention f+b, grouped heads or a bias",
        add_backward(_ATTENTION),
        [Threshold("mean", 2)],
    ),
    Group(
        "attention-packed",
        "attention f+b, packed sequences",
        add_backward(_PACKED_ATTENTION),
        [Threshold("mean", 2)],
    ),
    Group(
        "attention-cached",
        "attention, one query on a KV cache",
        [
            cases.attention(1, heads, keys, dim, group=group, queries=1)
            for heads, group, dim in ((9, 3, 64), (32, 4, 128))
            for keys in (256, 2048, 8192)
        ],
        [Threshold("mean", 4)],
    ),
    Group("loss-time", "linear_cross_entropy f+b", _LOSSES, [Threshold("mean", 2)]),
    Group(
        "loss-memory",
        "linear_cross_entropy f+b, against the logits' bytes",
        _LOSSES,
        [Threshold("floor", 10)],
        "measure_loss_memory",
    ),
    Group(
        "matmul-small",
        "addmm_batch, M, N, K up to 32",
        _expand_transposes(cases.addmm_batch(*sizes) for sizes in _SMALL_BATCHES),
        [Threshold("mean", 2.5)],
    ),
    Group(
        "matmul-large",
        "Large GEMMs",
        _LARGE_GEMMS,
        [Threshold("mean", 1, peak_fraction=0.9)],
    ),
    _make_low_precision_group(
        "bfloat16", cases.gemm(1000, 777, 1001), cases.gemm(2048, 2048, 2048)
    ),
    _make_low_precision_group("int8"),
    Group(
        "prepared",
        "prepare_gemm, 1 to 32 rows",
        [*map(PreparedLayers, _PREPARED)],
        [Threshold("mean", 1.3)],
    ),
    Group("train-tiny", "Tiny transformer step", [TINY], [Threshold("floor", 3)]),
    Group("train-lstm", "LSTM step", [LSTM], []),
    Group(
        "train-bilstm",
        "BiLSTM f+b, ragged lengths",
        [BiLSTM(batch, 40, width) for width in (64, 256, 512) for batch in (1, 16, 64)],
        [Threshold("mean", 2.5, peak_fraction=0.8)],
    ),
    Group(
        "train-small",
        "Small transformer step",
        [SMALL],
        [Threshold("floor", 1.4, peak_fraction=0.85)],
    ),
    Group(
        "train-bfloat16",
        "Small transformer step, bfloat16",
        [replace(SMALL, precision="bfloat16")],
        [Threshold("floor", 2, any_precision=True, with_dot_product="bfloat16")],
    ),
    _make_minilm_group("float32"),
    _make_minilm_group(
        "bfloat16",
        Threshold("mean", 1.3, "openvino", with_dot_product="bfloat16"),
        Threshold("float32", 0.95, without_dot_product="bfloat16"),
    ),
    _make_minilm_group(
        "int8",
        Threshold("mean", 1.5, "ort", with_dot_product="int8"),
        Threshold("mean", 1.15, "ort", without_dot_product="int8"),
    ),
    _make_smollm_group(
        "token", "decode", SmolLMGeneration(16, True, "bfloat16"), 1.5, read_fraction=0.9
    ),
    _make_smollm_group(
        "long", "long decode", SmolLMGeneration(2048, True, "bfloat16"), 1.5, read_fraction=0.9
    ),
    _make_smollm_group(
        "prompt", "prefill", SmolLMGeneration(256, False, "bfloat16"), 1.5, any_precision=True
    ),
    _make_smollm_group("token", "decode", SmolLMGeneration(16, True, "int8"), 2, read_fraction=0.9),
    _make_smollm_group("long", "long decode", SmolLMGeneration(2048, True, "int8"), 2.2),
    _make_smollm_group("batch", "batched decode", SmolLMGeneration(16, True, "int8", batch=8), 3),
    _make_smollm_group(
        "prompt", "prefill", SmolLMGeneration(256, False, "int8"), 2.5, any_precision=True
    ),
    Group(
        "memory-step",
        "Memory that a step adds",
        [SMALL],
        [],
        "measure_step_memory",
    ),
    Group(
        "memory-loaded",
        "A loaded model, against its packed weights",
        [MiniLMInference(1, 16, x) for x in BYTES_PER_WEIGHT]
        + [SmolLMGeneration(16, True, x) for x in BYTES_PER_WEIGHT],
        [],
        "measure_loaded_memory",
    ),
    Group("overhead-backend", "Small Backend call", SMALL_CALLS, [Threshold("seconds", 2e-6)]),
    Group("overhead-graph", "Small op, f+b", add_backward(SMALL_CALLS), []),
    Group(
        "overhead-torch",
        "Small backendops.torch call",
        [*map(TorchCase.from_case, SMALL_CALLS)],
        [Threshold("seconds", 25e-6)],
    ),
    Group(
        "startup",
        "Start to first gradient",
        ["Process start to first gradient"],
        [Threshold("floor", 9)],
        "measure_startup",
    ),
    Group(
        "neighbours-numpy",
        "Interleaved with NumPy's @",
        [InterleavedCalls(256, 512), InterleavedCalls(1024, 768)],
        [],
        "measure_interleaved",
    ),
    Group(
        "neighbours-busy",
        "Step with one core busy",
        [TINY, LSTM, SMALL],
        [],
        "measure_contention",
    ),
    Group(
        "growth-time",
        "Time at tenfold sizes",
        _SCALING_PAIRS,
        [],
        "measure_time_scaling",
    ),
    Group(
        "growth-memory",
        "Memory at tenfold sizes",
        _SCALING_PAIRS,
        [],
        "measure_memory_scaling",
    ),
]
