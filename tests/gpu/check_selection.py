"""The conformance checks that run on the emulator, which is too slow for all of them.

By default each check runs in one dtype. Those that are generated for every op are sampled, and
most large ones, whose sizes target the CPU's threads and caches, are omitted. test_kernels.py runs
every kernel in both dtypes and at random strides. BACKENDOPS_TEST_EMULATOR=all selects every check.
"""

import os
import re
import zlib

from backendops import testing

SELECTS_ALL = os.environ.get("BACKENDOPS_TEST_EMULATOR") == "all"
_SAMPLING_PERIOD = 8
_GENERATED_NAME = r"\w+\.\w+\.\w+\["  # family.case.check[
_LARGE_GPU_NAME = r"grid_limit|32_bits|long_(parameter_)?sums|^process\."


def is_float32(check):
    return check.name.endswith("float32]")


def select_checks():
    checks = testing.checks()
    if SELECTS_ALL:
        return checks
    duplicates = {x.name.replace("float32]", "float64]") for x in checks if is_float32(x)}
    return [x for x in checks if x.name not in duplicates and _is_selected(x)]


def _is_selected(check):
    if check.large:
        return re.search(_LARGE_GPU_NAME, check.name)
    is_generated = re.match(_GENERATED_NAME, check.name)
    return not is_generated or zlib.crc32(check.name.encode()) % _SAMPLING_PERIOD == 0
