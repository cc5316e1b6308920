"""A captured call as a CUDA graph, with its inputs and its memory."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..backend import Array, Shape
from ..backend.recording import HostArgument, Recording, Span, use_recording
from ..errors import GraphError
from .dtypes import VECTOR_BYTES
from .graph_pool import GraphPool

_MIN_INPUT_BLOCK_BYTES = 256 << 10
_INPUT_ALIGNMENT = 256

ArrayLayout = tuple[int, int, Shape, Shape, np.dtype[Any]]
"""An array's span index, offset in bytes within that span, shape, strides and dtype."""


class _InputBlock:
    """Inputs end to end, so that one copy uploads them all."""

    def __init__(self, memory: Any, size: int) -> None:
        self.memory, self.host, self.used_bytes = memory, np.zeros(size, np.uint8), 0


class GraphRecording(Recording):
    """`cuda` is the module of that name."""

    def __init__(self, cuda: Any) -> None:
        super().__init__()
        self._cuda, self._pool = cuda, GraphPool(cuda)
        self._graph: Any = None
        self._input_blocks: list[_InputBlock] = []
        self._uploads: dict[int, tuple[HostArgument, Array]] = {}  # by the argument's id
        self._index_values: dict[Hashable, HostArgument] = {}
        self._retained_memory: dict[int, object] = {}  # by address
        self._retained_objects: dict[int, object] = {}  # by id
        self._mirrors: list[Any] = []  # a MemoryPointer for each span of the device arguments

    @contextmanager
    def record(self) -> Iterator[None]:
        with self._cuda.capture_graph(self._pool.allocate) as graphs, use_recording(self):
            yield
        (self._graph,) = graphs

    def launch(self) -> None:
        for block in self._input_blocks:
            self._cuda.upload(block.host[: block.used_bytes], block.memory.ptr)
        self._graph.launch()

    # Inputs from the host

    def create_input(self, shape: Shape, dtype: DTypeLike) -> tuple[Array, NDArray[Any]]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        blocks = self._input_blocks
        if not blocks or blocks[-1].used_bytes + size >= len(blocks[-1].host):
            capacity = max(size + _INPUT_ALIGNMENT, _MIN_INPUT_BLOCK_BYTES)
            blocks.append(_InputBlock(self._pool.allocate_outside(capacity), capacity))
        block = blocks[-1]
        offset = block.used_bytes
        block.used_bytes += size + -size % _INPUT_ALIGNMENT
        host = block.host[offset : offset + size].view(dtype).reshape(shape)
        return self._cuda.ndarray(shape, dtype, block.memory + offset), host

    def upload_copy(self, argument: HostArgument) -> Array:
        is_transposed = argument.value.flags.fnc  # the layout that an eager call's transfer has
        shape = argument.shape[::-1] if is_transposed else argument.shape
        array, host = self.create_input(shape, argument.dtype)
        if is_transposed:
            array, host = array.T, host.T
        self.host_steps.append(lambda: np.copyto(host, argument.value))
        np.copyto(host, argument.value)
        return array

    def upload(self, argument: HostArgument) -> Array:
        if id(argument) not in self._uploads:
            self._uploads[id(argument)] = argument, self.upload_copy(argument)
        return self._uploads[id(argument)][1]

    def read_indices(self, name: str, indices: Array) -> HostArgument:
        if self.owns(indices):
            raise GraphError(
                f"capture cannot replay the range check of {name}, which would read values that the"
                f" captured function computes on the device; compute {name} outside the function,"
                " and pass the result as an argument"
            )
        key = indices.data.ptr, indices.shape, indices.strides, indices.dtype
        if key not in self._index_values:
            self.retain(indices)
            allocator = self._cuda.use_allocator(self._pool.allocate_outside)
            with self._pool.use_launch_stream(), allocator:
                self._index_values[key] = self.compute(self._create_reader(indices))
        return self._index_values[key]

    def _create_reader(self, x: Array) -> Any:
        """Return a function that reads `x`. An input is only on the host until `launch`."""
        for block in self._input_blocks:
            if x.data.mem is block.memory.mem:
                offset = x.data.ptr - block.memory.ptr
                return np.ndarray(x.shape, x.dtype, block.host, offset, x.strides).copy
        return x.get

    def require_unchanged(self, name: str, indices: Array, initial: HostArgument) -> None:
        """A write by one of CuPy's kernels can be detected only by comparing values."""
        snapshot = self.allocate_static(indices.shape, indices.dtype)
        snapshot[...] = indices
        self.final_checks.append(partial(_require_unchanged, name, initial, snapshot))

    # Memory

    def allocate_static(self, shape: Shape, dtype: DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return self._cuda.ndarray(shape, dtype, self._pool.allocate_outside(size))

    def owns(self, array: Array) -> bool:
        return array.data.mem.ptr in self._pool.blocks

    def count_temporaries(self) -> int:
        return self._pool.count_used_blocks()

    def detach(self, array: Array) -> Array:
        block = self._pool.blocks.get(array.data.mem.ptr)
        if block is None:
            return array
        memory = block + (array.data.ptr - block.ptr)
        return self._cuda.ndarray(array.shape, array.dtype, memory, array.strides)

    def retain(self, *objects: Any) -> None:
        for x in objects:
            if not isinstance(x, self._cuda.ndarray):
                self._retained_objects[id(x)] = x
            elif x.size and not self.owns(x):
                self._retained_memory.setdefault(x.data.mem.ptr, x.data.mem)

    def is_retained(self, array: Array) -> bool:
        return array.data.mem.ptr in self._retained_memory

    # Arguments on the device

    def mirror_arrays(self, arrays: Sequence[Array]) -> list[Array]:
        spans, (_, layouts) = locate_arrays(self._cuda, arrays)
        self._mirrors = [
            self._pool.allocate_outside(size + VECTOR_BYTES) + address % VECTOR_BYTES
            for address, size in spans
        ]
        self.copy_spans(spans, to_mirror=True)
        return [
            self._cuda.ndarray(shape, dtype, self._mirrors[span] + offset, strides)
            for span, offset, shape, strides, dtype in layouts
        ]

    def copy_spans(self, spans: Sequence[Span], *, to_mirror: bool) -> None:
        for (address, size), mirror in zip(spans, self._mirrors, strict=True):
            if size:
                destination, source = (mirror.ptr, address) if to_mirror else (address, mirror.ptr)
                self._cuda.copy_on_device(destination, source, size)


def locate_arrays(
    cuda: Any, arrays: Sequence[Array]
) -> tuple[list[Span], tuple[Hashable, tuple[ArrayLayout, ...]]]:
    """Return the spans that cover `arrays`, with their alignments and each array's layout.

    Overlapping arrays share a span. The spans are in the order of their first array.
    """
    bounds = [cuda.get_byte_bounds(x) if x.size else (x.data.ptr,) * 2 for x in arrays]
    groups: list[list[int]] = []
    group_end = -1
    for index in sorted(range(len(arrays)), key=bounds.__getitem__):
        if bounds[index][0] >= group_end:
            groups.append([])
        groups[-1].append(index)
        group_end = max(group_end, bounds[index][1])
    spans: list[Span] = []
    layouts: dict[int, ArrayLayout] = {}
    for group in sorted(groups, key=min):
        start = bounds[group[0]][0]
        for index in group:
            x = arrays[index]
            layouts[index] = len(spans), x.data.ptr - start, x.shape, x.strides, x.dtype
        spans.append((start, max(bounds[index][1] for index in group) - start))
    alignments = tuple(address % VECTOR_BYTES for address, _ in spans)
    return spans, (alignments, tuple(layouts[index] for index in range(len(arrays))))


def _require_unchanged(name: str, initial: HostArgument, snapshot: Array) -> None:
    if not np.array_equal(snapshot.get(), initial.value):
        raise GraphError(
            f"the captured function modified {name} on the device before using it, and this replay"
            f" used the earlier values; modify {name} outside the function"
        )
