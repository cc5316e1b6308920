"""Concatenation. Its backward function and the view ops are compiled, in views_core.pyx."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..backend.graph_interface import stack_arrays
from .op import create_op
from .views_core import concat_backward

if TYPE_CHECKING:
    from .tensor import Operand, Tensor


def concat(tensors: Iterable[Operand], axis: int = 0) -> Tensor:
    """Concatenate the tensors along an existing axis."""
    op = create_op("concat", tuple(tensors))
    y = op.backend.concat(op.arrays, axis)
    return op.record(y, concat_backward, axis % y.ndim, False)


def stack(tensors: Iterable[Operand], axis: int = 0) -> Tensor:
    """Concatenate tensors of one shape along a new axis."""
    op = create_op("stack", tuple(tensors))
    y, axis = stack_arrays(op.backend, op.arrays, axis)
    return op.record(y, concat_backward, axis, True)
