"""Describes the machine, and measures its peak FLOP/s and memory bandwidth."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from . import BACKENDOPS, CACHE_DIRECTORY, ROOT
from .worker_process import build_environment, start_pinned_process

Limits = dict[str, Any]
"""`flops` is the float32 FMA peak, and `copy` maps a working set's size to bytes per second.

A CPU also has `read`, its memory read bandwidth, and the peak FLOP/s of any `bfloat16` and `int8`
dot-product instructions.
"""

ISA_VARIABLE = "BACKENDOPS_CPU_ISA"
_SETTING_PREFIXES = (
    "OMP_",
    "GOMP_",
    "OPENBLAS_",
    "MKL_",
    "ATEN_",
    "ONEDNN_",
    "NPY_",
    "XLA_",
    "BACKENDOPS_",
)
_GPU_COPY_SCRIPT = """
import json, torch
x, y = torch.ones(2, 1 << 28, device="cuda")
start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
def time_copy():
    start.record(); y.copy_(x); stop.record(); stop.synchronize()
    return start.elapsed_time(stop) / 1000
size = 2 * x.nbytes
print(json.dumps({"flops": 0, "copy": {size: size / min(time_copy() for _ in range(20))}}))
"""


def describe_machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = cpu.get("model name", platform.machine())
    if "cpu family" in cpu:
        name += f" (family {cpu['cpu family']}, model {cpu['model']})"
    return {
        "processor": name,
        "cores": len(os.sched_getaffinity(0)),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "settings": {
            key: value for key, value in os.environ.items() if key.startswith(_SETTING_PREFIXES)
        },
    }


def restrict_to_avx2() -> None:
    """Set each library's environment variable that disables AVX-512 in child processes."""
    features = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    # XLA delegates matmuls and reductions to YNNPACK, which ignores the ISA cap, so disable it.
    xla_flags = "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type="
    os.environ |= {
        ISA_VARIABLE: "avx2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "NPY_DISABLE_CPU_FEATURES": ",".join(x for x in features if "AVX512" in x or x == "X86_V4"),
        "OPENBLAS_CORETYPE": "Haswell",
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {xla_flags}".strip(),
    }


def get_commit() -> str:
    """Return the checkout's commit hash, or "" outside a git checkout."""
    command = ["git", "-C", str(ROOT), "rev-parse", "--short", "HEAD"]
    if not shutil.which("git"):
        return ""
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def get_background_cpu_seconds() -> float:
    """Return the CPU seconds per core used by all but this process and its exited children."""
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    lines = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    busy_ticks = sum(int(ticks) for line in lines if line[0] in cores for ticks in line[1:4])
    return (busy_ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])) / len(cores)


def measure_limits(backend: str, threads: int, previous: Limits | None = None) -> Limits:
    """Measure the hardware limits, and return the maximum of each and its `previous` value."""
    command = (
        [sys.executable, "-c", _GPU_COPY_SCRIPT]
        if backend == "gpu"
        else [_compile_limits_program()]
    )
    child_environment = build_environment(BACKENDOPS, backend, threads) | {"OMP_PROC_BIND": "true"}
    process = start_pinned_process(command, threads, env=child_environment, stdout=subprocess.PIPE)
    output, _ = process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    limits = json.loads(output)
    previous = previous or limits
    limits = {
        **{name: max(x, previous[name]) for name, x in limits.items() if name != "copy"},
        "copy": {size: max(rate, previous["copy"][size]) for size, rate in limits["copy"].items()},
    }
    _get_limits_path(backend, threads).write_text(json.dumps(limits))
    return limits


def load_limits(backend: str, threads: int) -> Limits:
    """Return the cached limits, or measure them if there are none."""
    path = _get_limits_path(backend, threads)
    return json.loads(path.read_text()) if path.exists() else measure_limits(backend, threads)


def _get_limits_path(backend: str, threads: int) -> Path:
    suffix = f"-{isa}" if (isa := os.environ.get(ISA_VARIABLE)) else ""
    return CACHE_DIRECTORY / f"limits-{'gpu' if backend == 'gpu' else threads}{suffix}.json"


def _compile_limits_program() -> str:
    source, program = Path(__file__).with_name("limits.c"), CACHE_DIRECTORY / "limits"
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
    flags += ["-mno-avx512f"] * (os.environ.get(ISA_VARIABLE) == "avx2")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run([*compiler, *flags, source, "-o", program], check=True)
    return str(program)
