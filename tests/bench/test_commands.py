"""The peer_bench command line. No test asserts a duration."""

import argparse
import json
import os
import subprocess
import sys

import pytest

from backendops.cpu import isa
from peer_bench import BACKENDOPS, ROOT
from peer_bench.__main__ import _parse_run_options
from peer_bench.results import SWEEP_JSON, Results
from peer_bench.thresholds import format_peer_title

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peer_bench requires Linux")

LIMITS = {"flops": 1e11, "copy": {"32768": 1e11, "536870912": 1e10}}


@pytest.fixture
def run_command(tmp_path):
    (tmp_path / "limits-1.json").write_text(json.dumps(LIMITS))

    def run(*arguments, status=0):
        process = subprocess.run(
            [sys.executable, "-m", "peer_bench", *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"PEER_BENCH_CACHE": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert process.returncode == status, process.stderr
        return process.stderr if status else process.stdout

    return run


def test_stored_option_reuses_peer_times(run_command, tmp_path):
    options = "overhead-backend", "--match", "mul ", "--peers", "numpy", "--quick", "--threads", 1
    first_path, second_path = tmp_path / "partial.json", tmp_path / "second.json"
    assert "mul 4x16" in run_command(*options, "--rank")
    assert "For tuning only" in run_command(*options, "--stored", first_path, "--json", second_path)
    (before,), (after,) = Results.load(first_path).rows, Results.load(second_path).rows
    assert before.values["numpy"] == after.values["numpy"]
    assert before.values[BACKENDOPS] != after.values[BACKENDOPS]
    assert not (tmp_path / "benchmark.json").exists()


def test_interrupted_sweep_preserves_the_last_full_results(tmp_path):
    (tmp_path / "sweep.json").write_text("the last full sweep")
    (tmp_path / "limits-1.json").write_text(json.dumps(LIMITS))
    options = "--peers", "numpy", "--quick", "--threads", "1", "--seed", "3", "-v"
    with subprocess.Popen(
        [sys.executable, "-m", "peer_bench", "sweep", *options, "--json", tmp_path / "sweep.json"],
        cwd=ROOT,
        env=os.environ | {"PEER_BENCH_CACHE": str(tmp_path)},
        stderr=subprocess.PIPE,
    ) as sweep:
        sweep.stderr.readline()  # the first case is done
        sweep.terminate()
        sweep.communicate()
    assert (tmp_path / "sweep.json").read_text() == "the last full sweep"
    assert 1 <= len(Results.load(tmp_path / "partial.json").rows) < 300


def test_sweep_measures_every_case_that_its_peers_can_run(run_command, tmp_path):
    options = "--seed", 2, "--cases", 3, "--peers", "numpy", "--quick", "--threads", 1
    text = run_command("sweep", *options)
    assert "Seed 2, 2 cases" in text
    assert "backendops.torch was excluded" in text
    rows = Results.load(tmp_path / "partial.json").rows
    assert [list(row.values) for row in rows] == [[BACKENDOPS, "numpy"]] * 2


def test_partial_sweep_does_not_overwrite_full_results():
    def get_result_name(cases):
        parser = argparse.ArgumentParser()
        parser.add_argument("--cases", type=int)
        return _parse_run_options(parser, ["--cases", cases], SWEEP_JSON, 1, 1).json.name

    assert [*map(get_result_name, ["3", "300"])] == ["partial.json", "sweep.json"]


@pytest.mark.skipif("avx2" not in isa.available(), reason="needs AVX2")
def test_avx2_sweep_restricts_or_excludes_each_library(run_command, tmp_path):
    options = "--seed", 2, "--cases", 40, "--match", "int8", "--quick", "--threads", 1
    (tmp_path / "limits-1.json").rename(tmp_path / "limits-1-avx2.json")
    text = run_command("sweep", "--avx2", "--peers", "numpy,ort", *options)
    assert "ONNX Runtime was excluded" in text
    assert "No peer has int8" in text
    results = Results.load(tmp_path / "partial.json")
    assert results.libraries[BACKENDOPS]["instruction set"] == "avx2"
    assert [list(row.values) for row in results.rows] == [[BACKENDOPS, "numpy"]]


def test_peers_use_float32_without_bfloat16_instructions(run_command, tmp_path, monkeypatch):
    monkeypatch.setenv("BACKENDOPS_CPU_ISA", "baseline")
    (tmp_path / "limits-1.json").rename(tmp_path / "limits-1-baseline.json")
    options = "--match", "256x576x3072", "--peers", "numpy", "--quick", "--threads", 1
    assert "ran those cases in float32" in run_command("low_precision-bfloat16", *options)
    (row,) = Results.load(tmp_path / "partial.json").rows
    assert (row.precision, format_peer_title(row)) == ("bfloat16", "NumPy in float32")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "unknown group 'nothing'; choose from lora-135m-float32"),
        (["--match", "nothing"], "no case has 'nothing' in its name"),
        (["--peers", "nothing"], "unknown peer 'nothing'"),
        (["mul", "--peers", "numpy", "--backend", "nothing"], "nothing"),
        (["docs", "missing.json"], "missing.json"),
    ],
)
def test_invalid_arguments_give_a_clear_error(run_command, arguments, message):
    error = run_command(*arguments, status=2)
    assert message in error
    assert "Traceback" not in error
