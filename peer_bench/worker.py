"""The worker process of one library, which serves the requests of a `WorkerProcess`."""

import ctypes
import gc
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import backendops as bo
from backendops import bench

from .comparison import ResultSample, sample_result
from .jobs import Job
from .libraries import DEVICE, LIBRARIES, UnsupportedWorkloadError
from .pretrained_models import MiniLMInference, PretrainedWorkload
from .workloads import get_precision


class Worker:
    def __init__(self, name: str) -> None:
        self.library = import_module(f"peer_bench.libraries.{LIBRARIES[name].module}")
        self.precisions = LIBRARIES[name].precisions
        self.call: Any = None
        self.workload: Any = None
        self.model_result: Any = None
        # Freeing a large block raises glibc's mmap threshold, as in any long-running process.
        # Otherwise a case's page faults would depend on the cases before it.
        np.empty(31 << 20, np.uint8)

    def describe(self) -> dict[str, Any]:
        return self.library.describe()

    def prepare(self, workload: Any) -> list[ResultSample] | None:
        """Build and warm up `workload`. Return samples of its results, or None if unsupported."""
        return self.warm_up(workload) if self.build(workload) else None

    def build(self, workload: Any) -> bool:
        """Build the call of `workload`, and return whether the library supports it."""
        self.call = self.workload = self.model_result = None
        if DEVICE == "cuda":
            _free_device_memory()
        if get_precision(workload) in self.precisions:
            with suppress(UnsupportedWorkloadError):
                self.call = self.library.prepare(workload)
        return self.call is not None

    def warm_up(self, workload: Any) -> list[ResultSample]:
        """Run the call that was built for `workload`, and return samples of its results."""
        call = self.call
        results = call.read_results(call.run())
        samples = [sample_result(x) for x in results]
        self.model_result = results[0] if isinstance(workload, PretrainedWorkload | Job) else None
        del results
        if not isinstance(workload, Job):  # a job takes seconds, and its first run is the warm-up
            call.run()
        call.synchronize()
        self.workload = workload
        return samples

    def get_model_result(self) -> Any:
        """Return a pretrained model's full output, for its error metric."""
        return self.model_result

    def measure_time(self, seconds: float, sample_count: int) -> float:
        device_timer = self.library.time_with_events if DEVICE == "cuda" else None
        return bench.measure_call(self.call, seconds, sample_count, device_timer)

    def get_peak_memory(self) -> int:
        """Return the process's peak RSS in bytes, including imports and loading."""
        return _read_status_bytes("VmHWM")

    def measure_added_memory(self) -> int:
        """Return the peak RSS increase of three calls, in bytes, after emptying all caches."""
        gc.collect()
        bo.get_backend().empty_cache()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        initial_rss = _read_status_bytes("VmRSS")
        for _ in range(3):
            self.call.run()
        return _read_status_bytes("VmHWM") - initial_rss

    def measure_device_memory(self, workload: Any) -> int:
        """Return the device memory of one call, in bytes, with its parameters and their state."""
        if workload != self.workload:
            self.prepare(workload)
        gc.collect()
        return self.library.measure_device_memory(self.call.run)

    def measure_loaded_memory(self, workload: PretrainedWorkload) -> int:
        """Return the RSS increase, in bytes, of loading and running a model after its imports."""
        model_class, directory = workload.model_class, workload.directory
        if isinstance(workload, MiniLMInference):
            # `encode` would import these lazily, inside the measurement.
            from transformers import AutoTokenizer, BertTokenizer  # noqa: F401
        initial_rss = _read_status_bytes("VmRSS")
        model = model_class(directory, workload.precision)
        if isinstance(workload, MiniLMInference):
            model.encode(["A first sentence, of about the usual length."])
        else:
            list(model.generate(range(1000, 1016), 4))
        return _read_status_bytes("VmRSS") - initial_rss


def _free_device_memory() -> None:
    """Return cached memory to the driver, because no worker can reclaim another's."""
    gc.collect()
    bo.get_backend().empty_cache()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _read_status_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def serve_requests(name: str, connection: Connection) -> None:
    worker = Worker(name)
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((getattr(worker, method)(*arguments), None))
        except Exception as error:
            if DEVICE == "cuda":  # a run on a GPU is costly to repeat
                traceback.print_exc()
            connection.send((None, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))


if __name__ == "__main__":
    serve_requests(sys.argv[1], Connection(int(sys.argv[2])))
