# cython: annotation_typing=False, binding=True
"""Scaled dot-product attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.backendops.graph.backward_context import BackwardContext
from cython.cimports.backendops.graph.op import Op

from ..backend import Array, Backend
from ..backend.graph_interface import as_boolean_mask
from ..backend.precision import get_current_precision
from ..backend.recording import get_recording
from ..registry import get_backend
from .dropout import create_dropout_mask
from .op import OptionalOutput

if TYPE_CHECKING:
    from .tensor import Operand, Tensor


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    bias: Operand | None = None,
    offset: int | Sequence[int] | Array | None = None,
    window: int | None = None,
    cu_seqlens: Sequence[int] | Array | None = None,
) -> Tensor:
    """`dropout(softmax(scale * q @ k.T + bias)) @ v` on `(..., length, dim)` operands.

    Batch axes broadcast. On axis -3, `k` and `v` may have fewer heads than `q` if they divide
    them: query head `h` reads head `h // group`. A slice of a KV cache is read in place.

    - `mask` broadcasts to the scores, `(..., queries, keys)`, and is True or 1 where a query
      attends to a key. For `(batch, heads, length, dim)`, a tokenizer's is `mask[:, None, None]`.
    - With `causal`, query `i` attends to keys 0 to `offset + i`. Without an `offset` the two
      lengths must be equal. With a KV cache, it is the number of keys cached before this call.
      It is an integer, or one for each index of the first batch axis. Keys past a row's last query
      are not read.
    - With `causal` and a `window`, a query attends to its last `window` keys, its own included.
    - `cu_seqlens` is host integers `[0, ..., tokens]`. Axis -2 then holds sequences end to end, and
      each attends only within itself. It excludes `offset`.
    - `scale` is `1/sqrt(dim)` by default.
    - `dropout` is the fraction of attention probabilities that are dropped inside a Graph.
    - `bias` holds floats that broadcast to the scores, and gets a gradient. -inf masks a key.

    A fully masked query gives zeros. A key that is masked for every query has no effect, even if it
    or its value is NaN.
    """
    dropout_mask = None if dropout == 0.0 else create_dropout_mask("dropout", dropout)
    if type(mask) is np.ndarray:  # its values are checked while it is still on the host
        mask = as_boolean_mask(get_backend(), mask)
    precision = get_current_precision()
    op = Op("attention", q, k, v, bias, mask)
    q, k, v, bias, mask = op.arrays
    y = op.backend.attention(
        q, k, v, mask=mask, causal=causal, scale=scale, dropout=dropout_mask, bias=bias,
        offset=offset, window=window, cu_seqlens=cu_seqlens, precision=precision,
        return_stats=op.needs_grad,
    )  # fmt: skip
    if not op.needs_grad:
        return op.record(y, _attention_backward)
    y, stats = y
    bias = None if bias is None else op.save_for_backward(3)
    mask = None if mask is None else op.save_for_backward(4)
    q, k, v = op.save_for_backward(0), op.save_for_backward(1), op.save_for_backward(2)
    offset, cu_seqlens = _copy_integers(op.backend, offset), _copy_integers(op.backend, cu_seqlens)
    positions = offset, _copy_integers(op.backend, window), cu_seqlens
    settings = bool(causal), scale, dropout_mask, positions, precision
    saved_y = OptionalOutput()
    output = op.record(y, _attention_backward, q, k, v, bias, mask, settings, saved_y, stats)
    if stats is not None:
        saved_y.save(output)
    return output


@cython.cfunc
def _copy_integers(backend: Backend, x: Any) -> int | list[int] | Array | None:
    """Copy a validated argument, as an update such as `offset += 1` may precede backward."""
    if x is None or type(x) is int:
        return x
    if isinstance(x, (list, tuple, range)):
        return [int(item) for item in x]
    if get_recording() is not None:  # replays validate `x`, and cannot validate a device copy
        return x
    if isinstance(x, backend.array_type):
        return backend.copy(x)
    return x.tolist() if hasattr(x, "tolist") else int(x)


@cython.locals(ctx=BackwardContext)
def _attention_backward(
    ctx: BackwardContext,
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    mask: Array | None,
    settings: tuple[Any, ...],
    saved_y: OptionalOutput,
    stats: Array | None,
) -> None:
    causal, scale, dropout, (offset, window, cu_seqlens), precision = settings
    bias_grad = bias is not None and ctx.needs_input_grad(3)
    y = None if stats is None else saved_y.get_array()
    grads = ctx.backend.attention_grad(
        dy, q, k, v, mask=mask, causal=causal, scale=scale, dropout=dropout, bias=bias,
        offset=offset, window=window, cu_seqlens=cu_seqlens, bias_grad=bias_grad,
        precision=precision, y=y, stats=None if y is None else stats,
    )  # fmt: skip
    ctx.accumulate_grads(grads)
