from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")

def call_as_segment(function: Callable[..., _Result], arguments: tuple[Any, ...]) -> _Result: ...
