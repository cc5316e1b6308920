"""Embedding lookup."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..backend import Array
from .backward_context import BackwardContext
from .op import create_op

if TYPE_CHECKING:
    from .tensor import Operand, Tensor


def embedding(table: Operand, ids: Array) -> Tensor:
    """`table[ids]`, for a `(rows, width)` matrix and integers from 0 to `rows - 1`.

    `ids` has any shape, and the result has one more axis. Ids from the host are validated there,
    which avoids a GPU synchronization.
    """
    op = create_op("embedding", (table, ids), index_operand=1)
    table, ids = op.arrays
    return op.record(op.backend.embedding(table, ids), _embedding_backward, op.save_for_backward(1))


def _embedding_backward(ctx: BackwardContext, dy: Array, ids: Array) -> None:
    row_count = ctx.get_input_shape(0)[0]
    ctx.backend.embedding_grad(dy, ids, row_count, add_to=ctx.get_grad_buffer(0, dy.dtype))
