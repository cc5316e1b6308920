"""Compiling kernels with NVRTC, which needs no device, and parsing its log."""

import re
from typing import NamedTuple

from backendops.gpu import kernels

# The backend's option, and those that CuPy adds.
OPTIONS = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space"]


class CompiledKernel(NamedTuple):
    local_bytes: int
    """Spills, and arrays that did not fit into registers."""
    ptx: str


def compile_family(nvrtc, family, expressions, architecture):
    """Compile the name `expressions` of one .cu file. Return the results by name expression."""
    program = nvrtc.createProgram(kernels.read_source(family), f"{family}.cu", (), ())
    try:
        for expression in expressions:
            nvrtc.addNameExpression(program, expression)
        try:
            nvrtc.compileProgram(program, [*OPTIONS, f"-arch={architecture}", "--ptxas-options=-v"])
        except nvrtc.NVRTCError:
            raise AssertionError(nvrtc.getProgramLog(program)) from None
        log, ptx = nvrtc.getProgramLog(program), nvrtc.getPTX(program).decode()
        assert "warning" not in log, log
        assert nvrtc.getCUBIN(program)
        return {x: _parse_kernel(nvrtc.getLoweredName(program, x), log, ptx) for x in expressions}
    finally:
        nvrtc.destroyProgram(program)


def _parse_kernel(name, log, ptx):
    local_bytes = re.search(rf"(?s)properties for {name}\n.*?(\d+) bytes stack frame", log)[1]
    return CompiledKernel(int(local_bytes), re.search(rf"(?s)\.entry {name}\(.*?\n}}", ptx)[0])
