from collections.abc import Iterable

from .tensor import Tensor

def reduce(name: str, x: Tensor, axis: int | Iterable[int] | None, keepdims: bool) -> Tensor: ...
