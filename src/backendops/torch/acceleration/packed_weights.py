"""The cache of a projection's frozen weights, packed at the requested precision."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ...backend import PreparedGemm
from ...registry import get_backend
from ..prepared import prepare_gemm
from .weight_versions import get_weight_version


def select_weight_format(dtype: torch.dtype, precision: str) -> str | None:
    """Return the precision at which frozen weights are packed, or None to read them in place."""
    if precision != "float32":
        return precision
    # Each of these holds the weights' exact values.
    return {torch.bfloat16: "bfloat16", torch.float16: "float32"}.get(dtype)


class PackedWeightCache:
    def __init__(self) -> None:
        self._entry: tuple[Hashable, PreparedGemm] | None = None

    def get_layer(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        activation: str | None,
        weight_format: str,
    ) -> PreparedGemm:
        """Return the concatenated `weights` and `biases`, packed again if they changed."""
        versions = tuple(map(get_weight_version, (*weights, *biases)))
        key = versions, activation, weight_format, get_backend()
        entry = self._entry
        if entry is None or entry[0] != key:
            entry = self._entry = None  # frees the stale copy first
            # `cat` copies, even one tensor. A pointer to a weight itself would count as a change.
            with torch.no_grad():
                weight = torch.cat(list(weights)).float()
                bias = torch.cat(list(biases)).float() if biases else None
            layer = prepare_gemm(
                weight, bias, trans_b=True, activation=activation, precision=weight_format
            )
            entry = self._entry = key, layer
        return entry[1]

    def clear(self) -> None:
        self._entry = None
