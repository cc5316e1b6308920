"""The workloads that asv and peer_bench share.

They are in this package because asv can import nothing else from the checkout. Defining them
outside backendops also means that every benchmarked commit runs the same workload.
"""

from dataclasses import dataclass
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

import backendops as bo
from backendops.bench import Call

EXAMPLES_DIRECTORY = Path(__file__).resolve().parent.parent / "examples"
LEARNING_RATE = 1e-4  # small, so that values stay typical over thousands of steps on one batch
HEAD_COUNT = 4
FIRST_GRADIENT_SCRIPT = """
import numpy as np, backendops as bo
x, w = (bo.Tensor(np.ones((64, 64), np.float32), requires_grad=True) for _ in range(2))
with bo.Graph() as graph:
    loss = bo.add_layernorm(x @ w, x, w[0], w[1]).sum()
graph.backward(loss)
w.backend.to_numpy(w.grad)
"""


@dataclass(frozen=True)
class TrainingStep:
    """Forward, backward and Adam on one batch, without dropout."""

    title: str
    batch: int
    length: int
    width: int
    vocabulary_size: int
    layer_count: int | None
    """The number of transformer layers, or None for the LSTM."""
    precision: str = "float32"

    bytes = 0

    @property
    def name(self) -> str:
        name = f"{self.title} step, batch {self.batch}, length {self.length}, width {self.width}"
        return append_precision(name, self.precision)

    @property
    def flops(self) -> int:
        width = self.width
        if self.layer_count is None:
            layer_macs = 8 * width**2
        else:  # causal attention computes half of the scores
            layer_macs = self.layer_count * (12 * width**2 + width * self.length)
        return 6 * self.batch * self.length * (layer_macs + width * self.vocabulary_size)

    def build_model(self) -> Any:
        """Return the example model, whose initial weights every library uses."""
        if self.layer_count is None:
            return _import_example("lstm").LayerNormLSTM(self.vocabulary_size, self.width)
        return _import_example("transformer").Transformer(
            self.vocabulary_size, self.width, self.layer_count, HEAD_COUNT, self.length
        )

    def generate_inputs(self) -> NDArray[np.int64]:
        """Return the ids and the targets, stacked as `(2, batch, length)`."""
        shape = 2, self.batch, self.length
        return np.random.default_rng(0).integers(self.vocabulary_size, size=shape)

    def collect_results(
        self, loss: float, initial_table: NDArray[Any], updated_table: NDArray[Any]
    ) -> list[NDArray[Any]]:
        """Return the values that libraries must match: the loss and the embedding update."""
        ids, _ = self.generate_inputs()
        return [np.array(loss), (updated_table - initial_table)[ids]]


def prepare_training_step(workload: TrainingStep) -> Call:
    """Prepare `workload` on the current backend."""
    model = workload.build_model()
    ids, targets = workload.generate_inputs()
    optimizer = bo.Adam(model.params, LEARNING_RATE)
    table = model.params["tokens"]
    initial_table = table.numpy().copy()
    compute_loss = model.loss
    if workload.precision != "float32":
        compute_loss = bo.use_precision(workload.precision)(compute_loss)

    def run_step() -> bo.Tensor:
        with bo.Graph() as graph:
            loss = compute_loss(ids, targets)
        graph.backward(loss)
        optimizer.step()
        return loss

    def read_results(loss: bo.Tensor) -> list[NDArray[Any]]:
        return workload.collect_results(float(loss), initial_table, table.numpy())

    return Call(run_step, read_results, bo.get_backend().synchronize)


def append_precision(name: str, precision: str) -> str:
    return name if precision == "float32" else f"{name}, {precision}"


def _import_example(name: str) -> ModuleType:
    spec = spec_from_file_location(name, EXAMPLES_DIRECTORY / f"{name}.py")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


TINY = TrainingStep("Tiny transformer", 8, 32, 64, 256, layer_count=2)
LSTM = TrainingStep("LSTM", 32, 64, 256, 256, layer_count=None)
SMALL = TrainingStep("Small transformer", 16, 128, 256, 4096, layer_count=4)
