"""One step of an LSTM."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..backend import Array
from .backward_context import BackwardContext
from .op import Op

if TYPE_CHECKING:
    from .tensor import Operand, Tensor


def lstm_cell(gates: Operand, cell: Operand) -> tuple[Tensor, Tensor]:
    """One step of an LSTM. Returns the next `(hidden, cell)`, both `(batch, width)` like `cell`.

    `gates` is `(batch, 4 * width)`, before activation, in PyTorch's order i, f, g, o. The new cell
    is `sigmoid(f)*cell + sigmoid(i)*tanh(g)`, and `hidden` is `sigmoid(o)` times its `tanh`.
    """
    op = Op("lstm_cell", gates, cell)
    state = op.backend.lstm_cell(*op.arrays)
    gates, cell = op.save_for_backward(0), op.save_for_backward(1)
    hidden, new_cell = op.record_outputs(state, _lstm_cell_backward, gates, cell)
    return hidden, new_cell


def _lstm_cell_backward(
    ctx: BackwardContext, dhidden: Array | None, gates: Array, cell: Array
) -> None:
    ctx.accumulate_grads(ctx.backend.lstm_cell_grad(dhidden, ctx.extra_grads[0], gates, cell))
