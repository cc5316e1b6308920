"""Measures and formats the time of a call."""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from statistics import median
from time import perf_counter

from .calls import Call

Timer = Callable[[Callable[[], None]], float]
"""Runs a function, and returns its duration in seconds."""


def _time_with_wall_clock(function: Callable[[], None]) -> float:
    start = perf_counter()
    function()
    return perf_counter() - start


def measure_call(
    call: Call, seconds: float, sample_count: int = 5, device_timer: Timer | None = None
) -> float:
    """Return the median seconds per call over `sample_count` samples, after a warm-up.

    The measurement takes about `seconds`. A slower call runs only once, so the caller should warm
    it up. `device_timer` replaces the wall clock, for example with CUDA events.
    """

    def take_sample(call_count: int) -> float:
        synchronize = (lambda: None) if device_timer else call.synchronize
        timer = device_timer or _time_with_wall_clock
        return timer(partial(_run_repeatedly, call.run, call_count, synchronize)) / call_count

    start, call_count = perf_counter(), 1
    estimate = take_sample(call_count)
    if estimate > seconds:
        return estimate
    while perf_counter() - start < seconds / 4:
        call_count *= 2
        estimate = take_sample(call_count)
    call_count = max(1, int(seconds * 0.6 / sample_count / estimate))
    times = [take_sample(call_count)]
    while len(times) < sample_count and perf_counter() - start < seconds * 1.5:
        times.append(take_sample(call_count))
    return median(times)


def _run_repeatedly(
    run: Callable[[], object], call_count: int, synchronize: Callable[[], object]
) -> None:
    for _ in repeat(None, call_count):
        run()
    synchronize()


def format_seconds(seconds: float) -> str:
    """Format `seconds` with three significant digits and a unit, as in "12.3 us"."""
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def format_rate(seconds: float, flops: int, byte_count: int) -> str:
    """Format the throughput in GFLOP/s, or in GB/s if `flops` is 0."""
    rate = (flops or byte_count) / seconds / 1e9
    return f"{rate:.{1 if rate < 100 else 0}f} {'GFLOP/s' if flops else 'GB/s'}"
