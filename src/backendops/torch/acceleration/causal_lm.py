"""The fused loss of a causal language model, which computes no logits for ignored labels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from ..linear_cross_entropy import linear_cross_entropy
from .architectures import get_forward_class
from .compute_modes import compute_in_float32, to_float32
from .decoder import DECODER_ARGUMENTS
from .heads import IGNORE_INDEX, HeadPatch
from .linear import LinearPatch
from .model_patch import CACHE_NAMES
from .module_checks import get_patch, require_library_forward, require_unmodified
from .packed_weights import PackedWeightCache
from .patch import Options, UnsupportedError
from .projection import Projection
from .required_positions import RequiredPositions, use_read_positions, use_required_positions
from .verification import verify_loss

_BASE_ARGUMENTS = (*DECODER_ARGUMENTS, *CACHE_NAMES, "output_hidden_states", "output_attentions")
_LOSS_ARGUMENTS = ("labels", "shift_labels", "ignore_index")


class CausalLmPatch(HeadPatch):
    """The forward of `LlamaForCausalLM` and its relatives."""

    def __init__(self, module: Any, options: Options) -> None:
        super().__init__(module, options)
        self._head_cache = PackedWeightCache()

    def verify(self) -> type:
        return verify_loss(self)

    def find_required_positions(self, arguments: dict[str, Any]) -> RequiredPositions:
        if "labels" not in arguments:
            return None
        if not self._has_standard_loss(arguments["labels"]):
            return "all"
        return _mark_labelled_positions(arguments)

    def _has_standard_loss(self, labels: object) -> bool:
        function = self.module.loss_function
        source = getattr(function, "__globals__", {}).get("__name__")
        return (
            isinstance(labels, Tensor)
            and source == "transformers.loss.loss_utils"
            and function.__name__ == "ForCausalLMLoss"
        )

    def plan(self, *args: Any, **kwargs: Any) -> Callable[[], Any] | None:
        model = self.module
        arguments = self.bind_arguments(args, kwargs)
        if "labels" not in arguments or not model.training or self.options.return_logits:
            return None
        if not self.returns_dict(arguments):
            raise UnsupportedError("return_dict is False, and a tuple cannot hold None logits")
        logits_to_keep = arguments.pop("logits_to_keep", 0)
        if not isinstance(logits_to_keep, int) or logits_to_keep:
            raise UnsupportedError("logits_to_keep is set")
        self.require_known_names(arguments, _BASE_ARGUMENTS + _LOSS_ARGUMENTS)
        if not self._has_standard_loss(arguments["labels"]):
            raise UnsupportedError("the loss is not transformers' cross-entropy on a tensor")
        output_type = self.get_verification()
        require_library_forward(get_forward_class(model))
        require_library_forward(nn.Linear)
        require_unmodified(model.lm_head, nn.Linear)
        # Share the packed weights of the head's own patch, which a small or a new head lacks.
        head_patch = get_patch(model.lm_head)
        cache = head_patch.cache if isinstance(head_patch, LinearPatch) else self._head_cache
        head = Projection([(model.lm_head, [])], cache, self.options.precision)
        if head.widths != [model.config.vocab_size]:
            raise UnsupportedError("lm_head does not have config.vocab_size rows")
        return partial(self._run, arguments, head, output_type)

    def _run(self, arguments: dict[str, Any], head: Projection, output_type: type) -> Any:
        inputs = {name: arguments[name] for name in _BASE_ARGUMENTS if name in arguments}
        base_model, is_labelled = self.module.model, _mark_labelled_positions(arguments)
        with use_required_positions(is_labelled), use_read_positions(base_model, is_labelled):
            outputs = dict(base_model(**inputs, return_dict=True))
        x = to_float32(outputs.pop("last_hidden_state")).flatten(0, 1)
        weight, bias = head.get_loss_operands()
        item_count = arguments.get("num_items_in_batch")
        with compute_in_float32(self.options.precision):
            loss = linear_cross_entropy(
                x,
                weight,
                _shift_labels(arguments).flatten(),
                bias=bias,
                ignore_index=_get_ignore_index(arguments),
                reduction="mean" if item_count is None else "sum",
            )
        return output_type(loss=loss if item_count is None else loss / item_count, **outputs)


def _get_ignore_index(arguments: dict[str, Any]) -> int:
    return int(arguments.get("ignore_index", IGNORE_INDEX))


def _mark_labelled_positions(arguments: dict[str, Any]) -> NDArray[np.bool_]:
    is_labelled = _shift_labels(arguments) != _get_ignore_index(arguments)
    return np.asarray(is_labelled.numpy(force=True))


def _shift_labels(arguments: dict[str, Any]) -> Tensor:
    """Return the label that each position predicts."""
    if "shift_labels" in arguments:
        return arguments["shift_labels"]
    labels = arguments["labels"]
    return nn.functional.pad(labels[..., 1:], (0, 1), value=_get_ignore_index(arguments))
