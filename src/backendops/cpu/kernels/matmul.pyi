from ...backend import Array

def gemm(
    a: Array,
    b: Array,
    c: Array | None,
    alpha: float,
    beta: float,
    activation: str | None,
    out: Array,
) -> None: ...
def pack_panels(b: Array) -> Array: ...
def transpose_panels(panels: Array, k: int, n: int) -> Array: ...
