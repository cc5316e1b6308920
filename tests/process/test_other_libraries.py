"""Other libraries in the process, and the state that they share with this one."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from tests.process.child import run_source

# Each snippet runs that library's own thread pool, and checks the result.
LIBRARY_SNIPPETS = {
    "torch": """
import torch
assert (torch.ones(500, 500) @ torch.ones(500, 500)).softmax(1).allclose(torch.tensor(1 / 500))
""",
    "sklearn": """
import numpy
from sklearn.cluster import KMeans
points = numpy.arange(4000.0).reshape(-1, 1) % 2
assert sorted(KMeans(2, random_state=0).fit(points).cluster_centers_.round(6)) == [0, 1]
""",
}
BACKENDOPS_SNIPPET = """
from tests.process.work import assert_training_works
assert_training_works()
"""
FORK_SNIPPET = """
import os
from tests.process.work import compute_gradients, assert_gradients_match
if not (child := os.fork()):
    try:
        assert_gradients_match(compute_gradients())
        os._exit(0)
    finally:
        os._exit(1)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("name", LIBRARY_SNIPPETS)
def test_either_may_be_imported_first(name):
    if not find_spec(name):
        pytest.skip(f"{name} is not installed")
    snippet = LIBRARY_SNIPPETS[name]
    sources = [(snippet + BACKENDOPS_SNIPPET) * 2, (BACKENDOPS_SNIPPET + snippet) * 2]
    with ThreadPoolExecutor() as pool:  # concurrently, because imports dominate the time
        list(pool.map(run_source, [source + FORK_SNIPPET for source in sources]))


def test_process_state_is_unchanged():
    source = """
import ctypes, os, random, signal, sys, warnings
import numpy as np, scipy.linalg, scipy.special, threadpoolctl

def read_c_environment():
    entries, index = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ"), 0
    while entries[index]:
        yield entries[index]
        index += 1

def get_state():
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    tiny, one, step = np.float32([2e-38, 1, 2**-23])
    return {
        "subnormal results": (tiny / 4).tobytes(),
        "subnormal operands": (np.uint32(1).view(np.float32) * 2**30).tobytes(),
        "rounding": (one + step / 4, one + step * 0.75, -one - step * 0.75),
        "long double": np.longdouble(1) / 3,
        "NumPy's errors": np.geterr(),
        "environment": (dict(os.environ), list(read_c_environment())),
        "BLAS threads": {pool["filepath"]: pool["num_threads"] for pool in blas},
        "signals": (signal.getsignal(signal.SIGINT), signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "generators": (random.getstate(), np.random.get_state()[1].tobytes()),
        "interpreter": (sys.getrecursionlimit(), sys.getswitchinterval(), list(warnings.filters)),
    }

before = get_state()
assert before["subnormal results"] != bytes(4)
from backendops.cpu import isa
from tests.cpu.machine import get_cpu_backend
from tests.process.work import bo, compute_gradients
assert get_state() == before
for name in isa.available():
    with bo.use_backend(get_cpu_backend(name)):
        compute_gradients(dropout=0.1)
    assert get_state() == before
"""
    run_source(source, OPENBLAS_NUM_THREADS="2")


def test_registering_with_threadpoolctl_sets_no_environment_variable(monkeypatch):
    monkeypatch.delenv("KMP_DUPLICATE_LIB_OK", raising=False)
    source = """
import os, backendops
before = dict(os.environ)
backendops.get_backend("cpu")
assert dict(os.environ) == before
"""
    run_source(source)
