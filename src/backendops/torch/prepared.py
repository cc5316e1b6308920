"""GEMMs with frozen, prepacked weights."""

from typing import Any

import torch
from torch import Tensor

from ..backend import GRAD_READS_INPUT, Array, Backend, PreparedGemm
from ..backend.prepared import (
    check_layer,
    check_layer_input,
    compute_preactivation,
    multiply_transposed,
)
from ..registry import get_backend
from .arrays import as_array
from .matmul import create_gemm_input_grad, create_gemm_result
from .op import Context, Saved, define_op
from .operands import HALF_DTYPES, get_layer, needs_grad


def prepare_gemm(b: Tensor, c: Tensor | None = None, **options: Any) -> PreparedGemm:
    """`Backend.prepare_gemm` of the current backend, with its `options`, on tensors.

    The layer holds copies of `b` and `c`. It is float32 if they are bfloat16 or float16.
    """
    backend = get_backend()

    def convert(x: Tensor) -> Array:
        return backend.asarray(as_array(x.detach().float() if x.dtype in HALF_DTYPES else x))

    with backend.share_threads(torch.get_num_threads()):
        return backend.prepare_gemm(convert(b), None if c is None else convert(c), **options)


def apply_gemm(layer: PreparedGemm, x: Tensor) -> Tensor:
    """`layer(x)`, for a `layer` from `prepare_gemm`, whose weights and bias are frozen.

    `x` is not saved for backward, and its gradient is computed at the precision of `layer`.
    """
    if not isinstance(layer, PreparedGemm):
        check_layer(get_backend(), "layer", layer)
    return _apply_gemm(x, layer, needs_grad(x))[0]


def _compute_apply_gemm(
    backend: Backend, x: Array, layer: Any, for_backward: bool
) -> tuple[Array, Array | None]:
    """Return the result, and the pre-activation if backward needs it."""
    layer = get_layer(layer)
    if for_backward:
        activation = check_layer(backend, "layer", layer).activation
        if activation is not None and activation in GRAD_READS_INPUT:
            preactivation = compute_preactivation(layer, check_layer_input(backend, layer, x))
            return backend.activate(preactivation, activation), preactivation
    return layer(x), None


def _create_outputs(x: Tensor, layer: Any, for_backward: bool) -> tuple[Tensor, Tensor | None]:
    shape, _, trans_a, activation = check_layer(get_backend(), "layer", get_layer(layer))
    y = create_gemm_result(x, trans_a, shape[1])
    return y, torch.empty_like(y) if for_backward and activation in GRAD_READS_INPUT else None


def _save_activation(
    ctx: Context, outputs: Any, x: Tensor, layer: Any, for_backward: bool
) -> Saved:
    ctx.layer = layer = get_layer(layer)  # a handle does not keep it alive
    activation = check_layer(ctx.backend, "layer", layer).activation
    return (outputs[activation in GRAD_READS_INPUT] if activation else None,)


def _compute_apply_gemm_grad(backend: Backend, dy: Array, saved: Array, layer: Any) -> Array:
    """Return the gradient of `x`. `saved` is what the gradient of the activation reads."""
    layer = get_layer(layer)
    _, _, trans_a, activation = check_layer(backend, "layer", layer)
    if activation is not None:
        dy = backend.activate_grad(dy, saved, activation)
    dx = multiply_transposed(layer, dy)
    return dx.swapaxes(-1, -2) if trans_a and dy.ndim > 1 else dx


def _create_grad(dy: Tensor, saved: Any, layer: Any) -> Tensor:
    shape, _, trans_a, _ = check_layer(get_backend(), "layer", get_layer(layer))
    return create_gemm_input_grad(dy, trans_a, shape[0])


_apply_gemm_grad = define_op(
    "apply_gemm_grad(Tensor dy, Tensor? saved, int layer) -> Tensor",
    _compute_apply_gemm_grad,
    fake=_create_grad,
)
_apply_gemm = define_op(
    "apply_gemm(Tensor x, int layer, bool for_backward) -> (Tensor, Tensor?)",
    _compute_apply_gemm,
    fake=_create_outputs,
    save=_save_activation,
    backward=lambda ctx, dy, saved, layer, for_backward: (_apply_gemm_grad(dy, saved, layer),),
)
