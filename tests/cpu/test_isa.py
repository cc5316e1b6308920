import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

import backendops as bo
from backendops.cpu import isa
from backendops.cpu.backend import CpuBackend
from backendops.cpu.runtime import processor
from tests.process.child import run_source

REQUIRED_FLAGS = {
    "baseline": set(),
    "avx2": {"avx2", "fma"},
    "avx512": {"avx2", "fma", "avx512f", "avx512dq", "avx512bw", "avx512vl"},
}


@pytest.fixture
def avx2_processor(monkeypatch):
    monkeypatch.delenv(isa.VARIABLE, raising=False)
    monkeypatch.setattr(processor, "has_avx2", True)
    monkeypatch.setattr(processor, "has_avx512", False)


@pytest.fixture
def full_build(monkeypatch):
    monkeypatch.setattr(isa, "_is_compiled", lambda name: True)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_detection_agrees_with_the_kernel():
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    assert isa.available() == [
        name for name, required in REQUIRED_FLAGS.items() if required <= flags
    ]


@pytest.mark.parametrize(
    ("argument", "variable", "expected"),
    [
        (None, "", "avx2"),
        (None, " ", "avx2"),
        (None, " Baseline ", "baseline"),
        ("baseline", "avx2", "baseline"),
    ],
)
def test_selection(avx2_processor, full_build, monkeypatch, argument, variable, expected):
    monkeypatch.setenv(isa.VARIABLE, variable)
    assert isa.select_isa(argument) == expected


@pytest.mark.parametrize("name", ["avx512", "sse9"])
def test_an_unsupported_isa_is_rejected(avx2_processor, full_build, monkeypatch, name):
    with pytest.raises(bo.BackendError, match=f"isa is '{name}'.*baseline, avx2$"):
        isa.select_isa(name)
    monkeypatch.setenv(isa.VARIABLE, name)
    with pytest.raises(bo.BackendError, match=f"{isa.VARIABLE} is '{name}'"):
        isa.select_isa()


def test_only_a_compiled_build_can_be_selected(avx2_processor, monkeypatch, tmp_path):
    for name, file in (("baseline", f"matmul{EXTENSION_SUFFIXES[0]}"), ("avx2", "__init__.py")):
        (tmp_path / name).mkdir()
        (tmp_path / name / file).touch()
    monkeypatch.setattr(isa, "_KERNELS_DIRECTORY", str(tmp_path))
    assert isa.select_isa() == "baseline"
    with pytest.raises(bo.BackendError, match=r"'avx2', but this build has only: baseline$"):
        isa.select_isa("avx2")


@pytest.mark.parametrize("name", isa.available())
def test_only_the_selected_build_is_loaded(name):
    """Loading another could run an instruction that the processor lacks."""
    source = """
import sys, backendops
print(backendops.get_backend().describe()["instruction set"])
print(*(name for name in ("baseline", "avx2", "avx512") if f"kernels.{name}" in str(sys.modules)))
"""
    assert run_source(source, BACKENDOPS_CPU_ISA=name).split() == [name, name]


def test_a_backends_instruction_set_cannot_be_assigned():
    with pytest.raises(AttributeError):
        CpuBackend().isa = "baseline"
