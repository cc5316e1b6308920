# cython: annotation_typing=False, binding=True
"""Dropout. It is compiled, because this code is the full cost of an inactive call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

import cython
from cython.cimports.backendops.backend.arguments import check_real
from cython.cimports.backendops.backend.arrays import is_contiguous
from cython.cimports.backendops.graph.backward_context import BackwardContext
from cython.cimports.backendops.graph.op import create_unary_op
from cython.cimports.backendops.graph.tape import get_active_tape
from cython.cimports.numpy import import_array

from ..backend import Array, DropoutMask
from .rng import get_mask_factory
from .tensor_core import TensorCore
from .views_core import create_lazy_copy

if TYPE_CHECKING:
    from .tensor import Operand, Tensor

import_array()


def dropout(
    x: Operand,
    p: float,
    *,
    shared_axes: int | Iterable[int] = (),
    inplace: bool = False,
    training: bool | None = None,
) -> Tensor:
    """Zero each element with probability `p`, and scale the rest by `1/(1-p)`.

    It is active inside a Graph, unless `training` overrides that. The mask is broadcast along
    `shared_axes`: `(0,)` uses one mask for the entire batch. `inplace` overwrites `x`, which must
    not be a parameter or a view of one. `seed` makes the masks reproducible.
    """
    mask = create_dropout_mask("p", p, training)
    if mask is None:
        if inplace and isinstance(x, TensorCore) and not x._is_parameter:
            return cast("Tensor", x)
        return create_lazy_copy(x)  # as when dropout is active, `h += y` must not change x
    if type(shared_axes) is not tuple and isinstance(shared_axes, Iterable):
        shared_axes = tuple(shared_axes)
    op = create_unary_op("dropout", x)
    out = op.get_in_place_buffer() if inplace else None
    try:
        y = op.backend.dropout(op.arrays[0], mask, shared_axes=shared_axes, out=out)
    except (TypeError, ValueError) as error:
        if inplace:
            error.add_note("With inplace=True, x also serves as out.")
        raise
    if inplace:
        return op.record_in_place(y, _dropout_backward, mask, shared_axes)
    return op.record_output(y, _dropout_backward, (mask, shared_axes))


@cython.locals(ctx=BackwardContext)
def _dropout_backward(
    ctx: BackwardContext, dy: Array, mask: DropoutMask, shared_axes: Iterable[int]
) -> None:
    out = dy if ctx.owns_grad and is_contiguous(dy) else None
    ctx.accumulate_grad(0, ctx.backend.dropout(dy, mask, shared_axes=shared_axes, out=out))


@cython.ccall
def create_dropout_mask(name: str, p: float, training: bool | None = None) -> DropoutMask | None:
    """Return the RNG state for one dropout call, or None if dropout is inactive."""
    is_training = get_active_tape() is not None if training is None else training
    if check_real(name, p, 0.0, 1.0) and is_training:
        return get_mask_factory()(p)
    return None
