from typing import final

from ..backend import Shape

@final
class Node:
    shape: Shape
    name: str | None
    needs_grad: bool
