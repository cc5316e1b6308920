"""Build backendops, test and benchmark it on this machine's GPU, and write a report.

It uses no network and installs nothing into the environment, which must already have the packages
that docs/gpu.md lists. Results are saved after each step. The exit status is 0 only if every step
passes.
"""

import argparse
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 5
MAX_OUTPUT_LINES = 150
PYTEST_OPTIONS = (
    "-q -rfEs --tb=short --continue-on-collection-errors -p no:cacheprovider"
    " -o faulthandler_timeout=60"
)
PYTEST_NO_TESTS = 5  # the exit status if `-k` selects nothing

FAMILIES = "attention", "prepared", "precision", "linear_cross_entropy"  # those on tensor cores
DTYPES = "float32", "float64"
TEST_DIRECTORIES = "graph", "properties", "training", "examples"

COMPILE_ALL = """
from concurrent.futures import ThreadPoolExecutor
import backendops as bo
from backendops.gpu.kernels import INSTANTIATIONS, read_source
if cuda := getattr(bo.get_backend(), "cuda", None):
    kernels = [(read_source(family), x) for family, names in INSTANTIATIONS.items() for x in names]
    with ThreadPoolExecutor() as pool:
        print(len(list(pool.map(lambda args: cuda.compile_kernel(*args), kernels))), "kernels")
"""

# Without CuPy's memory pool each array is an allocation of its own, whose bounds memcheck knows.
UNPOOLED_PYTEST = (
    "import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))"
)


@dataclass
class Step:
    title: str
    command: list[str]
    success_codes: tuple[int, ...] = (0,)
    status: str = "not run"
    seconds: float = 0.0
    output: str = ""
    process: subprocess.Popen[bytes] | None = None

    def run(self, timeout: float, environment: dict[str, str]) -> None:
        start = time.monotonic()
        with tempfile.TemporaryFile() as log:
            try:
                self.process = subprocess.Popen(
                    self.command,
                    cwd=ROOT,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                exit_code = self.process.wait(timeout)
                has_passed = exit_code in self.success_codes
                self.status = "passed" if has_passed else f"FAILED with status {exit_code}"
            except subprocess.TimeoutExpired:
                self.status = "TIMED OUT"
            except OSError as error:
                self.status = f"FAILED to start: {error}"
            self.stop()
            log.seek(0)
            self.output = log.read().decode(errors="replace")
        self.seconds = time.monotonic() - start
        print(f"{self.title}: {self.status} ({self.seconds:.0f} s)", flush=True)

    def stop(self) -> None:
        """Kill the step's process group. SIGINT comes first, so that pytest prints its failures."""
        if self.process is None:
            return
        for signal_number in (signal.SIGINT, signal.SIGKILL):
            try:
                os.killpg(self.process.pid, signal_number)
                self.process.wait(GRACE_SECONDS)
            except (ProcessLookupError, subprocess.TimeoutExpired):
                continue


@dataclass
class Stage:
    """Steps that run concurrently, for at most `time_fraction` of the total time."""

    steps: list[Step]
    time_fraction: float
    required: bool = False


def plan_stages(options: argparse.Namespace, scratch: Path) -> list[Stage]:
    """Return the stages, most important first. No other step runs beside a timed one."""
    backend, output = options.backend, options.output

    def plan_python(title: str, arguments: str, *extra: object) -> Step:
        return Step(title, [sys.executable, *arguments.split(), *map(str, extra)])

    def plan_pytest(title: str, selection: str, path: object) -> Step:
        step = plan_python(title, f"-m pytest {PYTEST_OPTIONS} -k", selection, path)
        return replace(step, success_codes=(0, PYTEST_NO_TESTS))

    benchmark = f"-m peer_bench --backend {backend} --rounds 5 --verbose"
    warm = f"{benchmark} --peers compile,graphs --warm"
    install = "-m pip install --no-index --no-build-isolation --no-deps . --target"
    # A device fault fails the rest of its process, so each file and family has a process.
    checks = [
        plan_pytest(f"GPU tests, {path.stem}", "on_device and not exhaust", path.relative_to(ROOT))
        for path in sorted((ROOT / "tests" / "gpu").glob("test_*.py"))
        if re.search(r"\bon_device\b|\bgpu[,)]", path.read_text("utf-8"))
    ]
    checks += [plan_python(f"Conformance, {x}", "-m backendops check -k", x) for x in FAMILIES]
    if backend == "gpu":
        checks += [
            plan_python("Compiling the peers, GPT-2", f"{warm} 1 gpt2"),
            plan_python("Compiling the peers, captured steps", f"{warm} 3 train token"),
        ]
    demo = "examples/demo.py --seconds 10 --checkpoint"
    background = [
        *(plan_python(f"Conformance, {x}", "-m backendops check -k", x) for x in DTYPES),
        *(plan_pytest(f"Tests of {x}", backend, f"tests/{x}") for x in TEST_DIRECTORIES),
        plan_python("Demo", demo, scratch / "demo.safetensors"),
    ]
    if backend == "gpu":
        background.append(plan_python("Compiling the peers, kernels", f"{warm} 2 bandwidth fused"))
    checks += [replace(step, command=["nice", *step.command]) for step in background]
    files = "--json", output / "peer_bench.json", "--markdown", output / "peer_bench.md"
    timing = f"{benchmark} --compile-limit 100 {options.bench_args}"
    stages = [
        Stage([plan_python("Build", install, scratch / "site")], 1, required=True),
        Stage(
            [
                plan_python("Machine", "-m backendops info"),
                plan_python("Kernels", "-c", COMPILE_ALL),
            ],
            0.1,
        ),
        Stage(checks, 0.25),
        Stage([plan_pytest("Out of memory", "on_device and exhaust", "tests/gpu")], 0.07),
        Stage([plan_python("Peer benchmark", timing, *files)], 1),
    ]
    if options.sanitize:
        tests = [sys.executable, "-c", UNPOOLED_PYTEST, *PYTEST_OPTIONS.split()]
        tests += ["-k", "test_values and on_device", "tests/gpu"]
        sanitizers = [
            Step(tool, ["compute-sanitizer", "--error-exitcode", "1", "--tool", tool, *tests])
            for tool in ("memcheck", "racecheck", "synccheck")
        ]
        stages.insert(-1, Stage(sanitizers, 0.2))
    for stage in stages:
        stage.steps = [x for x in stage.steps if stage.required or options.steps.search(x.title)]
    return [stage for stage in stages if stage.steps]


def run_stages(
    stages: list[Stage],
    seconds: float,
    environment: dict[str, str],
    save_results: Callable[[], None] = lambda: None,
) -> None:
    """Run `stages` within `seconds`, and call `save_results` after each step."""
    deadline = time.monotonic() + seconds - 2 * GRACE_SECONDS
    for stage in stages:
        timeout = min(stage.time_fraction * seconds, deadline - time.monotonic())
        if timeout <= 0:
            return
        with ThreadPoolExecutor(len(stage.steps)) as pool:
            futures = [pool.submit(step.run, timeout, environment) for step in stage.steps]
            try:
                for future in as_completed(futures):
                    future.result()
                    save_results()
            except KeyboardInterrupt:
                for step in stage.steps:
                    step.stop()
                return
        if stage.required and not all_passed(stage.steps):
            return


def all_passed(steps: list[Step]) -> bool:
    return all(step.status == "passed" for step in steps)


def format_report(steps: list[Step], backend: str, max_lines: float = MAX_OUTPUT_LINES) -> str:
    lines = [f"# backendops on `{backend}`, {datetime.now():%Y-%m-%d %H:%M}", ""]
    lines += ["| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {step.title} | {step.status} | {step.seconds:.0f} |" for step in steps]
    for step in steps:
        # A progress bar redraws its line after each carriage return.
        output = [line.rpartition("\r")[2] for line in step.output.rstrip().split("\n")]
        if len(output) > max_lines:  # the first failure is often the cause of the others
            half = int(max_lines) // 2
            output = [*output[:half], "(see full_report.md)", *output[-half:]]
        if step.output:
            command = f"$ {shlex.join(step.command)}"
            lines += ["", f"## {step.title}", "", "````", command, *output, "````"]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=ROOT / "build" / "gpu-report", help="the output directory")
    add("--minutes", type=float, default=9, help="for everything (default: %(default)s)")
    add("--sanitize", action="store_true", help="also run compute-sanitizer, before benchmarking")
    add("--steps", type=re.compile, default="", help="a regular expression for the steps' titles")
    add("--bench-args", default="", help="arguments for peer_bench, as in --bench-args=bandwidth")
    add("--backend", default="gpu", help="another backend runs the same steps without a GPU")
    options = parser.parse_args()
    if not options.minutes * 60 > 2 * GRACE_SECONDS:
        parser.error("--minutes leaves no time for any step")
    if options.sanitize and not shutil.which("compute-sanitizer"):
        parser.error("--sanitize needs compute-sanitizer, from the CUDA toolkit, on the PATH")
    options.output = options.output.resolve()
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output must be a writable directory: {error}")

    # With a handler here, steps do not inherit the ignored SIGINT of a background job.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        paths = [f"{scratch}/site", *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "BACKENDOPS_BACKEND": options.backend,
            "BACKENDOPS_GPU_TF32": "0",
            "HF_HUB_OFFLINE": "1",  # tests that need a download skip at once
            "OPENBLAS_NUM_THREADS": "2",  # for the references, as the checks run concurrently
        }
        stages = plan_stages(options, Path(scratch))
        steps = [step for stage in stages for step in stage.steps]

        def save_results() -> None:
            for name, max_lines in (("report.md", MAX_OUTPUT_LINES), ("full_report.md", math.inf)):
                text = format_report(steps, options.backend, max_lines)
                (options.output / name).write_text(text, "utf-8")

        run_stages(stages, options.minutes * 60, environment, save_results)
    save_results()
    print(f"Wrote {options.output / 'report.md'}")
    return 0 if all_passed(steps) else 1


if __name__ == "__main__":
    sys.exit(main())
