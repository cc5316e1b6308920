"""The ops that have no fused kernel. Each is a pair of formulas on the array namespace, `xp`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backend import Array, Backend
from ..backend.arguments import broadcast_shapes, check_integer, check_real, normalize_axis
from ..backend.graph_interface import as_float_arrays, get_reduced_shapes, ignore_float_errors
from .custom import BackwardFormula, record_formula
from .op import Op, create_arithmetic_op
from .tensor_core import TensorCore

if TYPE_CHECKING:
    from .tensor import Operand, Tensor


def exp(x: Operand) -> Tensor:
    """e to the power of each element."""
    return _apply_formula("exp", lambda xp, x: xp.exp(x), lambda xp, dy, y, x: (dy * y,), "y", x=x)


def log(x: Operand) -> Tensor:
    """The natural logarithm: -inf at 0, and NaN below it."""
    return _apply_formula("log", lambda xp, x: xp.log(x), lambda xp, dy, y, x: (dy / x,), "x", x=x)


def sqrt(x: Operand) -> Tensor:
    """The square root. Its gradient at 0 is infinite."""
    return _apply_formula(
        "sqrt", lambda xp, x: xp.sqrt(x), lambda xp, dy, y, x: (dy / (2 * y),), "y", x=x
    )


def abs(x: Operand) -> Tensor:
    """The absolute value. Its gradient at 0 is 0."""
    return _apply_formula(
        "abs", lambda xp, x: xp.abs(x), lambda xp, dy, y, x: (dy * xp.sign(x),), "x", x=x
    )


def power(x: Operand, exponent: float) -> Tensor:
    """`x ** exponent`, for an exponent that is a number."""
    exponent = check_real("the exponent", exponent)

    def backward(xp: Any, dy: Array, y: None, x: Array) -> tuple[Array]:
        return (dy * (exponent * x ** (exponent - 1)) if exponent else xp.zeros_like(dy),)

    return _apply_formula("power", lambda xp, x: x**exponent, backward, "x", x=x)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of `a` and `b`, broadcast. NaN propagates; a tie splits the gradient equally."""

    def backward(xp: Any, dy: Array, y: None, a: Array, b: Array) -> tuple[Array, Array]:
        grad = xp.where(a == b, dy / 2, dy)
        return xp.where(a < b, 0, grad), xp.where(b < a, 0, grad)

    return _apply_formula("maximum", lambda xp, a, b: xp.maximum(a, b), backward, "a b", a=a, b=b)


def where(condition: Array, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is True, or an integer other than 0, and `b` elsewhere, all broadcast.

    Comparing a Tensor gives a boolean array: `bo.where(x > 0, x, 0.01 * x)`.
    """
    if isinstance(condition, TensorCore):
        raise TypeError("condition must be boolean, got a Tensor; compare it, as in x != 0")
    op = Op("where", condition, a, b)
    backend, xp = op.backend, op.backend.xp
    mask = backend.asarray(op.arrays[0])
    if mask.dtype.kind not in "biu":
        raise TypeError(f"condition must be boolean, got {mask.dtype}; compare it, as in x != 0")
    a, b = as_float_arrays(backend, "a b", *op.arrays[1:])
    broadcast_shapes("condition a b", mask.shape, a.shape, b.shape)
    needs_grad = op.needs_input_grad(1), op.needs_input_grad(2)

    def backward(dy: Array, y: None, mask: Array, *_: None) -> tuple[Array | None, ...]:
        zero = backend.zeros((), dy.dtype)
        da = xp.where(mask, dy, zero) if needs_grad[0] else None
        return None, da, xp.where(mask, zero, dy) if needs_grad[1] else None

    y = xp.where(mask, a, b)
    return record_formula(op, (mask, a, b), y, backward, saved_inputs=(0,), save_output=False)


def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """`log(softmax(x, axis))`, accurate even where the softmax underflows."""
    axis = check_integer("axis", axis)

    def forward(xp: Any, x: Array) -> Array:
        axis_index = normalize_axis("axis", axis, x.ndim)
        if not x.size:
            return x.copy()
        shifted = x - x.max(axis_index, keepdims=True)
        return shifted - xp.log(_sum_float64(xp.exp(shifted), axis_index)).astype(x.dtype)

    def backward(xp: Any, dy: Array, y: Array, x: None) -> tuple[Array]:
        return (dy - xp.exp(y) * _sum_float64(dy, axis).astype(dy.dtype),)

    return _apply_formula("log_softmax", forward, backward, "y", x=x)


def normalize(x: Operand, axis: int = -1, eps: float = 1e-12) -> Tensor:
    """`x / max(norm, eps)`, with the Euclidean norm taken along `axis`: unit vectors."""
    axis, eps = check_integer("axis", axis), check_real("eps", eps, 0.0)

    def compute_norm(xp: Any, x: Array) -> Array:
        # In float64, where the square of a float32 cannot overflow.
        squares = xp.square(x, dtype=np.float64)
        return xp.sqrt(_sum_float64(squares, normalize_axis("axis", axis, x.ndim)))

    def backward(xp: Any, dy: Array, y: None, x: Array) -> tuple[Array]:
        norm = compute_norm(xp, x)
        divisor = xp.maximum(norm, eps)
        unit = x / divisor
        return ((dy - unit * (_sum_float64(dy * unit, axis) * (norm >= eps))) / divisor,)

    return _apply_formula(
        "normalize", lambda xp, x: x / xp.maximum(compute_norm(xp, x), eps), backward, "x", x=x
    )


def amax(x: Tensor, axis: int | Iterable[int] | None, keepdims: bool) -> Tensor:
    """The largest element over some axes, or over all. Ties share the gradient equally."""
    axes, keepdims_shape, _, reduced_size = get_reduced_shapes(x.shape, axis)
    if not reduced_size:
        raise ValueError(f"an empty axis has no largest element; x has shape {x.shape}")

    def backward(xp: Any, dy: Array, y: Array, x: Array) -> tuple[Array]:
        is_largest = x == y.reshape(keepdims_shape)
        tie_count = is_largest.sum(axes, keepdims=True).astype(dy.dtype)
        return (is_largest * (dy.reshape(keepdims_shape) / tie_count),)

    return _apply_formula(
        "max", lambda xp, x: x.max(axes, keepdims=bool(keepdims)), backward, "x y", x=x
    )


def compare(name: str, x: Tensor, other: Operand) -> Array:
    """Return the boolean array `xp.<name>(x, other)`, which has no gradient."""
    op = create_arithmetic_op(
        name, x.detach(), other.detach() if isinstance(other, TensorCore) else other
    )
    a, b = as_float_arrays(op.backend, "a b", *op.arrays)
    broadcast_shapes("a b", a.shape, b.shape)
    return getattr(op.backend.xp, name)(a, b)


@ignore_float_errors
def _apply_formula(
    name: str,
    forward: Callable[..., Array],
    backward: BackwardFormula,
    saved_names: str,
    **operands: Operand,
) -> Tensor:
    """Compute `forward(xp, *arrays)` and record `backward(xp, dy, y, *arrays)`.

    `saved_names` lists the arrays that `backward` reads: operand names, and "y" for the output.
    """
    op = Op(name, *operands.values())
    backend, names = op.backend, " ".join(operands)
    arrays = as_float_arrays(backend, names, *op.arrays)
    if len(arrays) > 1:
        broadcast_shapes(names, *[x.shape for x in arrays])
    y = backend.asarray(forward(backend.xp, *arrays), arrays[0].dtype)
    indices = [index for index, operand in enumerate(operands) if operand in saved_names]
    compute_gradients = partial(_compute_gradients, backend, backward)
    return record_formula(
        op, arrays, y, compute_gradients, saved_inputs=indices, save_output="y" in saved_names
    )


@ignore_float_errors
def _compute_gradients(
    backend: Backend, backward: BackwardFormula, dy: Array, *saved: Array
) -> list[Array]:
    return [backend.asarray(grad, dy.dtype) for grad in backward(backend.xp, dy, *saved)]


def _sum_float64(x: Array, axis: int) -> Array:
    """Sum in float64, because a float32 accumulator loses precision over a long axis."""
    return x.sum(axis, dtype=np.float64, keepdims=True)
