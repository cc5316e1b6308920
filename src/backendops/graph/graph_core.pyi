from typing import Self

from .backward_context import BackwardContext
from .tensor import Operand, Tensor

class GraphCore:
    ops: list[BackwardContext]
    def __enter__(self) -> Self: ...
    def __exit__(self, error_type: object, error: object, traceback: object) -> None: ...
    def backward(self, y: Tensor, grad: Operand | None = None) -> None: ...
