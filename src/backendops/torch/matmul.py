"""Matrix multiplication."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backend import GRAD_READS_INPUT, Array, Backend
from ..backend.graph_interface import accumulate_matmul, as_matrix, sum_to_new_array
from .eager import AtenEquivalent, BackendMethod
from .op import Context, Function, Grads, Saved, define_op, get_precision
from .operands import needs_grad

_MAX_ATEN_RESULT_SIZE = 2**15


def addmm_batch(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0
) -> Tensor:
    """`alpha * a@b + beta * c` on the last two axes. Batch axes and `c` broadcast."""
    return _addmm_batch(a, b, c, alpha, beta, get_precision())


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: object = False,
    trans_b: object = False,
    activation: str | None = None,
) -> Tensor:
    """`activation(alpha * a@b + beta * c)`. The arguments are those of `backendops.gemm`.

    `gemm(x, weight, bias, trans_b=True)` is `torch.nn.functional.linear(x, weight, bias)`.
    """
    arguments = a, b, c, alpha, beta, bool(trans_a), bool(trans_b), activation, get_precision()
    if activation in GRAD_READS_INPUT and (needs_grad(a) or needs_grad(b) or needs_grad(c)):
        return _gemm_with_preactivation(*arguments)[0]
    return _gemm(*arguments)


def _save_operands(ctx: Context, y: Tensor, a: Tensor, b: Tensor, c: Any, *_: Any) -> Saved:
    """Save each of `a` and `b` only if the other needs a gradient."""
    a_grad, b_grad, c_grad = ctx.needs_input_grad[:3]
    ctx.c_shape = c.shape if c_grad else None
    return a if b_grad else None, b if a_grad else None


def _compute_addend_grad(
    backend: Backend, dy: Array, shape: Sequence[int] | None, beta: float
) -> Array | None:
    if shape is None:
        return None
    if beta == 0:  # `dy` may hold NaN
        return backend.zeros(tuple(shape), dy.dtype)
    return sum_to_new_array(backend, dy, tuple(shape), tuple(shape), float(beta))


def _call_gradient_op(
    op: Function, ctx: Context, dy: Tensor, is_unscaled: bool, *args: Any
) -> Grads:
    """Return `(da, db, dc)` from `op(dy, *args, c_shape)`. If `dc` equals `dy`, it is no copy."""
    c_shape = ctx.c_shape
    if c_shape is not None and is_unscaled and c_shape == dy.shape:
        return *op(dy, *args, None)[:2], dy
    return op(dy, *args, c_shape)


def _create_addmm_batch_result(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]))


def _is_aten_applicable(result_size: int) -> bool:
    """Autocast would change the dtype of ATen's result."""
    return result_size <= _MAX_ATEN_RESULT_SIZE and not torch.is_autocast_enabled("cpu")


def _call_aten_addmm_batch(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, precision: str
) -> Tensor | None:
    if not (alpha == beta == 1 and a.ndim == b.ndim == 3):
        return None
    (batch, rows, _), (b_batch, _, columns) = a.shape, b.shape
    if batch != b_batch or not _is_aten_applicable(batch * rows * columns):
        return None
    return torch.bmm(a, b) if c is None else torch.baddbmm(c, a, b)


def _save_addmm_batch_operands(
    ctx: Context, y: Tensor, a: Tensor, b: Tensor, c: Any, *_: Any
) -> Saved:
    ctx.is_b_matrix = b.ndim == 2
    return _save_operands(ctx, y, a, b, c)


def _compute_addmm_batch_grads(
    ctx: Context, dy: Tensor, a: Any, b: Any, alpha: float, beta: float, precision: str
) -> Grads:
    if ctx.is_b_matrix:  # one GEMM sums `db` over the batch
        return _compute_gemm_grads(ctx, dy, a, b, None, alpha, beta, False, False, None, precision)
    return _call_gradient_op(_addmm_batch_grad, ctx, dy, beta == 1, a, b, alpha, beta, precision)


def _compute_addmm_batch_grad(
    backend: Backend, dy: Array, a: Array, b: Array, alpha: float, beta: float, precision: str,
    c_shape: Sequence[int] | None,
) -> tuple[Array, ...]:  # fmt: skip
    """Return `(da, db, dc)`. `da` and `db` have the batch axes of `dy`."""
    da = db = None
    if b is not None:
        da = accumulate_matmul(backend, None, dy, b.swapaxes(-1, -2), float(alpha), precision)
    if a is not None:
        db = accumulate_matmul(backend, None, a.swapaxes(-1, -2), dy, float(alpha), precision)
    return da, db, _compute_addend_grad(backend, dy, c_shape, beta)


def _create_addmm_batch_grads(dy: Tensor, a: Any, b: Any, *args: Any) -> tuple[Tensor | None, ...]:
    da = None if b is None else dy.new_empty((*dy.shape[:-1], b.shape[-2]))
    db = None if a is None else dy.new_empty((*dy.shape[:-2], a.shape[-1], dy.shape[-1]))
    return da, db, None if args[-1] is None else dy.new_empty(args[-1])


def _compute_gemm_and_preactivation(
    backend: Backend, a: Array, b: Array, c: Array, alpha: float, beta: float, trans_a: bool,
    trans_b: bool, activation: str, precision: str,
) -> tuple[Array, Array]:  # fmt: skip
    preactivation = backend.gemm(
        a, b, c, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b, precision=precision
    )
    return backend.activate(preactivation, activation), preactivation


def create_gemm_result(a: Tensor, trans_a: bool, column_count: Any) -> Tensor:
    return a.new_empty((*(a.mT if trans_a and a.ndim > 1 else a).shape[:-1], column_count))


def create_gemm_input_grad(dy: Tensor, trans_a: bool, inner_size: Any) -> Tensor:
    da = dy.new_empty((*dy.shape[:-1], inner_size))
    return da.mT.contiguous() if trans_a and dy.ndim > 1 else da


def _create_gemm_result(
    a: Tensor, b: Tensor, c: Any, alpha: float, beta: float, trans_a: bool, trans_b: bool, *_: Any
) -> Tensor:
    return create_gemm_result(a, trans_a, b.shape[0 if trans_b else 1])


def _call_aten_gemm(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, trans_a: bool, trans_b: bool,
    activation: str | None, precision: str,
) -> Tensor | None:  # fmt: skip
    if trans_a or activation is not None or not (alpha == beta == 1 and a.ndim == b.ndim == 2):
        return None
    b = b.t() if trans_b else b
    if not _is_aten_applicable(a.shape[0] * b.shape[1]):
        return None
    return torch.mm(a, b) if c is None else torch.addmm(c, a, b)


def _save_gemm_operands(ctx: Context, y: Tensor, a: Tensor, b: Tensor, c: Any, *args: Any) -> Saved:
    activation = args[-2]
    if activation in GRAD_READS_INPUT:
        raise NotImplementedError(
            f"the op gemm has no gradient with a fused {activation}; call backendops.torch.gemm,"
            " which saves its input"
        )
    return *_save_operands(ctx, y, a, b, c), y if activation else None


def _compute_gemm_grads(
    ctx: Context, dy: Tensor, a: Any, b: Any, y: Any, alpha: float, beta: float, trans_a: bool,
    trans_b: bool, activation: str | None, precision: str,
) -> Grads:  # fmt: skip
    arguments = a, b, y, alpha, beta, trans_a, trans_b, activation, precision, ctx.is_eager
    return _call_gradient_op(_gemm_grad, ctx, dy, beta == 1 and activation is None, *arguments)


def _compute_gemm_grad(
    backend: Backend, dy: Array, a: Array, b: Array, y: Array, alpha: float, beta: float,
    trans_a: bool, trans_b: bool, activation: str | None, precision: str, matches_layout: bool,
    c_shape: Sequence[int] | None,
) -> tuple[Array, ...]:  # fmt: skip
    """Return `(da, db, dc)`, which are None if `b`, `a` and `c_shape` are, respectively.

    With `matches_layout`, `db` is column-major if `b` is. Autograd would otherwise copy it.
    """
    if activation is not None:
        dy = backend.activate_grad(dy, y, activation)
    da = db = None
    trans_a = trans_a and dy.ndim > 1
    if a is not None:
        a, dy_matrix = (
            as_matrix(backend, a.swapaxes(-1, -2) if trans_a else a),
            as_matrix(backend, dy),
        )
        is_column_major = matches_layout and b is not None and b.strides[0] < b.strides[1]
        left, right = (a, dy_matrix) if trans_b == is_column_major else (dy_matrix, a)
        db = accumulate_matmul(backend, None, left.T, right, float(alpha), precision)
        db = db.T if is_column_major else db
    if b is not None:
        da = accumulate_matmul(backend, None, dy, b if trans_b else b.T, float(alpha), precision)
        da = da.swapaxes(-1, -2) if trans_a else da
    return da, db, _compute_addend_grad(backend, dy, c_shape, beta)


def _create_gemm_grads(
    dy: Tensor, a: Any, b: Any, y: Any, alpha: float, beta: float, trans_a: bool, trans_b: bool,
    *args: Any,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    da = db = None
    if a is not None:
        shape = a.shape[-2 if trans_a and a.ndim > 1 else -1], dy.shape[-1]
        db = dy.new_empty(shape[::-1] if trans_b else shape)
    if b is not None:
        da = create_gemm_input_grad(dy, trans_a, b.shape[1 if trans_b else 0])
    return da, db, None if args[-1] is None else dy.new_empty(args[-1])


_addmm_batch_grad = define_op(
    "addmm_batch_grad(Tensor dy, Tensor? a, Tensor? b, float alpha, float beta, str precision,"
    " SymInt[]? c_shape) -> (Tensor?, Tensor?, Tensor?)",
    _compute_addmm_batch_grad,
    fake=_create_addmm_batch_grads,
)
_addmm_batch = define_op(
    "addmm_batch(Tensor a, Tensor b, Tensor? c, float alpha, float beta, str precision) -> Tensor",
    BackendMethod("addmm_batch", "alpha", "beta", "precision"),
    fake=_create_addmm_batch_result,
    save=_save_addmm_batch_operands,
    backward=_compute_addmm_batch_grads,
    aten=AtenEquivalent(_call_aten_addmm_batch, max_elements=2**11),
)
_gemm_grad = define_op(
    "gemm_grad(Tensor dy, Tensor? a, Tensor? b, Tensor? y, float alpha, float beta, bool trans_a,"
    " bool trans_b, str? activation, str precision, bool matches_layout, SymInt[]? c_shape)"
    " -> (Tensor?, Tensor?, Tensor?)",
    _compute_gemm_grad,
    fake=_create_gemm_grads,
)
_GEMM_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? c, float alpha, float beta, bool trans_a, bool trans_b,"
    " str? activation, str precision"
)
# The gradient of a GELU or a SiLU reads the pre-activation.
_gemm_with_preactivation = define_op(
    f"gemm_with_preactivation({_GEMM_ARGUMENTS}) -> (Tensor, Tensor)",
    _compute_gemm_and_preactivation,
    fake=lambda *args: (_create_gemm_result(*args), _create_gemm_result(*args)),
    save=lambda ctx, outputs, *args: (*_save_operands(ctx, outputs, *args), outputs[1]),
    backward=_compute_gemm_grads,
)
_gemm = define_op(
    f"gemm({_GEMM_ARGUMENTS}) -> Tensor",
    BackendMethod("gemm", "alpha", "beta", "trans_a", "trans_b", "activation", "precision"),
    fake=_create_gemm_result,
    save=_save_gemm_operands,
    backward=_compute_gemm_grads,
    aten=AtenEquivalent(_call_aten_gemm, max_elements=2**13),
)
