"""An LSTM over entire sequences."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

from ..backend import Array
from ..backend.lstm import LstmSaved, unpack_pair, unpack_projection
from ..backend.precision import get_current_precision
from .backward_context import BackwardContext
from .op import Op

if TYPE_CHECKING:
    from .tensor import Operand, Tensor


def lstm(
    inputs: Operand,
    weight: Operand,
    state: tuple[Operand, Operand] | None = None,
    *,
    lengths: Sequence[int] | Array | None = None,
    reverse: bool = False,
    norm: tuple[Operand, Operand] | None = None,
    projection: tuple[Operand, Operand | None] | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """An LSTM over entire sequences. Returns `(outputs, (hidden, cell))`.

    Each step's gates, as in `lstm_cell`, are its inputs plus `hidden @ weight.T`. `outputs` is
    `(batch, length, width)`, and holds each step's `hidden`.

    - `inputs` is `(batch, length, 4 * width)`, already projected and biased, unless `projection`.
    - `weight` is `(4 * width, width)`, as PyTorch's `weight_hh`.
    - `state` is the initial `(hidden, cell)`, each `(batch, width)`. None means zeros.
    - `lengths` has an integer for each row, on the host. Past it, the row's inputs are not read,
      its outputs are zeros and its state is unchanged.
    - `reverse` runs each row from its own end to its start. Outputs keep their time indices.
    - `norm=(gamma, beta)`, each `(4 * width,)`, layer-normalizes the gates, with an `eps` of 1e-5.
    - `projection=(weight, bias)` projects `inputs` of shape `(batch, length, features)` to the
      gates, and skips the padding. Its weight is `(4 * width, features)`, as PyTorch's `weight_ih`,
      and its bias is `(4 * width,)` or None.
    """
    optional_operands = (
        *unpack_pair("state", "(hidden, cell)", state),
        *unpack_pair("norm", "(gamma, beta)", norm),
        *unpack_projection(projection),
    )
    op = Op("lstm", inputs, weight, *optional_operands)
    inputs, weight, hidden, cell, gamma, beta, projection_weight, bias = op.arrays
    outputs, final_state, saved = op.backend.lstm(
        inputs,
        weight,
        None if state is None else (hidden, cell),
        lengths=lengths,
        reverse=reverse,
        norm=None if norm is None else (gamma, beta),
        projection=None if projection is None else (projection_weight, bias),
        precision=get_current_precision(),
    )
    weight, projection_weight = op.save_for_backward(1), op.save_for_backward(6, 0)
    outputs, hidden, cell = op.record_outputs(
        (outputs, *final_state), _lstm_backward, weight, projection_weight, saved
    )
    return outputs, (hidden, cell)


def _lstm_backward(
    ctx: BackwardContext,
    doutputs: Array | None,
    weight: Array,
    projection_weight: Array | None,
    saved: LstmSaved,
) -> None:
    dhidden, dcell = ctx.extra_grads
    dinputs, dweight, dstate, dnorm, *dprojection = ctx.backend.lstm_grad(
        doutputs,
        (dhidden, dcell),
        weight,
        saved,
        weight_grad=ctx.needs_input_grad(1),
        projection_weight=projection_weight,
        projection_grad=ctx.needs_input_grad(6),
    )
    ctx.accumulate_grads(
        (dinputs, dweight, *dstate, *(dnorm or (None, None)), *chain(*dprojection))
    )
