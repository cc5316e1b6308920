"""Reads a module, and raises `UnsupportedError` where fused ops could differ from its forward."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from .patch import Patch, UnsupportedError

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TENSOR_TYPES = (Tensor, nn.Parameter)
# If the `kernels` package is installed, transformers wraps some methods with it.
_LIBRARY_PREFIXES = ("torch.", "transformers.", "kernels.", "peft.")
# Its hooks stay installed after one call with output_hidden_states, and are inactive in the others.
_OUTPUT_CAPTURING_MODULE = "transformers.utils.output_capturing"


def is_dense_float(tensor: object) -> bool:
    """Whether `tensor` is an ordinary CPU tensor of one of `DTYPES`."""
    return (
        type(tensor) in _TENSOR_TYPES
        and isinstance(tensor, Tensor)
        and tensor.is_cpu
        and tensor.dtype in DTYPES
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def is_library_function(function: Any) -> bool:
    """Whether a function or a method was defined by PyTorch, transformers or PEFT."""
    # A wrapper copies `__module__`, but not `__globals__`.
    source: str = getattr(function, "__globals__", {}).get("__name__", "")
    return source.startswith(_LIBRARY_PREFIXES)


def require_library_forward(module_type: Any) -> None:
    """Raise if the `forward` of one of those libraries' classes was replaced."""
    if not is_library_function(module_type.forward):
        raise UnsupportedError(f"{module_type.__name__}.forward was replaced")


def require_no_global_hooks() -> None:
    if _has_any_global_hook():
        raise UnsupportedError("a global module hook is registered")


def get_patch(module: nn.Module) -> Patch | None:
    forward = module.__dict__.get("forward")
    return forward if isinstance(forward, Patch) else None


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether `module.forward` is neither a patch nor the method, which a wrapper may restore."""
    forward = module.__dict__.get("forward")
    if forward is None or isinstance(forward, Patch):
        return False
    return forward != MethodType(type(module).forward, module)


def require_type(module: nn.Module, expected_type: Any) -> None:
    if type(module) is not expected_type:
        raise UnsupportedError(f"expected {expected_type}, got {type(module)}")


def require_unmodified(module: nn.Module, expected_type: Any) -> None:
    """Raise unless calling `module` runs the `forward` of `expected_type` and nothing else."""
    require_type(module, expected_type)
    if has_foreign_forward(module):
        raise UnsupportedError(f"the forward of a {expected_type.__name__} was replaced")
    if _has_hooks(module):
        raise UnsupportedError(f"a {expected_type.__name__} has a hook")


def is_unmodified(module: nn.Module, expected_type: Any) -> bool:
    """Whether `require_unmodified` and `require_library_forward` would both pass."""
    return (
        type(module) is expected_type
        and is_library_function(expected_type.forward)
        and not (has_foreign_forward(module) or _has_hooks(module))
    )


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or (module._forward_hooks and any(map(_is_user_hook, module._forward_hooks.values())))
    )


def _is_user_hook(hook: object) -> bool:
    return getattr(hook, "__module__", None) != _OUTPUT_CAPTURING_MODULE


def get_parameter(module: nn.Module, name: str) -> Any:
    """Return a parameter that our ops can read, or None if the module registered None."""
    parameter = module._parameters.get(name, "missing")
    if parameter is not None and not is_dense_float(parameter):
        raise UnsupportedError(
            f"{type(module).__name__}.{name} is not a dense CPU parameter of dtype float32,"
            " bfloat16 or float16"
        )
    return parameter


def get_submodule(module: nn.Module, path: tuple[str, ...]) -> Any:
    """`module.get_submodule`, without the cost of `nn.Module.__getattr__`."""
    submodule: Any = module
    for name in path:
        submodule = submodule._modules[name]
    return submodule
