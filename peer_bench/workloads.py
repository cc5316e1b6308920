"""The workloads that are not in `backendops.bench` or asv_bench, and need no pretrained model."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from backendops.bench import Case

_MODEL_BYTES = 64 << 20  # more than MiniLM's weights, and than most last-level caches


@dataclass(frozen=True)
class TorchCase(Case):
    """A graph case that runs on PyTorch tensors instead, through `backendops.torch`."""

    @classmethod
    def from_case(cls, case: Case) -> Self:
        return cls(**vars(case) | {"graph": True})

    @property
    def name(self) -> str:
        return super().name.replace(" graph", " torch")


@dataclass(frozen=True)
class PreparedLayers:
    """A `prepare_gemm` case run round-robin over enough weights that none stays in the cache."""

    case: Case

    @property
    def call_count(self) -> int:
        return -(-_MODEL_BYTES // (4 * self.case.operands[1].size))

    @property
    def name(self) -> str:
        return f"{self.case.name}, {self.call_count} weights round-robin"

    @property
    def flops(self) -> int:
        return self.case.flops

    @property
    def bytes(self) -> int:
        return self.case.bytes

    def generate_inputs(self) -> tuple[NDArray[Any], list[tuple[NDArray[Any], NDArray[Any]]]]:
        """Return the input and each layer's weight and bias. They differ to prevent sharing."""
        a, b, c = self.case.generate_inputs()
        return a, [(np.roll(b, shift), np.roll(c, shift)) for shift in range(self.call_count)]


@dataclass(frozen=True)
class BiLSTM:
    """Forward and backward of a bidirectional layer, on sequences of `length // 2` to `length`."""

    batch: int
    length: int
    width: int

    bytes = 0
    backward = True

    @property
    def name(self) -> str:
        return f"BiLSTM f+b, batch {self.batch}, length up to {self.length}, width {self.width}"

    @property
    def lengths(self) -> NDArray[np.int64]:
        """In descending order, so that PyTorch needs no sort."""
        return np.linspace(self.length, self.length // 2, self.batch).round().astype(np.int64)

    @property
    def flops(self) -> int:
        return 6 * int(self.lengths.sum()) * 2 * 8 * self.width**2

    def generate_inputs(self) -> list[NDArray[np.float32]]:
        """Return the input, `dy`, and each direction's input weight, hidden weight and bias."""
        rng, width = np.random.default_rng(0), self.width
        x, dy = (rng.normal(size=(self.batch, self.length, n)) for n in (width, 2 * width))
        shapes = 2 * [(4 * width, width), (4 * width, width), 4 * width]
        params = [rng.normal(0, width**-0.5, shape) for shape in shapes]
        return [array.astype(np.float32) for array in (x, dy, *params)]


@dataclass(frozen=True)
class InterleavedCalls:
    """NumPy's matmul followed by backendops' add_layernorm, or either one alone."""

    rows: int
    width: int
    run_matmul: bool = True
    run_layernorm: bool = True


@dataclass(frozen=True)
class MulChain:
    """Forward and backward of `depth` chained small multiplications, to measure tape overhead."""

    depth: int
    shape = 4, 64

    @property
    def flops(self) -> int:
        return 4 * self.depth * self.shape[0] * self.shape[1]


@dataclass(frozen=True)
class ScalingPair:
    """A baseline workload, and the same workload with one dimension scaled by 10."""

    name: str
    baseline: Any
    scaled: Any
    extra_bytes: int = 0
    """The memory that the scaled workload needs beyond 10 times the baseline's."""


def get_precision(workload: object) -> str:
    return getattr(workload, "precision", "float32")
