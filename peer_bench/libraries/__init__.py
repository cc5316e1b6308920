"""One module per library, with an idiomatic implementation of each workload that it supports.

A module has `describe()`, and `prepare(workload)`, which returns a `backendops.bench.Call`. Those
that run on a GPU also have `time_with_events(function)`, and some have `measure_device_memory`.
"""

import os
from collections.abc import Iterable
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

from backendops.bench import Call, measure_call

from .. import BACKENDOPS

DEVICE = os.environ.get("PEER_BENCH_DEVICE", "cpu")
THREAD_COUNT = int(os.environ.get("PEER_BENCH_THREADS", "1"))
"""`build_environment` sets both variables for each worker process."""


class Library(NamedTuple):
    module: str
    title: str
    required_modules: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ("float32",)
    """Workloads at any other precision are skipped."""


_FLOAT_PRECISIONS, _LOW_PRECISIONS = ("float32", "bfloat16"), ("bfloat16", "int8")
_JOB_MODULES = "torch", "transformers", "peft", "sentence_transformers"
_COMPILED_TITLE = "tuned transformers, compiled"
LIBRARIES = {
    BACKENDOPS: Library("backendops_adapter", "backendops", (), (*_FLOAT_PRECISIONS, "int8")),
    "torch": Library("torch_eager", "PyTorch", ("torch",), _FLOAT_PRECISIONS),
    "compile": Library("torch_compile", "torch.compile", ("torch",), _FLOAT_PRECISIONS),
    "graphs": Library(
        "torch_graphs", "torch.compile in a CUDA graph", ("torch",), _FLOAT_PRECISIONS
    ),
    "flash": Library("torch_flash", "PyTorch's flash attention", ("torch",), ("bfloat16",)),
    "jax": Library("jax_jit", "jax.jit", ("jax",)),
    "ort": Library("onnx_runtime", "ONNX Runtime", ("onnxruntime", "onnx"), ("float32", "int8")),
    "numpy": Library("numpy_eager", "NumPy"),
    "openvino": Library("open_vino", "OpenVINO", ("openvino",), _FLOAT_PRECISIONS),
    "ct2": Library("c_translate", "CTranslate2", ("ctranslate2",), ("int8",)),
    "llama": Library("llama_cpp", "llama.cpp", ("llama_cpp", "gguf"), _LOW_PRECISIONS),
    "stock": Library("transformers_stock", "stock transformers", _JOB_MODULES),
    "tuned": Library("transformers_tuned", "tuned transformers", _JOB_MODULES),
    "tuned-compile": Library("transformers_compile", _COMPILED_TITLE, _JOB_MODULES),
    "tuned-bfloat16": Library(
        "transformers_compile", f"{_COMPILED_TITLE} with autocast", _JOB_MODULES, ("bfloat16",)
    ),
}
JOB_PEERS = ["stock", "tuned", "tuned-compile", "tuned-bfloat16"]  # each has one precision
COMPILED_PEERS = ["compile", "graphs", "tuned-compile", "tuned-bfloat16"]
PEERS = [name for name in LIBRARIES if name != BACKENDOPS]
CPU_PEERS = [name for name in PEERS if name not in ("graphs", "flash")]
QUICK_PEERS = [name for name in PEERS if name not in COMPILED_PEERS]
SWEEP_PEERS = ["torch", "jax", "ort", "numpy"]  # the other peers run only full models
TENSOR_PEERS = ["torch", "compile"]  # the alternatives to backendops.torch in a PyTorch program
AVX2_PEERS = ["torch", "compile", "jax", "numpy"]  # these have an AVX2-only mode
GPU_PEERS = ["torch", "compile", "graphs", "flash"]


class UnsupportedWorkloadError(Exception):
    """The library cannot run the workload, such as a backward pass without autodiff."""


def select_fastest(calls: Iterable[Call]) -> Call:
    """Return the fastest of several implementations of one workload."""

    def measure_seconds(call: Call) -> float:
        call.run()
        return min(measure_call(call, 0.1) for _ in range(2))

    return min(calls, key=measure_seconds)


def describe_job_libraries() -> dict[str, str]:
    """Return the versions that JOB_PEERS share, without the seconds that an import takes."""
    versions = {name: version(name) for name in _JOB_MODULES}
    return {"version": versions.pop("transformers"), **versions}


def is_installed(name: str) -> bool:
    return all(map(find_spec, LIBRARIES[name].required_modules))


def get_title(name: str) -> str:
    return LIBRARIES[name].title if name in LIBRARIES else name
