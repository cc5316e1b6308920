"""The arithmetic of a `Projection`. Its result is one array, or one for each joined layer."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...backend import Array, Backend, DropoutMask, PreparedGemm
from ...registry import get_backend, use_backend
from ..eager import Kernel

# The results of the joined layers are the columns of one matrix, the matrices of one 3-D array,
# or separate matrices. A GEMM writes a strided slice, as in the first, through a temporary array.
Layout = Literal["joined", "stacked", "split"]


class LowRankTerm(NamedTuple):
    """It adds `scale * x @ down.T @ up.T` to one joined layer's result."""

    down_index: int  # into the operands
    up_index: int
    part_index: int
    scale: float


class Branch(NamedTuple):
    """Terms that have the same input, so that one GEMM applies all their `down` matrices."""

    terms: list[LowRankTerm]
    mask: DropoutMask | None


class ProjectionSettings(NamedTuple):
    """The operands are a weight for each of `columns` unless there is a `layer`, then a bias for
    each if `has_biases`, and then the branches' matrices. An `activation` has no gradient."""

    columns: list[slice]
    layer: PreparedGemm | None
    has_biases: bool
    branches: list[Branch]
    activation: str | None
    precision: str
    layout: Layout

    @property
    def result_count(self) -> int:
        return len(self.columns) if self.layout == "split" else 1

    def slice_parts(self, y: Array) -> list[Array]:
        """Return the view of each joined layer's result in a joined or a stacked array."""
        return [y[index] if y.ndim == 3 else y[:, c] for index, c in enumerate(self.columns)]

    def list_parts(self) -> Iterator[tuple[int, int | None, int | None]]:
        """Yield each joined layer's index, and those of its weight and its bias in the operands."""
        weight_count = len(self.columns) if self.layer is None else 0
        for index in range(len(self.columns)):
            bias_index = weight_count + index if self.has_biases else None
            yield index, index if weight_count else None, bias_index


class InputSource(NamedTuple):
    """`x` is `function(*tensors)`. Backward recomputes it, as other ops already save `tensors`."""

    function: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]


def project(
    settings: ProjectionSettings, source: InputSource | None, x: Tensor, *operands: Tensor
) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled():
        return _Project.apply(settings, source, x, *operands)
    return _forward(settings, x, *operands)[: settings.result_count]


def compute_forward(
    backend: Backend, settings: ProjectionSettings, x: Array, *operands: Array
) -> tuple[Array, ...]:
    """Return the results, and then each branch's `dropout(x) @ down.T`."""
    y: Array = None
    is_split, first_width = settings.layout == "split", settings.columns[0].stop
    if settings.layer is not None:
        y = settings.layer(x)
    elif settings.layout == "stacked":
        y = backend.empty((len(settings.columns), x.shape[0], first_width), x.dtype)
    elif not is_split:
        y = backend.empty((x.shape[0], settings.columns[-1].stop), x.dtype)
    parts: list[Array] = [None] * len(settings.columns) if y is None else settings.slice_parts(y)
    # The array that holds each part's result, or None until a GEMM allocates it.
    outputs: list[Array] = [None] * len(parts) if is_split else parts
    for index, weight_index, bias_index in settings.list_parts():
        bias = None if bias_index is None else operands[bias_index]
        if weight_index is not None:
            parts[index] = outputs[index] = backend.gemm(
                x,
                operands[weight_index],
                bias,
                trans_b=True,
                activation=settings.activation,
                precision=settings.precision,
                out=outputs[index],
            )
        elif bias is not None:
            backend.accumulate(parts[index], bias)
    low_ranks = []
    for branch in settings.branches:
        down = _join_down_matrices(backend, branch, operands)
        low_rank = backend.gemm(_apply_mask(backend, x, branch.mask), down, trans_b=True)
        for term, ranks in _enumerate_ranks(branch, operands):
            index, up = term.part_index, operands[term.up_index]
            parts[index] = outputs[index] = backend.gemm(
                low_rank[:, ranks], up, parts[index], alpha=term.scale, trans_b=True,
                out=outputs[index],
            )  # fmt: skip
        low_ranks.append(low_rank)
    if not is_split:
        return y, *low_ranks
    results = [
        backend.copy(part) if output is None else output
        for part, output in zip(parts, outputs, strict=True)
    ]
    return *results, *low_ranks


def _compute_backward(
    backend: Backend,
    settings: ProjectionSettings,
    needs_grad: Sequence[bool],
    x: Array,
    *arrays: Array,
) -> tuple[Array, ...]:
    """Return the gradients of `x` and the operands.

    `arrays` are the results' gradients, the operands, and forward's other outputs.
    """
    x_needs_grad, *operand_needs_grad = needs_grad
    dresults, saved = arrays[: settings.result_count], arrays[settings.result_count :]
    operands, low_ranks = saved[: len(operand_needs_grad)], saved[len(operand_needs_grad) :]
    is_split = settings.layout == "split"
    dparts = dresults if is_split else settings.slice_parts(dresults[0])
    grads: list[Array] = [None] * len(operands)
    gemm = partial(backend.gemm, precision=settings.precision)
    dx = None
    if x_needs_grad and settings.layer is not None:
        dy = backend.concat(dresults, 1) if is_split else dresults[0]
        dx = backend.apply_gemm_grad(dy, settings.layer)
    for index, weight_index, bias_index in settings.list_parts():
        if weight_index is not None and x_needs_grad:
            dx = gemm(dparts[index], operands[weight_index], dx, out=dx)
        if weight_index is not None and operand_needs_grad[weight_index]:
            grads[weight_index] = gemm(dparts[index], x, trans_a=True)
        if bias_index is not None and operand_needs_grad[bias_index]:
            grads[bias_index] = backend.sum(dparts[index], 0)
    for branch, low_rank in zip(settings.branches, low_ranks, strict=True):
        dlow_rank = _compute_adapter_grads(backend, branch, dparts, x, low_rank, operands, grads)
        if not x_needs_grad:
            continue
        down = _join_down_matrices(backend, branch, operands)
        if branch.mask is None:
            backend.gemm(dlow_rank, down, dx, out=dx)
        else:
            ddropped = backend.gemm(dlow_rank, down)
            backend.accumulate(dx, backend.dropout(ddropped, branch.mask, out=ddropped))
    return dx, *grads


def _compute_adapter_grads(
    backend: Backend,
    branch: Branch,
    dparts: Sequence[Array],
    x: Array,
    low_rank: Array,
    operands: Sequence[Array],
    grads: list[Array],
) -> Array:
    """Store the gradients of the branch's matrices in `grads`, and return that of `low_rank`."""
    dlow_rank = backend.empty(low_rank.shape, low_rank.dtype)
    terms = list(_enumerate_ranks(branch, operands))
    for term, ranks in terms:
        doutput, up = dparts[term.part_index], operands[term.up_index]
        backend.gemm(doutput, up, alpha=term.scale, out=dlow_rank[:, ranks])
        grads[term.up_index] = backend.gemm(
            doutput, low_rank[:, ranks], alpha=term.scale, trans_a=True
        )
    ddown = backend.gemm(dlow_rank, _apply_mask(backend, x, branch.mask), trans_a=True)
    for term, ranks in terms:
        grads[term.down_index] = ddown[ranks]
    return dlow_rank


def _apply_mask(backend: Backend, x: Array, mask: DropoutMask | None) -> Array:
    return x if mask is None else backend.dropout(x, mask)


def _join_down_matrices(backend: Backend, branch: Branch, operands: Sequence[Array]) -> Array:
    matrices = [operands[term.down_index] for term in branch.terms]
    return matrices[0] if len(matrices) == 1 else backend.concat(matrices)


def _enumerate_ranks(
    branch: Branch, operands: Sequence[Array]
) -> Iterator[tuple[LowRankTerm, slice]]:
    """Yield each term with its rows of the joined `down` matrices."""
    start = 0
    for term in branch.terms:
        yield term, slice(start, start := start + operands[term.down_index].shape[0])


# Their operands are float32, so they need no function for half precision.
_forward = Kernel(compute_forward, None)
_backward = Kernel(_compute_backward, None)


class _Project(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, settings: ProjectionSettings, source: InputSource | None, x: Tensor,
        *operands: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        outputs = _forward(settings, x, *operands)
        results, low_ranks = outputs[: settings.result_count], outputs[settings.result_count :]
        if not (settings.branches or any(ctx.needs_input_grad[3:])):  # backward does not read `x`
            source = InputSource(lambda: None, ())
        ctx.compute_input, sources = source or InputSource(lambda x: x, (x,))
        ctx.settings, ctx.backend, ctx.source_count = settings, get_backend(), len(sources)
        ctx.save_for_backward(*sources, *operands, *low_ranks)
        return results

    @staticmethod
    def backward(ctx: Any, *dresults: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "an accelerated Linear has no second derivative, so its backward cannot run with"
                " create_graph=True; use the model without accelerate"
            )
        saved, count = ctx.saved_tensors, ctx.source_count
        with use_backend(ctx.backend):
            x = ctx.compute_input(*saved[:count])
            grads = _backward(ctx.settings, ctx.needs_input_grad[2:], x, *dresults, *saved[count:])
        return None, None, *grads
