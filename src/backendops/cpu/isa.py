"""Selection of an instruction set."""

import os
from importlib.machinery import EXTENSION_SUFFIXES

from ..errors import BackendError
from .runtime import processor

VARIABLE = "BACKENDOPS_CPU_ISA"
_KERNELS_DIRECTORY = os.path.join(os.path.dirname(__file__), "kernels")
# For an instruction set and a format, the builds with a dot-product instruction, best first.
_DOT_PRODUCT_BUILDS = {
    ("baseline", "bfloat16"): ["arm_bf16"],
    ("baseline", "int8"): ["arm_dotprod"],
    ("avx2", "int8"): ["avx_vnni"],
    ("avx512", "bfloat16"): ["amx_bf16", "avx512_bf16"],
    ("avx512", "int8"): ["amx_int8", "avx512_vnni"],
}


def available() -> list[str]:
    """The instruction sets that were compiled and that this processor runs, narrowest first."""
    return [name for name in _list_supported() if _is_compiled(name)]


def select_isa(name: str | None = None) -> str:
    """Return `name`, or else the one in `BACKENDOPS_CPU_ISA`, or else the widest."""
    options = available()
    if not options:
        raise BackendError("its kernels have not been compiled; install backendops with pip")
    requested = str(name or os.environ.get(VARIABLE, "")).strip().lower() or options[-1]
    if requested not in options:
        source = "isa" if name else VARIABLE
        limit = "this build has only" if requested in _list_supported() else "this processor runs"
        raise BackendError(f"{source} is {requested!r}, but {limit}: {', '.join(options)}")
    return requested


def select_gemm_build(isa: str, precision: str) -> str:
    """Return the best build of the "bfloat16" or "int8" GEMM for `isa` on this processor."""
    return list_gemm_builds(isa, precision)[0]


def list_gemm_builds(isa: str, precision: str) -> list[str]:
    """Return every build of that GEMM that can run, best first. The last is `isa` itself."""
    return [*filter(_can_run, _DOT_PRODUCT_BUILDS.get((isa, precision), [])), isa]


def _can_run(build: str) -> bool:
    if not (processor.dot_products[build] and _is_compiled(build)):
        return False
    return not build.startswith("amx") or processor.request_amx_permission()


def _list_supported() -> list[str]:
    supported = {"baseline": True, "avx2": processor.has_avx2, "avx512": processor.has_avx512}
    return [name for name in supported if supported[name]]


def _is_compiled(name: str) -> bool:
    """A build for several architectures at once, such as universal2, has only the baseline."""
    files = (
        file for _, _, files in os.walk(os.path.join(_KERNELS_DIRECTORY, name)) for file in files
    )
    return any(file.endswith(tuple(EXTENSION_SUFFIXES)) for file in files)
