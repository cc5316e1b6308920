"""The table that `backendops bench` prints."""

from ..backend import Backend
from ..registry import use_backend
from .calls import exists, prepare
from .case import Case
from .cases import every_op, gemm
from .timing import format_rate, format_seconds, measure_call

_CELL_WIDTH = 24


def print_table(backends: dict[str, Backend], seconds: float = 0.05) -> bool:
    """Print each op's time and throughput, with a column for each of the named `backends`.

    Each cell is timed for `seconds`. Returns whether every op ran without an exception.
    """
    cases = []
    for case in every_op(512, 256):
        backward_case = case.using(graph=True, backward=True)
        cases.append(backward_case if exists(backward_case) else case)
    name_width = max(len(case.name) for case in cases)
    print("float32; f+b is forward and backward; matmul sizes are M x K x N")
    print(" " * name_width + "".join(name.rjust(_CELL_WIDTH) for name in backends))
    failures = []
    for case in cases:
        line = case.name.ljust(name_width)
        for name, backend in backends.items():
            try:
                line += _measure_cell(case, backend, seconds).rjust(_CELL_WIDTH)
            except Exception as error:  # an error in one plugin must not hide the others
                line += "fails".rjust(_CELL_WIDTH)
                failures.append(f"{name} fails on {case.name}: {error!r}")
        print(line, flush=True)
    if "cpu" in backends:
        _print_matmul_methods(seconds)
    for failure in failures:
        print(failure)
    return not failures


def _print_matmul_methods(seconds: float) -> None:
    from ..cpu.backend import CpuBackend

    cases = [gemm(size, size, size) for size in (256, 1024, 2048)]
    # Time the native GEMM first, because BLAS's idle threads spin after each call.
    columns = {
        method: [_measure_cell(case, CpuBackend(matmul=method), seconds) for case in cases]
        for method in ("tiles", "blas")
    }
    labels = ["BACKENDOPS_CPU_MATMUL", *(case.name for case in cases)]
    print("\ncpu's native GEMM (tiles) and BLAS")
    for label, *cells in zip(labels, *([name, *c] for name, c in columns.items()), strict=True):
        print(
            label.ljust(max(map(len, labels))) + "".join(cell.rjust(_CELL_WIDTH) for cell in cells)
        )


def _measure_cell(case: Case, backend: Backend, seconds: float) -> str:
    with use_backend(backend):
        call = prepare(case)
        call.run()
        call.synchronize()
        call_seconds = measure_call(call, seconds)
    return f"{format_seconds(call_seconds)} {format_rate(call_seconds, case.flops, case.bytes):>13}"
