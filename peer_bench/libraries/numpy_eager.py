"""NumPy, forward only, working in place on its temporaries."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import special
from threadpoolctl import threadpool_info

from backendops.backend import Array
from backendops.bench import Call, Case
from backendops.bench.calls import get_first_result

from ..workloads import PreparedLayers
from . import UnsupportedWorkloadError, formulas

_rng = np.random.Generator(np.random.SFC64(0))


def describe() -> dict[str, Any]:
    blas = next((pool for pool in threadpool_info() if "numpy" in pool["filepath"]), {})
    return {
        "version": np.__version__,
        "blas": f"{blas.get('internal_api')} {blas.get('version')}",
        "blas_kernel": blas.get("architecture"),
        "threads": blas.get("num_threads"),
    }


def prepare(workload: object) -> Call:
    if isinstance(workload, PreparedLayers):
        gemm, (a, layers) = _build_function(workload.case), workload.generate_inputs()
        return Call(lambda: [gemm(a, *layer) for layer in layers], list)
    if not isinstance(workload, Case) or workload.backward or workload.op == "adam":
        raise UnsupportedWorkloadError
    arrays = [
        x.view(np, base_array)
        for x, base_array in zip(workload.operands, workload.generate_inputs(), strict=True)
    ]
    if workload.op == "prepare_gemm":
        arrays[1:] = map(np.ascontiguousarray, arrays[1:])
    return Call(
        partial(_build_function(workload), *arrays), lambda y: [np.asarray(get_first_result(y))]
    )


def _build_function(case: Case) -> Callable[..., Array]:
    options = case.options
    match case.op:
        case "addmm_batch" | "gemm" | "prepare_gemm" | "apply_gemm":
            is_unfused = len(case.operands) == 2 and not options.get("activation")
            return np.matmul if is_unfused else partial(_gemm, activation=options.get("activation"))
        case "gemm_accumulate":
            return lambda a, b, c: np.add(c, a @ b, out=c)
        case "add":
            return np.add
        case "mul":
            return np.multiply
        case "mul_mul_add":
            return lambda a, b, c, d: a * b + c * d  # NumPy reuses large temporaries itself
        case "activate":
            return _ACTIVATIONS[options["activation"]]
        case "attention" if "cu_seqlens" in options:
            return partial(formulas.attend_packed, np, _attention, **options)
        case "embedding":
            return lambda table, ids: table.take(ids, axis=0)
        case "sum" | "mean":
            return partial(getattr(np.ndarray, case.op), **options)
        case "concat" | "stack":
            join, axis = getattr(np, case.op), options["axis"]
            return lambda *arrays: join(arrays, axis=axis)
    if case.op not in _COMPOSITE_OPS:
        raise UnsupportedWorkloadError
    return partial(_COMPOSITE_OPS[case.op], **options)


def _gelu_tanh(x: Array) -> Array:
    coefficient = math.sqrt(2 / math.pi)
    return (np.tanh((x * x * (0.044715 * coefficient) + coefficient) * x) + 1) * x * 0.5


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: special.ndtr(x) * x,
    "gelu_tanh": _gelu_tanh,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (np.exp(-x) + 1),
    "silu": lambda x: x / (np.exp(-x) + 1),
}


def _gemm(a: Array, b: Array, c: Array = None, activation: str | None = None) -> Array:
    y = a @ b
    if c is not None:
        y += c
    return _ACTIVATIONS[activation](y) if activation else y


def _dropout(x: Array, p: float, shared_axes: tuple[int, ...]) -> Array:
    shape = [1 if axis in shared_axes else size for axis, size in enumerate(x.shape)]
    return x * (_rng.random(shape, np.float32) >= p) * (1 / (1 - p))


def _add_layernorm(x: Array, residual: Array, gamma: Array, beta: Array) -> Array:
    y = x + residual
    y -= y.mean(-1, keepdims=True)
    y /= np.sqrt(np.vecdot(y, y) / y.shape[-1] + 1e-5)[..., None]
    y *= gamma
    y += beta
    return y


def _add_rmsnorm(x: Array, residual: Array, gamma: Array) -> Array:
    y = x + residual
    y /= np.sqrt(np.vecdot(y, y) / y.shape[-1] + 1e-6)[..., None]
    y *= gamma
    return y


def _glu(x: Array, activation: str) -> Array:
    gate, value = np.split(x, 2, -1)
    return _ACTIVATIONS[activation](gate) * value


_lstm_cell = partial(formulas.lstm_cell, np, _ACTIVATIONS["sigmoid"])


def _lstm(inputs: Array, weight: Array) -> Array:
    outputs = np.empty((*inputs.shape[:2], weight.shape[1]), inputs.dtype)
    hidden = cell = np.zeros_like(outputs[:, 0])
    for step in range(inputs.shape[1]):
        hidden, cell = _lstm_cell(hidden @ weight.T + inputs[:, step], cell)
        outputs[:, step] = hidden
    return outputs


def _softmax(x: Array, axis: int = -1) -> Array:
    y = x - x.max(axis, keepdims=True)
    np.exp(y, out=y)
    y /= y.sum(axis, keepdims=True)
    return y


def _attention(
    q: Array, k: Array, v: Array, bias: Array = None, *, causal: bool, window: int | None = None
) -> Array:
    scores = formulas.compute_attention_scores(q, k, bias)
    if causal:
        np.copyto(scores, -np.inf, where=~formulas.build_causal_mask(q.shape[-2], window))
    return formulas.grouped_matmul(_softmax(scores), v)


def _cross_entropy(logits: Array, targets: Array) -> Array:
    shifted = logits - logits.max(1, keepdims=True)
    target_logits = shifted[np.arange(len(targets)), targets]
    return (np.log(np.exp(shifted, out=shifted).sum(1)) - target_logits).mean()


_COMPOSITE_OPS: dict[str, Callable[..., Array]] = {
    "dropout": _dropout,
    "add_layernorm": _add_layernorm,
    "add_rmsnorm": _add_rmsnorm,
    "glu": _glu,
    "rotary": partial(formulas.rotary, np),
    "lstm_cell": _lstm_cell,
    "lstm": _lstm,
    "softmax": _softmax,
    "attention": _attention,
    "write_kv_cache": formulas.write_kv_cache,
    "cross_entropy": _cross_entropy,
    "linear_cross_entropy": lambda x, weight, targets: _cross_entropy(x @ weight.T, targets),
}
