"""Activation functions, and gated linear units."""

import torch
from torch import Tensor

from ..backend import GRAD_READS_INPUT
from .eager import AtenEquivalent, BackendMethod
from .op import define_op

# PyTorch's SiLU is NaN at -inf, and its GELU is slower than a recorded call.
_ATEN_OPS = {
    "relu": AtenEquivalent(torch.relu, max_elements=2**14, max_contiguous_elements=2**18),
    "sigmoid": AtenEquivalent(torch.sigmoid, max_elements=2**12, max_contiguous_elements=2**16),
    "tanh": AtenEquivalent(torch.tanh, max_elements=2**12, max_contiguous_elements=2**14),
}


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)` of each element. NaN stays NaN."""
    return activate(x, "relu")


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))` of each element."""
    return activate(x, "sigmoid")


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent of each element."""
    return activate(x, "tanh")


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)` of each element."""
    return activate(x, "silu")


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """The exact GELU, or with `approximate="tanh"` the form that GPT-2 uses."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return activate(x, "gelu" if approximate == "none" else "gelu_tanh")


def glu(x: Tensor, activation: str = "silu") -> Tensor:
    """`activation(first half) * second half` of the last axis, as in `backendops.glu`.

    `torch.nn.functional.glu` has the halves in the opposite order.
    """
    return _glu(x, activation)


activate_grad = define_op(
    "activate_grad(Tensor dy, Tensor saved, str activation) -> Tensor",
    BackendMethod("activate_grad"),
    fake=lambda dy, saved, activation: dy.new_empty(dy.shape),
)
activate = define_op(
    "activate(Tensor x, str activation) -> Tensor",
    BackendMethod("activate"),
    fake=lambda x, activation: x.new_empty(x.shape),
    save=lambda ctx, y, x, activation: [x if activation in GRAD_READS_INPUT else y],
    backward=lambda ctx, dy, saved, activation: [activate_grad(dy, saved, activation)],
    aten=_ATEN_OPS,
)
_glu_grad = define_op(
    "glu_grad(Tensor dy, Tensor x, str activation) -> Tensor",
    BackendMethod("glu_grad"),
    fake=lambda dy, x, activation: x.new_empty(x.shape),
)
_glu = define_op(
    "glu(Tensor x, str activation) -> Tensor",
    BackendMethod("glu"),
    fake=lambda x, activation: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)),
    backward=lambda ctx, dy, x, activation: [_glu_grad(dy, x, activation)],
)
