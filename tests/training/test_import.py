from tests.training.run import run_python

DEFERRED_MODULES = [
    "cupy",
    "json",
    "mpi4py",
    "safetensors",
    "scipy",
    "threadpoolctl",
    "torch",
    "tqdm",
]


def test_importing_the_package_loads_nothing_optional_or_heavy():
    result = run_python(
        "-c",
        "import sys, numpy; before = set(sys.modules); import backendops;"
        "print(*set(sys.modules) - before)",
    )
    loaded = result.stdout.split()
    assert "backendops.training.adam" in loaded, result.stderr
    assert [name for name in DEFERRED_MODULES if name in loaded] == []
