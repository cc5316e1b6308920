"""A linear layer fused with cross-entropy, which computes the logits one block at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.backendops.backend.arguments import (
    check_choice,
    require_min_ndim,
    require_shape,
)
from cython.cimports.backendops.backend.arrays import (
    flatten,
    get_dtype,
    get_ndim,
    get_shape,
    has_shape,
    is_ndarray,
    replace_last_dim,
    reshape_view,
)
from cython.cimports.backendops.backend.indices import check_indices
from cython.cimports.backendops.backend.operands import as_float_operands, as_matrix, broadcast_to
from cython.cimports.numpy import import_array

from .arguments import Array
from .base import BackendBase
from .loss import check_loss_arguments, reduce_losses, scale_loss_grad
from .precision import PRECISIONS
from .prepared import PreparedGemm, check_layer

if TYPE_CHECKING:
    from . import Backend

import_array()

# The default hook divides the rows into _BLOCK_COUNT blocks, within these limits.
_BLOCK_COUNT = 10
_MIN_BLOCK_ROWS = 48  # with fewer, streaming the weight takes longer than the arithmetic
_MAX_BLOCK_ROWS = 1024
_MIN_BLOCK_ELEMENTS = 1 << 18


@cython.annotation_typing(False)
class LinearCrossEntropyOps(BackendBase):
    def linear_cross_entropy(
        self: Backend,
        x: Array,
        weight: Array | PreparedGemm,
        targets: Array,
        *,
        bias: Array | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        precision: str = "float32",
    ) -> Array:
        """The loss of `cross_entropy(x @ weight.T + bias, targets)`, without all the logits.

        `x` is `(..., width)`, `weight` is `(classes, width)` and `bias` is None or `(classes,)`.
        `weight` may instead be a `PreparedGemm` with no activation, whose result replaces
        `x @ weight.T`. That has its own precision; otherwise `precision` is as in `use_precision`.

        The other arguments are those of `cross_entropy`. Except on `gpu`, ignored rows cost no
        arithmetic.
        """
        call = _check_arguments(
            self, x, weight, targets, bias, ignore_index, label_smoothing, reduction, precision
        )
        return _compute_loss_and_grads(self, call, None, False, False, False)[0]

    def linear_cross_entropy_grad(
        self: Backend,
        dloss: Array,
        x: Array,
        weight: Array | PreparedGemm,
        targets: Array,
        *,
        bias: Array | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        precision: str = "float32",
        x_grad: bool = True,
        weight_grad: bool = True,
        bias_grad: bool = True,
    ) -> tuple[Array, Array | None, Array | None, Array | None]:
        """`linear_cross_entropy` and its gradients, in one pass: `(loss, dx, dweight, dbias)`.

        `dloss` is the loss's own gradient, usually 1. It is 0-d, or has the loss's shape. A
        gradient is None if `x_grad`, `weight_grad` or `bias_grad` is false, and for a
        `PreparedGemm` or a `bias` of None. The other arguments are those of `linear_cross_entropy`.
        """
        call = _check_arguments(
            self, x, weight, targets, bias, ignore_index, label_smoothing, reduction, precision
        )
        _, dloss = as_float_operands(self, "x dloss", (call.x, dloss))
        if get_ndim(dloss):
            require_shape("dloss", dloss, get_shape(call.targets) if reduction == "none" else ())
        weight_grad = weight_grad and not _is_prepared(weight)
        bias_grad = bias_grad and bias is not None
        return _compute_loss_and_grads(self, call, dloss, x_grad, weight_grad, bias_grad)

    def _linear_cross_entropy_all_rows(
        self: Backend,
        x: Array,
        weight: Array | PreparedGemm,
        bias: Array | None,
        targets: Array,
        ignore_index: int,
        smoothing: float,
        precision: str,
        dlosses: Array | None,
        dx: Array | None,
        dweight: Array | None,
        dbias: Array | None,
    ) -> Array:
        """`_linear_cross_entropy`, where `targets` may hold `ignore_index`.

        An ignored row has a loss and a `dx` of 0, even if its `x` or `dlosses` is NaN. The default
        reads `targets` on the host, and calls `_linear_cross_entropy` on the other rows.
        """
        row_count, class_count = len(x), get_weight_shape(self, weight)[0]
        if check_indices(self, "targets", targets, class_count, ignore_index)[1] == row_count:
            return self._linear_cross_entropy(
                x, weight, bias, targets, smoothing, precision, dlosses, dx, dweight, dbias
            )
        host_targets = self.to_numpy(targets)
        (indices,) = (host_targets != ignore_index).nonzero()
        if not len(indices):
            for grad in dx, dweight, dbias:
                if grad is not None:
                    grad.fill(0)
            return self.zeros((row_count,), x.dtype)
        x, targets = self.embedding(x, indices), self.asarray(host_targets[indices])
        if dlosses is not None:
            dlosses = self.embedding(dlosses[:, None], indices).reshape(-1)
        gathered_dx = None if dx is None else self.empty(x.shape, x.dtype)
        losses = self._linear_cross_entropy(
            x, weight, bias, targets, smoothing, precision, dlosses, gathered_dx, dweight, dbias
        )
        # `embedding_grad` scatters rows into zeros.
        if dx is not None and dx.size:
            self._copy(self.embedding_grad(gathered_dx, indices, row_count), dx)
        return self.embedding_grad(losses[:, None], indices, row_count).reshape(-1)

    def _linear_cross_entropy(
        self: Backend,
        x: Array,
        weight: Array | PreparedGemm,
        bias: Array | None,
        targets: Array,
        smoothing: float,
        precision: str,
        dlosses: Array | None,
        dx: Array | None,
        dweight: Array | None,
        dbias: Array | None,
    ) -> Array:
        """Return each row's loss, and fill those of `dx`, `dweight` and `dbias` that are not None.

        `x` is a matrix, whose width may be 0. `targets` is a contiguous int64 vector of valid
        classes: no row is ignored. `dlosses` is a contiguous vector of each row's loss gradient, or
        None if no gradient is requested. The gradients are C-contiguous and uninitialized.
        """
        row_count, class_count = len(x), get_weight_shape(self, weight)[0]
        max_rows = min(max(row_count // _BLOCK_COUNT, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
        max_rows = max(max_rows, _MIN_BLOCK_ELEMENTS // class_count)
        if row_count <= max_rows:
            return _compute_row_block(
                self, x, weight, bias, targets, smoothing, precision, dlosses, dx, dweight, dbias,
                False,
            )  # fmt: skip
        losses = self.empty((row_count,), x.dtype)
        for rows in split_rows(row_count, max_rows):
            losses[rows] = _compute_row_block(
                self, x[rows], weight, bias, targets[rows], smoothing, precision,
                None if dlosses is None else dlosses[rows], None if dx is None else dx[rows],
                dweight, dbias, rows.start > 0,
            )  # fmt: skip
        return losses


@cython.cfunc
def _compute_row_block(
    backend: Backend,
    x: Array,
    weight: Any,
    bias: Array,
    targets: Array,
    smoothing: Any,
    precision: Any,
    dlosses: Array,
    dx: Array,
    dweight: Array,
    dbias: Array,
    accumulates: cython.bint,
) -> Array:
    """`_linear_cross_entropy` on all the logits of `x`. `accumulates` adds to dweight and dbias."""
    is_prepared: cython.bint = _is_prepared(weight)
    if not is_prepared:
        logits = backend.gemm(x, weight, bias, trans_b=True, precision=precision)
    else:
        logits = weight(x)
        if bias is not None:
            backend.add(logits, bias, out=logits)
    losses, stats = backend._cross_entropy(logits, targets, -1, smoothing)
    if dlosses is None:
        return losses
    dlogits = logits
    backend._cross_entropy_grad(dlosses, 1.0, logits, targets, stats, -1, smoothing, dlogits)
    if dx is not None and is_prepared:
        backend.apply_gemm_grad(dlogits, weight, out=dx)
    elif dx is not None:
        backend.gemm(dlogits, weight, precision=precision, out=dx)
    if dweight is not None:
        addend = dweight if accumulates else None
        backend.gemm(dlogits, x, addend, trans_a=True, precision=precision, out=dweight)
    if dbias is not None and accumulates:
        backend.accumulate(dbias, backend.sum(dlogits, 0))
    elif dbias is not None:
        backend._copy(backend.sum(dlogits, 0), dbias)
    return losses


@cython.cfunc
def _is_prepared(weight: Any) -> cython.bint:
    return not is_ndarray(weight) and isinstance(weight, PreparedGemm)


@cython.ccall
def get_weight_shape(backend: Backend, weight: Any) -> tuple[int, ...]:
    """Return `(classes, width)` of an array or a `PreparedGemm`."""
    if _is_prepared(weight):
        return check_layer(backend, "weight", weight).shape[::-1]
    return get_shape(weight)


@cython.annotation_typing(False)
def split_rows(row_count: int, max_rows: int) -> list[slice]:
    """Return the fewest slices of at most `max_rows` rows, of similar length, longest first."""
    step = -(-row_count // -(-row_count // max_rows))
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]


@cython.final
@cython.cclass
class _ValidatedCall:
    x: Any
    weight: Any
    bias: Any
    targets: Any
    ignore_index: Any
    smoothing: Any
    row_scale: Any
    reduction: Any
    precision: Any


@cython.cfunc
def _check_arguments(
    backend: Backend,
    x: Array,
    weight: Any,
    targets: Array,
    bias: Array,
    ignore_index: Any,
    smoothing: Any,
    reduction: Any,
    precision: Any,
) -> _ValidatedCall:
    if _is_prepared(weight):
        prototype = _check_prepared_weight(backend, weight)
        x, _, bias = as_float_operands(backend, "x weight bias", (x, prototype, bias), 1)
    else:
        x, weight, bias = as_float_operands(backend, "x weight bias", (x, weight, bias), 1)
    weight_shape = get_weight_shape(backend, weight)
    if len(weight_shape) != 2:
        raise ValueError(f"weight must be a (classes, width) matrix, got shape {weight_shape}")
    class_count, width = weight_shape
    require_min_ndim("x", x, 1)
    shape = get_shape(x)
    if shape[-1] != width:
        raise ValueError(
            f"x must have length {width} on its last axis, because weight maps {width} features to"
            f" {class_count} classes; got shape {shape}"
        )
    if bias is not None:
        require_shape("bias", bias, (class_count,))
    call: _ValidatedCall = _ValidatedCall.__new__(_ValidatedCall)
    call.targets, call.ignore_index, call.smoothing, call.row_scale = check_loss_arguments(
        backend, replace_last_dim(shape, class_count), targets, ignore_index, smoothing, reduction
    )
    call.precision = check_choice("precision", precision, PRECISIONS)
    call.x, call.weight, call.bias, call.reduction = x, weight, bias, reduction
    return call


def _check_prepared_weight(backend: Backend, layer: PreparedGemm) -> Array:
    """Require that `layer` is one linear map of every row. Return a 0-d array of its dtype."""
    _, _, trans_a, activation = check_layer(backend, "weight", layer)
    if activation is not None:
        raise ValueError(f"weight must be prepared with no activation, got {activation!r}")
    if trans_a:
        raise ValueError("weight must be prepared without trans_a")
    _, prototype, _, c, *_ = layer._state
    if c is not None and c.shape[:-1] not in ((), (1,)):
        raise ValueError(f"weight must be prepared with a c of one row, got shape {c.shape}")
    return prototype


@cython.cfunc
def _compute_loss_and_grads(
    backend: Backend,
    call: _ValidatedCall,
    dloss: Array,
    x_grad: cython.bint,
    weight_grad: cython.bint,
    bias_grad: cython.bint,
) -> tuple[Any, ...]:
    """Return `(loss, dx, dweight, dbias)`."""
    x, dtype, loss_shape = as_matrix(backend, call.x), get_dtype(call.x), get_shape(call.targets)
    has_rows: cython.bint = len(x) > 0
    dx = dweight = dbias = dlosses = None
    if x_grad or weight_grad or bias_grad:
        allocate = backend.empty if has_rows else backend.zeros
        weight_shape = get_weight_shape(backend, call.weight)
        dx = allocate(get_shape(x), dtype) if x_grad else None
        dweight = allocate(weight_shape, dtype) if weight_grad else None
        dbias = allocate(weight_shape[:1], dtype) if bias_grad else None
        dloss = broadcast_to(backend, dloss, loss_shape)
        dlosses = flatten(scale_loss_grad(backend, dloss, call.row_scale))
    if has_rows:
        losses = backend._linear_cross_entropy_all_rows(
            x, call.weight, call.bias, flatten(call.targets), call.ignore_index, call.smoothing,
            call.precision, dlosses, dx, dweight, dbias,
        )  # fmt: skip
    else:
        losses = backend.empty((0,), dtype)
    loss = reduce_losses(backend, losses, loss_shape, call.reduction, call.row_scale)
    if x_grad and not has_shape(dx, get_shape(call.x)):
        dx = reshape_view(dx, get_shape(call.x))
    return loss, dx, dweight, dbias
