"""Atomic saves, and saves and loads under resource limits."""

import errno
import os
import signal
import stat
import sys

import pytest

import backendops as bo
from tests.training.run import Run, run_python

# The kernel stops the write halfway through the file: with an error, or by ending the process.
INTERRUPTED_SAVE = """
import os, resource, signal, sys
from tests.training.run import Run

path, disposition = sys.argv[1:]
run, half = Run(seed=1), os.path.getsize(path) // 2
signal.signal(signal.SIGXFSZ, getattr(signal, disposition))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (half, half))
run.save(path)
"""

LIMITED_ADDRESS_SPACE = """
import resource, sys, numpy as np, backendops as bo

bo.save_checkpoint(sys.argv[1], {"w": bo.Tensor(0.0)})
with bo.use_backend("numpy"):
    params = {"w": bo.Tensor(np.zeros(2**22), copy=False)}
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, used + 2**24))
bo.save_checkpoint(sys.argv[1], params)
print("saved")
try:
    bo.load_checkpoint(sys.argv[1], params)
except MemoryError:
    print("MemoryError")
"""


LARGE_EXTRA = """
import resource, sys, backendops as bo

params = {"w": bo.Tensor(0.0)}
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for free_mib in 10, 50, 500:
    resource.setrlimit(resource.RLIMIT_AS, (used + free_mib * 2**20, used + 2**30))
    try:
        print(len(bo.load_checkpoint(sys.argv[1], params)))
    except MemoryError:
        print("MemoryError")
"""


@pytest.fixture
def previous_contents(path):
    Run().save(path)
    return path.read_bytes()


def list_other_files(path):
    return [other for other in path.parent.iterdir() if other != path]


def test_a_killed_save_leaves_the_previous_file_and_is_cleaned_up_later(path, previous_contents):
    assert run_python("-B", "-c", INTERRUPTED_SAVE, path, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert path.read_bytes() == previous_contents
    (temporary_file,) = list_other_files(path)
    assert temporary_file.stat().st_size == len(previous_contents) // 2
    Run().save(path)
    assert temporary_file.exists()  # so recent that it might be another process's save
    unrelated_file = path.with_name(f"{path.name}.notes.partial")
    unrelated_file.touch()
    for file in (temporary_file, unrelated_file):
        os.utime(file, (0, 0))
    Run().save(path)
    assert list_other_files(path) == [unrelated_file]


def test_exceeding_the_file_size_limit_while_writing(path, previous_contents):
    result = run_python("-B", "-c", INTERRUPTED_SAVE, path, "SIG_IGN")
    assert result.stderr.endswith(f"{os.strerror(errno.EFBIG)}: '{path}'\n")
    assert path.read_bytes() == previous_contents
    assert not list_other_files(path)


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_after_the_write(path, previous_contents, monkeypatch, call, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(os, call, fail)
    with pytest.raises(type(error)):
        Run(seed=1).save(path)
    assert path.read_bytes() == previous_contents
    assert not list_other_files(path)


@pytest.mark.parametrize(
    ("call", "error_number"), [("chmod", errno.EPERM), ("fsync", errno.EINVAL)]
)
def test_a_file_system_that_rejects_a_call(
    path, previous_contents, monkeypatch, call, error_number
):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    path.chmod(0o600)
    monkeypatch.setattr(os, call, raise_error)
    Run(seed=1).save(path, extra=1)
    assert Run().load(path) == 1
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["n" * 255, "重" * 85], ids=["ascii", "wide"])
def test_a_name_of_maximum_length(tmp_path, name):
    Run().save(tmp_path / name, extra=1)
    assert Run().load(tmp_path / name) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_with_little_address_space_a_save_works_and_a_load_raises(path):
    result = run_python("-c", LIMITED_ADDRESS_SPACE, path)
    assert result.stdout.split() == ["saved", "MemoryError"], result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_large_extra_with_little_address_space_raises_memory_error(path):
    bo.save_checkpoint(path, {"w": bo.Tensor(1.0)}, extra="x" * 26_000_000)
    result = run_python("-c", LARGE_EXTRA, path)
    assert result.stdout.split() == ["MemoryError", "MemoryError", "26000000"], result.stderr


def test_a_save_keeps_permissions_and_links(path, previous_contents):
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    Run(seed=1).save(link)
    assert link.is_symlink()
    assert path.read_bytes() != previous_contents
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("create_node", [os.mkdir, os.mkfifo])
def test_only_a_regular_file_is_replaced(path, create_node):
    create_node(path)
    with pytest.raises(OSError, match="directory, device or pipe"):
        Run().save(path)
    assert not path.is_file()


def test_a_missing_directory_is_reported_with_the_callers_path(path):
    with pytest.raises(FileNotFoundError) as caught:
        Run().save(path / "inner")
    assert caught.value.filename == str(path / "inner")
