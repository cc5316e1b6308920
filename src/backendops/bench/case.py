"""A library-independent description of one timed call."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..backend import Array, Shape

LAYOUTS = ("contiguous", "transposed", "strided", "sliced", "repeated")
"""How an operand is viewed from its contiguous base array.

"transposed" swaps the last two axes, "strided" takes every second column, "sliced" takes the
leading columns, and "repeated" broadcasts the first axis with stride 0.
"""

_SLICE_PADDING = 5


@dataclass(frozen=True)
class Operand:
    """One input of a case: its shape, value distribution and memory layout."""

    name: str
    shape: Shape
    std: float = 1.0
    index_bound: int | None = None
    """If set, the operand holds integer indices in `[0, index_bound)`."""
    layout: str = "contiguous"
    constant: bool = False
    """Whether a float operand needs no gradient. Constant and integer operands come last."""
    is_float16: bool = False
    """Whether backendops stores it as float16. Other libraries get the same values as float32."""

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {LAYOUTS}, got {self.layout!r}")

    @property
    def has_gradient(self) -> bool:
        """Whether backward computes a gradient for this operand."""
        return self.index_bound is None and not self.constant

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def base_shape(self) -> Shape:
        """The shape of the contiguous array that the operand is a view of."""
        shape = self.shape
        match self.layout:
            case "transposed":
                return (*shape[:-2], shape[-1], shape[-2])
            case "strided":
                return (*shape[:-1], 2 * shape[-1])
            case "sliced":
                return (*shape[:-1], shape[-1] + _SLICE_PADDING)
            case "repeated":
                return (1, *shape[1:])
        return shape

    def view(self, xp: Any, base_array: Array) -> Array:
        """Return the operand as a view of `base_array`, an array of the namespace `xp`."""
        match self.layout:
            case "transposed":
                return base_array.swapaxes(-1, -2)
            case "strided":
                return base_array[..., ::2]
            case "sliced":
                return base_array[..., :-_SLICE_PADDING]
            case "repeated":
                return xp.broadcast_to(base_array, self.shape)
        return base_array

    def generate_array(self, rng: np.random.Generator, dtype: str) -> NDArray[Any]:
        """Return a random base array. Float values have mean 0 and standard deviation `std`."""
        if self.index_bound is not None:
            return rng.integers(self.index_bound, size=self.base_shape)
        # The uniform distribution is the fastest to sample.
        values: NDArray[Any] = np.empty(self.base_shape, dtype)
        rng.random(dtype=values.dtype, out=values)
        values -= 0.5
        values *= self.std * math.sqrt(12)
        return values.astype(np.float16).astype(dtype) if self.is_float16 else values


@dataclass(frozen=True)
class Case:
    """One call of an op. The functions in `cases` create it, and `prepare` makes it runnable.

    If the op has several results, only the first is compared and receives a gradient.
    """

    op: str
    size_label: str
    operands: tuple[Operand, ...]
    result_shape: Shape
    element_counts: tuple[int, int]
    """The minimum number of elements read plus written, by forward and by backward."""
    forward_flops: int = 0
    """Counts matrix multiplications only."""
    options: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    graph: bool = False
    """Whether the call goes through the graph functions rather than a Backend."""
    backward: bool = False
    precision: str = "float32"

    def using(self, *, graph: bool = False, backward: bool = False, dtype: str = "float32") -> Self:
        """Return a copy that runs in `dtype`, through the `graph` or a Backend.

        `backward` adds the backward pass, which only the graph can run.
        """
        return replace(self, graph=graph, backward=backward, dtype=dtype)

    def with_precision(self, precision: str) -> Self:
        """Return a copy whose matrix multiplications may compute in `precision`."""
        return replace(self, precision=precision)

    def with_layouts(self, **layouts: str) -> Self:
        """Return a copy in which the named operands have the specified layouts."""
        operands = {x.name: x for x in self.operands}
        for name, layout in layouts.items():
            operands[name] = replace(operands[name], layout=layout)
        return replace(self, operands=tuple(operands.values()))

    @property
    def name(self) -> str:
        """The op, its sizes, and every non-default option."""
        words = [self.op, self.size_label]
        words += [f"{x.name}:{x.layout}" for x in self.operands if x.layout != "contiguous"]
        for option, value in self.options.items():
            if value is True:
                words.append(option)
            elif option != "cu_seqlens" and value not in (None, ()) and value is not False:
                words.append(value if isinstance(value, str) else f"{option}={value}")
        words += [x for x in (self.precision, self.dtype) if x != "float32"]
        return " ".join(words + ["graph"] * self.graph + ["f+b"] * self.backward)

    @property
    def bytes(self) -> int:
        """The minimum number of bytes that the call reads plus writes."""
        forward, backward = self.element_counts
        byte_count = (forward + backward * self.backward) * np.dtype(self.dtype).itemsize
        if self.op in ("prepare_gemm", "apply_gemm"):  # packed weights save 2 or 3 bytes each
            byte_count -= {"bfloat16": 2, "int8": 3}.get(self.precision, 0) * self.operands[1].size
        if self.operands[1:] and self.operands[1].is_float16:  # of a KV cache, as `k` and `v`
            byte_count -= 2 * sum(x.size for x in self.operands if x.name in ("k", "v"))
        return byte_count

    @property
    def flops(self) -> int:
        """The FLOP count of the matrix multiplications, including those of backward."""
        backward_gemm_count = 1 if self.op == "apply_gemm" else 2  # frozen weights have no gradient
        return self.forward_flops * (1 + backward_gemm_count * self.backward)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        """The operands, then `dy` if there is a backward."""
        return self.operands + (Operand("dy", self.result_shape),) * self.backward

    def generate_inputs(self) -> list[NDArray[Any]]:
        """Return each input's base array, generated from a fixed seed."""
        rng = np.random.default_rng(0)
        return [x.generate_array(rng, self.dtype) for x in self.inputs]
