from typing import Any

class KernelHook:
    def __new__(cls, path: str) -> Any: ...  # it stands for a method
