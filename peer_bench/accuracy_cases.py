"""The cases and input distributions on which accuracy is measured."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backendops.backend import ACTIVATIONS
from backendops.bench import Case, cases


@dataclass(frozen=True)
class AccuracyCase:
    case: Case
    label: str = "typical"
    mean: dict[str, float] = field(default_factory=dict)
    """By operand name, including `dy`. The default is 0."""
    std: dict[str, float] = field(default_factory=dict)
    """The standard deviation by operand name. The default is the operand's `std`."""

    def generate_inputs(self, case: Case, seed: int) -> list[NDArray[Any]]:
        """Like `case.generate_inputs`, but normally distributed, so every mantissa bit varies."""
        rng, arrays = np.random.default_rng(seed), []
        for x in case.inputs:
            if x.index_bound is None:
                mean_and_std = self.mean.get(x.name, 0), self.std.get(x.name, x.std)
                arrays.append(rng.normal(*mean_and_std, x.base_shape).astype(np.float32))
            else:
                arrays.append(x.generate_array(rng, case.dtype))
        return arrays


def _make_one_sign_case(case: Case) -> AccuracyCase:
    """Give every input a positive mean: rounding error accumulates fastest in a monotonic sum."""
    float_inputs = [x for x in case.using(backward=True).inputs if x.index_bound is None]
    return AccuracyCase(case, "long sum, one sign", {x.name: 4 * x.std for x in float_inputs})


_TYPICAL, _WIDE, _TALL = (256, 512), (8, 262144), (131072, 16)
_LONG_SUM = "long sum"
_ATTENTION = cases.attention(2, 4, 128, 64, causal=True)

ACCURACY_CASES = [
    AccuracyCase(cases.gemm(256, 512, 256, bias=True)),
    AccuracyCase(cases.gemm(256, 512, 256, bias=True, activation="gelu")),
    AccuracyCase(cases.gemm(256, 512, 256), "cancellation", {"a": 1000}),
    AccuracyCase(cases.gemm(1, 512, 512).with_layouts(b="transposed")),
    AccuracyCase(cases.gemm(512, 512, 1)),
    _make_one_sign_case(cases.gemm(256, 512, 256)),
    _make_one_sign_case(cases.gemm(4, 512, 512).with_layouts(b="transposed")),
    AccuracyCase(cases.gemm(32, 65536, 32), _LONG_SUM),
    _make_one_sign_case(cases.gemm(32, 65536, 32)),
    _make_one_sign_case(cases.gemm(32768, 32, 32, bias=True)),
    _make_one_sign_case(cases.gemm(1, 16384, 64)),
    _make_one_sign_case(cases.gemm(1, 16384, 64).with_layouts(b="transposed")),
    _make_one_sign_case(cases.gemm(64, 16384, 1)),
    AccuracyCase(cases.gemm_accumulate(256, 2048, 256), "large c", {"c": 1000}),
    AccuracyCase(cases.addmm_batch(256, 16, 16, 16, addend=True)),
    AccuracyCase(cases.addmm_batch(256, 1, 256, 1)),
    AccuracyCase(cases.addmm_batch(8, 128, 64, 128).with_layouts(b="transposed")),
    _make_one_sign_case(cases.addmm_batch(4, 16, 16384, 16)),
    AccuracyCase(cases.prepare_gemm(1, 768, 768, "tanh")),
    AccuracyCase(cases.prepare_gemm(16, 768, 768, "gelu")),
    _make_one_sign_case(cases.prepare_gemm(1, 768, 768)),
    _make_one_sign_case(cases.prepare_gemm(4, 16384, 64)),
    AccuracyCase(cases.add(_TYPICAL)),
    _make_one_sign_case(cases.add(_TALL, _TALL[1:])),
    AccuracyCase(cases.mul(_TYPICAL)),
    _make_one_sign_case(cases.mul(_WIDE, (_WIDE[0], 1))),
    AccuracyCase(cases.mul_mul_add(_TYPICAL)),
    AccuracyCase(
        cases.mul_mul_add(_TYPICAL), "cancellation", {"a": 1e3, "b": 1e3, "c": 1e3, "d": -1e3}
    ),
    *(
        AccuracyCase(cases.activate(_TYPICAL, name), *distribution)
        for name in ACTIVATIONS
        for distribution in [
            (),
            ("near zero", {}, {"x": 1e-3}),
            ("around -5", {"x": -5}, {"x": 0.5}),
        ]
        if name != "relu" or not distribution  # it is exact
    ),
    AccuracyCase(cases.dropout(_TYPICAL)),
    AccuracyCase(cases.add_layernorm(_TYPICAL)),
    AccuracyCase(cases.add_layernorm(_TYPICAL), "mean 10,000", {"x": 1e4}),
    AccuracyCase(
        cases.add_layernorm(_TYPICAL), "variance below eps", {}, {"x": 1e-3, "residual": 1e-3}
    ),
    AccuracyCase(cases.add_layernorm((4096, 3)), "narrow rows"),
    _make_one_sign_case(cases.add_layernorm(_WIDE)),
    _make_one_sign_case(cases.add_layernorm(_TALL)),
    AccuracyCase(cases.add_rmsnorm(_TYPICAL)),
    _make_one_sign_case(cases.add_rmsnorm(_WIDE)),
    _make_one_sign_case(cases.add_rmsnorm(_TALL)),
    AccuracyCase(cases.glu(_TYPICAL)),
    AccuracyCase(cases.rotary((2, 4, 128, 64))),
    AccuracyCase(cases.lstm_cell(_TYPICAL)),
    AccuracyCase(cases.lstm(16, 64, 128)),
    AccuracyCase(cases.softmax(_TYPICAL)),
    AccuracyCase(cases.softmax(_TYPICAL), "mean 10,000", {"x": 1e4}),
    AccuracyCase(cases.softmax(_TYPICAL), "std 30", {}, {"x": 30}),
    _make_one_sign_case(cases.softmax(_WIDE)),
    _make_one_sign_case(cases.softmax(_TALL, 0)),
    AccuracyCase(_ATTENTION),
    AccuracyCase(_ATTENTION, "sharp scores", {}, {"q": 4, "k": 4}),
    AccuracyCase(_ATTENTION, "keys with mean 30", {"k": 30}),
    AccuracyCase(cases.attention(2, 8, 128, 64, group=4, bias=True)),
    AccuracyCase(cases.attention(1, 8, 4096, 64, group=4, queries=1)),
    AccuracyCase(cases.attention(1, 1, 4096, 32), "long sum, one sign", {"v": 4, "dy": 4}),
    AccuracyCase(cases.cross_entropy(*_TYPICAL)),
    AccuracyCase(cases.cross_entropy(*_TYPICAL), "mean 10,000", {"logits": 1e4}),
    AccuracyCase(cases.cross_entropy(*_TYPICAL), "std 30", {}, {"logits": 30}),
    AccuracyCase(cases.cross_entropy(2, 262144), _LONG_SUM),
    AccuracyCase(cases.cross_entropy(65536, 8), _LONG_SUM),
    AccuracyCase(cases.embedding(4096, 256, 64)),
    _make_one_sign_case(cases.embedding(100_000, 4, 16)),
    AccuracyCase(cases.reduce("sum", _TYPICAL, 0)),
    AccuracyCase(cases.reduce("sum", (64, 65536), -1), _LONG_SUM),
    _make_one_sign_case(cases.reduce("sum", (1024, 1024), None)),
    _make_one_sign_case(cases.reduce("sum", _TALL, 0)),
    AccuracyCase(cases.reduce("mean", (512, 300), -1)),
    _make_one_sign_case(cases.reduce("mean", _WIDE, -1)),
    AccuracyCase(cases.adam(_TYPICAL)),
    AccuracyCase(cases.adam(_TYPICAL), "gradients near eps", {}, {"param": 1e-3, "grad": 1e-8}),
]
