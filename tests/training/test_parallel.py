import os
import pickle
import select
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from tests.training.run import Run, get_mpiexec_command, run_python

ONE_RANK_EXITS = """
import os, signal, sys, threading, time
from mpi4py import MPI
import backendops as bo

bo.training.exit_guard._GRACE_PERIOD_SECONDS = 0.1
ranks = bo.DataParallel()
loader = threading.Thread(target=threading.Event().wait)
if ranks.rank == 1:
    {}
else:
    {}
    print("continued")
"""
GATHER, BARRIER = "ranks.gather(0)", "MPI.COMM_WORLD.Barrier()"

# Rank 1 is done first, after an exit that it caught; rank 0's last call is from a thread.
ALL_RANKS_SUCCEED = """
import sys, threading, time
import backendops as bo

bo.training.exit_guard._GRACE_PERIOD_SECONDS = 0
ranks = bo.DataParallel()
if ranks.rank == 1:
    ranks.gather(1)
    try:
        sys.exit(2)
    except SystemExit:
        pass
else:
    threading.Timer(0.1, lambda: (ranks.gather(0), time.sleep(0.2), print("done"))).start()
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each scenario in ranks.py, the results of rank 0 and of rank 1."""
    output_directory = tmp_path_factory.mktemp("ranks")
    job = run_python(
        "-m",
        "tests.training.ranks",
        output_directory,
        launcher=get_mpiexec_command(),
        OMP_NUM_THREADS="",
    )
    assert job.returncode == 0, job.stderr
    first, second = (
        pickle.loads((output_directory / f"{rank}.pickle").read_bytes()) for rank in (0, 1)
    )
    return {scenario: (first[scenario], second[scenario]) for scenario in first}


def test_two_ranks_match_one_process_on_the_global_batch(results):
    first, second = results["train_on_global_batch"]
    for name, param in Run(dropout=0).train(range(4)).params.items():
        assert_array_equal(first[name], second[name])
        assert_allclose(first[name], param.numpy(), atol=1e-5, err_msg=name)


def test_a_missing_gradient_counts_as_zero(results):
    for grads in results["average_missing_gradients"]:
        assert_array_equal(grads["both"], [[1, 3], [2, 4]])
        assert grads["first"] == 0.5 + 2.0**-41
        assert_array_equal(grads["second"], [2, 3])
        assert grads["neither"] is None


def test_a_rank_of_weight_zero_adds_nothing(results):
    assert_array_equal(results["average_with_empty_shard"], [[3], [3]])


def test_a_gradient_longer_than_one_message(results):
    assert results["average_large_gradient"] == ((2, 2), (2, 2))


def test_each_rank_has_its_own_masks(results):
    first, second = results["sample_dropout_mask"]
    assert 0.45 < np.mean(first == second) < 0.55


def test_every_rank_resumes_bit_for_bit(results):
    for uninterrupted, resumed in results["resume_from_checkpoint"]:
        assert resumed == uninterrupted


def test_every_rank_raises_on_a_file_error_or_a_different_model(results):
    for load, save, broadcast, average in results["collect_errors"]:
        assert load.startswith("FileNotFoundError")
        assert save.startswith("FileNotFoundError")
        assert "mismatched collective calls: rank 0 is at broadcast" in broadcast
        assert "mismatched collective calls: rank 0 is at average_gradients" in average


def test_rank_size_and_local_rank(results):
    assert results["get_rank_indices"] == ((0, 2, 0, [10, 11]), (1, 2, 1, [10, 11]))


def test_threads_are_divided_on_request_and_once(results):
    single_process = run_python(
        "-c",
        "import backendops as bo; print(bo.get_backend('cpu').describe()['threads'])",
        OMP_NUM_THREADS="",
    )
    full_count = int(single_process.stdout)
    half = max(1, full_count // 2)
    assert results["get_thread_counts"] == ([full_count, half, half],) * 2


@pytest.mark.parametrize(
    ("rank_1_code", "rank_0_code", "message"),
    [
        ("raise ValueError('bad batch')", BARRIER, "ValueError: bad batch"),
        (
            "sys.excepthook = lambda _, error, tb: print(error, file=sys.stderr); 1 / 0",
            BARRIER,
            "by zero",
        ),
        ("sys.exit(3)", BARRIER, "rank 1 exited with a failure status"),
        ("raise type('Quit', (SystemExit,), {})(3)", "time.sleep(600)", "rank 1 exited"),
        ("MPI.Finalize(); sys.exit(0)", GATHER, "rank 1 at its exit"),
        ("loader.start(); exit('no data')", BARRIER, "no data"),
        ("loader.start(); raise SystemExit", GATHER, "rank 1 at its exit"),
        ("pass", GATHER, "rank 1 at its exit"),
        ("os.kill(os.getpid(), signal.SIGKILL)", GATHER, ""),
    ],
)
def test_a_rank_that_exits_early_aborts_the_job(rank_1_code, rank_0_code, message):
    job = run_python(
        "-c", ONE_RANK_EXITS.format(rank_1_code, rank_0_code), launcher=get_mpiexec_command()
    )
    assert job.returncode != 0
    assert message in job.stderr
    assert "continued" not in job.stdout


def test_a_failing_rank_aborts_only_once_the_launcher_has_read_its_traceback():
    """This test acts as a launcher that reads slowly. MPICH's discards unread output on abort."""
    program = """
import fcntl, os, termios
from unittest.mock import Mock
from backendops.training import exit_guard

exit_guard._DRAIN_TIMEOUT_SECONDS, mpi = 300, Mock()
mpi.Is_finalized.return_value = False
mpi.COMM_WORLD.Abort = lambda _: os._exit(7 + any(fcntl.ioctl(2, termios.FIONREAD, bytes(4))))
exit_guard.ExitGuard(mpi, list)
raise ValueError("bad batch")
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as rank:
        select.select([rank.stderr], [], [])
        time.sleep(0.2)
        assert b"ValueError: bad batch" in rank.stderr.read()
    assert rank.returncode == 7


def test_a_rank_that_finishes_first_waits_for_the_others():
    job = run_python("-c", ALL_RANKS_SUCCEED, launcher=get_mpiexec_command())
    assert (job.returncode, job.stdout) == (0, "done\n"), job.stderr


@pytest.mark.parametrize(
    ("rank_1_code", "rank_0_code"),
    [("raise SystemExit(0)", "time.sleep(0.3)"), ("MPI.Finalize()", "MPI.Finalize()")],
)
def test_a_successful_exit_does_not_abort_the_job(rank_1_code, rank_0_code):
    job = run_python(
        "-c", ONE_RANK_EXITS.format(rank_1_code, rank_0_code), launcher=get_mpiexec_command()
    )
    assert (job.returncode, job.stdout, job.stderr) == (0, "continued\n", "")


def test_ranks_that_fail_together_keep_their_exit_status():
    program = "import backendops as bo; bo.DataParallel(); raise SystemExit(3)"
    job = run_python("-c", program, launcher=get_mpiexec_command())
    assert (job.returncode, job.stderr) == (3, "")


def test_mpi_reports_the_size_that_a_launcher_does_not_declare():
    launcher, *options = get_mpiexec_command()
    if "HYDRA" not in subprocess.check_output([launcher, "--version"], text=True):
        pytest.skip("-pmi-port is an option of MPICH's launcher")
    program = "import backendops as bo; print(bo.DataParallel().size)"
    job = run_python("-c", program, launcher=[launcher, "-pmi-port", *options])
    assert (job.returncode, job.stdout.count("2")) == (0, 2), job.stderr


def test_a_rank_that_fails_before_mpi_starts_ends_the_job():
    program = """
import os, backendops as bo
if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
    raise ValueError("no data")
bo.DataParallel(start_timeout=0.5)
"""
    job = run_python("-c", program, launcher=get_mpiexec_command())
    assert job.returncode != 0
    assert "ValueError: no data" in job.stderr


def test_without_mpiexec_there_is_one_rank(path):
    ranks, run = bo.DataParallel(), Run(dropout=0)
    assert (ranks.rank, ranks.size, ranks.gather("x")) == (0, 1, ["x"])
    ranks.broadcast(run.params)
    run.backward(0)
    ranks.average_gradients(run.params, weight=30)
    run.optimizer.step()
    ranks.save_checkpoint(path, run.params, run.optimizer, extra=1)
    other = Run(seed=1)
    assert ranks.load_checkpoint(path, other.params, other.optimizer) == 1
    assert other.get_state() == Run(dropout=0).train([0]).get_state()


@pytest.mark.parametrize("weight", [-1, 0, float("nan"), float("inf")])
def test_invalid_weight_is_rejected(weight):
    with pytest.raises(ValueError, match="weight must be"):
        bo.DataParallel().average_gradients(Run().params, weight)


@pytest.fixture
def create_ranks(monkeypatch):
    """Return a function that creates a DataParallel with given variables and without mpi4py."""

    def create(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return bo.DataParallel()

    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    return create


@pytest.mark.parametrize(
    "variables",
    [
        {"PMI_SIZE": 1, "PMI_RANK": 0},
        {"PMIX_RANK": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_NTASKS": 4},
        {"WORLD_SIZE": 1},
        {"PMIX_MCA_gds": "hash"},  # a setting, with no launcher
        {"SLURM_NTASKS": 4, "SLURM_PROCID": 0},  # a batch script
    ],
    ids=str,
)
def test_a_job_of_one_needs_no_mpi(create_ranks, variables):
    assert create_ranks(**variables).size == 1


@pytest.mark.parametrize("variables", [{"PMI_SIZE": 2}, {"PMIX_RANK": 0}, {"PMI_ID": 0}], ids=str)
def test_a_job_that_may_have_other_ranks_needs_mpi(create_ranks, variables):
    with pytest.raises(ModuleNotFoundError, match="pip install mpi4py"):
        create_ranks(**variables)


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": 2, "RANK": 0},
        {"SLURM_STEP_NUM_TASKS": 2},
        {"SLURM_NTASKS": 2, "SLURM_STEP_ID": 0},
    ],
    ids=str,
)
def test_a_launcher_that_starts_no_mpi_is_rejected(create_ranks, variables):
    with pytest.raises(RuntimeError, match=f"{next(iter(variables))}=2.*world of size 1.*mpiexec"):
        create_ranks(**variables)


def test_open_mpis_binding_to_one_core_warns(create_ranks, monkeypatch):
    def get_affinity(pid):
        return set(range(8 if pid else 1))

    monkeypatch.setattr(os, "sched_getaffinity", get_affinity, raising=False)
    with pytest.warns(RuntimeWarning, match="1 of 8 processors.*--bind-to none"):
        create_ranks(OMPI_COMM_WORLD_SIZE=1, OMP_NUM_THREADS="")


def test_size_is_read_only():
    with pytest.raises(AttributeError):
        bo.DataParallel().size = 2


def test_the_launcher_of_another_mpi_is_detected():
    """Each process would otherwise train alone, and all would write the same checkpoint."""
    get_mpiexec_command()
    job = run_python("-c", "import backendops as bo; bo.DataParallel()", OMPI_COMM_WORLD_SIZE="2")
    assert "an MPI world of size 1" in job.stderr
