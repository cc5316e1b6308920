"""The groups of `--backend gpu`, most important first, as a run may be cut short."""

from dataclasses import astuple, replace

from asv_bench.workloads import LSTM, SMALL, TINY, TrainingStep
from backendops.bench import cases

from .gpu_workloads import CapturedLSTM, CapturedStep, GPT2Step, RandomLlamaDecode
from .groups import SMALL_CALLS, Group, add_backward
from .thresholds import Threshold


def _make_step_groups(name: str, step: TrainingStep, eager_speedup: float) -> list[Group]:
    captured, title = CapturedStep(*astuple(step)), f"{step.title} step, captured"
    return [
        Group(f"train-{name}", title, [captured], [Threshold("floor", eager_speedup, "torch")]),
        Group(
            f"train-{name}-bfloat16",
            f"{title}, bfloat16",
            [replace(captured, precision="bfloat16")],
            [Threshold("floor", 1.3, "graphs", any_precision=True)],
        ),
    ]


_LOW_PRECISIONS = "bfloat16", "int8"
_PARITY_SPEEDUP = 0.95  # two calls of one cuBLAS kernel differ by a few percent

# The vocabulary is padded from 50,257 to a multiple of 128, as in nanoGPT and llm.c.
_GPT2 = GPT2Step("GPT-2 124M", 16, 1024, 768, 50304, layer_count=12, precision="bfloat16")
_LONG_ATTENTION = add_backward(
    cases.attention(*shape, causal=True).with_precision("bfloat16")
    for shape in ((16, 12, 1024, 64), (4, 16, 2048, 64), (4, 16, 4096, 64), (2, 16, 4096, 128))
)
_LARGE_SHAPES = (65536, 1024), (16384, 4096)
_BANDWIDTH_BOUND = [
    cases.add_layernorm(_LARGE_SHAPES[0]),
    cases.add_layernorm(_LARGE_SHAPES[1]),
    cases.add_rmsnorm(_LARGE_SHAPES[1]),
    cases.mul_mul_add(_LARGE_SHAPES[0]),
    cases.glu(_LARGE_SHAPES[0]),
    cases.dropout(_LARGE_SHAPES[0]),
    cases.cross_entropy(8192, 32768),
]
_GEMMS = [
    cases.addmm_batch(1024, 128, 64, 128).with_layouts(b="transposed"),
    cases.addmm_batch(64, 512, 512, 512, addend=True),
    cases.gemm(4096, 4096, 4096),
    cases.gemm(16384, 1024, 4096, bias=True).with_layouts(b="transposed"),
]
_PREPARED_SHAPE = 8192, 16384  # larger than L2 even in int8

GPU_GROUPS = [
    *_make_step_groups("tiny", TINY, 8),
    *_make_step_groups("small", SMALL, 4),
    Group(
        "attention-flash",
        "Causal attention f+b, bfloat16",
        _LONG_ATTENTION,
        [Threshold("floor", 1, "flash")],
    ),
    Group(
        "token",
        "A token of SmolLM2-135M",
        [*map(RandomLlamaDecode, _LOW_PRECISIONS)],
        [Threshold("seconds", 1e-3)],
    ),
    Group(
        "train-lstm",
        "Layer-normalized LSTM step, captured",
        [CapturedStep(*astuple(LSTM))],
        [Threshold("floor", 2, "graphs")],
    ),
    Group("gpt2-time", "GPT-2 124M step", [_GPT2], [Threshold("floor", 0.7, "compile")]),
    Group(
        "gpt2-memory",
        "Memory of a GPT-2 124M step",
        [_GPT2],
        [Threshold("floor", 2, "compile")],
        "measure_device_memory",
    ),
    Group(
        "lstm",
        "Standard LSTM f+b, captured, against cuDNN",
        [
            CapturedLSTM(*shape, precision)
            for shape in ((32, 64, 256), (16, 256, 768))
            for precision in ("float32", "bfloat16")
        ],
        [Threshold("floor", 1)],
    ),
    Group(
        "prepared-gemv",
        "prepare_gemm, 1 and 8 rows",
        [
            cases.prepare_gemm(rows, *_PREPARED_SHAPE).with_precision(precision)
            for rows in (1, 8)
            for precision in _LOW_PRECISIONS
        ],
        [Threshold("copy", 0.9)],
    ),
    Group(
        "bandwidth",
        "Fused kernels on large inputs",
        [*_BANDWIDTH_BOUND, cases.adam(_LARGE_SHAPES[0]), *add_backward(_BANDWIDTH_BOUND)],
        [Threshold("copy", 0.9), Threshold("floor", 1, "compile")],
    ),
    Group(
        "loss",
        "linear_cross_entropy f+b, bfloat16",
        add_backward([cases.linear_cross_entropy(16384, 768, 50304).with_precision("bfloat16")]),
        [Threshold("floor", 1, "torch")],
    ),
    Group(
        "prepared-gemm",
        "prepare_gemm, 16 to 2,048 rows",
        [
            cases.prepare_gemm(rows, *_PREPARED_SHAPE).with_precision(precision)
            for rows in (16, 32, 2048)
            for precision in _LOW_PRECISIONS
        ],
        [Threshold("floor", _PARITY_SPEEDUP, "torch")],
    ),
    Group(
        "attention-float32",
        "Attention in float32",
        [
            *add_backward(
                [
                    cases.attention(16, 4, 128, 64, causal=True),
                    cases.attention(4, 16, 2048, 64, causal=True),
                    cases.attention(8, 12, 512, 64, causal=True, group=3),
                ]
            ),
            cases.attention(1, 9, 4096, 64, group=3, queries=1),
        ],
        [Threshold("floor", 1, "torch")],
    ),
    Group(
        "matmul",
        "Matrix multiplication",
        [*_GEMMS, *(case.with_precision("bfloat16") for case in _GEMMS[1:])],
        [Threshold("floor", _PARITY_SPEEDUP, "torch")],
    ),
    Group(
        "fused-dropout_layernorm",
        "dropout + add_layernorm f+b",
        add_backward(cases.add_layernorm(shape, dropout=0.1) for shape in _LARGE_SHAPES),
        [Threshold("mean", 2, "torch")],
    ),
    Group(
        "fused-layernorm",
        "add_layernorm f+b",
        add_backward(map(cases.add_layernorm, _LARGE_SHAPES)),
        [Threshold("mean", 1.7, "torch")],
    ),
    Group(
        "fused-mul_mul_add",
        "mul_mul_add f+b",
        add_backward([cases.mul_mul_add(_LARGE_SHAPES[0])]),
        [Threshold("mean", 1.5, "torch")],
    ),
    Group("overhead-backend", "Small Backend call", SMALL_CALLS, [Threshold("floor", 1, "torch")]),
    Group(
        "overhead-graph",
        "Small op, f+b",
        add_backward(SMALL_CALLS),
        [Threshold("floor", 2, "torch")],
    ),
]
