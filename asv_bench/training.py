"""Full training steps: forward, backward and Adam."""

from .common import BACKENDS, _BackendBenchmark
from .workloads import LSTM, SMALL, TINY, prepare_training_step

MODELS = {workload.title: workload for workload in (TINY, LSTM, SMALL)}


class Step(_BackendBenchmark):
    param_names = "model", "backend"
    params = list(MODELS), BACKENDS
    repeat = 3, 10, 3.0
    timeout = 300

    def setup(self, model: str, backend: str) -> None:
        self.prepare(backend, lambda: prepare_training_step(MODELS[model]))

    def time_step(self, *params: str) -> None:
        self.run()

    def peakmem_step(self, *params: str) -> None:
        self.run()
