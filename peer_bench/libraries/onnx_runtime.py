"""ONNX Runtime, forward only, with all its graph optimisations and constant weights packed."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernelError

from backendops.bench import Call, Case, Operand

from ..pretrained_models import MiniLMInference
from ..workloads import PreparedLayers
from . import THREAD_COUNT, UnsupportedWorkloadError, select_fastest
from .exports import download_minilm_onnx, get_converted_model, make_minilm_inputs
from .formulas import build_causal_mask

_MICROSOFT_DOMAIN = "com.microsoft"
# On x86 without VNNI, int8 accumulation saturates unless weights are limited to 7 bits.
_NEEDS_REDUCED_RANGE = (
    "sse2" in (_flags := Path("/proc/cpuinfo").read_text()) and "_vnni" not in _flags
)


def describe() -> dict[str, Any]:
    return {"version": ort.__version__}


def prepare(workload: object) -> Call:
    if isinstance(workload, MiniLMInference):
        return _prepare_minilm(workload)
    if isinstance(workload, PreparedLayers):
        return _prepare_layers(workload)
    if not isinstance(workload, Case) or workload.backward or workload.op == "adam":
        raise UnsupportedWorkloadError
    if workload.precision == "int8":
        return select_fastest(
            _prepare_int8_layer(workload, add_matmul)
            for add_matmul in (_add_per_channel_matmul, _add_blockwise_matmul)
        )
    model, operands = _GraphBuilder(), []
    for operand, base_array in zip(workload.operands, workload.generate_inputs(), strict=True):
        if workload.op in ("prepare_gemm", "apply_gemm") and operand.name != "a":
            operands.append(model.add_constant(operand.view(np, base_array)))
        else:
            operands.append(model.add_input(operand, base_array))
    result = _add_op(model, workload, operands)
    try:
        session = _create_session(model.serialize([result], workload.dtype))
    except NoKernelError:  # many ops lack float64
        raise UnsupportedWorkloadError from None
    return Call(partial(session.run, [result], model.feed), list)


class _GraphBuilder:
    """Builds an ONNX graph. Values are identified by name."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.feed: dict[str, Any] = {}

    def add_node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def add_split(self, x: str, count: int) -> list[str]:
        """Split the last axis of `x` into `count` equal chunks."""
        names = [f"value{len(self.nodes)}_{part}" for part in range(count)]
        self.nodes.append(helper.make_node("Split", [x], names, axis=-1, num_outputs=count))
        return names

    def add_constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value, order="C"), name))
        return name

    def add_input(self, operand: Operand, base_array: Any) -> str:
        """ONNX has no strided arrays, so each view becomes an op that the runtime can fuse."""
        name, rank = operand.name, len(operand.shape)
        self.feed[name] = base_array
        match operand.layout:
            case "transposed":
                return self.add_node("Transpose", name, perm=[*range(rank - 2), rank - 1, rank - 2])
            case "strided" | "sliced":
                step = 2 if operand.layout == "strided" else 1
                bounds = [0], [step * operand.shape[-1]], [-1], [step]
                return self.add_node("Slice", name, *map(self.add_constant, bounds))
            case "repeated":
                return self.add_node("Expand", name, self.add_constant(operand.shape))
        return name

    def serialize(self, results: list[str], dtype: str) -> bytes:
        def make_value_info(name: str, dtype: Any, shape: Any) -> Any:
            element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, element_type, shape)

        inputs = [make_value_info(name, x.dtype, x.shape) for name, x in self.feed.items()]
        outputs = [make_value_info(result, dtype, None) for result in results]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(_MICROSOFT_DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString()


def _add_op(model: _GraphBuilder, case: Case, x: list[str]) -> str:
    add_node, options = model.add_node, case.options
    match case.op:
        case "addmm_batch":
            matmul = add_node("MatMul", *x[:2])
            return add_node("Add", matmul, x[2]) if x[2:] else matmul
        case "gemm" | "gemm_accumulate" | "prepare_gemm" | "apply_gemm":
            return _add_activation(model, add_node("Gemm", *x), options.get("activation"))
        case "add" | "mul":
            return add_node(case.op.title(), *x)
        case "mul_mul_add":
            return add_node("Add", add_node("Mul", *x[:2]), add_node("Mul", *x[2:]))
        case "activate":
            return _add_activation(model, x[0], options["activation"])
        case "dropout":
            return _add_dropout(model, case, x[0])
        case "add_layernorm" if case.dtype == "float32":
            return add_node("SkipLayerNormalization", *x, epsilon=1e-5, domain=_MICROSOFT_DOMAIN)
        case "add_layernorm":
            return add_node("LayerNormalization", add_node("Add", *x[:2]), *x[2:])
        case "add_rmsnorm" if case.dtype == "float32":
            return add_node(
                "SkipSimplifiedLayerNormalization", *x, epsilon=1e-6, domain=_MICROSOFT_DOMAIN
            )
        case "add_rmsnorm":
            return add_node("RMSNormalization", add_node("Add", *x[:2]), x[2], epsilon=1e-6)
        case "glu":
            gate, value = model.add_split(x[0], 2)
            return add_node("Mul", _add_activation(model, gate, options["activation"]), value)
        case "rotary" if len(case.result_shape) == 4 and case.dtype == "float32":
            batch, _, length, _ = case.result_shape
            positions = model.add_constant(np.tile(np.arange(length), (batch, 1)))
            return add_node(
                "RotaryEmbedding", *x, positions, interleaved=int(options["interleaved"])
            )
        case "lstm_cell":
            i, f, g, o = map(
                add_node, ("Sigmoid", "Sigmoid", "Tanh", "Sigmoid"), model.add_split(x[0], 4)
            )
            cell = add_node("Add", add_node("Mul", f, x[1]), add_node("Mul", i, g))
            return add_node("Mul", o, add_node("Tanh", cell))
        case "softmax" | "concat":
            return add_node(case.op.title(), *x, **options)
        case "stack":
            axes = model.add_constant([options["axis"]])
            return add_node("Concat", *(add_node("Unsqueeze", part, axes) for part in x), **options)
        case "attention" if "window" in options:
            mask = build_causal_mask(case.result_shape[-2], options["window"])
            return add_node("Attention", *x, model.add_constant(mask))
        case "attention" if "cu_seqlens" not in options:
            return add_node("Attention", *x, is_causal=int(options["causal"]))
        case "cross_entropy":
            return add_node("SoftmaxCrossEntropyLoss", *x)
        case "linear_cross_entropy":
            return add_node("SoftmaxCrossEntropyLoss", add_node("Gemm", *x[:2], transB=1), x[2])
        case "embedding":
            return add_node("Gather", *x)
        case "sum" | "mean":
            axes = [] if options["axis"] is None else [model.add_constant([options["axis"]])]
            return add_node(f"Reduce{case.op.title()}", *x, *axes, keepdims=0)
    raise UnsupportedWorkloadError


def _add_activation(model: _GraphBuilder, x: str, activation: str | None) -> str:
    if activation == "silu":  # the graph optimizer fuses this pattern
        return model.add_node("Mul", x, model.add_node("Sigmoid", x))
    if activation == "gelu_tanh":
        return model.add_node("Gelu", x, approximate="tanh")
    return model.add_node(activation.title(), x) if activation else x


def _add_dropout(model: _GraphBuilder, case: Case, x: str) -> str:
    settings = model.add_constant(np.float32(case.options["p"])), model.add_constant(True)
    if not (shared_axes := case.options["shared_axes"]):
        return model.add_node("Dropout", x, *settings)
    shape = [1 if axis in shared_axes else size for axis, size in enumerate(case.result_shape)]
    ones = model.add_constant(np.ones(shape, case.dtype))
    return model.add_node("Mul", x, model.add_node("Dropout", ones, *settings))


def _create_session(model: bytes | str) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREAD_COUNT
    options.log_severity_level = 4
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _prepare_int8_layer(case: Case, add_matmul: Callable[..., str]) -> Call:
    """Prepare a `prepare_gemm` case with `add_matmul`, which quantizes its input dynamically."""
    model, (a, *base_arrays) = _GraphBuilder(), case.generate_inputs()
    b, c = (x.view(np, array) for x, array in zip(case.operands[1:], base_arrays, strict=True))
    y = add_matmul(model, model.add_input(case.operands[0], a), b, model.add_constant(c))
    result = _add_activation(model, y, case.options["activation"])
    session = _create_session(model.serialize([result], case.dtype))
    return Call(partial(session.run, [result], model.feed), list)


def _add_per_channel_matmul(model: _GraphBuilder, a: str, b: Any, bias: str) -> str:
    """Add the fused node that `quantize_dynamic(per_channel=True)` and the optimizer produce."""
    scales = abs(b).max(0) / (64 if _NEEDS_REDUCED_RANGE else 127)
    weights = map(model.add_constant, (np.rint(b / scales).astype(np.int8), scales))
    return model.add_node("DynamicQuantizeMatMul", a, *weights, "", bias, domain=_MICROSOFT_DOMAIN)


def _add_blockwise_matmul(
    model: _GraphBuilder, a: str, b: Any, bias: str, block_size: int = 128
) -> str:
    """Add the node that ONNX Runtime uses for LLMs, with one scale per block of a column."""
    k, n = b.shape
    blocks = np.pad(b.T, [(0, 0), (0, -k % block_size)]).reshape(n, -1, block_size)
    scales = abs(blocks).max(-1) / 127
    quantized = (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8)
    inputs = a, model.add_constant(quantized), model.add_constant(scales), "", "", bias
    # accuracy_level 4 selects int8 compute.
    settings = {"K": k, "N": n, "bits": 8, "block_size": block_size, "accuracy_level": 4}
    return model.add_node("MatMulNBits", *inputs, **settings, domain=_MICROSOFT_DOMAIN)


def _prepare_layers(workload: PreparedLayers) -> Call:
    model, (a, layers) = _GraphBuilder(), workload.generate_inputs()
    x = model.add_input(workload.case.operands[0], a)
    results = [
        _add_op(model, workload.case, [x, *map(model.add_constant, layer)]) for layer in layers
    ]
    session = _create_session(model.serialize(results, workload.case.dtype))
    return Call(partial(session.run, results, model.feed), list)


def _prepare_minilm(workload: MiniLMInference) -> Call:
    """Prepare the published ONNX export, after ONNX Runtime's BERT optimizer.

    In int8, use the faster of that model after dynamic quantization and the published int8 export.
    """

    def fuse(path: str) -> None:
        command = [sys.executable, "-m", "onnxruntime.transformers.optimizer", "--output", path]
        subprocess.run(
            [*command, "--input", download_minilm_onnx("model")], check=True, capture_output=True
        )

    def quantize(path: str) -> None:
        from onnxruntime.quantization import quantize_dynamic

        options = {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(
            fused, path, per_channel=True, reduce_range=_NEEDS_REDUCED_RANGE, extra_options=options
        )

    def make_call(path: str) -> Call:
        session, inputs = _create_session(path), make_minilm_inputs(workload)
        feed = {
            x.name: inputs[x.name].astype("int32" if "32" in x.type else "int64")
            for x in session.get_inputs()
        }
        return Call(
            lambda: workload.pool_states(session.run(None, feed)[0]),
            lambda embeddings: [embeddings],
        )

    fused = get_converted_model(f"minilm-ort-{ort.__version__}.onnx", fuse)
    if workload.precision == "float32":
        return make_call(fused)
    quantized = get_converted_model(f"minilm-ort-{ort.__version__}-int8.onnx", quantize)
    return select_fastest(map(make_call, [quantized, download_minilm_onnx("model_quantized")]))
