"""What the decoder and the encoder share: checks of the model and its inputs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ...backend import Backend
from ...backend.precision import use_precision
from ...registry import get_backend
from .architectures import get_forward_class
from .compute_modes import reshape_result
from .lora import unwrap_linear
from .model_patch import ModelPatch
from .module_checks import is_dense_float, is_unmodified, require_library_forward
from .packed_weights import PackedWeightCache
from .patch import Options, UnsupportedError, logger
from .projection import Projection
from .reference import Reference
from .required_positions import get_read_positions, get_required_positions
from .snapshot import Snapshot
from .token_layout import TokenLayout
from .verification import verify_model


class InferencePlan(NamedTuple):
    """The layers of the last call without gradients, and what they depend on."""

    layers: list[Any]
    context: tuple[Backend, bool]
    snapshot: Snapshot


class StackPatch(ModelPatch):
    """The forward of a base model, such as `LlamaModel` or `BertModel`."""

    def __init__(self, module: Any, options: Options) -> None:
        super().__init__(module, options)
        self._caches: defaultdict[tuple[int, str], PackedWeightCache]
        self._caches = defaultdict(PackedWeightCache)
        self._inference_plan: InferencePlan | None = None

    def verify(self) -> Reference:
        return verify_model(self)

    def get_reference(self) -> Reference:
        return self.get_verification()

    def read_layers(self) -> list[Any]:
        """Return a tuple for each layer, with its projections and settings."""
        raise NotImplementedError

    def get_layers(self) -> list[Any]:
        """`read_layers`, whose result is reused while nothing changes, as between two tokens."""
        model = self.module
        if model.config._attn_implementation not in ("sdpa", "eager"):
            raise UnsupportedError(f"attn_implementation is {model.config._attn_implementation!r}")
        require_library_forward(get_forward_class(model))
        self.get_reference().require_unchanged_code()
        if torch.is_grad_enabled() or model.training:
            self._inference_plan = None
            return self.read_layers()
        context = get_backend(), torch.is_autocast_enabled("cpu")
        plan = self._inference_plan
        if plan is None or plan.context != context or not plan.snapshot.is_current():
            plan = self._inference_plan = None  # frees stale weights first
            layers = self.read_layers()
            projections = [x for layer in layers for x in layer if isinstance(x, Projection)]
            packed = [x for projection in projections for x in projection.packed_parameters]
            snapshot = Snapshot(model, packed)
            plan = self._inference_plan = InferencePlan(layers, context, snapshot)
        return plan.layers

    def require_known_structure(self, layers: Sequence[nn.Module]) -> None:
        structure = self.get_reference().layer_structure
        for layer in layers:
            structure.require_match(layer)

    def plan_projection(
        self, index: int, name: str, *modules: nn.Module, activation: str | None = None
    ) -> Projection:
        """Join `modules`, which share an input. `index` and `name` are their cache key."""
        parts = [unwrap_linear(module) for module in modules]
        return Projection(parts, self._caches[index, name], self.options.precision, activation)

    def get_batch_shape(self, arguments: dict[str, Any]) -> tuple[int, int]:
        ids: Any = arguments.get("input_ids")
        embeddings = arguments.get("inputs_embeds")
        if embeddings is None:
            is_valid = type(ids) is Tensor and ids.ndim == 2 and ids.is_cpu
        else:
            is_valid = ids is None and is_dense_float(embeddings) and embeddings.ndim == 3
        inputs: Any = ids if embeddings is None else embeddings
        if not is_valid or inputs.numel() == 0:
            raise UnsupportedError("the input is not one batch of ids or embeddings on the CPU")
        return inputs.shape[0], inputs.shape[1]

    def read_key_mask(self, mask: Any, shape: tuple[int, int]) -> NDArray[np.bool_] | None:
        """Return a copy of `attention_mask` as booleans, or None if it masks nothing."""
        if mask is None:
            return None
        if type(mask) is not Tensor or mask.shape != shape or not mask.is_cpu:
            raise UnsupportedError("attention_mask is not a CPU tensor of shape (batch, keys)")
        key_mask: NDArray[np.bool_] = (mask != 0).numpy()
        return None if key_mask.all() else key_mask

    def build_layout(
        self, shape: tuple[int, int], key_mask: NDArray[np.bool_], required: NDArray[np.bool_]
    ) -> TokenLayout:
        """Return a padded batch's layout, including `required` and what the head reads."""
        by_head = "all" if self.options.remove_padding is False else get_required_positions()
        if isinstance(by_head, np.ndarray) and by_head.shape == shape:
            required = required | by_head
        elif by_head is not None:
            required = np.ones(shape, bool)
        layout = TokenLayout(shape, key_mask, required)
        if layout.computed is not None and not layout.computed.any():
            raise UnsupportedError("every position is padding")
        # For a query with no key, sdpa gives zeros as we do, and eager attends to the padding.
        if layout.has_padded_queries and self.module.config._attn_implementation != "sdpa":
            raise UnsupportedError("a padded position is read, and attn_implementation is 'eager'")
        return layout

    def find_read_positions(self, shape: tuple[int, int]) -> NDArray[np.bool_] | None:
        """Return the only positions whose outputs are read, or None if any may be."""
        model = self.module
        is_read = get_read_positions(model, shape)
        return is_read if is_read is not None and is_unmodified(model, type(model)) else None

    def keep_padding(self) -> None:
        self.options = self.options._replace(remove_padding=False)

    def unpack_output(self, layout: TokenLayout, x: Tensor, dtype: torch.dtype) -> Tensor:
        # The caller may divide a padded row by its norm or its variance, before it masks it.
        padding = None if layout.computed is None else torch.linspace(0.5, 1, x.shape[1])
        output = layout.unpack(x.to(dtype), padding)
        output = reshape_result(output, output.shape)
        if output.requires_grad and layout.computed is not None:
            output.register_hook(partial(self._check_padding_gradient, ~layout.computed))
        return output

    def _check_padding_gradient(self, is_skipped: NDArray[np.bool_], grad: Tensor | None) -> None:
        if grad is not None and grad[torch.from_numpy(is_skipped)].any():
            self.keep_padding()
            logger.warning(
                "The loss reads %s's outputs at padded positions, which this call skipped."
                " Later calls compute them, which is slower. Mask those positions in the loss.",
                type(self.module).__name__,
            )


def is_checkpointed(layer: Any) -> bool:
    return bool(layer.gradient_checkpointing and layer.training and torch.is_grad_enabled())


def run_checkpointed(layer: Any, precision: str, function: Callable[..., Any], x: Tensor) -> Any:
    """Call `function(x)` through the checkpoint function that the user gave to transformers."""
    return layer._gradient_checkpointing_func(use_precision(precision)(function), x)
