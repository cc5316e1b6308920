"""OpenVINO, on MiniLM's ONNX export, compiled for one shape and for latency."""

from typing import Any

import openvino as ov

from backendops.bench import Call

from ..pretrained_models import MiniLMInference
from . import THREAD_COUNT, UnsupportedWorkloadError
from .exports import download_minilm_onnx, make_minilm_inputs


def describe() -> dict[str, Any]:
    return {"version": ov.__version__.partition("-")[0]}


def prepare(workload: object) -> Call:
    if not isinstance(workload, MiniLMInference):
        raise UnsupportedWorkloadError
    core, is_bfloat16 = ov.Core(), workload.precision == "bfloat16"
    if is_bfloat16 and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise UnsupportedWorkloadError
    model, feed = core.read_model(download_minilm_onnx("model")), make_minilm_inputs(workload)
    model.reshape({name: list(x.shape) for name, x in feed.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if is_bfloat16 else "f32",
        "INFERENCE_NUM_THREADS": THREAD_COUNT,
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()

    def run() -> Any:
        return workload.pool_states(request.infer(feed, share_inputs=True, share_outputs=True)[0])

    return Call(run, lambda embeddings: [embeddings])
