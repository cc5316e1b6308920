"""Measures workloads in every library, in interleaved rounds."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from statistics import median
from typing import Any

from asv_bench.workloads import FIRST_GRADIENT_SCRIPT, TrainingStep, append_precision
from backendops.bench import Case

from . import BACKENDOPS
from .comparison import find_mismatch
from .jobs import Job
from .libraries import JOB_PEERS, LIBRARIES, TENSOR_PEERS, describe_job_libraries
from .pretrained_models import BYTES_PER_WEIGHT, PretrainedWorkload, SmolLMGeneration
from .results import ResultRow
from .worker_process import WorkerError, WorkerProcess, build_environment, start_pinned_process
from .workloads import (
    BiLSTM,
    InterleavedCalls,
    PreparedLayers,
    ScalingPair,
    TorchCase,
    get_precision,
)

LINEAR_SCALING = "Linear scaling"
FIRST_GRADIENT_SCRIPTS = {
    BACKENDOPS: FIRST_GRADIENT_SCRIPT,
    "torch": """
import torch
x, w = (torch.ones(64, 64, requires_grad=True) for _ in range(2))
torch.layer_norm(x @ w + x, (64,), w[0], w[1]).sum().backward()
""",
    "jax": """
import jax, numpy as np
x = w = np.ones((64, 64), np.float32)
loss = lambda x, w: (jax.nn.standardize(x @ w + x) * w[0] + w[1]).sum()
jax.block_until_ready(jax.jit(jax.grad(loss, (0, 1)))(x, w))
""",
}


@contextmanager
def _record_failure(row: ResultRow, name: str) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        row.failures[name] = str(error)


def _find_mismatches(samples: dict[str, Any], workload: Any) -> dict[str, str]:
    """Return how each library's `samples` differ from backendops', if they do."""
    return {
        name: mismatch
        for name, peer_samples in samples.items()
        if BACKENDOPS in samples
        and (mismatch := find_mismatch(samples[BACKENDOPS], peer_samples, workload))
    }


class BenchmarkSession:
    """One worker process per library at one thread count. Each `measure_*` returns a result row."""

    def __init__(
        self,
        peers: list[str],
        backend: str,
        threads: int,
        rounds: int,
        seconds: float,
        prepare_timeout: float | None,
    ) -> None:
        self.backend, self.threads = backend, threads
        self.rounds, self.seconds, self.prepare_timeout = rounds, seconds, prepare_timeout
        self.job_peers = [name for name in JOB_PEERS if name in peers]
        self.workers = {
            name: WorkerProcess(name, backend, threads)
            for name in [BACKENDOPS, *peers]
            if name not in JOB_PEERS
        }
        self.references: dict[PretrainedWorkload, Any] = {}

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()

    def describe_libraries(self) -> dict[str, Any]:
        for worker in self.workers.values():
            worker.send("describe")
        libraries = {name: worker.receive() for name, worker in self.workers.items()}
        return libraries | ({"transformers": describe_job_libraries()} if self.job_peers else {})

    def prepare(
        self, workload: Any, peers_use_float32: bool = False
    ) -> tuple[ResultRow, list[WorkerProcess]]:
        """Build and run `workload` once in each library, and compare the results.

        Returns the row and the workers that support the workload. With `peers_use_float32`, the
        peers run a low-precision workload in float32.
        """
        row = ResultRow(workload.name, self.threads, flops=workload.flops, bytes=workload.bytes)
        row.precision = get_precision(workload)
        row.is_read_bound = isinstance(workload, SmolLMGeneration | PreparedLayers)
        if (
            row.precision == "bfloat16"
            and not isinstance(workload, SmolLMGeneration)
            and self._lacks_bfloat16
        ):
            # Peers would emulate bfloat16, many times slower. llama.cpp is exempt: like backendops,
            # it only converts bfloat16 weights to float32.
            peers_use_float32 = True
        row.peers_use_float32 = peers_use_float32
        peer_workload = replace(workload, precision="float32") if peers_use_float32 else workload
        own_worker, *peers = self.workers.values()
        if isinstance(workload, TorchCase):
            peers = [worker for worker in peers if worker.name in TENSOR_PEERS]
        samples = {}
        # Peers compile concurrently. On the CPU, backendops runs afterwards to avoid contention.
        stages = [[*peers, own_worker]] if self.backend == "gpu" else [peers, [own_worker]]
        if isinstance(workload, PretrainedWorkload | BiLSTM):
            # Peers time several implementations of these to select one, so each runs alone.
            stages = [[worker] for worker in (*peers, own_worker)]
        for stage in stages:
            for worker in stage:
                worker.send("prepare", workload if worker is own_worker else peer_workload)
            for worker in stage:
                with _record_failure(row, worker.name):
                    if (response := worker.receive(self.prepare_timeout)) is not None:
                        samples[worker.name] = response
        row.mismatches = _find_mismatches(samples, workload)
        return row, [worker for name, worker in self.workers.items() if name in samples]

    def measure_time(self, workload: Any, peers_use_float32: bool = False) -> ResultRow:
        row, workers = self.prepare(workload, peers_use_float32)
        if (
            isinstance(workload, PretrainedWorkload)
            and workload.precision != "float32"
            and BACKENDOPS not in row.failures
        ):
            expected, row.metric = self._get_reference_result(workload.reference), workload.metric
            row.errors = {
                x.name: workload.compute_error(expected, x.request("get_model_result"))
                for x in workers
            }
        self._run_rounds(row, {x.name: partial(self._sample_time, x) for x in workers})
        call_count = getattr(workload, "call_count", 1)
        row.values = {name: seconds / call_count for name, seconds in row.values.items()}
        return row

    def measure_jobs(self, variants: list[Job]) -> list[ResultRow]:
        """Measure our `variants` of one job and its peers, each in a new process.

        Returns one row for each variant. A peer is measured once, and is in every row whose
        precision is not higher than its own.
        """
        job = variants[0].reference
        peer_jobs = self.select_job_peers(job)
        jobs = peer_jobs | {variant.name: variant for variant in variants}
        stages = [jobs]
        if job.is_large and "stock" in jobs:  # all the processes together would need over 20 GB
            stages = [{"stock": job}, {name: x for name, x in jobs.items() if name != "stock"}]
        measured, samples, results = ResultRow(job.title, self.threads), {}, {}
        for stage in stages:
            self._measure_job_stage(stage, measured, samples, results)
        if (expected := results.pop("stock", None)) is not None:
            measured.errors = {name: job.compute_error(expected, x) for name, x in results.items()}
        rows = []
        for variant in variants:
            is_float32 = variant.precision == "float32"
            peers = [x for x in peer_jobs if jobs[x].precision == "float32" or not is_float32]
            keys = {BACKENDOPS: variant.name} | {name: name for name in peers}
            row = ResultRow(variant.name, self.threads, flops=job.flops, metric=job.metric)
            row.precision = variant.precision
            for field in ("values", "failures", "errors", "peak_bytes"):
                source = getattr(measured, field)
                setattr(row, field, {x: source[key] for x, key in keys.items() if key in source})
            own_samples = {x: samples[key] for x, key in keys.items() if key in samples}
            row.mismatches = _find_mismatches(own_samples, variant)
            rows.append(row)
        return rows

    def select_job_peers(self, job: Job) -> dict[str, Job]:
        """Return each peer that runs `job`, with the job at that peer's precision."""
        return {
            name: replace(job.reference, precision=precision)
            for name in self.job_peers
            if name == "stock" or job.has_tuned_script
            if (precision := LIBRARIES[name].precisions[0]) == "float32" or not self._lacks_bfloat16
        }

    def _measure_job_stage(
        self,
        jobs: dict[str, Job],
        row: ResultRow,
        samples: dict[str, Any],
        results: dict[str, Any],
    ) -> None:
        """Time `jobs` in interleaved rounds, and add to the other arguments under the same keys."""
        workers = {
            key: WorkerProcess(key if key in JOB_PEERS else BACKENDOPS, self.backend, self.threads)
            for key in jobs
        }
        with ExitStack() as stack:
            for key, worker in workers.items():  # imports and loading run concurrently
                stack.callback(worker.close)
                worker.send("build", jobs[key])
            for key, worker in workers.items():
                with _record_failure(row, key):
                    worker.receive(self.prepare_timeout)
            for key in [x for x in workers if x not in row.failures]:
                with _record_failure(row, key):
                    workers[key].send("warm_up", jobs[key])
                    samples[key] = workers[key].receive(self.prepare_timeout)
                    results[key] = workers[key].request("get_model_result")
            samplers = {x: partial(self._sample_time, workers[x]) for x in workers if x in results}
            self._run_rounds(
                row, samplers, min(self.rounds, *(x.max_rounds for x in jobs.values()))
            )
            for key in workers.keys() - row.failures.keys():
                row.peak_bytes[key] = workers[key].request("get_peak_memory")

    @cached_property
    def _lacks_bfloat16(self) -> bool:
        kernel_build = self.workers[BACKENDOPS].request("describe").get("bfloat16 products")
        return kernel_build is not None and not kernel_build.endswith("_bf16")

    def _get_reference_result(self, workload: PretrainedWorkload) -> Any:
        if workload not in self.references:
            with closing(WorkerProcess(BACKENDOPS, self.backend, self.threads)) as worker:
                worker.request("prepare", workload)
                self.references[workload] = worker.request("get_model_result")
        return self.references[workload]

    def measure_loaded_memory(self, workload: PretrainedWorkload) -> ResultRow:
        with closing(WorkerProcess(BACKENDOPS, self.backend, self.threads)) as worker:
            samplers = {
                BACKENDOPS: partial(worker.request, "measure_loaded_memory", workload),
                "Packed weights": lambda: (
                    workload.weight_count * BYTES_PER_WEIGHT[workload.precision]
                ),
            }
            name = append_precision(f"Loaded {workload.title}", workload.precision)
            row = ResultRow(name, self.threads, unit="bytes")
            return self._run_rounds(row, samplers, rounds=1)

    def measure_step_memory(self, workload: TrainingStep) -> ResultRow:
        samplers = {
            name: partial(self._sample_added_memory, name, workload)
            for name in self._filter_libraries([BACKENDOPS, "torch"])
        }
        row = ResultRow(f"Peak memory added: {workload.name}", self.threads, unit="bytes")
        return self._run_rounds(row, samplers, rounds=1)

    def measure_loss_memory(self, case: Case) -> ResultRow:
        """Measure the memory that a `linear_cross_entropy` case adds, besides its gradients."""
        x, weight, _ = case.operands
        samplers = {
            BACKENDOPS: partial(self._sample_added_memory, BACKENDOPS, case),
            "All logits": lambda: 4 * x.shape[0] * weight.shape[0],
        }
        row = ResultRow(f"Peak memory added: {case.name}", self.threads, unit="bytes")
        return self._run_rounds(row, samplers, rounds=1)

    def measure_device_memory(self, workload: TrainingStep) -> ResultRow:
        def sample_memory(worker: WorkerProcess) -> int:
            worker.send("measure_device_memory", workload)
            return worker.receive(self.prepare_timeout)

        names = self._filter_libraries([BACKENDOPS, "torch", "compile"])
        row = ResultRow(f"Device memory: {workload.name}", self.threads, unit="bytes")
        samplers = {name: partial(sample_memory, self.workers[name]) for name in names}
        return self._run_rounds(row, samplers, rounds=1)

    def measure_time_scaling(self, workload: ScalingPair) -> ResultRow:
        """Time the scaled workload against the baseline's time multiplied by their FLOP ratio."""
        scale = workload.scaled.flops / workload.baseline.flops
        with closing(WorkerProcess(BACKENDOPS, self.backend, self.threads)) as baseline:
            baseline.request("prepare", workload.baseline)
            self.workers[BACKENDOPS].request("prepare", workload.scaled)
            samplers = {
                BACKENDOPS: partial(self._sample_time, self.workers[BACKENDOPS]),
                LINEAR_SCALING: lambda: scale * self._sample_time(baseline),
            }
            return self._run_rounds(ResultRow(f"Time: {workload.name}", self.threads), samplers)

    def measure_memory_scaling(self, workload: ScalingPair) -> ResultRow:
        samplers = {
            BACKENDOPS: partial(self._sample_added_memory, BACKENDOPS, workload.scaled),
            LINEAR_SCALING: lambda: (
                10 * self._sample_added_memory(BACKENDOPS, workload.baseline) + workload.extra_bytes
            ),
        }
        row = ResultRow(f"Memory: {workload.name}", self.threads, unit="bytes")
        return self._run_rounds(row, samplers, rounds=1)

    def measure_startup(self, name: str) -> ResultRow:
        samplers = {
            x: partial(self._sample_startup_time, x)
            for x in self._filter_libraries(FIRST_GRADIENT_SCRIPTS)
        }
        return self._run_rounds(ResultRow(name, self.threads), samplers)

    def measure_interleaved(self, workload: InterleavedCalls) -> ResultRow:
        def sample_time(part: InterleavedCalls) -> float:
            self.workers[BACKENDOPS].request("prepare", part)
            return self._sample_mean_time(self.workers[BACKENDOPS])

        parts = replace(workload, run_matmul=False), replace(workload, run_layernorm=False)
        samplers = {
            BACKENDOPS: lambda: sample_time(workload),
            "Sum of parts": lambda: sum(map(sample_time, parts)),
        }
        name = f"NumPy's @ interleaved with add_layernorm, {workload.rows}x{workload.width}"
        return self._run_rounds(ResultRow(name, self.threads), samplers)

    def measure_contention(self, workload: TrainingStep) -> ResultRow:
        with (
            closing(WorkerProcess(BACKENDOPS, self.backend, self.threads)) as contended,
            closing(WorkerProcess(BACKENDOPS, self.backend, 1)) as single_threaded,
            subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process,
        ):

            def sample_contended_time() -> float:
                busy_process.send_signal(signal.SIGCONT)
                seconds = self._sample_mean_time(contended)
                busy_process.send_signal(signal.SIGSTOP)
                return seconds

            try:
                busy_process.send_signal(signal.SIGSTOP)
                last_core = sorted(os.sched_getaffinity(0))[: self.threads][-1]
                os.sched_setaffinity(busy_process.pid, [last_core])
                contended.request("prepare", workload)
                single_threaded.request("prepare", workload)
                samplers = {
                    BACKENDOPS: sample_contended_time,
                    "One idle core": partial(self._sample_mean_time, single_threaded),
                }
                row = ResultRow(f"One core busy: {workload.name}", self.threads)
                return self._run_rounds(row, samplers)
            finally:
                busy_process.kill()

    def _sample_time(self, worker: WorkerProcess) -> float:
        worker.send("measure_time", self.seconds, 5)
        return worker.receive(self.prepare_timeout)

    def _sample_added_memory(self, name: str, workload: Any) -> int:
        with closing(WorkerProcess(name, self.backend, self.threads)) as worker:
            worker.request("prepare", workload)
            return worker.request("measure_added_memory")

    def _sample_mean_time(self, worker: WorkerProcess) -> float:
        """Take one long sample, because a median of short ones would hide scheduler stalls."""
        return worker.request("measure_time", 10 * self.seconds, 1)

    def _filter_libraries(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.workers]

    def _sample_startup_time(self, name: str) -> float:
        child_environment = build_environment(name, self.backend, self.threads)
        start = time.perf_counter()
        command = [sys.executable, "-c", FIRST_GRADIENT_SCRIPTS[name] + "print(flush=True)"]
        with start_pinned_process(
            command, self.threads, env=child_environment, stdout=subprocess.PIPE
        ) as child:
            if not child.stdout or not child.stdout.readline():
                raise WorkerError(f"the process exited with status {child.wait()}")
            return time.perf_counter() - start  # excludes interpreter shutdown

    def _run_rounds(
        self, row: ResultRow, samplers: dict[str, Callable[[], float]], rounds: int | None = None
    ) -> ResultRow:
        measurements: dict[str, list[float]] = {name: [] for name in samplers}
        for _ in range(rounds or self.rounds):
            for name in list(measurements):
                try:
                    measurements[name].append(samplers[name]())
                except WorkerError as error:
                    row.failures[name] = str(error)
                    del measurements[name]
        row.values |= {name: median(values) for name, values in measurements.items()}
        return row
