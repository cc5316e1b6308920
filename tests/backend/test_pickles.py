"""Pickles that were written by released versions."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo


def load_pickle(name):
    return pickle.loads(Path(__file__).with_name(name).read_bytes())


def test_prepared_gemms_of_0_1_0():
    """Each was `prepare_gemm(b, c, alpha=2, beta=-1, trans_b=True, activation="relu")`."""
    b, c, layers = load_pickle("prepared-0.1.0.pickle")
    a = np.linspace(-1, 2, 12, dtype=np.float32).reshape(4, 3)
    assert list(layers) == ["cpu", "numpy"]
    for layer in layers.values():
        assert_allclose(layer(a), np.maximum(2 * a @ b.T - c, 0), atol=1e-6)


@pytest.mark.parametrize("name", ["cpu", "numpy"])
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03), ("int8", 0.05)]
)
def test_prepared_gemms_of_0_2_0(name, precision, tolerance):
    """They had the same arguments as those of 0.1.0, and a precision."""
    b, c, layers, *_ = load_pickle("backend-0.2.0.pickle")
    a = np.eye(70, dtype=np.float32)
    actual = layers[name, precision](a)
    assert_allclose(actual, np.maximum(2 * b.T - c, 0), atol=tolerance)
    options = {"alpha": 2, "beta": -1, "trans_b": True, "activation": "relu"}
    new_layer = bo.get_backend(name).prepare_gemm(b, c, precision=precision, **options)
    assert_array_equal(actual, new_layer(a))


def test_a_dropout_mask_and_adam_settings_of_0_2_0():
    *_, mask, dropped_ones, settings = load_pickle("backend-0.2.0.pickle")
    assert (mask.p, mask.seed, mask.offset) == (0.25, 1, 2)
    assert_array_equal(bo.get_backend("cpu").dropout(np.ones(64, np.float32), mask), dropped_ones)
    assert settings == bo.AdamSettings(lr=0.5, max_grad_norm=2)


def test_a_dropout_mask_of_0_1_0():
    mask = pickle.loads(
        b"\x80\x02cbackendops.backend.dropout\nDropoutMask\n)\x81N"
        b"}(X\x06\x00\x00\x00offsetK\x02X\x01\x00\x00\x00pG?\xe0\x00\x00\x00\x00\x00\x00X\x05\x00\x00\x00scaleG@\x00\x00\x00"
        b"\x00\x00\x00\x00X\x04\x00\x00\x00seedK\x01X\t\x00\x00\x00thresholdM\x00\x80u\x86b."
    )
    assert (mask.p, mask.seed, mask.offset, mask.threshold, mask.scale) == (0.5, 1, 2, 2**15, 2)
