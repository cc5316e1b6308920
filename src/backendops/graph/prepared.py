"""GEMMs with frozen, prepacked weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..backend import GRAD_READS_INPUT, Array, PreparedGemm
from ..backend.prepared import check_layer_input, compute_preactivation, multiply_transposed
from .activation import activate, compute_activation_grad
from .backward_context import BackwardContext
from .op import create_op

if TYPE_CHECKING:
    from .tensor import Operand, Tensor


def apply_gemm(layer: PreparedGemm, x: Operand) -> Tensor:
    """`layer(x)`, for a `layer` from `Backend.prepare_gemm`, whose weights and bias are frozen.

    `x` is not saved for backward, and its gradient is computed at the precision of `layer`. The
    first backward pass adds a transposed copy of the weights to `layer`.
    """
    op = create_op("apply_gemm", (x,))
    x = check_layer_input(op.backend, layer, op.arrays[0])
    _, _, trans_a, activation = layer._settings
    # The gradient of a GELU or SiLU reads the pre-activation, so in training it is a separate op.
    if op.needs_grad and activation in GRAD_READS_INPUT:
        y = compute_preactivation(layer, x)
        preactivation = op.record(y, _apply_gemm_backward, layer, None, trans_a, None)
        result: Tensor = activate(preactivation, activation)
        return result
    y = layer(x)
    activated = op.save_output(y) if activation else None
    return op.record(y, _apply_gemm_backward, layer, activated, trans_a, activation)


def _apply_gemm_backward(
    ctx: BackwardContext,
    dy: Array,
    layer: PreparedGemm,
    y: Array,
    trans_a: bool,
    activation: str | None,
) -> None:
    if activation:
        dy = compute_activation_grad(ctx, dy, y, activation)
    if trans_a and dy.ndim > 1:
        ctx.accumulate_grad(0, multiply_transposed(layer, dy).swapaxes(-1, -2))
    elif (total := ctx.get_owned_grad(0)) is not None:
        multiply_transposed(layer, dy, total, accumulate=True)
    else:
        ctx.accumulate_grad(0, multiply_transposed(layer, dy))
