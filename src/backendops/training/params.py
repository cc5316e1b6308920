"""Validation and in-place assignment of parameter collections."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from numpy.typing import NDArray

from ..backend.graph_interface import require_writable
from ..graph import Tensor
from .signals import call_with_signals_deferred

Params: TypeAlias = Iterable[Tensor] | Mapping[str, Tensor]


def list_distinct_tensors(params: Params, *, allow_empty: bool = False) -> list[Tensor]:
    """Return the tensors in order. A tied tensor appears once."""
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise TypeError(f"params must be a list or dict of Tensors, got a {type(params).__name__}")
    items = list(params.items() if isinstance(params, Mapping) else enumerate(params))
    for key, param in items:
        if not isinstance(param, Tensor):
            raise TypeError(f"params[{key!r}] must be a Tensor, got {type(param).__name__}")
    if not items and not allow_empty:
        raise ValueError("params must hold at least one Tensor")
    return list(dict.fromkeys(param for _, param in items))


def check_named_params(params: Mapping[str, Tensor]) -> None:
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise TypeError("params must be a dict of Tensors whose keys are strings")
    list_distinct_tensors(params)


def overwrite_params(values: Mapping[Tensor, NDArray[Any]]) -> None:
    """Assign new values to the parameters in place, atomically, and clear their gradients."""
    staged = []
    for param, value in values.items():
        backend, destination = param.backend, param.get_writable_data()
        require_writable(
            backend, param.name or "a parameter", destination, param.shape, param.dtype
        )
        staged.append((param, destination, backend.asarray(value)))

    def assign_values() -> None:
        for param, destination, value in staged:
            destination[...] = value
            param.grad = None

    call_with_signals_deferred(assign_values)
