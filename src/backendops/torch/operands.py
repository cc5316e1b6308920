"""Conversion of arguments to the types that an op's schema and the backend take."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from ..backend import PreparedGemm

Integers = Tensor | Sequence[Any] | np.ndarray[Any, Any]

HALF_DTYPES = (torch.bfloat16, torch.float16)

_handles: WeakKeyDictionary[PreparedGemm, int] = WeakKeyDictionary()
_layers: WeakValueDictionary[int, PreparedGemm] = WeakValueDictionary()


def needs_grad(x: object) -> bool:
    """Whether autograd will record an op on `x`."""
    return torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad


def convert_integers(x: Any) -> Any:
    """Return a list or a NumPy array of indices or booleans as a new tensor."""
    if x is None or isinstance(x, Tensor):
        return x
    if isinstance(x, np.ndarray):
        return torch.from_numpy(x.copy())
    is_empty = isinstance(x, Sequence) and not len(x)  # it would become float32
    return torch.tensor(x, dtype=torch.int64 if is_empty else None, device="cpu")


def call_upcast(function: Callable[..., Any], cast_count: int, *args: Any) -> Any:
    """Call `function` with half-precision tensors cast to float32.

    The first `cast_count` outputs are cast back, if the float operands all have one such dtype. As
    in PyTorch's type promotion, a 0-d operand counts only if all are 0-d.
    """
    operands = [x for x in args if isinstance(x, Tensor) and x.is_floating_point()]
    dtypes = {x.dtype for x in operands if x.ndim} or {x.dtype for x in operands}
    output = function(
        *[x.float() if isinstance(x, Tensor) and x.dtype in HALF_DTYPES else x for x in args]
    )
    if not cast_count or len(dtypes) != 1 or (dtype := dtypes.pop()) not in HALF_DTYPES:
        return output
    if type(output) is not tuple:
        return output.to(dtype)
    return (*[y if y is None else y.to(dtype) for y in output[:cast_count]], *output[cast_count:])


def replace_layers(args: tuple[Any, ...]) -> list[Any]:
    """Replace each `PreparedGemm` by its integer handle, as a schema has no type for an object."""
    # The call of `id` makes Dynamo guard on the layer's identity.
    return [_get_handle(x, id(x)) if isinstance(x, PreparedGemm) else x for x in args]


def _get_handle(layer: PreparedGemm, identity: int) -> int:
    # Random, so that a graph that another process compiled or exported matches no layer here.
    handle = _handles.setdefault(layer, secrets.randbits(62))
    _layers[handle] = layer
    return handle


# This is `torch.compiler.assume_constant_result`, which would take seconds to import Dynamo.
_get_handle._dynamo_marked_constant = True  # type: ignore[attr-defined]


def get_layer(layer: PreparedGemm | int) -> PreparedGemm:
    """Return the layer that a handle from `replace_layers` refers to. A layer is returned as is."""
    if isinstance(layer, PreparedGemm):
        return layer
    try:
        return _layers[layer]
    except KeyError:
        raise RuntimeError(
            "a traced graph refers to a PreparedGemm that does not exist in this process; hold a"
            " reference to the layer until the last forward and backward call"
        ) from None
