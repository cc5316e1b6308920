"""Measures each op's float32 error and PyTorch's, both against PyTorch in float64."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import backendops as bo
from backendops import bench
from backendops.bench import Call, Case

from . import machine, report
from .accuracy_cases import ACCURACY_CASES, AccuracyCase
from .libraries import torch_eager

MAX_ERROR_RATIO = 2
"""The maximum ratio of backendops' error to PyTorch's."""

_MIN_VALUE_COUNT = 24  # per result over all seeds, so that one rounding error cannot dominate


class RelativeErrors(NamedTuple):
    """The relative RMS errors of one result or gradient."""

    result: str
    backendops: float
    pytorch: float

    @property
    def ratio(self) -> float:
        if not math.isfinite(self.backendops):
            return math.inf
        if not self.pytorch:
            return math.inf if self.backendops else 1.0
        return self.backendops / self.pytorch


def measure_errors(accuracy_case: AccuracyCase) -> list[RelativeErrors]:
    """Return the errors of the result and of each gradient, on the current backend."""
    case = accuracy_case.case.using(graph=True, backward=True)
    case = case if bench.exists(case) else accuracy_case.case
    differentiable = [x for x in case.operands if x.has_gradient] * case.backward
    names = ["result", *(f"d{x.name}" for x in differentiable)]
    # Axes: result; library (backendops, PyTorch); sum of squares (errors, expected values).
    squared_sums = np.zeros((len(names), 2, 2))
    min_size = min([math.prod(case.result_shape), *(x.size for x in differentiable)])
    for seed in range(math.ceil(_MIN_VALUE_COUNT / min_size)):
        inputs = accuracy_case.generate_inputs(case, seed)
        float64_inputs = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs]
        references = _run_call(torch_eager.prepare_case(case, float64_inputs))
        for library_index, prepare in enumerate((bench.prepare, torch_eager.prepare_case)):
            results = _run_call(prepare(case, inputs))
            if case.op == "dropout":
                references = _apply_dropout_mask(case, float64_inputs, results[0] != 0)
            for index, (actual, expected) in enumerate(zip(results, references, strict=True)):
                squared_sums[index, library_index] += (
                    np.sum((actual - expected) ** 2),
                    np.sum(expected**2),
                )
    errors = np.sqrt(squared_sums[..., 0] / squared_sums[..., 1]).tolist()
    return [RelativeErrors(name, *pair) for name, pair in zip(names, errors, strict=True)]


def _run_call(call: Call) -> list[NDArray[Any]]:
    return call.read_results(call.run())


def _apply_dropout_mask(
    case: Case, float64_inputs: list[NDArray[Any]], keep_mask: NDArray[Any]
) -> list[NDArray[Any]]:
    """Return the expected results under `keep_mask`, as each library samples its own mask."""
    return [x * keep_mask / (1 - case.options["p"]) for x in float64_inputs]


def measure_all(backend: str, match: str = "") -> tuple[str, bool]:
    """Return the Markdown report, and whether any error ratio exceeds `MAX_ERROR_RATIO`."""
    accuracy_cases = [x for x in ACCURACY_CASES if match in f"{x.case.name} {x.label}"]
    if not accuracy_cases:
        raise ValueError(f"no case has {match!r} in its name")
    rows, ratios = [], []
    with bo.use_backend(backend):
        details = report.format_details(bo.get_backend().describe())
        for accuracy_case in accuracy_cases:
            result, *grads = errors = measure_errors(accuracy_case)
            ratios.append(worst := max(x.ratio for x in errors))
            grad = max(grads, key=lambda x: (x.backendops != x.pytorch, x.ratio), default=None)
            rows.append(
                [
                    accuracy_case.case.name,
                    accuracy_case.label,
                    *_format_cells(result),
                    *([grad.result, *_format_cells(grad)] if grad else "---"),
                    f"{worst:.2f}" if worst <= MAX_ERROR_RATIO else f"**{worst:.2f} (miss)**",
                ]
            )
    header = "Op", "Inputs", "Result", "PyTorch's", "Gradient", "Ours", "PyTorch's", "Worst ratio"
    miss_count = sum(x > MAX_ERROR_RATIO for x in ratios)
    summary = (
        f"The `{backend}` backend{details} against PyTorch {torch.__version__}, on"
        f" {machine.describe_machine()['processor']}."
        f" Our error is over {MAX_ERROR_RATIO} times PyTorch's in"
        f" {miss_count} of {len(ratios)} cases; the largest ratio is {max(ratios):.2f}."
    )
    return f"{summary}\n\n{report.format_table(header, rows, text_columns=2)}", miss_count > 0


def _format_cells(errors: RelativeErrors) -> list[str]:
    return [f"{x:.1e}" if x else "0" for x in (errors.backendops, errors.pytorch)]
