"""Each op of `backendops.bench.cases`, as a PyTorch function."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812 - PyTorch's convention
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from backendops.bench import Case

from . import DEVICE, formulas

Function = Callable[..., Any]

ACTIVATIONS: dict[str, Function] = {
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
}
IN_PLACE_ACTIVATIONS = ACTIVATIONS | {
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "sigmoid": torch.sigmoid_,
}


def build_function(case: Case) -> Function:
    options, shape = case.options, case.operands[0].shape
    has_addend = len(case.operands) == 3
    match case.op:
        case "gemm" if "recompute" in options:
            activation = ACTIVATIONS[options["activation"]]
            return partial(checkpoint, lambda a, b: activation(a @ b), use_reentrant=False)
        case "addmm_batch":
            return (lambda a, b, c: torch.baddbmm(c, a, b)) if has_addend else torch.bmm
        case "gemm":
            matmul = (lambda a, b, c: torch.addmm(c, a, b)) if has_addend else torch.mm
            activate = IN_PLACE_ACTIVATIONS.get(options["activation"])
            return (lambda *operands: activate(matmul(*operands))) if activate else matmul
        case "apply_gemm":
            return torch.mm
        case "gemm_accumulate":
            return lambda a, b, c: c.addmm_(a, b)
        case "add" | "mul":
            return getattr(torch, case.op)
        case "mul_mul_add":
            return lambda a, b, c, d: (a * b).addcmul_(c, d)
        case "activate":
            return ACTIVATIONS[options["activation"]]
        case "dropout" if options["shared_axes"]:
            mask_shape = [
                1 if axis in options["shared_axes"] else n for axis, n in enumerate(shape)
            ]
            return lambda x: x * F.dropout(x.new_ones(mask_shape), options["p"])
        case "dropout":
            return lambda x: torch.dropout(x, options["p"], True)
        case "add_layernorm" if options:
            p, width = options["dropout"], shape[-1:]
            return lambda x, residual, *affine: torch.layer_norm(
                F.dropout(x, p) + residual, width, *affine
            )
        case "add_layernorm":
            width = shape[-1:]
            return lambda x, residual, gamma, beta: torch.layer_norm(
                x + residual, width, gamma, beta
            )
        case "add_rmsnorm" if options:
            p, width = options["dropout"], shape[-1:]
            return lambda x, residual, gamma: torch.rms_norm(
                F.dropout(x, p) + residual, width, gamma, 1e-6
            )
        case "add_rmsnorm":
            width = shape[-1:]
            return lambda x, residual, gamma: torch.rms_norm(x + residual, width, gamma, 1e-6)
        case "glu":
            return partial(_glu, ACTIVATIONS[options["activation"]])
        case "rotary":
            return partial(_rotary, **options)
        case "lstm_cell":
            return _lstm_cell
        case "lstm":
            return _lstm
        case "attention":
            return _build_attention(case)
        case "write_kv_cache":
            return partial(formulas.write_kv_cache, **options)
        case "cross_entropy":
            return F.cross_entropy
        case "linear_cross_entropy":
            return lambda x, weight, targets: F.cross_entropy(F.linear(x, weight), targets)
        case "embedding":
            return torch.embedding
        case "softmax" | "sum" | "mean":
            return partial(getattr(torch, case.op), dim=options["axis"])
        case "concat" | "stack":
            join, axis = getattr(torch, case.op), options["axis"]
            return lambda *operands: join(operands, axis)
    raise ValueError(f"unknown op {case.op}")


def _build_attention(case: Case) -> Function:
    options, (q, k, _, *bias) = case.options, case.operands
    attend = partial(F.scaled_dot_product_attention, enable_gqa=q.shape[1] != k.shape[1])
    if "window" in options:
        mask = formulas.build_causal_mask(q.shape[-2], options["window"])
        return partial(attend, attn_mask=torch.tensor(mask, device=DEVICE))
    attend = partial(attend, is_causal=options["causal"])
    if "cu_seqlens" in options:
        lengths = [stop - start for start, stop in pairwise(options["cu_seqlens"])]
        return lambda *operands: torch.cat(
            [attend(*x) for x in zip(*(x.split(lengths, -2) for x in operands), strict=True)], -2
        )
    # The fused kernels accept only a 4-D bias.
    return (lambda *x: attend(*x[:3], x[3][None])) if bias else attend


def _glu(activate: Function, x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return activate(gate) * value


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
    rotated = (a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)
    return torch.stack(rotated, -1).flatten(-2) if interleaved else torch.cat(rotated, -1)


def _lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, -1)
    cell = (f.sigmoid() * cell).addcmul_(i.sigmoid(), g.tanh())
    return o.sigmoid() * cell.tanh(), cell


def _lstm(inputs: Tensor, weight: Tensor) -> Tensor:
    """A step loop, as torch.nn.LSTM cannot take projected inputs. `BiLSTM` benchmarks that."""
    hidden = cell = inputs.new_zeros(len(inputs), weight.shape[1])
    outputs = []
    for step in inputs.unbind(1):
        hidden, cell = _lstm_cell(torch.addmm(step, hidden, weight.T), cell)
        outputs.append(hidden)
    return torch.stack(outputs, 1)
