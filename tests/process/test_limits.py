"""The thread count: settings, affinity masks, quotas, and more threads than cores."""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import backendops as bo
from backendops.cpu.runtime.threads import has_openmp
from tests.cpu.machine import limit_threads
from tests.process.child import linux_only, requires_two_cores, run_function, run_source
from tests.process.work import assert_gradients_match, assert_thread_count, compute_gradients

requires_openmp = pytest.mark.skipif(not has_openmp, reason="this build does not use OpenMP")


def check_thread_count(prelude, count, source, **variables):
    check = (
        "from tests.process.work import assert_thread_count\n"
        f"assert_thread_count({count}, {source!r})"
    )
    run_source(f"{prelude}\n{check}", **variables)


def check_threadpoolctl_limit():
    bo.get_backend()
    with threadpoolctl.threadpool_limits(1):
        assert_thread_count(1, "a limit set in this thread")
    assert_thread_count(3, "OMP_NUM_THREADS")


def fake_one_cpu_quota(directory):
    """Return source code that makes the library read a 1-CPU quota from `directory`."""
    (directory / "cgroup").write_text("0::/\n")
    (directory / "cpu.max").write_text("100000 100000\n")
    return f"""
import functools, pathlib
from backendops.cpu.runtime import sysfs
directory = pathlib.Path({str(directory)!r})
sysfs.read_cpu_quota = functools.partial(sysfs.read_cpu_quota, directory / "cgroup", directory)
"""


def load_openmp():
    """Return an expression that loads the OpenMP runtime that the thread pool is linked to."""
    path = find_spec("backendops.cpu.runtime.threads").origin
    return f"__import__('ctypes').CDLL({path!r})"


@linux_only
class TestThreadCount:
    @pytest.mark.parametrize("count", [1, 5])
    def test_omp_num_threads(self, count):
        check_thread_count("", count, "OMP_NUM_THREADS", OMP_NUM_THREADS=str(count))

    def test_threadpoolctl(self):
        run_function(check_threadpoolctl_limit, OMP_NUM_THREADS="3")

    @pytest.mark.parametrize("first", ["", "import backendops; backendops.get_backend()"])
    def test_affinity_mask_set_before_or_after_loading(self, first):
        narrow = "import os\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
        check_thread_count(f"{first}\n{narrow}", 1, "the affinity mask")

    @requires_two_cores
    def test_quota(self, tmp_path):
        check_thread_count(fake_one_cpu_quota(tmp_path), 1, "the CPU quota")

    @requires_two_cores
    @requires_openmp
    def test_loading_under_a_temporary_limit_keeps_the_quota(self, tmp_path):
        load = f"""
import threadpoolctl, backendops
{load_openmp()}
with threadpoolctl.threadpool_limits(1):
    backendops.get_backend()
"""
        check_thread_count(fake_one_cpu_quota(tmp_path) + load, 1, "the CPU quota")

    @requires_openmp
    def test_another_librarys_lower_openmp_count_is_ignored(self):
        prelude = f"{load_openmp()}.omp_set_num_threads(1)"
        check_thread_count(prelude, 3, "OMP_NUM_THREADS", OMP_NUM_THREADS="3")

    @requires_two_cores
    @requires_openmp
    def test_another_librarys_higher_openmp_count_keeps_the_quota(self, tmp_path):
        """`import torch` makes this call."""
        load = f"""
import backendops
backendops.get_backend()
{load_openmp()}.omp_set_num_threads(32)
"""
        check_thread_count(fake_one_cpu_quota(tmp_path) + load, 1, "the CPU quota")

    @requires_two_cores
    def test_threadpoolctl_overrides_the_quota_temporarily(self, tmp_path):
        limit = """
import os, backendops, threadpoolctl
backend, cores = backendops.get_backend(), len(os.sched_getaffinity(0))
with threadpoolctl.threadpool_limits(cores, user_api="openmp"):
    assert backend.describe()["threads"] == min(cores, 256)
"""
        check_thread_count(fake_one_cpu_quota(tmp_path) + limit, 1, "the CPU quota")

    def test_an_explicit_count_overrides_the_quota(self, tmp_path):
        check_thread_count(fake_one_cpu_quota(tmp_path), 2, "OMP_NUM_THREADS", OMP_NUM_THREADS="2")

    @requires_openmp
    def test_omp_thread_limit(self):
        check_thread_count("", 3, "OMP_THREAD_LIMIT", OMP_NUM_THREADS="8", OMP_THREAD_LIMIT="3")

    @pytest.mark.parametrize(
        "variables",
        [
            {"OMP_DYNAMIC": "true", "OMP_MAX_ACTIVE_LEVELS": "0", "OMP_PROC_BIND": "true"},
            {"OMP_STACKSIZE": "16K", "OMP_WAIT_POLICY": "passive"},
        ],
        ids=str,
    )
    def test_other_openmp_settings_do_not_reduce_the_count(self, variables):
        check_thread_count("", 8, "OMP_NUM_THREADS", OMP_NUM_THREADS="8", **variables)


def oversubscribe_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for count in (16, 33, 300, 2):
        for shape in ((1, 1), (1, 300), (3, 50)):
            with limit_threads(count):
                actual = compute_gradients(0, *shape)
            assert_gradients_match(actual, 0, *shape)


@linux_only
def test_more_threads_than_cores_and_than_sequences():
    run_function(oversubscribe_one_core)


@pytest.mark.parametrize("count", [1, 2, 5, 16])
def test_repeated_runs_are_bitwise_identical(count):
    with limit_threads(count):
        runs = []
        for _ in range(6):
            bo.seed(1)
            runs.append(compute_gradients(dropout=0.1).view(np.uint32))
    assert_array_equal(runs[1:], [runs[0]] * 5)


def test_masks_do_not_depend_on_the_thread_count(host_backend):
    ones = np.ones((1001, 333), np.float32)

    def make_mask():
        bo.seed(1)
        return bo.dropout(ones, 0.5, training=True).numpy()

    with bo.use_backend("numpy"):
        expected = make_mask()
    for count in (1, 2, 3, 16):
        with limit_threads(count):
            assert_array_equal(make_mask(), expected)
