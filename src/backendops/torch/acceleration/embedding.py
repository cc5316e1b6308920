"""The patch of a large, trainable `nn.Embedding`.

PyTorch maps new pages for each gradient of such a table, and their faults cost more than filling
them. The backend reuses its memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..embedding import embedding
from .module_checks import get_parameter, require_library_forward, require_type
from .patch import Patch

MIN_TABLE_SIZE = 2**23  # in elements. glibc never reuses a freed block of 32 MiB


class EmbeddingPatch(Patch):
    def is_profitable(self, args: tuple[Any, ...]) -> bool:
        return len(args) == 1 and torch.is_grad_enabled()

    def plan(self, *args: Any, **kwargs: Any) -> Callable[[], Tensor] | None:
        module, ids = self.module, args[0]
        require_library_forward(nn.Embedding)
        require_type(module, nn.Embedding)
        table = get_parameter(module, "weight")
        if kwargs or module.sparse or module.scale_grad_by_freq or module.max_norm is not None:
            return None
        if type(ids) is not Tensor or not ids.is_cpu or ids.is_nested:
            return None
        if ids.dtype not in (torch.int32, torch.int64):
            return None
        if table.dtype is not torch.float32 or not table.requires_grad:
            return None
        return partial(_look_up_rows, table, ids, module.padding_idx)


def _look_up_rows(table: Tensor, ids: Tensor, padding_index: int | None) -> Tensor:
    y = embedding(table, ids)
    if padding_index is None:
        return y
    # That row gets no gradient.
    return torch.where((ids == padding_index % len(table))[..., None], y.detach(), y)
