import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

import backendops as bo
from backendops import bench
from backendops.cli import main
from backendops.cpu import isa
from tests.plugins.distributions import VALID_PLUGIN, run_python, site_fixture  # noqa: F401
from tests.process.child import ROOT

WRONG_BACKENDS_SOURCE = (ROOT / "tests/plugins/wrong_backends.py").read_text()


@pytest.fixture
def run_command(site, capsys):
    """Return a function that runs the command in this process, with a broken plugin installed."""
    site.install("acme-broken", "broken", "raise OSError('libfast.so is missing')")

    def run(*arguments):
        return subprocess.CompletedProcess(arguments, main(arguments), *capsys.readouterr())

    return run


def test_the_installed_command():
    script = shutil.which("backendops", path=sysconfig.get_path("scripts"))
    assert subprocess.check_output([script, "--version"], text=True).strip() == bo.__version__


def test_info(run_command, monkeypatch):
    monkeypatch.setenv("BACKENDOPS_BACKEND", "broken,numpy")
    result = run_command("info")
    assert result.returncode == 0
    assert "current backend: numpy (BACKENDOPS_BACKEND=broken,numpy)" in result.stdout
    assert "broken (acme-broken 1.2): does not load\n" in result.stdout
    assert "libfast.so is missing" in result.stdout
    assert f"cpu (backendops {bo.__version__}): loads\n" in result.stdout
    for key in ("instruction set", "threads", "openmp", "blas", "gpu ("):
        assert key in result.stdout.lower()


def test_info_as_json(site, run_command, monkeypatch):
    monkeypatch.setenv("BACKENDOPS_BACKEND", "missing")
    monkeypatch.setenv("BACKENDOPS_CPU_ISA", isa.available()[0])
    site.install(
        "acme-undescribed", "undescribed", VALID_PLUGIN + "        def describe(self): return 1 / 0"
    )
    site.install("acme-verbose", "verbose", VALID_PLUGIN + "    print('welcome')")
    site.install("acme-duplicate", "numpy")
    report = json.loads(run_command("info", "--json").stdout)
    assert report["current"] is None
    assert "unknown backend 'missing'" in report["error"]
    backends = report["backends"]
    assert backends["cpu"]["details"]["instruction set"] == "baseline"
    assert backends["verbose"]["loads"]
    assert backends["undescribed"]["loads"]
    assert "ZeroDivisionError" in backends["undescribed"]["error"]
    assert not backends["broken"]["loads"]
    assert not backends["numpy"]["loads"]
    assert backends["numpy"]["distributions"] == [
        "acme-duplicate 1.2",
        f"backendops {bo.__version__}",
    ]


def test_check_passes_the_current_backend(monkeypatch):
    monkeypatch.setenv("BACKENDOPS_BACKEND", "numpy")
    result = run_python("-m", "backendops", "check", "--small", "-k", "add_layernorm.")
    assert result.returncode == 0
    assert result.stdout.startswith("Checking numpy")
    assert result.stdout.endswith(" passed\n")


@pytest.mark.parametrize(
    ("class_name", "prefix"),
    [
        ("GammaOutsideTheMeans", "layernorm.add_layernorm_grad."),
        ("ReadsCAtBetaZero", "matmul.zero_alpha"),
        ("AddsIntoOut", "elementwise.mul."),
    ],
)
def test_check_fails_a_wrong_backend(site, run_command, class_name, prefix):
    site.install("acme-wrong", "wrong", WRONG_BACKENDS_SOURCE, class_name)
    result = run_command("check", "wrong", "--small", "-k", prefix)
    assert result.returncode == 1
    assert f"\nFAILED {prefix}" in result.stdout
    assert "is wrong in" in result.stdout
    assert "Traceback" in result.stdout


def test_check_shows_a_hooks_own_error(site, run_command):
    site.install("acme-new", "new", VALID_PLUGIN + "        def _mul(self, a, b, out): 1 / 0")
    result = run_command("check", "new", "-k", "mul.widths")
    assert result.returncode == 1
    assert 'acme_new.py", line' in result.stdout
    assert "ZeroDivisionError" in result.stdout


CRASHING_PLUGIN = """
    import os
    import signal

    from backendops.backend.numpy_backend import NumpyBackend

    class Plugin(NumpyBackend):
        broken = False

        def _mul(self, a, b, out):
            if out.dtype == "float32" and out.size > 1:
                {statement}
            super()._mul(a, b, out)

        def to_numpy(self, x):
            if self.broken:
                raise RuntimeError("an illegal address")
            return super().to_numpy(x)
"""


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("self.broken = True", "RuntimeError: an illegal address"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "this check ended the process: Killed"),
        ("os._exit(0)", "this check ended the process: exit status 0"),
    ],
)
def test_a_crash_fails_only_its_own_check(site, run_command, statement, message):
    site.install("acme-crash", "crash", CRASHING_PLUGIN.format(statement=statement))
    result = run_command("check", "crash", "-k", ".mul.out_layouts")
    assert result.returncode == 1
    assert "FAILED elementwise.mul.out_layouts[float32]" in result.stdout
    assert message in result.stdout
    assert result.stdout.endswith("crash: 1 passed, 1 FAILED\n")  # float64 comes second


def test_a_backend_that_exits_while_loading(site, run_command):
    site.install("acme-fatal", "fatal", "import os; os._exit(3)")
    result = run_command("check", "fatal")
    assert result.returncode == 2
    assert result.stderr == "backendops: loading the backend ended the process: exit status 3\n"


@pytest.mark.parametrize("name", ["check", "bench"])
def test_a_backend_that_cannot_load_gives_a_one_line_error(run_command, name):
    result = run_command(name, "broken")
    assert (result.returncode, result.stdout) == (2, "")
    assert (
        result.stderr
        == "backendops: backend 'broken' cannot load: OSError: libfast.so is missing\n"
    )


def test_an_empty_selection_is_an_error(capsys):
    assert main(["check", "numpy", "-k", "no such check"]) == 2
    assert "no check has" in capsys.readouterr().err


def test_an_excluded_check_names_the_option_that_adds_it(capsys):
    assert main(["check", "numpy", "-k", "huge.mul"]) == 2
    assert "--huge" in capsys.readouterr().err


def test_skipped_checks_are_counted_under_the_name_that_a_list_selects(capsys):
    assert main(["check", "missing, NumPy", "--huge", "-k", "huge.dropout"]) == 0
    assert "1 skipped: the default implementation" in (output := capsys.readouterr().out)
    assert output.endswith("\nnumpy: 0 passed, 1 skipped\n")


def test_a_closed_pipe_prints_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        arguments = [sys.executable, "-m", "backendops", "info"]
        result = subprocess.run(arguments, stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("variable", "value"), [("BACKENDOPS_CPU_ISA", "sse9"), ("BACKENDOPS_CPU_CACHE_MB", "1G")]
)
def test_a_bad_setting_is_named(run_command, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    result = run_command("check")
    assert result.returncode == 2
    assert result.stderr.startswith(f"backendops: backend 'cpu' cannot load: {variable} ")
    assert repr(value) in result.stderr


@pytest.mark.parametrize("arguments", [[], ["run"], ["info", "--xml"]])
def test_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: backendops" in capsys.readouterr().err


def test_bench_compares_the_backends_that_load(run_command, monkeypatch):
    monkeypatch.setattr(bench.print_table, "__defaults__", (1e-6,))  # the seconds per measurement
    result = run_command("bench")
    assert result.returncode == 0, result.stderr
    assert "skipped: backend 'broken'" in result.stderr
    assert any({"cpu", "numpy"} <= set(line.split()) for line in result.stdout.splitlines())
    for word in ("gemm", "add_layernorm", "GB/s", "GFLOP/s", "tiles", "blas"):
        assert word in result.stdout


@pytest.mark.parametrize(("every_op_ran", "status"), [(True, 0), (False, 1)])
def test_bench_takes_names_in_order(monkeypatch, every_op_ran, status):
    tables = []

    def print_table(backends):
        tables.append([*backends])
        return every_op_ran

    monkeypatch.setattr(bench, "print_table", print_table)
    assert main(["bench", "numpy", "cpu"]) == status
    assert tables == [["numpy", "cpu"]]
