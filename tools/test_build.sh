#!/bin/bash
# Build the package in another configuration, under build/, and test that build. See docs/install.md.
# It uses the `python` on PATH, which must have backendops installed, for its entry points.
set -euo pipefail
cd "$(dirname "$0")/.."

configuration=${1:?usage: test_build.sh CONFIGURATION [ARGUMENT...]}
shift
directory=$PWD/build/$configuration
compiler=${CXX:-c++}
python=(python)

build() {
    mkdir -p "$directory/lib"
    find "$directory/lib" -type f ! -name '*.so' -delete # removes stale copies of deleted modules
    python setup.py --quiet build --build-base "$directory" --build-lib "$directory/lib"
    export PYTHONPATH=$directory/lib
}

expect_info() {
    local report
    report=$("${python[@]}" -m backendops info)
    echo "$report"
    grep -qxF "  $1" <<<"$report" || { echo "expected '$1' above" >&2; exit 1; }
}

# The command checks in a child process, which must start in the emulator too.
check_cpu() {
    mkdir -p "$directory"
    printf '#!/bin/bash\nexec %s "$@"\n' "${python[*]@Q}" >"$directory/python"
    chmod +x "$directory/python"
    "${python[@]}" -c 'import multiprocessing, sys, backendops.cli
multiprocessing.set_executable(sys.argv[1])
sys.exit(backendops.cli.main(sys.argv[2:]))' "$directory/python" check cpu "$@"
}

check_emulated() {
    # qemu spends real memory on reserved address space. With this cap, huge strides are skipped.
    ulimit -v $((8 << 20))
    expect_info "instruction set: baseline"
    # qemu 7 aborts if a forked child starts a thread, so threads get a run without the fork check.
    OMP_NUM_THREADS=1 check_cpu "$@"
    check_cpu -k layernorm
}

# Debian's Python for Arm, unpacked, and the dependencies' Arm wheels.
fetch_arm_python() {
    rm -rf "$1" "$1.partial"
    mkdir -p "$directory"
    mmdebstrap --variant=extract --arch=arm64 \
        --include=python3.11,libpython3.11-dev,libgomp1,libstdc++6 bookworm "$1.partial"
    python -m pip install --quiet --target "$1.partial/usr/lib/python3/dist-packages" \
        --platform manylinux_2_28_aarch64 --python-version 3.11 --only-binary :all: numpy scipy
    mv "$1.partial" "$1"
}

case $configuration in
    sanitize)
        CXX="tools/compilers/sanitize address,undefined $compiler" build
        # Python links neither preloaded library, and libasan resolves libstdc++'s symbols at start-up.
        # With --capture=sys, a report is printed before the process aborts. No gpu kernel is built here.
        LD_PRELOAD="$($compiler -print-file-name=libasan.so) libstdc++.so.6" \
            ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
            UBSAN_OPTIONS=print_stacktrace=1 PYTHONMALLOC=malloc \
            python -m pytest --capture=sys --ignore=tests/gpu "$@"
        ;;
    sanitize-threads)
        # OpenMP's library is opaque to the sanitizer, but the workers are the same without it. The
        # platform's name leaves out the wider kernels, which partition their work in the same way.
        CXX="tools/compilers/sanitize thread $compiler" BACKENDOPS_OPENMP=0 \
            _PYTHON_HOST_PLATFORM=linux-generic build
        # GCC's runtime needs addresses that are not randomised, and cannot follow a fork.
        setarch --addr-no-randomize env LD_PRELOAD="$($compiler -print-file-name=libtsan.so)" \
            TSAN_OPTIONS=halt_on_error=1 OPENBLAS_NUM_THREADS=1 BACKENDOPS_CPU_MATMUL=tiles \
            python -m pytest --capture=sys tests/process/test_{threads,limits,host}.py "$@"
        ;;
    avx512)
        CXX="tools/compilers/avx512 $compiler" build
        expect_info "instruction set: avx512"
        python -m pytest -k avx512 "$@"
        ;;
    clang)
        CC=clang CXX=clang++ build
        python -m pytest -k cpu "$@"
        ;;
    no-openmp)
        build # with OpenMP first, as the setting must cause a rebuild
        BACKENDOPS_OPENMP=0 build
        expect_info "OpenMP: no"
        python -m pytest -k "cpu or process" "$@"
        ;;
    no-avx)
        python=(qemu-x86_64 -cpu Nehalem "$(command -v python)")
        check_emulated "$@"
        ;;
    arm)
        root=$directory/root
        [ -d "$root" ] || fetch_arm_python "$root"
        CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ \
            CPPFLAGS="-I$root/usr/include/python3.11 -idirafter $root/usr/include" \
            _PYTHON_HOST_PLATFORM=linux-aarch64 SETUPTOOLS_EXT_SUFFIX=.so build
        python setup.py --quiet egg_info --egg-base "$directory/lib"
        python=(qemu-aarch64 -L "$root" "$root/usr/bin/python3.11")
        expect_info "int8 products: arm_dotprod"
        expect_info "bfloat16 products: arm_bf16"
        check_emulated "$@"
        export QEMU_CPU=cortex-a53 # which has no dot products
        expect_info "int8 products: baseline"
        OMP_NUM_THREADS=1 check_cpu -k precision
        ;;
    macos)
        # Python's headers are the same everywhere but for pyconfig.h, which is taken from this host.
        rm -rf "$directory/include" && mkdir -p "$directory"
        cp -r "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')" "$directory/include"
        $compiler -E -dD -P -I"$directory/include" -include pyconfig.h -x c /dev/null |
            grep -vxFf <($compiler -E -dD -P -x c /dev/null) >"$directory/pyconfig.h"
        mv "$directory/pyconfig.h" "$directory/include"
        touch "$directory/include/endian.h" # NumPy's Linux headers include it
        CC=tools/compilers/macos CXX=tools/compilers/macos CPPFLAGS="-I$directory/include" \
            _PYTHON_HOST_PLATFORM=macosx-11.0-arm64 SETUPTOOLS_EXT_SUFFIX=.so build
        # Each module must begin with the magic number of a 64-bit Mach-O file for Arm.
        magic_numbers=$(find "$directory/lib" -name '*.so' -exec od -An -N8 -tx4 {} \; | uniq -c)
        echo "$magic_numbers"
        grep -qxE ' *[0-9]+ +feedfacf 0100000c' <<<"$(tr -d '\n' <<<"$magic_numbers")"
        ;;
    *)
        echo "test_build.sh: there is no configuration '$configuration'" >&2
        exit 2
        ;;
esac
