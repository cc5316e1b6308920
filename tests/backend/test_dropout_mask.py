"""How a probability becomes a threshold and a scale, which is the same on every backend."""

import pickle

import numpy as np
import pytest

import backendops as bo


@pytest.mark.parametrize("p", [0, 1e-9, 0.1, 0.5, 0.99, 0.995, 0.999, 0.9999, 0.99997, 0.99999])
def test_the_expected_multiplier_is_one(p):
    mask = bo.DropoutMask(p, seed=0)
    assert mask.threshold == round(p * 65536)
    assert (1 - mask.threshold / 65536) * mask.scale == pytest.approx(1, abs=1e-3)
    fractions = [p] if p <= 0.99 else [p, round(p * 65536) / 65536]
    assert mask.scale in [1 / (1 - fraction) for fraction in fractions]


def test_the_mean_is_preserved_near_p_one():
    ones = np.broadcast_to(np.float32(1), 2**24)
    y = bo.get_backend("cpu").dropout(ones, bo.DropoutMask(0.99999, seed=1))
    assert y.mean() == pytest.approx(1, abs=0.2)  # 256 elements are kept, with a deviation of 16


def test_a_p_that_would_keep_nothing_is_rejected():
    with pytest.raises(ValueError, match=r"^p is .*or 1 to drop everything"):
        bo.DropoutMask(1 - 1e-7, seed=0)


def test_assigned_attributes_take_effect(backend):
    mask, x = bo.DropoutMask(0.1, seed=1), backend.asarray(np.ones(99, np.float32))
    mask.p, mask.seed, mask.offset = 0.75, 2, 3
    expected = backend.to_numpy(backend.dropout(x, bo.DropoutMask(0.75, 2, 3)))
    assert set(expected) == {0, 4}
    for each in mask, pickle.loads(pickle.dumps(mask)):
        np.testing.assert_array_equal(backend.to_numpy(backend.dropout(x, each)), expected)
    with pytest.raises(ValueError, match=r"^p "):
        mask.p = 2
    with pytest.raises(AttributeError):
        mask.rate = 0.5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("seed", -1), ("seed", 2**64), ("offset", 0.5), ("offset", None)),
        *(("threshold", 2**16 + 1), ("threshold", 0.5), ("scale", np.nan), ("scale", np.inf)),
    ],
)
def test_an_invalid_attribute_is_rejected_when_it_is_assigned(name, value):
    mask = bo.DropoutMask(0.5, 1, 2)
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be"):
        setattr(mask, name, value)
    assert (mask.seed, mask.offset, mask.threshold, mask.scale) == (1, 2, 2**15, 2)
