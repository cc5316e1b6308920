"""Shared Hypothesis settings.

BACKENDOPS_TEST_EXAMPLES is the number of cases per op. To run over 100,000 cases on `cpu`:

    BACKENDOPS_TEST_EXAMPLES=4000 pytest tests/properties
"""

import functools
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from backendops.cpu import isa
from tests.conftest import BACKENDS
from tests.cpu.machine import get_cpu_backend

EXAMPLES = int(os.environ.get("BACKENDOPS_TEST_EXAMPLES") or 40)

deterministic_settings = functools.partial(
    settings,
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

instruction_sets = st.sampled_from(isa.available()[::-1])
# Graph tests also sample every other backend that loads, such as `gpu`.
graph_backends = instruction_sets | st.sampled_from([n for n in BACKENDS if "cpu-" not in n])
dtypes = st.sampled_from(["float32", "float64"])
thread_counts = st.sampled_from([2, 1, 3, 7, 16, 33])
seeds = st.integers(0, 2**32 - 1)


def get_test_backend(name):
    return BACKENDS[name] if name in BACKENDS else get_cpu_backend(name)
