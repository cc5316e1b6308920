"""One benchmark class per case of `bench.cases.every_op`."""

import re

from backendops import bench

from .common import BACKENDS, _BackendBenchmark

SIZES = {f"{rows}x{width}": (rows, width) for rows, width in [(16, 256), (256, 512), (2048, 1024)]}


def _get_cases(size: str) -> dict[str, bench.Case]:
    """Return the cases by size-independent name, such as "activate_relu", stable across commits."""
    word_pattern = re.compile(r"(?<!\S)(?!of |from )[a-z_]+(?!\S)")
    return {
        "_".join(word_pattern.findall(case.name)): case
        for case in bench.cases.every_op(*SIZES[size])
    }


def _make_benchmark_class(name: str, example: bench.Case) -> type:
    """The pass "forward" calls the Backend method, and "f+b" records and backpropagates a Graph."""
    passes = {
        "forward": {"graph": not bench.exists(example)},
        "f+b": {"graph": True, "backward": True},
    }
    passes = {key: flags for key, flags in passes.items() if bench.exists(example.using(**flags))}

    class Benchmarks(_BackendBenchmark):
        param_names = "pass", "size", "dtype", "backend"
        params = list(passes), list(SIZES), ["float32", "float64"], BACKENDS
        repeat = 5, 10, 1.0  # min samples, max samples, max seconds
        warmup_time = 0.03

        def setup(self, pass_name: str, size: str, dtype: str, backend: str) -> None:
            case = _get_cases(size)[name].using(**passes[pass_name], dtype=dtype)
            self.prepare(backend, lambda: bench.prepare(case))

        def time_call(self, *params: str) -> None:
            self.run()

        def peakmem_call(self, *params: str) -> None:
            self.run()

        # Smaller arrays are negligible relative to the interpreter's own memory.
        peakmem_call.params = list(passes)[-1:], list(SIZES)[-1:], ["float32"], BACKENDS

    return type(name, (Benchmarks,), {"__module__": __name__})


globals().update(
    {name: _make_benchmark_class(name, case) for name, case in _get_cases("16x256").items()}
)
