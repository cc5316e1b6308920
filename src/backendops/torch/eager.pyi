from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

class AtenEquivalent:
    def __init__(
        self,
        function: Callable[..., Tensor | None],
        max_elements: int,
        max_contiguous_elements: int = 0,
        has_indices: bool = False,
    ) -> None: ...

class BackendMethod:
    def __init__(self, name: str, *keywords: str) -> None: ...

class Kernel:
    def __init__(
        self,
        compute: Callable[..., Any] | BackendMethod,
        run_upcast: Callable[[tuple[Any, ...]], Any] | None,
    ) -> None: ...
    def __call__(self, *args: Any) -> Any: ...
    def run_without_upcast(self, *args: Any) -> Any: ...

class EagerCall:
    def __init__(
        self,
        kernel: Kernel,
        aten: AtenEquivalent | dict[str, AtenEquivalent] | None,
        record: Callable[..., Any],
        dispatch: Callable[..., Any],
        setting_names: Sequence[str],
        result_count: int | None,
    ) -> None: ...
    def __call__(self, *args: Any) -> Any: ...

class CurrentSettings:
    @property
    def precision(self) -> str: ...

def is_traced() -> bool: ...
