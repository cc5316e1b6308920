"""torch.compile, specialised to each shape, with constant weights frozen and packed."""

from typing import Any

import torch
import torch._inductor.config

from backendops.bench import Call

from ..gpu_workloads import GPT2Step, GpuWorkload
from ..pretrained_models import MiniLMInference
from ..workloads import PreparedLayers
from . import DEVICE, UnsupportedWorkloadError, torch_eager
from .torch_eager import describe, measure_device_memory, time_with_events
from .torch_ops import Function

__all__ = ["describe", "measure_device_memory", "prepare", "time_with_events"]

if DEVICE == "cuda":  # `--warm` shares the GPU, so its autotuning results must not be reused
    torch._inductor.config.autotune_local_cache = False


def prepare(workload: Any) -> Call:
    if DEVICE == "cuda" and not (isinstance(workload, GPT2Step) or _is_bandwidth_bound(workload)):
        # The other thresholds are against eager mode or a CUDA graph, and compilation is slow.
        raise UnsupportedWorkloadError
    torch.compiler.reset()
    has_constant_weights = (
        isinstance(workload, MiniLMInference | PreparedLayers)
        or getattr(workload, "op", None) == "prepare_gemm"
    )
    torch._inductor.config.freezing = has_constant_weights
    return torch_eager.prepare(workload, compile_function)


def _is_bandwidth_bound(workload: Any) -> bool:
    return not (isinstance(workload, GpuWorkload) or workload.flops or workload.bytes < 2**20)


def compile_function(function: Function) -> Function:
    return torch.compile(function, dynamic=False, fullgraph=True)
