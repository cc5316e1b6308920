import pkgutil
import subprocess
import sys
from importlib import import_module

import asv_bench
from asv_bench import workloads
from backendops import bench


def test_every_op_has_forward_and_backward_benchmarks(monkeypatch):
    prepared, prepare = set(), bench.prepare
    monkeypatch.setattr(bench, "prepare", lambda case: prepared.add(case.name) or prepare(case))
    for module in pkgutil.iter_modules(asv_bench.__path__):
        for suite in vars(import_module(f"asv_bench.{module.name}")).values():
            for pass_name in suite.params[0] if hasattr(suite, "time_call") else ():
                benchmark = suite()
                benchmark.setup(pass_name, "16x256", "float32", "cpu")
                benchmark.teardown()
    for case in bench.cases.every_op(16, 256):
        assert {case.name, case.using(graph=True).name} & prepared, case.name
        backward_case = case.using(graph=True, backward=True)
        assert backward_case.name in prepared or not bench.exists(backward_case), backward_case.name


def test_training_workloads_run_without_the_checkout_on_sys_path(tmp_path):
    """asv makes only the benchmark package importable, and runs in a temporary directory."""
    script = (
        f"import runpy; workloads = runpy.run_path({workloads.__file__!r});"
        "steps = [workloads['TrainingStep']('', 2, 4, 16, 8, count) for count in (1, None)];"
        "print(*(workloads['prepare_training_step'](step).run().shape for step in steps))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.strip() == "() ()"
