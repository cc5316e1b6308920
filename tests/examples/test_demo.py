"""demo.py, run from the command line."""

import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from characters import read_python_documentation

import backendops as bo
from tests.process.child import TIMEOUT_SECONDS
from tests.training.run import ROOT, get_mpiexec_command, make_environment, run_python

pytest.importorskip("tqdm")
load_file = pytest.importorskip("safetensors.numpy").load_file

DEMO = [ROOT / "examples" / "demo.py"]
SHRINK_MODEL = """
import characters, demo
demo.WIDTH, demo.LAYERS, demo.SAMPLE_LENGTH, characters.HELD_OUT_WINDOWS = 64, 1, 40, 16
"""
SMALL_DEMO = ["-c", SHRINK_MODEL + "demo.main()"]

# The signal arrives during the tenth step.
INTERRUPT_TRAINING = """
import signal
import backendops as bo

backend = bo.get_backend()
adam_step = backend.adam_step

def interrupt_step(*arguments, **options):
    if arguments[4][0] == 10:
        signal.raise_signal(signal.SIGINT)
    return adam_step(*arguments, **options)

backend.adam_step = interrupt_step
"""
INTERRUPTED_DEMO = ["-c", SHRINK_MODEL + INTERRUPT_TRAINING + "demo.main()"]


def run_demo(directory, *arguments, program=SMALL_DEMO, status=0, **variables):
    result = run_python(*program, "--seconds=inf", *arguments, cwd=directory, **variables)
    assert result.returncode == status, result.stderr
    return result


def parse_held_out_losses(result):
    """Return the unigram baseline's loss, then the model's at each evaluation."""
    return [float(loss) for loss in re.findall(r"held-out loss ([\d.]+)", result.stdout)]


def read_tensor_bytes(path):
    return {name: array.tobytes() for name, array in load_file(path).items()}


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    result = run_demo(directory, "--steps", 40)
    (checkpoint,) = directory.iterdir()
    return result, checkpoint


def test_loss_decreases_and_progress_is_printed(uninterrupted_run):
    result, _ = uninterrupted_run
    baseline, untrained, *_, trained = parse_held_out_losses(result)
    assert trained < baseline - 0.3 < baseline < untrained
    assert "40/40" in result.stderr
    assert re.search(r"Trained 40 steps at [\d,]+ tokens per second", result.stdout)
    assert bo.get_backend().describe().get("instruction set", "") in result.stdout.splitlines()[0]
    assert len(result.stdout.partition("Sample:\n")[2]) > 40


def test_resume_after_sigint_is_bitwise_identical(uninterrupted_run, tmp_path):
    result, checkpoint = uninterrupted_run
    stopped = run_demo(tmp_path, "--steps", 40, program=INTERRUPTED_DEMO)
    assert "Trained 10 steps" in stopped.stdout
    resumed = run_demo(tmp_path, "--steps", 40)
    assert "at step 10;" in resumed.stdout
    assert read_tensor_bytes(tmp_path / checkpoint.name) == read_tensor_bytes(checkpoint)
    assert resumed.stdout.partition("Sample:")[2] == result.stdout.partition("Sample:")[2]


def test_crlf_file_with_bom_on_an_ascii_terminal(tmp_path):
    text = "Žluťoučký kůň 🐎\n" * 50
    (tmp_path / "my text.txt").write_text(text, "utf-8-sig", newline="\r\n")
    result = run_demo(
        tmp_path, "my text.txt", "--seconds", 1e-9, program=DEMO, PYTHONIOENCODING="ascii"
    )
    assert f"my text.txt, {len(text)} characters, {len(set(text))} distinct" in result.stdout
    assert "Trained 1 steps" in result.stdout  # the time limit
    assert len(result.stdout.partition("Sample:\n")[2]) > 400


def test_mismatched_checkpoint_is_replaced_only_by_restart(uninterrupted_run, tmp_path):
    (tmp_path / "backwards.txt").write_text(read_python_documentation()[::-1], "utf-8")
    saved, checkpoint = uninterrupted_run[1].read_bytes(), tmp_path / "checkpoint"
    arguments = "backwards.txt", "--checkpoint", checkpoint, "--steps", 1
    for contents, message in [(saved, "another text"), (saved[:-1], "truncated")]:
        checkpoint.write_bytes(contents)
        assert re.fullmatch(
            f"demo: .*{message}.*--restart.*\n", run_demo(tmp_path, *arguments, status=1).stderr
        )
        assert checkpoint.read_bytes() == contents
    assert "Trained 1 steps" in run_demo(tmp_path, *arguments, "--restart").stdout


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["short.txt"], {}, "too short"),
        (["--checkpoint", "absent/file"], {}, "No such file or directory: 'absent/file'"),
        ([], {"BACKENDOPS_BACKEND": "absent"}, "unknown backend 'absent'"),
    ],
)
def test_invalid_arguments_fail_before_training(tmp_path, arguments, variables, message):
    (tmp_path / "short.txt").write_text("Hello")
    stderr = run_demo(tmp_path, *arguments, status=1, **variables).stderr
    assert stderr.startswith("demo: ")
    assert message in stderr


def test_demo_runs_under_mpiexec(uninterrupted_run, tmp_path):
    result = run_demo(tmp_path, "--steps", 40, launcher=get_mpiexec_command())
    assert result.stdout.count("2 MPI ranks") == result.stdout.count("Sample:") == 1
    # The batches are the same, and only the dropout masks differ.
    assert parse_held_out_losses(result)[-1] == pytest.approx(
        parse_held_out_losses(uninterrupted_run[0])[-1], abs=0.05
    )


def test_gpus_are_assigned_round_robin(monkeypatch):
    from demo import select_gpu

    device_ids = []
    runtime = SimpleNamespace(getDeviceCount=lambda: 2, setDevice=device_ids.append)
    monkeypatch.setattr(np, "cuda", SimpleNamespace(runtime=runtime), raising=False)
    with bo.use_backend("numpy"):
        for local_rank in range(3):
            select_gpu(SimpleNamespace(size=6, local_rank=local_rank))
    assert device_ids == [0, 1, 0]


def test_ctrl_c_reaches_the_ranks_through_mpiexec(tmp_path):
    with subprocess.Popen(
        [*get_mpiexec_command(), sys.executable, *SMALL_DEMO, "--seconds=inf", "--steps=1000000"],
        env=make_environment(),
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:
        try:
            assert any("step     0" in line for line in process.stdout)
            process.send_signal(signal.SIGINT)
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.terminate()
    steps = re.search(r"Trained (\d+) steps", output)[1]
    assert f"at step {steps};" in run_demo(tmp_path, "--seconds", 1e-9).stdout
