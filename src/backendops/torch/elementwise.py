"""Elementwise arithmetic."""

from typing import Any

import torch
from torch import Tensor

from ..backend.graph_interface import sum_to_new_array
from .eager import AtenEquivalent, BackendMethod
from .op import Context, Grads, Saved, define_op


def add(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a + b`, broadcast."""
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return _add(a, b) if are_tensors else _add(*_convert_numbers(a, b))


def mul(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a * b`, broadcast."""
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return _mul(a, b) if are_tensors else _mul(*_convert_numbers(a, b))


def mul_mul_add(
    a: Tensor | float, b: Tensor | float, c: Tensor | float, d: Tensor | float
) -> Tensor:
    """`a*b + c*d`, broadcast, in one pass."""
    return _mul_mul_add(*_convert_numbers(a, b, c, d))


def _convert_numbers(*operands: Any) -> Any:
    """Replace each number by a 0-d tensor, in float64 if another operand is, and else float32."""
    for x in operands:
        if not isinstance(x, Tensor):
            break
    else:
        return operands
    is_double = any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in operands)
    dtype = torch.float64 if is_double else torch.float32
    return [
        torch.scalar_tensor(x, dtype=dtype, device="cpu") if isinstance(x, (int, float)) else x
        for x in operands
    ]


def _create_broadcast_result(*operands: Tensor) -> Tensor:
    return operands[0].new_empty(torch.broadcast_shapes(*[x.shape for x in operands]))


def _create_grads(dy: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
    return tuple(dy.new_empty(x.shape) for x in operands)


def _save_shapes(ctx: Context, y: Tensor, a: Tensor, b: Tensor) -> Saved:
    ctx.shapes = a.shape, b.shape
    return ()


def _compute_summand_grads(ctx: Context, dy: Tensor) -> Grads:
    """Autograd would sum over broadcast axes itself, but more slowly."""
    return [
        _sum_to(dy, shape) if is_needed and shape != dy.shape else dy if is_needed else None
        for shape, is_needed in zip(ctx.shapes, ctx.needs_input_grad, strict=True)
    ]


def _save_multipliers(ctx: Context, y: Tensor, *operands: Tensor) -> Saved:
    """Save each operand only if the one that it multiplies, at `index ^ 1`, needs a gradient."""
    needs_grad = ctx.needs_input_grad
    return [x if needs_grad[index ^ 1] else None for index, x in enumerate(operands)]


def _compute_grads(ctx: Context, dy: Tensor, *operands: Tensor | None) -> Grads:
    if all(ctx.needs_input_grad):
        return (_mul_grad if len(operands) == 2 else _mul_mul_add_grad)(dy, *operands)
    multipliers = [operands[index ^ 1] for index in range(len(operands))]
    return [None if x is None else _mul(dy, x) for x in multipliers]


_sum_to = define_op(
    "sum_to(Tensor x, SymInt[] shape) -> Tensor",
    lambda backend, x, shape: sum_to_new_array(backend, x, tuple(shape), tuple(shape), 1.0),
    fake=lambda x, shape: x.new_empty(shape),
)
_add = define_op(
    "add(Tensor a, Tensor b) -> Tensor",
    BackendMethod("add"),
    fake=_create_broadcast_result,
    save=_save_shapes,
    backward=_compute_summand_grads,
    aten=AtenEquivalent(torch.add, max_elements=2**16, max_contiguous_elements=2**19),
)
_mul_grad = define_op(
    "mul_grad(Tensor dy, Tensor a, Tensor b) -> (Tensor, Tensor)",
    BackendMethod("mul_grad"),
    fake=_create_grads,
)
_mul = define_op(
    "mul(Tensor a, Tensor b) -> Tensor",
    BackendMethod("mul"),
    fake=_create_broadcast_result,
    save=_save_multipliers,
    backward=_compute_grads,
    aten=AtenEquivalent(torch.mul, max_elements=2**15, max_contiguous_elements=2**19),
)
_mul_mul_add_grad = define_op(
    "mul_mul_add_grad(Tensor dy, Tensor a, Tensor b, Tensor c, Tensor d)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    BackendMethod("mul_mul_add_grad"),
    fake=_create_grads,
)
_mul_mul_add = define_op(
    "mul_mul_add(Tensor a, Tensor b, Tensor c, Tensor d) -> Tensor",
    BackendMethod("mul_mul_add"),
    fake=_create_broadcast_result,
    save=_save_multipliers,
    backward=_compute_grads,
)
