from collections.abc import Sequence

from ...backend import Array

def concat(arrays: Sequence[Array], axis: int, out: Array) -> list[tuple[Array, int]]: ...
