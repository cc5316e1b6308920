"""No kernel touches a byte beyond its operands, which here end or begin at an unmapped page."""

import itertools
import math

import numpy as np
import pytest

from backendops.cpu import isa
from backendops.cpu.backend import CpuBackend
from tests.cpu.guard_pages import allocate_guarded_block
from tests.process.child import run_function
from tests.properties.calls import CASE_SAMPLERS, Sampler
from tests.properties.layouts import verify_random_call

VECTOR_BYTES = {"baseline": 16, "avx2": 32, "avx512": 64}
UNROLLED_LOOP_WIDTHS = [31, 33, 47, 49, 63, 64, 65, 95, 127, 129, 257, 1025]


class GuardedBackend(CpuBackend):
    """Its results and staged copies lie against guard pages too."""

    side = "end"

    def allocate_block(self, size):
        return allocate_guarded_block(size, self.side)

    def empty(self, shape, dtype):
        block = self.allocate_block(math.prod(shape) * np.dtype(dtype).itemsize)
        return block.view(dtype).reshape(shape)


class TailSampler(Sampler):
    """Shapes whose last axis is `max_elements` long, and GEMMs with such an M, N or K."""

    def sample_shape(self, min_ndim=0, max_ndim=4):
        leading = self.randint(max(min_ndim - 1, 0), max(min_ndim - 1, 1))
        return (self.randint(1, 19 if leading < 2 else 3),) * leading + (self.max_elements,)

    def sample_gemm_sizes(self, max_batch_ndim):
        sides = [self.max_elements, self.randint(1, 65), self.choice([1, 2, 5, 17])]
        self.shuffle(sides)
        return self.choice([(), (2,), (17,)] if self.max_elements < 35 else [(), (2,)]), *sides


def list_tail_cases(name):
    """Every tail of a vector, alone and after full ones. A loop can underrun only at its start."""
    for dtype in ("float32", "float64"):
        lane_count = VECTOR_BYTES[name] // np.dtype(dtype).itemsize
        for width in sorted({*range(1, 2 * lane_count + 3), *UNROLLED_LOOP_WIDTHS}):
            yield width, dtype, "end"
        for width in (*range(1, lane_count + 2), 65):
            yield width, dtype, "start"


def check_every_tail(name):
    backend = GuardedBackend(name)
    cases = itertools.product(CASE_SAMPLERS, list_tail_cases(name))
    for seed, (op, (width, dtype, backend.side)) in enumerate(cases):
        print(op, width, dtype, backend.side, seed, flush=True)  # the last line names a crash
        verify_random_call(backend, op, TailSampler(seed, dtype, width), backend.allocate_block)


@pytest.mark.parametrize("name", isa.available())
def test_tails_at_the_edges_of_a_mapping(name):
    run_function(check_every_tail, name)


def read_one_element_too_many(side):
    x = allocate_guarded_block(12, side).view(np.float32)
    longer = np.lib.stride_tricks.as_strided(x if side == "end" else x[::-1], (4,))
    CpuBackend().copy(longer)


@pytest.mark.parametrize("side", ["end", "start"])
def test_the_guards_catch_an_overrun(side):
    with pytest.raises(AssertionError, match=r"Segmentation fault|Bus error|SEGV"):
        run_function(read_one_element_too_many, side)
