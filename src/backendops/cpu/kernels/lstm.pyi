from ...backend import Array
from ...backend.lstm import GateNorm

def lstm(
    gates: Array,
    weight: Array,
    sizes: list[int],
    norm: GateNorm | None,
    hiddens: Array,
    cells: Array,
    bfloat16_gemm: object,
) -> None: ...
def lstm_grad(
    dhiddens: Array,
    dcell: Array,
    gates: Array,
    weight: Array,
    sizes: list[int],
    norm: GateNorm | None,
    cells: Array,
    dgates: Array,
    bfloat16_gemm: object,
) -> tuple[Array, Array] | None: ...
