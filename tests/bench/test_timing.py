"""Timing and the table, on a fake clock that only the timed call advances."""

import pytest

import backendops as bo
from backendops import bench
from backendops.backend.numpy_backend import NumpyBackend
from backendops.bench import Call, cases, table, timing


class FakeClock:
    def __init__(self):
        self.now = 0.0
        self.call_count = 0

    def advance(self, seconds):
        self.now += seconds
        self.call_count += 1


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    return clock


def test_one_stall_does_not_change_the_median(clock):
    call = Call(lambda: clock.advance(0.2 if clock.call_count == 800 else 1e-3), list)
    assert bench.measure_call(call, 1.0) == pytest.approx(1e-3)
    assert clock.call_count > 800


def test_slow_call_runs_once(clock):
    assert bench.measure_call(Call(lambda: clock.advance(3), list), 1.0) == 3
    assert clock.call_count == 1


def test_time_includes_queued_device_work(clock):
    queue = []

    def synchronize():
        clock.advance(sum(queue))
        queue.clear()

    assert bench.measure_call(
        Call(lambda: queue.append(0.01), list, synchronize), 1.0
    ) == pytest.approx(0.01)


def test_device_timer_replaces_the_wall_clock(clock):
    def device_timer(function):
        before = clock.call_count
        function()
        return 0.004 * (clock.call_count - before)

    call = Call(lambda: clock.advance(0.01), list)
    assert bench.measure_call(call, 1.0, device_timer=device_timer) == pytest.approx(0.004)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(2.5e-7, "0.25 us"), (9.999e-4, "1 ms"), (0.01234, "12.3 ms"), (0.9999, "1 s")],
)
def test_times_have_three_digits(seconds, text):
    assert timing.format_seconds(seconds) == text


def test_table_has_a_row_per_op_and_a_column_per_backend(monkeypatch, capsys):
    backends = {name: bo.get_backend(name) for name in ("cpu", "numpy")}
    times = {type(backends["cpu"]): 1e-3, NumpyBackend: 4e-3}
    monkeypatch.setattr(table, "measure_call", lambda call, seconds: times[type(bo.get_backend())])
    assert bench.print_table(backends)
    ops, methods = capsys.readouterr().out.split("\n\n")
    assert methods.splitlines()[1].split() == ["BACKENDOPS_CPU_MATMUL", "tiles", "blas"]
    _, header, *rows = ops.splitlines()
    assert header.split() == ["cpu", "numpy"]
    assert len(rows) == len(cases.every_op(16, 16))
    gemm = next(" ".join(row.split()) for row in rows if row.startswith("gemm "))
    assert gemm.endswith("1 ms 201 GFLOP/s 4 ms 50.3 GFLOP/s")  # 6 * 512 * 256 * 256 flops


def test_backend_error_affects_only_its_own_cells(monkeypatch, capsys):
    class FailingBackend(NumpyBackend):
        def _mul_mul_add(self, *operands):
            raise RuntimeError("no kernel")

    monkeypatch.setattr(table, "measure_call", lambda call, seconds: 1e-3)
    assert not bench.print_table({"broken": FailingBackend(), "cpu": bo.get_backend("cpu")})
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert any(x.startswith("mul_mul_add 512x256 graph f+b fails 1 ms") for x in lines)
    assert any(x.startswith("adam 512x256 1 ms") for x in lines)
    assert "broken fails on mul_mul_add 512x256 graph f+b: RuntimeError('no kernel')" in lines
