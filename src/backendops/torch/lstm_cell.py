"""One step of an LSTM."""

from torch import Tensor

from .eager import BackendMethod
from .op import define_op


def lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """One step of an LSTM. Returns the next `(hidden, cell)`, both `(batch, width)` like `cell`.

    `gates` is `(batch, 4 * width)`, before activation, in PyTorch's order i, f, g, o.
    """
    return _lstm_cell(gates, cell)


_lstm_cell_grad = define_op(
    "lstm_cell_grad(Tensor? dhidden, Tensor? dcell, Tensor gates, Tensor cell) -> (Tensor, Tensor)",
    BackendMethod("lstm_cell_grad"),
    fake=lambda dh, dc, gates, cell: (gates.new_empty(gates.shape), cell.new_empty(cell.shape)),
)
_lstm_cell = define_op(
    "lstm_cell(Tensor gates, Tensor cell) -> (Tensor, Tensor)",
    BackendMethod("lstm_cell"),
    fake=lambda gates, cell: (cell.new_empty(cell.shape), cell.new_empty(cell.shape)),
    backward=lambda ctx, *operands: _lstm_cell_grad(*operands),
    result_count=2,
)
