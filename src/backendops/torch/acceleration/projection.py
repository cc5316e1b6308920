"""Linear layers that share an input, joined into one op together with their LoRA adapters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...backend import Array, Backend, PreparedGemm
from ..activation import activate
from ..arrays import as_array
from ..dropout import create_mask, generate_seed
from ..prepared import apply_gemm
from .compute_modes import select_gemm_precision, to_float32
from .lora import Adapter
from .module_checks import get_parameter
from .packed_weights import PackedWeightCache, select_weight_format
from .patch import UnsupportedError
from .projection_op import (
    Branch,
    InputSource,
    Layout,
    LowRankTerm,
    ProjectionSettings,
    compute_forward,
    project,
)


class Projection:
    """Maps float32 `(rows, width)` to the results of `parts` side by side, then the activation.

    It describes the modules as they are at its construction.
    """

    def __init__(
        self,
        parts: Sequence[tuple[nn.Module, list[Adapter]]],
        cache: PackedWeightCache,
        precision: str,
        activation: str | None = None,
    ) -> None:
        self.weights: list[Tensor] = [get_parameter(linear, "weight") for linear, _ in parts]
        biases = [get_parameter(linear, "bias") for linear, _ in parts]
        self._biases: list[Tensor] = [bias for bias in biases if bias is not None]
        if 0 < len(self._biases) < len(parts):
            raise UnsupportedError("only some of the layers that share an input have a bias")
        self.widths = [weight.shape[0] for weight in self.weights]
        self._adapters = [adapters for _, adapters in parts]
        self._activation = activation
        self._precision = select_gemm_precision(precision)

        # Reentrant checkpointing turns gradients off in training mode, and then replays the call.
        is_inference = not (torch.is_grad_enabled() or parts[0][0].training)
        weight_format = select_weight_format(self.weights[0].dtype, precision)
        self._layer: PreparedGemm | None = None
        self._is_fully_packed = False
        self._array_plan: tuple[ProjectionSettings, list[Tensor]] | None = None
        self.packed_parameters: list[Tensor] = []
        if weight_format is None or not (is_inference or _are_frozen(self.weights)):
            cache.clear()
            return
        packed_biases: list[Tensor] = []
        if is_inference or _are_frozen(self._biases):
            packed_biases, self._biases = self._biases, []
        self.packed_parameters = self.weights + packed_biases
        self._is_fully_packed = not self._biases and not any(self._adapters)
        packed_activation = activation if self._is_fully_packed else None
        self._layer = cache.get_layer(self.weights, packed_biases, packed_activation, weight_format)

    def __call__(self, x: Tensor, source: InputSource | None = None) -> Tensor:
        if self._layer is not None and self._is_fully_packed:
            return apply_gemm(self._layer, x)
        return self._project(x, source, "joined")[0]

    def compute_parts(self, x: Tensor, source: InputSource | None = None) -> Sequence[Tensor]:
        """Return the result of each of `parts`, for which no GEMM writes to a strided slice."""
        if self._is_fully_packed:
            return self(x).split_with_sizes(self.widths, 1)
        return self._project(x, source, "split")

    def compute_pair(self, x: Tensor, source: InputSource | None = None) -> Tensor:
        """Return two results of one width: side by side, or as `(2, rows, width)` if faster."""
        return (
            self(x, source) if self._layer is not None else self._project(x, source, "stacked")[0]
        )

    def _project(self, x: Tensor, source: InputSource | None, layout: Layout) -> Sequence[Tensor]:
        settings, operands = self._plan_call(layout)
        results = project(settings, source, x, *map(to_float32, operands))
        if self._activation is None or settings.activation:
            return results
        return [activate(y, self._activation) for y in results]

    def apply_to_array(self, backend: Backend, x: Array) -> Array:
        """The same function on a NumPy array, under `no_grad` and without an activation."""
        if self._layer is not None and self._is_fully_packed:
            return self._layer(x)
        settings, operands = self._array_plan or self._plan_call("joined")
        if all(branch.mask is None for branch in settings.branches):  # a mask serves one call
            self._array_plan = settings, operands
        arrays = [as_array(to_float32(operand)) for operand in operands]
        return compute_forward(backend, settings, x, *arrays)[0]

    def _plan_call(self, layout: Layout) -> tuple[ProjectionSettings, list[Tensor]]:
        """Return the settings, with new dropout masks, and the operands."""
        columns, start = [], 0
        for width in self.widths:
            columns.append(slice(start, start := start + width))
        operands = [*(self.weights if self._layer is None else ()), *self._biases]
        branches = self._append_branches(operands)
        is_activation_fused = not (torch.is_grad_enabled() or branches or self._layer is not None)
        settings = ProjectionSettings(
            columns,
            self._layer,
            bool(self._biases),
            branches,
            self._activation if is_activation_fused else None,
            self._precision,
            layout,
        )
        return settings, operands

    def _append_branches(self, operands: list[Tensor]) -> list[Branch]:
        """Append the adapters' weights to `operands`, and group the adapters by their input."""
        branches, undropped_terms = [], []
        for part_index, adapters in enumerate(self._adapters):
            for adapter in adapters:
                term = LowRankTerm(len(operands), len(operands) + 1, part_index, adapter.scale)
                operands += adapter.down, adapter.up
                if adapter.dropout:
                    seed = generate_seed("lora_dropout", adapter.dropout)
                    branches.append(Branch([term], create_mask(seed, adapter.dropout)))
                else:
                    undropped_terms.append(term)
        return [*branches, Branch(undropped_terms, None)] if undropped_terms else branches

    def get_loss_operands(self) -> tuple[Tensor | PreparedGemm, Any]:
        """Return one layer's `weight` and `bias`, as `linear_cross_entropy` takes them."""
        weight = to_float32(self.weights[0]) if self._layer is None else self._layer
        return weight, to_float32(self._biases[0]) if self._biases else None


def _are_frozen(parameters: Sequence[Tensor]) -> bool:
    return not any(parameter.requires_grad for parameter in parameters)
