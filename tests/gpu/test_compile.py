"""The kernels through NVRTC, which needs no device.

The float64 instantiations compile only if architectures are named, as `make architectures` does.
"""

import os
import re

import pytest

from backendops.gpu.kernels import INSTANTIATIONS
from tests.gpu.nvrtc import compile_family

ARCHITECTURES = os.environ.get("BACKENDOPS_TEST_ARCHITECTURES", "").split()
VECTOR_ACCESS = r"(ld|st)\.global\S*\.(?:v4\.[fb]32|v2\.[fb]64)"
FLOAT64_ARITHMETIC = r"\b(?:add|sub|mul|fma|div|sqrt|rsqrt|rcp)\S*\.f64"


@pytest.fixture(scope="module")
def nvrtc():
    cupy = pytest.importorskip("cupy")
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"NVRTC is missing: {error}")
    return cupy.cuda.nvrtc


@pytest.mark.parametrize("architecture", ARCHITECTURES or ["sm_90"])
@pytest.mark.parametrize("family", INSTANTIATIONS)
def test_kernels_compile_to_registers_and_vector_accesses(family, architecture, nvrtc):
    expressions = [x for x in INSTANTIATIONS[family] if ARCHITECTURES or "<double" not in x]
    for name, kernel in compile_family(nvrtc, family, expressions, architecture).items():
        assert kernel.local_bytes == 0, f"{name} spills"
        assert not re.search(r"\b(atom|red)\.(?!or\.pred)", kernel.ptx), f"{name} has atomics"
        if re.search(r"Contiguous|Vectorized|float, 4|double, 2", name):
            accesses = set(re.findall(VECTOR_ACCESS, kernel.ptx))
            expected = {"ld"} if name.startswith("cross_entropy<") else {"ld", "st"}
            assert accesses >= expected, name
        if name.startswith("mma_attention") and architecture != "sm_75":
            assert all(x in kernel.ptx for x in ("mma.sync", "ldmatrix", "cp.async")), name
        if not re.search(r"double|^sum<|^adam", name):  # the last two have rare float64 paths
            # A norm's float64 stats take one operation for each row.
            allowed = 2 if name.startswith("add_norm") else 0
            assert len(re.findall(FLOAT64_ARITHMETIC, kernel.ptx)) <= allowed, name
