"""backendops, on the backend that BACKENDOPS_BACKEND names."""

from collections.abc import Callable
from typing import Any

import numpy as np

import backendops as bo
from asv_bench.workloads import TrainingStep, prepare_training_step
from backendops import bench
from backendops.bench import Call

from ..gpu_workloads import GpuWorkload
from ..jobs import Job
from ..pretrained_models import MiniLMInference, SmolLMGeneration
from ..workloads import BiLSTM, InterleavedCalls, MulChain, PreparedLayers, TorchCase
from . import backendops_gpu, backendops_jobs

measure_device_memory = backendops_gpu.measure_device_memory


def describe() -> dict[str, Any]:
    return {"version": bo.__version__, **bo.get_backend().describe()}


def time_with_events(function: Callable[[], None]) -> float:
    from cupy import cuda

    start, stop = cuda.Event(), cuda.Event()
    start.record()
    function()
    stop.record()
    stop.synchronize()
    return cuda.get_elapsed_time(start, stop) / 1000


def prepare(workload: Any) -> Call:
    if isinstance(workload, GpuWorkload):
        return backendops_gpu.prepare(workload)
    match workload:
        case Job():
            return backendops_jobs.prepare(workload)
        case TorchCase():
            from . import backendops_torch  # the other workloads run without PyTorch

            return backendops_torch.prepare(workload)
        case TrainingStep():
            return prepare_training_step(workload)
        case MiniLMInference():
            model = workload.model_class(precision=workload.precision)
            ids = workload.generate_inputs()
            mask = np.ones_like(ids)
            return Call(lambda: model.embed(ids, mask), lambda embeddings: [embeddings])
        case SmolLMGeneration():
            return _prepare_generation(workload)
        case PreparedLayers():
            return _prepare_layers(workload)
        case BiLSTM():
            return _prepare_bilstm(workload)
        case InterleavedCalls():
            return _prepare_interleaved(workload)
        case MulChain():
            return _prepare_chain(workload)
    return bench.prepare(workload)


def _prepare_generation(workload: SmolLMGeneration) -> Call:
    model = workload.model_class(precision=workload.precision)
    cached_ids, input_ids, scored_ids = workload.generate_inputs()
    start, count, prompts = len(cached_ids), workload.call_count, [input_ids] * workload.batch
    cache = model.new_cache(start + len(input_ids) + count, workload.batch)
    if cached_ids:
        model.prefill([cached_ids] * workload.batch, cache)

    def read_results(tokens: list[int]) -> list[Any]:
        if not workload.is_decode:
            return workload.collect_results(tokens, model.logits(scored_ids))
        scoring_cache = model.new_cache(len(scored_ids))
        decode = model.build_decoder(scoring_cache)
        rows = [
            decode(np.array([ids]), scoring_cache.lengths)[0]
            for ids in workload.split_scored_ids(scored_ids)
        ]
        return workload.collect_results(tokens, np.concatenate(rows))

    return Call(
        lambda: [x for _, x in model.resume_batch(prompts, count, cache, start)], read_results
    )


def _prepare_layers(workload: PreparedLayers) -> Call:
    backend, (a, weights) = bo.get_backend(), workload.generate_inputs()
    a, options = backend.asarray(a), workload.case.options
    layers = [backend.prepare_gemm(*map(backend.asarray, pair), **options) for pair in weights]
    return Call(
        lambda: [layer(a) for layer in layers],
        lambda results: [*map(backend.to_numpy, results)],
        backend.synchronize,
    )


def _prepare_bilstm(workload: BiLSTM) -> Call:
    backend, lengths = bo.get_backend(), workload.lengths
    x, dy, *params = workload.generate_inputs()
    x, *params = leaves = [bo.Tensor(array, requires_grad=True) for array in (x, *params)]
    dy = backend.asarray(dy)

    def run_direction(w_in: bo.Tensor, w_hidden: bo.Tensor, bias: bo.Tensor, reverse: bool) -> Any:
        return bo.lstm(x, w_hidden, lengths=lengths, reverse=reverse, projection=(w_in, bias))[0]

    def run() -> bo.Tensor:
        for leaf in leaves:
            leaf.grad = None
        with bo.Graph() as graph:
            y = bo.concat([run_direction(*params[:3], False), run_direction(*params[3:], True)], -1)
        graph.backward(y, dy)
        return y

    def read_results(y: bo.Tensor) -> list[Any]:
        return [y.numpy(), *(backend.to_numpy(leaf.grad) for leaf in leaves)]

    return Call(run, read_results, backend.synchronize)


def _prepare_interleaved(workload: InterleavedCalls) -> Call:
    backend = bo.get_backend()
    norm_case = bench.cases.add_layernorm((workload.rows, workload.width))
    x, residual, gamma, beta = norm_case.generate_inputs()
    _, weight = bench.cases.gemm(1, workload.width, workload.width).generate_inputs()

    def run() -> Any:
        y = x @ weight if workload.run_matmul else x
        return backend.add_layernorm(y, residual, gamma, beta)[0] if workload.run_layernorm else y

    return Call(run, lambda y: [y])


def _prepare_chain(workload: MulChain) -> Call:
    x, scale = (
        bo.Tensor(np.ones(workload.shape, np.float32), requires_grad=True) for _ in range(2)
    )

    def run() -> bo.Tensor:
        x.grad = scale.grad = None
        with bo.Graph() as graph:
            y = x
            for _ in range(workload.depth):
                y = y * scale
            loss = y.sum()
        graph.backward(loss)
        return loss

    return Call(run, lambda loss: [loss.numpy()])
