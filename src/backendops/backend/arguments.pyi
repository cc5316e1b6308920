from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeAlias

# An array of the backend's `array_type`; as a public operand, also a Python number or list.
Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

def real(name: str, value: object, low: float = ..., high: float = ...) -> float:
    """`value` as a float from `low` to `high`."""

def integer(name: str, value: SupportsIndex, low: int = ..., high: int = ...) -> int:
    """`value` as an int from `low` to `high`."""

def integers(name: str, values: Any, low: int = ...) -> tuple[int, ...]:
    """One integer or several, none below `low`."""

def count(name: str, values: Sequence[object]) -> int:
    """The length of what should be a list."""

def choice(name: str, value: object, options: tuple[str, ...]) -> str: ...
def axis_index(name: str, axis: int, ndim: int) -> int:
    """`axis` counted from the front."""

def axis_indices(name: str, axes: int | Iterable[int], ndim: int) -> tuple[int, ...]:
    """One axis or several, each counted from the front."""

def broadcasts_to(shape: Shape, target: Shape) -> bool: ...
def common_shape(names: str, *shapes: Shape, what: str = "shapes") -> Shape:
    """The shape that `shapes` broadcast to. `names` has one word for each."""

def require_shape(name: str, x: Array, shape: Shape) -> None: ...
def require_broadcast(name: str, x: Array, shape: Shape) -> None: ...
def require_axes(name: str, x: Array, least: int) -> None: ...
