"""Ops defined by array expressions: user-defined ops, and those in unfused.py."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backend import Array, Backend
from ..backend.graph_interface import as_float_sequence
from ..registry import use_backend
from .backward_context import BackwardContext
from .op import Op
from .tensor_core import TensorCore

if TYPE_CHECKING:
    from .tensor import Operand, Tensor

BackwardFormula = Callable[..., Sequence[Array | None]]

_NUMBERS_AND_LISTS = (float, int, np.generic, list, tuple)


def record_formula(
    op: Op,
    arrays: Sequence[Array],
    y: Array,
    backward: BackwardFormula,
    *,
    saved_inputs: Iterable[int],
    save_output: bool,
) -> Tensor:
    """Record `y`, a new array that was computed from `arrays`, the operands as arrays.

    `backward(dy, y, *arrays)` returns a new array or None for each operand. It receives None for
    operands whose index is not in `saved_inputs`, and for `y` unless `save_output`.
    """
    if not op.needs_grad:
        return op.record(y, _formula_backward)
    saved: list[Array | None] = [None] * len(arrays)
    for index in saved_inputs:
        is_converted = isinstance(op.arrays[index], _NUMBERS_AND_LISTS)
        saved[index] = arrays[index] if is_converted else op.save_for_backward(index)
    saved_y = op.save_output(y) if save_output else None
    return op.record(y, _formula_backward, backward, saved_y, *saved)


def _formula_backward(
    ctx: BackwardContext, dy: Array, backward: BackwardFormula, *saved: Array
) -> None:
    for index, grad in enumerate(backward(dy, *saved)):
        if grad is not None:
            ctx.accumulate_grad(index, grad)


def custom_op(
    forward: Callable[..., Array], backward: BackwardFormula, name: str | None = None
) -> Callable[..., Tensor]:
    """Create a graph function from two functions on the backend's arrays, NumPy's or CuPy's.

    `forward(*arrays, **settings)` returns the result. `backward(dy, y, *arrays, **settings)`
    returns a tuple with one gradient for each array, of that array's shape and type, or None.

        softplus = bo.custom_op(
            lambda x: np.logaddexp(x, 0), lambda dy, y, x: (dy * -np.expm1(-y),), name="softplus"
        )

    The function's positional arguments are its operands: Tensors, arrays, lists, numbers or None.
    Arrays of integers or booleans keep their type. Its keyword arguments are the settings. Both
    functions work on copies, so they may write to their arrays, or return them. `name` appears in
    errors and in `Graph.to_dot`.
    """
    for role, function in (("forward", forward), ("backward", backward)):
        if not callable(function):
            raise TypeError(f"{role} must be a function, got {type(function).__name__}")
    label = getattr(forward, "__name__", "custom_op") if name is None else name
    if not isinstance(label, str):
        raise TypeError(f"name must be a string or None, got {type(name).__name__}")

    def graph_function(*operands: Operand | None, **settings: Any) -> Tensor:
        op = Op(label, *operands)
        backend = op.backend
        saved_settings = {
            key: _snapshot_setting(op, f"{label}'s setting {key}", value)
            for key, value in settings.items()
        }
        arrays = _as_arrays(op)
        y = _copy_returned_array(
            backend, f"{label}'s result", forward(*_copy_arrays(backend, arrays), **settings)
        )

        def checked_backward(dy: Array, y: Array, *saved: Array) -> list[Array | None]:
            with use_backend(backend):
                grads = backward(*_copy_arrays(backend, (dy, y, *saved)), **saved_settings)
            return _check_gradients(backend, label, grads, saved)

        return record_formula(
            op, arrays, y, checked_backward, saved_inputs=range(len(arrays)), save_output=True
        )

    graph_function.__name__ = graph_function.__qualname__ = label
    graph_function.__doc__ = forward.__doc__
    return graph_function


def _snapshot_setting(op: Op, description: str, value: Any) -> Any:
    """Copy a setting for backward, because the caller may modify its lists and arrays."""
    if isinstance(value, TensorCore):
        raise TypeError(
            f"{description} is a Tensor or holds one, which would get no gradient; pass operands by"
            " position"
        )
    if type(value) in (list, tuple):
        return type(value)(_snapshot_setting(op, description, item) for item in value)
    if type(value) is dict:
        return {key: _snapshot_setting(op, description, item) for key, item in value.items()}
    mutable = (list, dict, set, np.ndarray, op.backend.array_type)
    return copy(value) if op.needs_grad and isinstance(value, mutable) else value


def _as_arrays(op: Op) -> list[Array | None]:
    """Convert the operands to float arrays, except None and integer or boolean arrays."""
    arrays, float_indices = list(op.arrays), []
    for index, x in enumerate(arrays):
        if x is None:
            continue
        if not isinstance(x, _NUMBERS_AND_LISTS):
            arrays[index] = op.backend.asarray(x)
            if arrays[index].dtype.kind in "biu":
                continue
        float_indices.append(index)
    if float_indices:
        # 0.0 is a placeholder for the other operands, so that errors report the original index.
        padded = [x if index in float_indices else 0.0 for index, x in enumerate(arrays)]
        converted = as_float_sequence(op.backend, "operands", padded)
        for index in float_indices:
            arrays[index] = converted[index]
    return arrays


def _copy_arrays(backend: Backend, arrays: Sequence[Array | None]) -> list[Array | None]:
    return [None if x is None else backend.copy(x) for x in arrays]


def _copy_returned_array(backend: Backend, description: str, value: Any) -> Array:
    """Validate and copy an array returned by a user's function, which may reuse its memory."""
    if not isinstance(value, (backend.array_type, np.generic)):
        expected = f"{backend.array_type.__module__}.{backend.array_type.__name__}"
        raise TypeError(f"{description} must be a {expected}, got {type(value).__name__}")
    array = backend.asarray(value, copy=True)
    if array.dtype not in (np.float32, np.float64):
        raise TypeError(f"{description} must be float32 or float64, got {array.dtype}")
    return array


def _check_gradients(
    backend: Backend, label: str, grads: object, arrays: Sequence[Array | None]
) -> list[Array | None]:
    if not isinstance(grads, tuple | list):
        raise TypeError(
            f"{label}'s backward must return a tuple, such as (dx,), got {type(grads).__name__}"
        )
    if len(grads) != len(arrays):
        raise ValueError(
            f"{label}'s backward must return one gradient or None for each of its {len(arrays)}"
            f" operands, got {len(grads)}"
        )
    checked = []
    for index, (grad, x) in enumerate(zip(grads, arrays, strict=True)):
        description = f"{label}'s gradient {index}"
        if grad is not None:
            if x is None or x.dtype.kind != "f":
                raise TypeError(
                    f"{description} must be None, because its operand is not a float array"
                )
            grad = _copy_returned_array(backend, description, grad)
            if grad.dtype != x.dtype:
                raise TypeError(
                    f"{description} must be {x.dtype} like its operand, got {grad.dtype};"
                    " convert it with astype"
                )
            if grad.shape != x.shape:
                raise ValueError(
                    f"{description} must have its operand's shape {x.shape}, got {grad.shape}; the"
                    " backend's sum_to(gradient, shape) sums over broadcast axes"
                )
        checked.append(grad)
    return checked
