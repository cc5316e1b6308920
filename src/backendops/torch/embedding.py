"""Embedding lookup."""

import torch
from torch import Tensor

from .eager import AtenEquivalent, BackendMethod
from .op import Context, Saved, define_op
from .operands import Integers, convert_integers


def embedding(table: Tensor, ids: Integers) -> Tensor:
    """`table[ids]`, for a `(rows, width)` matrix and integers from 0 to `rows - 1`."""
    return _embedding(table, convert_integers(ids))


def _save_ids(ctx: Context, y: Tensor, table: Tensor, ids: Tensor) -> Saved:
    ctx.row_count = table.shape[0]
    return [ids]


def _call_aten(table: Tensor, ids: Tensor) -> Tensor | None:
    is_result_small = ids.numel() * table.shape[-1] <= 2**15
    return torch.embedding(table, ids) if is_result_small else None


_embedding_grad = define_op(
    "embedding_grad(Tensor dy, Tensor ids, SymInt rows) -> Tensor",
    BackendMethod("embedding_grad"),
    fake=lambda dy, ids, rows: dy.new_empty((rows, dy.shape[-1])),
)
_embedding = define_op(
    "embedding(Tensor table, Tensor ids) -> Tensor",
    BackendMethod("embedding"),
    fake=lambda table, ids: table.new_empty((*ids.shape, table.shape[-1])),
    save=_save_ids,
    backward=lambda ctx, dy, ids: [_embedding_grad(dy, ids, ctx.row_count)],
    aten=AtenEquivalent(_call_aten, max_elements=2**14, has_indices=True),
)
