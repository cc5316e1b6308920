from numpy.typing import DTypeLike

from .arguments import Array, Shape
from .base import BackendBase

def require_writable(
    backend: BackendBase, name: str, x: Array, shape: Shape, dtype: DTypeLike
) -> None: ...
