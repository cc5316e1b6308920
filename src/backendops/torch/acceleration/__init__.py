"""`accelerate`, which runs an existing PyTorch model on the fused ops."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import TypeVar

import torch
from torch import nn

from ...backend.arguments import check_choice
from ...backend.precision import PREPARED_PRECISIONS
from .architectures import DecoderArchitecture, EncoderArchitecture, find_architecture
from .causal_lm import CausalLmPatch
from .classifier import ClassifierPatch
from .decoder import DecoderPatch
from .embedding import MIN_TABLE_SIZE, EmbeddingPatch
from .encoder import EncoderPatch
from .heads import HeadPatch, get_known_task, may_read_padding
from .layernorm import NormPatch, is_rmsnorm_verified
from .linear import LinearPatch, is_weight_profitable
from .lstm import LstmPatch
from .module_checks import get_patch, has_foreign_forward, is_dense_float
from .packed_weights import select_weight_format
from .patch import Options, Patch, UnsupportedError, logger, remove_patch
from .stack import StackPatch
from .weight_versions import copy_mapped_weights

Model = TypeVar("Model", bound=nn.Module)

_PATCH_TYPES: dict[type, type[Patch]] = {
    nn.LayerNorm: NormPatch,
    nn.RMSNorm: NormPatch,
    nn.LSTM: LstmPatch,
}


def accelerate(
    model: Model,
    precision: str = "float32",
    *,
    return_logits: bool = False,
    remove_padding: bool | None = None,
) -> Model:
    """Make `model` run on the fused ops, in place, and return it.

    It takes over Linear, Embedding, LayerNorm, RMSNorm and LSTM modules. In the transformers
    architectures that it knows, it also removes padding, and fuses attention, norms, activations
    and the loss. What it does not recognize runs the original code. Parameters keep their identity
    and values.

    `precision` is that of the GEMMs: "float32", "bfloat16" or "int8". "int8" applies to weights
    that get no gradient, and the others then use bfloat16 where that is faster.

    Two results may differ from the original's beyond rounding. Outputs at padded positions may be
    any finite values. In training mode with `labels`, a causal model's `logits` is None, unless
    `return_logits` is true. `remove_padding=False` computes padded positions too, which by default
    happens only inside a module that may read them. The logger "backendops.torch" reports what was
    replaced.
    """
    _check_model(model)
    check_choice("precision", precision, PREPARED_PRECISIONS)
    if remove_padding not in (None, False, True):
        raise TypeError(f"remove_padding must be True, False or None, got {remove_padding!r}")
    options = Options(precision, bool(return_logits), remove_padding)
    parameters = [parameter for parameter in model.parameters() if is_dense_float(parameter)]
    if any(select_weight_format(parameter.dtype, precision) for parameter in parameters):
        copy_mapped_weights(parameters)
    modules = [x for x in model.modules() if not isinstance(x, torch.jit.ScriptModule)]
    for module in modules:
        if not has_foreign_forward(module):
            remove_patch(vars(module))  # that of an earlier call
            if patch_type := _select_patch_type(module, precision):
                patch_type(module, options).install()
    for module in modules:
        _protect_head(module, options)
    _log_patches(modules)
    return model


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if not tensor.is_cpu:
            raise ValueError(
                f"model must be on the CPU, but {name} is on the device {tensor.device}; load it"
                " there, or call model.cpu()"
            )


def _select_patch_type(module: nn.Module, precision: str) -> type[Patch] | None:
    if type(module) is nn.Linear:
        return LinearPatch if is_weight_profitable(module, precision) else None
    if type(module) is nn.Embedding:
        return EmbeddingPatch if module.weight.numel() >= MIN_TABLE_SIZE else None
    if architecture := find_architecture(module, "Model"):
        return DecoderPatch if isinstance(architecture, DecoderArchitecture) else EncoderPatch
    if isinstance(find_architecture(module, "ForCausalLM"), DecoderArchitecture):
        return CausalLmPatch
    if find_architecture(module, "RMSNorm") and is_rmsnorm_verified(module.__class__):
        return NormPatch
    return _PATCH_TYPES.get(type(module))


def _list_stacks(modules: Iterable[nn.Module]) -> list[StackPatch]:
    return [patch for patch in map(get_patch, modules) if isinstance(patch, StackPatch)]


def _protect_head(module: nn.Module, options: Options) -> None:
    """If `module` contains a base model, make sure that it reads no position that is skipped."""
    if get_patch(module) or not (stacks := _list_stacks(module.modules())):
        return
    if get_known_task(module) and not has_foreign_forward(module):
        architecture = find_architecture(module, "ForSequenceClassification")
        patch_type = ClassifierPatch if isinstance(architecture, EncoderArchitecture) else HeadPatch
        patch_type(module, options).install()
    elif options.remove_padding is None and may_read_padding(module):
        logger.info(
            "%s may read padded positions, so they are computed; if it does not, pass"
            " remove_padding=True",
            type(module).__name__,
        )
        for stack in stacks:
            stack.keep_padding()


def _log_patches(modules: Iterable[nn.Module]) -> None:
    counts: Counter[str] = Counter()
    for module in modules:
        patch, class_name = get_patch(module), type(module).__name__
        try:
            if isinstance(patch, StackPatch | CausalLmPatch):
                patch.get_verification()
        except UnsupportedError as error:
            logger.warning("%s keeps its original forward: %s", class_name, error)
        else:
            is_wrapper = type(patch) in (HeadPatch, ClassifierPatch)
            counts[class_name] += patch is not None and not is_wrapper
    summary = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    logger.info("accelerate replaced the forward of %s", summary or "no module")
