"""Checks that two libraries computed the same results, by comparing a sample of elements."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from backendops.bench import Case

from .workloads import get_precision

_SAMPLE_SIZE = 1024
_TOLERANCES = {"float32": 5e-3, "bfloat16": 0.1, "int8": 0.1}
_INT8_MODEL_TOLERANCE = 0.7  # a cosine of 0.9, because errors accumulate over the layers


class ResultSample(NamedTuple):
    shape: tuple[int, ...]
    values: NDArray[np.float64]


def sample_result(x: NDArray[Any]) -> ResultSample:
    indices = np.random.default_rng(0).choice(x.size, min(x.size, _SAMPLE_SIZE), replace=False)
    return ResultSample(x.shape, x.flat[indices].astype(np.float64))


def find_mismatch(
    own_samples: list[ResultSample], peer_samples: list[ResultSample], workload: object
) -> str | None:
    """Return a description of the first mismatch between the samples, or None."""
    shapes = [x.shape for x in own_samples]
    peer_shapes = [x.shape for x in peer_samples]
    if shapes != peer_shapes:
        return f"shapes {shapes} against {peer_shapes}"
    is_int8_model = get_precision(workload) == "int8" and not isinstance(workload, Case)
    tolerance = _INT8_MODEL_TOLERANCE if is_int8_model else _TOLERANCES[get_precision(workload)]
    for index, ((_, a), (_, b)) in enumerate(zip(own_samples, peer_samples, strict=True)):
        if not (error := _compute_relative_error(a, b, workload)) <= tolerance:
            return f"result {index} differs by {error:.1g}"
    return None


def _compute_relative_error(
    a: NDArray[np.float64], b: NDArray[np.float64], workload: object
) -> float:
    # Dropout masks differ between libraries. Compare the elements that both retained or, after a
    # fused norm, only the mean magnitudes.
    if isinstance(workload, Case) and workload.op == "dropout":
        retained = (a != 0) & (b != 0)
        return float(np.max(abs(a[retained] / b[retained] - 1), initial=0.0))
    if isinstance(workload, Case) and "dropout" in workload.options:
        return abs(math.log(abs(a).mean() / abs(b).mean())) - 4 / math.sqrt(a.size)
    # Use a quantile, because rounding error can flip a ReLU or the sign of an Adam update.
    level = 0.98 if get_precision(workload) == "float32" else 0.9
    return float(np.quantile(abs(a - b), level) / (np.sqrt(np.mean(b * b)) + 1e-6))
