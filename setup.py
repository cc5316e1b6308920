"""Builds the extensions. Each CPU kernel is translated once and compiled per instruction set.

BACKENDOPS_OPENMP=0 builds without OpenMP, as does a compiler that lacks it.
"""

import gc
import os
import sysconfig
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from zlib import crc32

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

SOURCE = Path("src")
PACKAGE = SOURCE / "backendops"
CPU = PACKAGE / "cpu"
KERNELS = "backendops.cpu.kernels"
THREADS = "backendops.cpu.runtime.threads"

FLAGS = ["-O3", "-g0", "-std=c++17", "-fvisibility=hidden", "-fno-math-errno"]
FLAGS += ["-Wno-psabi", "-Wno-unused-function"]
# Kernels request each fused multiply-add explicitly, so that every compiler rounds alike.
KERNEL_FLAGS = ["-ffp-contract=off", "-fno-wrapv"]
# A micro-kernel's accumulators stay in registers only if every loop over them is unrolled.
KERNEL_FLAGS += ["--param=max-completely-peeled-insns=4000", "--param=max-peel-branches=200"]
KERNEL_FLAGS += ["-falign-loops=32"]  # a short loop is slower if it crosses a cache line
KERNEL_FLAGS += ["-Wno-uninitialized"]  # GCC 12 warns about its own AVX-512 headers
AVX2 = ["-mavx2", "-mfma"]
X86_SETS = {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]}
WIDER_SETS = X86_SETS if sysconfig.get_platform().endswith("x86_64") else {}
INSTRUCTION_SETS = {"baseline": [], **WIDER_SETS}
# A low-precision GEMM gets one more build for each dot-product instruction.
DOT_PRODUCTS: dict[str, dict[str, list[str]]] = {}
if WIDER_SETS:
    BF16, VNNI = ([*X86_SETS["avx512"], flag] for flag in ("-mavx512bf16", "-mavx512vnni"))
    DOT_PRODUCTS["bfloat16"] = {"avx512_bf16": BF16, "amx_bf16": [*BF16, '-DAMX_DOT="tdpbf16ps"']}
    DOT_PRODUCTS["int8"] = {
        "avx_vnni": [*AVX2, "-mavxvnni"],
        "avx512_vnni": VNNI,
        "amx_int8": [*VNNI, '-DAMX_DOT="tdpbssd"'],
    }
elif sysconfig.get_platform().endswith(("aarch64", "arm64")):
    DOT_PRODUCTS["bfloat16"] = {"arm_bf16": ["-march=armv8.2-a+bf16"]}
    DOT_PRODUCTS["int8"] = {"arm_dotprod": ["-march=armv8.2-a+dotprod"]}

# Parsing these headers takes a third of a typical module's compile time, so they are precompiled.
COMMON_HEADER = """#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <algorithm>
#include <atomic>
#include <cmath>
#include <complex>
#ifdef __x86_64__
#include <immintrin.h>
#endif
"""
MIN_MODULES_TO_PRECOMPILE = 4

DIRECTIVES = {"language_level": 3, "auto_pickle": False, "binding": False}
UNCHECKED = {"boundscheck": False, "wraparound": False, "cdivision": True}
# `binding` gives compiled methods a `self` and the signatures that help() shows.
SUBPACKAGE_DIRECTIVES = {
    "backend": {"binding": True},
    "cpu": UNCHECKED,
    "graph": {"nonecheck": True},
}


def make_extension(name: str, source: str, flags: list[str]) -> Extension:
    return Extension(
        name,
        [source],
        language="c++",
        include_dirs=[np.get_include(), str(CPU / "kernels")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=FLAGS + flags,
        depends=[str(header) for header in CPU.rglob("*.h")] if CPU.name in name else [],
    )


def is_cython_source(path: Path) -> bool:
    """Whether `path` is a .pyx file, or a .py file in Cython's pure Python mode."""
    return path.suffix == ".pyx" or (
        path.suffix == ".py" and b"cython.cimports" in path.read_bytes()
    )


def translate_package(directory: Path) -> list[Extension]:
    modules = [
        make_extension(".".join(path.relative_to(SOURCE).with_suffix("").parts), str(path), [])
        for path in sorted(directory.rglob("*.py*"))
        if is_cython_source(path)
    ]
    return cythonize(
        modules,
        nthreads=os.cpu_count() or 0,
        build_dir="build",
        include_path=[str(SOURCE)],
        compiler_directives=DIRECTIVES | SUBPACKAGE_DIRECTIVES.get(directory.name, {}),
    )


def list_extensions() -> list[Extension]:
    modules = []
    directories = sorted(PACKAGE.glob("*/"))
    for module in chain.from_iterable(map(translate_package, directories)):
        if not module.name.startswith(KERNELS):
            modules.append(module)
            continue
        dot_products = DOT_PRODUCTS.get(module.name.rpartition(".")[2], {})
        for name, flags in (INSTRUCTION_SETS | dot_products).items():
            full_name = module.name.replace(KERNELS, f"{KERNELS}.{name}")
            modules.append(make_extension(full_name, module.sources[0], KERNEL_FLAGS + flags))
            modules[-1].optional = name in dot_products  # an older compiler may not know them
    return modules


def write_if_changed(path: Path, text: str) -> bool:
    """Return whether `path` was written. An unchanged file keeps its modification time."""
    if path.exists() and path.read_text() == text:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return True


class BuildExtensions(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extensions(self) -> None:
        modules_by_flags = defaultdict(list)
        for ext in self.extensions:
            if ext.name == THREADS:
                flag = "-fopenmp" if self.has_openmp() else "-pthread"
                ext.extra_compile_args.append(flag)
                ext.extra_link_args.append(flag)
            modules_by_flags[self.format_flags(ext)].append(ext)
        # The largest first, so that the cores finish together.
        self.extensions.sort(key=lambda ext: os.path.getsize(ext.sources[0]), reverse=True)
        with ThreadPoolExecutor(self.parallel) as pool:
            list(pool.map(self.wrap_sources, modules_by_flags.values()))
        super().build_extensions()

    def format_flags(self, ext: Extension) -> str:
        commands = (*self.compiler.compiler_so_cxx, *self.compiler.linker_so_cxx)
        return " ".join([*commands, *ext.extra_compile_args])

    def wrap_sources(self, modules: list[Extension]) -> None:
        """Replace the source of each of `modules`, which share their flags, with a wrapper file.

        Object files are named after their source, so each build of one needs a name of its own.
        The wrapper also records the flags, so that a module is built again when they change.
        """
        prefix = f"// {self.format_flags(modules[0])}\n"
        if len(modules) >= MIN_MODULES_TO_PRECOMPILE:
            prefix += f'#include "{self.precompile_header(modules[0]).name}"\n'
        for ext in modules:
            wrapper = Path(self.build_temp, f"{ext.name}.cpp")
            write_if_changed(wrapper, f'{prefix}#include "{Path(ext.sources[0]).resolve()}"\n')
            ext.depends, ext.sources = [*ext.depends, *ext.sources], [str(wrapper)]

    def precompile_header(self, ext: Extension) -> Path:
        """Write COMMON_HEADER for the flags of `ext`, and beside it the .gch file that GCC loads.

        Any other compiler reads the header itself, as GCC does if the .gch file is not valid.
        """
        header = Path(self.build_temp, f"common-{crc32(self.format_flags(ext).encode()):x}.cpp")
        precompiled = header.with_suffix(".cpp.gch")
        if write_if_changed(header, COMMON_HEADER) or not precompiled.exists():
            with suppress(CompileError):
                (output,) = self.compiler.compile(
                    [str(header)],
                    self.build_temp,
                    ext.define_macros,
                    ext.include_dirs,
                    extra_preargs=["-x", "c++-header"],
                    extra_postargs=ext.extra_compile_args,
                )
                Path(output).replace(precompiled)
        return header

    def has_openmp(self) -> bool:
        if os.environ.get("BACKENDOPS_OPENMP") == "0":
            return False
        with tempfile.TemporaryDirectory() as directory:
            probe = Path(directory, "probe.cpp")
            probe.write_text("#include <omp.h>\nint main() { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile(
                    [str(probe)], directory, extra_postargs=["-fopenmp"]
                )
                self.compiler.link_executable(
                    objects, "probe", directory, extra_postargs=["-fopenmp"], target_lang="c++"
                )
            except (CompileError, LinkError):
                self.warn("the compiler has no OpenMP; the cpu backend will use plain threads")
                return False
        return True


if __name__ == "__main__":  # Cython's worker processes may import this file
    gc.set_threshold(100_000)  # Cython otherwise spends a fifth of its time in the cycle collector
    setup(ext_modules=list_extensions(), cmdclass={"build_ext": BuildExtensions})
