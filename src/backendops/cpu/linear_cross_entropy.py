"""The `cpu` hook for `linear_cross_entropy`, which streams the weight once.

An online softmax visits the classes one block at a time, as attention visits its keys. Each block's
unnormalized probabilities are multiplied by its weights while they are in cache, and the sum is
normalized at the end. The target's term is added separately, so that `p - 1` suffers neither
cancellation nor quantization.

The weight's gradient needs normalized probabilities. So each block's are stored in its own rows of
`dweight`, which a second pass overwrites. If they do not fit, the default hook divides the rows.
"""

from typing import NamedTuple

import numpy as np

from ..backend import Array, PreparedGemm
from ..backend.dtypes import ignore_float_errors
from ..backend.linear_cross_entropy import LinearCrossEntropyOps, get_weight_shape, split_rows
from ..backend.prepared import (
    SLICE_ALIGNMENT,
    check_layer,
    gather_columns,
    multiply_transposed,
    slice_columns,
)
from .base import CpuBase

_MIN_BLOCK_CLASSES = 1024  # amortizes packing x again for each block
_MIN_BLOCK_ELEMENTS = 1 << 18  # of a block's logits and weights, to amortize the Python calls
_MAX_BLOCK_ROWS = 1024
_MAX_BLOCK_ELEMENTS = 1 << 19
_MIN_BLOCK_COUNT = 16
# In elements. Up to these sizes everything stays in cache, and the default hook has less overhead.
_MAX_SMALL_LOGITS = 1 << 20
_MAX_SMALL_WEIGHT = 1 << 22


class LinearCrossEntropyHooks(CpuBase):
    def _linear_cross_entropy(
        self,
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
        class_count, width = get_weight_shape(self, weight)
        is_frozen = dweight is None and dbias is None
        probabilities_fit = dweight is not None and len(x) <= width
        has_blocks = width and class_count > _MIN_BLOCK_CLASSES and (is_frozen or probabilities_fit)
        is_small = len(x) * class_count <= _MAX_SMALL_LOGITS
        if dx is not None:  # reads the weight again, and a prepared one may quantize `p - 1`
            is_small &= width * class_count <= _MAX_SMALL_WEIGHT
            is_small &= not isinstance(weight, PreparedGemm)
        if is_small or not has_blocks:
            return LinearCrossEntropyOps._linear_cross_entropy(  # super() searches every family
                self, x, weight, bias, targets, smoothing, precision, dlosses, dx, dweight, dbias
            )
        head: _ArrayHead | _PreparedHead
        if isinstance(weight, PreparedGemm):
            head = _PreparedHead(self, weight, bias, dx is not None)
        else:
            head = _ArrayHead(self, weight, bias, precision)
        losses = self.empty((len(x),), x.dtype)
        for rows in split_rows(len(x), _MAX_BLOCK_ROWS if is_frozen else len(x)):
            block_dx = None if dx is None else dx[rows]
            softmax = _run_online_softmax(
                self, head, x[rows], targets[rows], smoothing, block_dx, dweight
            )
            losses[rows] = softmax.losses
            if block_dx is not None:
                _normalize_input_grad(self, head, softmax, targets[rows], smoothing, block_dx)
        if dx is not None and dlosses is not None:
            self.mul(dx, dlosses[:, None], out=dx)
        if dweight is not None and dlosses is not None:
            _compute_parameter_grads(
                self, softmax, x, targets, smoothing, precision, dlosses, dweight, dbias
            )
        return losses


class _ArrayHead:
    """The GEMMs of a `(classes, width)` array. `accumulate_grad` is for the latest logits."""

    def __init__(self, backend: CpuBase, weight: Array, bias: Array | None, precision: str) -> None:
        self.backend, self.weight, self.bias, self.precision = backend, weight, bias, precision
        self.class_count = len(weight)

    def compute_logits(self, x: Array, classes: slice, out: Array) -> None:
        self.block, bias = self.weight[classes], None if self.bias is None else self.bias[classes]
        self.backend.gemm(x, self.block.T, bias, precision=self.precision, out=out)

    def accumulate_grad(self, dlogits: Array, dx: Array) -> None:
        self.backend.gemm(dlogits, self.block, dx, precision=self.precision, out=dx)

    def gather_weights(self, targets: Array) -> Array:
        return self.backend.embedding(self.weight, targets)

    def sum_weights(self) -> Array:
        return self.backend.sum(self.weight, 0)


class _PreparedHead:
    """`_ArrayHead`, for a `PreparedGemm`."""

    def __init__(
        self, backend: CpuBase, layer: PreparedGemm, bias: Array | None, needs_grad: bool
    ) -> None:
        self.backend, self.layer, self.bias, self.needs_grad = backend, layer, bias, needs_grad
        (_, self.class_count), self.dtype, *_ = check_layer(backend, "weight", layer)

    def compute_logits(self, x: Array, classes: slice, out: Array) -> None:
        self.block = slice_columns(self.layer, classes, self.needs_grad)
        self.block(x, out=out)
        if self.bias is not None:
            self.backend.add(out, self.bias[classes], out=out)

    def accumulate_grad(self, dlogits: Array, dx: Array) -> None:
        multiply_transposed(self.block, dlogits, dx, accumulate=True)

    def gather_weights(self, targets: Array) -> Array:
        return gather_columns(self.layer, targets)

    def sum_weights(self) -> Array:
        return multiply_transposed(self.layer, np.ones(self.class_count, self.dtype))


class _ClassBlock(NamedTuple):
    classes: slice
    exponentials: Array  # exp(logits - row_max), with 0 at each target
    row_max: Array


class _Softmax(NamedTuple):
    """The vectors have one float64 for each row, and the gradients are for a `dloss` of 1."""

    losses: Array
    row_max: Array  # over the classes other than the target
    max_logit: Array  # over all the classes, or NaN if the loss is NaN
    exp_sum: Array  # of exp(logits - max_logit)
    target_grad: Array  # of the target's logit, without the term -smoothing / classes
    stored_blocks: list[_ClassBlock]

    def compute_probability(self, logit: Array) -> Array:
        return np.exp(logit - self.max_logit) / self.exp_sum


@ignore_float_errors
def _run_online_softmax(
    backend: CpuBase,
    head: _ArrayHead | _PreparedHead,
    x: Array,
    targets: Array,
    smoothing: float,
    dx: Array | None,
    dweight: Array | None,
) -> _Softmax:
    """Fill `dx` with `exp(logits - row_max) @ weight`, and store each block in `dweight`."""
    row_count, class_count = len(x), head.class_count
    step = min(class_count // _MIN_BLOCK_COUNT, _MAX_BLOCK_ELEMENTS // row_count)
    step = max(step, _MIN_BLOCK_CLASSES, _MIN_BLOCK_ELEMENTS // sum(x.shape))
    step = -(-step // SLICE_ALIGNMENT) * SLICE_ALIGNMENT
    buffer = backend.empty((row_count * step if dweight is None else 0,), x.dtype)
    states, stored_blocks = np.zeros((row_count, 4)), []
    row_max, other_sum, target_logit, logit_sum = states.T  # the fields of `OnlineRowState`
    row_max[:] = np.finfo(x.dtype).min  # finite, so that a block of -inf logits sums to 0
    if dx is not None:
        dx.fill(0)
    for start in range(0, class_count, step):
        classes = slice(start, min(start + step, class_count))
        memory = buffer if dweight is None else dweight[classes].reshape(-1)
        logits = memory[: row_count * (classes.stop - start)].reshape(row_count, -1)
        head.compute_logits(x, classes, logits)
        backend._kernels.loss.update_online_softmax(
            logits, start, targets, bool(smoothing), dweight is None, states, dx
        )
        if dx is not None:
            head.accumulate_grad(logits, dx)
        if dweight is not None:
            stored_blocks.append(_ClassBlock(classes, logits, row_max.copy()))
    log_other_sum = row_max + np.log(other_sum)
    losses = np.where(target_logit == np.inf, np.nan, np.logaddexp(log_other_sum - target_logit, 0))
    if smoothing:
        log_sum = np.logaddexp(log_other_sum, target_logit)
        losses = (1 - smoothing) * losses + smoothing * (log_sum - logit_sum / class_count)
    max_logit = np.where(np.isnan(losses), np.nan, np.maximum(row_max, target_logit))
    other_exp, target_exp = (
        other_sum * np.exp(row_max - max_logit),
        np.exp(target_logit - max_logit),
    )
    exp_sum = other_exp + target_exp
    target_grad = (smoothing * target_exp - (1 - smoothing) * other_exp) / exp_sum
    return _Softmax(losses, row_max, max_logit, exp_sum, target_grad, stored_blocks)


@ignore_float_errors
def _normalize_input_grad(
    backend: CpuBase,
    head: _ArrayHead | _PreparedHead,
    softmax: _Softmax,
    targets: Array,
    smoothing: float,
    dx: Array,
) -> None:
    """Convert the `dx` of `_run_online_softmax` to the gradient for a `dloss` of 1."""
    scales = softmax.compute_probability(softmax.row_max), softmax.target_grad
    other_scale, target_scale = np.array(scales, dx.dtype)[..., None]
    backend.mul_mul_add(dx, other_scale, head.gather_weights(targets), target_scale, out=dx)
    if smoothing:
        backend.add(dx, head.sum_weights() * (-smoothing / head.class_count), out=dx)


@ignore_float_errors
def _compute_parameter_grads(
    backend: CpuBase,
    softmax: _Softmax,
    x: Array,
    targets: Array,
    smoothing: float,
    precision: str,
    dlosses: Array,
    dweight: Array,
    dbias: Array | None,
) -> None:
    """Replace each of `softmax.stored_blocks` in `dweight` with those classes' gradient."""
    buffer = backend.empty((softmax.stored_blocks[0].exponentials.size,), x.dtype)
    for classes, exponentials, row_max in softmax.stored_blocks:
        scales = (softmax.compute_probability(row_max) * dlosses).astype(x.dtype)
        dlogits = buffer[: exponentials.size].reshape(exponentials.shape)
        backend._kernels.loss.scale_rows(exponentials, scales, dlogits)
        rows = np.flatnonzero((classes.start <= targets) & (targets < classes.stop))
        dlogits[rows, targets[rows] - classes.start] = softmax.target_grad[rows] * dlosses[rows]
        if smoothing:
            backend.add(dlogits, dlosses[:, None] * (-smoothing / len(dweight)), out=dlogits)
        backend.gemm(dlogits, x, trans_a=True, precision=precision, out=dweight[classes])
        if dbias is not None:
            dbias[classes] = backend.sum(dlogits, 0)
