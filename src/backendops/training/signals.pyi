from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

def call_with_signals_deferred(function: Callable[[], _T]) -> _T: ...
