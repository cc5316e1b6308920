"""Performance thresholds, and their evaluation against result rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import Any

import numpy as np

from backendops.bench.timing import format_seconds

from . import BACKENDOPS
from .libraries import JOB_PEERS, LIBRARIES, get_title
from .machine import Limits
from .results import ResultRow


def select_peer(row: ResultRow, peer_name: str | None = None) -> str | None:
    """Return `peer_name`, or by default the fastest peer, if it ran and its results match ours."""
    if BACKENDOPS not in row.values:
        return None
    excluded = BACKENDOPS, *row.mismatches
    peers = [name for name in row.values if name not in excluded and peer_name in (None, name)]
    return min(peers, key=row.values.__getitem__, default=None)


def get_peer_precision(row: ResultRow, peer_name: str) -> str:
    if peer_name in JOB_PEERS:
        return LIBRARIES[peer_name].precisions[0]
    return "float32" if row.peers_use_float32 else row.precision


def format_peer_title(row: ResultRow) -> str:
    name = select_peer(row) or ""
    precision = get_peer_precision(row, name)
    return get_title(name) + f" in {precision}" * (precision != row.precision)


def format_mebibytes(byte_count: float) -> str:
    return f"{byte_count / 2**20:.0f} MiB"


def compute_speedup(
    row: ResultRow, peer_name: str | None = None, allowance: float = 0.0
) -> float | None:
    """Return the peer's value over ours, after subtracting `allowance` seconds from ours."""
    if (peer := select_peer(row, peer_name)) is None:
        return None
    return row.values[peer] / max(row.values[BACKENDOPS] - allowance, 1e-9)


def compute_peak_fraction(row: ResultRow, limits: Limits) -> float:
    """Return our fraction of the peak FLOP/s at the row's precision, or 0 if that is unknown."""
    peak = limits.get("flops" if row.precision == "float32" else row.precision, 0)
    peak /= 2 if "float64" in row.name else 1
    return row.flops / row.values[BACKENDOPS] / peak if peak else 0.0


def compute_read_fraction(row: ResultRow, limits: Limits) -> float:
    return row.bytes / row.values[BACKENDOPS] / limits["read"] if "read" in limits else 0.0


def format_error(metric: str, error: float) -> str:
    return f"cosine {error:.5f}" if metric == "cosine" else f"KL {error:.2g}"


def compute_copy_fraction(row: ResultRow, limits: Limits) -> float:
    """Return our bandwidth as a fraction of that of a copy with the same working set."""
    sizes, rates = np.log([int(size) for size in limits["copy"]]), list(limits["copy"].values())
    copy_bandwidth = float(np.interp(math.log(row.bytes or 1), sizes, rates))
    return row.bytes / row.values[BACKENDOPS] / copy_bandwidth


@dataclass(frozen=True)
class Threshold:
    """A bound on the rows of a group. `kind` selects what `value` bounds.

    - "mean": the minimum geometric mean of the speedups;
    - "floor": the minimum speedup of each row;
    - "seconds": the maximum time;
    - "bytes": the maximum peak memory;
    - "memory": the maximum fraction of the peer's peak memory;
    - "copy": the minimum fraction of copy bandwidth;
    - "cosine": the minimum cosine similarity to the float32 result;
    - "KL": the maximum KL divergence from the float32 result;
    - "float32": the minimum speedup over backendops in float32.
    """

    kind: str
    value: float
    peer_name: str | None = None
    peak_fraction: float | None = None
    """A row that reaches this fraction of the FMA peak passes regardless of its speedup."""
    allowance: float = 0.0
    """Seconds subtracted from each backendops time."""
    read_fraction: float | None = None
    """A row that reaches this fraction of read bandwidth passes regardless of its speedup."""
    any_precision: bool = False
    """Whether to use each peer's fastest time for the workload over all precisions."""
    with_dot_product: str = ""
    """If set, it applies only to a processor with a dot-product instruction for this precision."""
    without_dot_product: str = ""
    """If set, it applies only to a processor without one."""

    def is_applicable(self, limits: dict[str, Limits]) -> bool:
        precision = self.with_dot_product or self.without_dot_product
        has_dot_product = any(x.get(precision) for x in limits.values())
        return has_dot_product == bool(self.with_dot_product)

    def __str__(self) -> str:
        text = {
            "mean": f"geometric mean {self.value:g}x",
            "floor": f"each {self.value:g}x",
            "seconds": f"at most {format_seconds(self.value)}",
            "bytes": f"peak memory at most {format_mebibytes(self.value)}",
            "memory": f"at most {self.value:.0%} of the peak memory of",
            "copy": f"{self.value:.0%} of copy bandwidth",
            "cosine": f"cosine at least {self.value:g}",
            "KL": f"KL at most {self.value:g}",
            "float32": f"{self.value:g}x our float32",
        }[self.kind]
        if self.peer_name:
            text += f" {get_title(self.peer_name)}"
        if self.any_precision:
            text += " at its fastest precision" if self.peer_name else " any peer at any precision"
        if self.read_fraction:
            text += f", or {self.read_fraction:.0%} of read bandwidth"
        if self.peak_fraction:
            text += f", or {self.peak_fraction:.0%} of FMA peak"
        return text + (f", allowing {format_seconds(self.allowance)}" if self.allowance else "")

    def evaluate(
        self, rows: list[ResultRow], limits: dict[str, Limits], all_rows: Sequence[ResultRow] = ()
    ) -> dict[str, Any]:
        """Evaluate `rows`. `all_rows` is searched for the same workload at other precisions.

        In the result, "met" is None if a row could not be compared and no other row misses.
        """
        rows = [self._merge_other_precisions(row, all_rows) for row in rows]
        scored = [(row, self._compute_score(row, limits[str(row.threads)])) for row in rows]
        scores = [(row, score) for row, score in scored if score is not None]
        description = str(self) if len(rows) > 1 else str(self).removeprefix("each ")
        evaluation: dict[str, Any] = {
            "threshold": description,
            "measured": "-",
            "met": None,
            "misses": [],
        }
        if not scores:
            return evaluation
        if self.kind == "mean":
            mean_speedup = geometric_mean(score for _, score in scores)
            met, measured = mean_speedup >= self.value, f"{mean_speedup:.2f}x"
            if not met and all(
                self._is_near_hardware_limit(x, limits[str(x.threads)]) for x in rows
            ):
                met, measured = True, f"{measured} (at the limit)"
        else:
            sign = -1 if self.kind in ("seconds", "bytes", "memory", "KL") else 1
            failing = [(row, x) for row, x in scores if sign * x < sign * self.value]
            misses = [
                (row, score)
                for row, score in failing
                if not self._is_near_hardware_limit(row, limits[str(row.threads)])
            ]
            worst = min((x for _, x in misses or scores), key=lambda x: sign * x)
            met, measured = not misses, self._format_score(worst)
            if failing and not misses:
                measured += " (at the limit)"
            if len(scores) > 1:
                measured = f"worst {measured}"
                measured += f", {len(misses)} of {len(scores)} missed" if misses else ""
            evaluation["misses"] = [row.name for row, _ in misses]
        is_complete = len(scores) == len(rows)
        return evaluation | {"measured": measured, "met": met if is_complete or not met else None}

    def _merge_other_precisions(self, row: ResultRow, all_rows: Sequence[ResultRow]) -> ResultRow:
        same_workload = [x for x in all_rows if x.base_name == row.base_name]
        if self.kind == "float32":
            float32_times = [
                x.values[BACKENDOPS]
                for x in same_workload
                if x.precision == "float32" and BACKENDOPS in x.values
            ]
            if not float32_times:
                return row
            return replace(row, values=row.values | {"float32": float32_times[0]})
        if not self.any_precision:
            return row
        peers = [
            (seconds, name)
            for x in same_workload
            for name, seconds in x.values.items()
            if name not in x.mismatches
        ]
        fastest_times = {
            name: seconds for seconds, name in sorted(peers, reverse=True) if name != BACKENDOPS
        }
        return replace(row, values=row.values | fastest_times)

    def _compute_score(self, row: ResultRow, limits: Limits) -> float | None:
        if BACKENDOPS not in row.values:
            return None
        if self.kind == "seconds":
            return row.values[BACKENDOPS]
        if self.kind == "bytes":
            return row.peak_bytes[BACKENDOPS]
        if self.kind == "memory":
            peer = select_peer(row, self.peer_name)
            return row.peak_bytes[BACKENDOPS] / row.peak_bytes[peer] if peer else None
        if self.kind == "copy":
            return compute_copy_fraction(row, limits)
        if self.kind in ("cosine", "KL"):
            return row.errors.get(BACKENDOPS)
        if self.kind == "float32":
            return compute_speedup(row, "float32")
        return compute_speedup(row, self.peer_name, self.allowance)

    def _is_near_hardware_limit(self, row: ResultRow, limits: Limits) -> bool:
        if self.read_fraction and compute_read_fraction(row, limits) >= self.read_fraction:
            return True
        return bool(self.peak_fraction) and compute_peak_fraction(row, limits) >= self.peak_fraction

    def _format_score(self, score: float) -> str:
        if self.kind == "seconds":
            return format_seconds(score)
        if self.kind == "bytes":
            return format_mebibytes(score)
        if self.kind in ("cosine", "KL"):
            return format_error(self.kind, score).split()[1]
        return f"{score:.0%}" if self.kind in ("copy", "memory") else f"{score:.2f}x"
