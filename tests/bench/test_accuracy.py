"""The accuracy measurement reports known errors correctly."""

import numpy as np
import pytest

import backendops as bo
from backendops.backend.numpy_backend import NumpyBackend
from backendops.bench import cases
from peer_bench.accuracy_cases import AccuracyCase

pytest.importorskip("torch")

from peer_bench.accuracy import MAX_ERROR_RATIO, measure_errors

MUL = AccuracyCase(cases.mul((64, 64)))


class InaccurateBackend(NumpyBackend):
    def _mul(self, a, b, out):
        np.multiply(a, b * np.float32(1.001), out=out)


def test_single_rounding_error_equals_pytorch():
    errors = measure_errors(MUL)
    assert [x.result for x in errors] == ["result", "da", "db"]
    # The relative error of one float32 rounding is at most 2**-24.
    assert all(2**-26 < x.backendops == x.pytorch < 2**-24 for x in errors)


def test_injected_error_is_measured_and_exceeds_max_ratio():
    with bo.use_backend(InaccurateBackend()):
        result = measure_errors(MUL)[0]
    assert result.backendops == pytest.approx(0.001, rel=0.01)
    assert result.ratio > MAX_ERROR_RATIO


def test_dropout_error_uses_the_mask_of_each_library():
    assert all(
        max(x.backendops, x.pytorch) < 2**-23
        for x in measure_errors(AccuracyCase(cases.dropout((64, 64))))
    )
