"""Equal summands are the worst case for a float32 accumulator, as their rounding errors add up."""

import numpy as np
import pytest

from backendops.cpu import isa
from backendops.cpu.backend import CpuBackend

TENTH = np.float32(0.1)


@pytest.fixture(params=isa.available())
def be(request):
    return CpuBackend(request.param)


def make_tenths(*shape):
    return np.broadcast_to(TENTH, shape)


@pytest.mark.parametrize("rows", [3, 2**22])
def test_the_gradient_of_one_id_used_many_times(be, rows):
    id_count = 2**20 if rows == 3 else 2**16
    total = be.embedding_grad(make_tenths(id_count, 1), np.full(id_count, 2), rows)
    np.testing.assert_allclose(total[:3, 0], [0, 0, id_count * float(TENTH)], rtol=5e-7)


def test_embedding_grad_accumulates_frequent_and_rare_ids(be):
    rng = np.random.default_rng(0)
    ids = rng.zipf(1.5, 20_000) % 300
    dy = rng.random((len(ids), 19), np.float32)
    total = rng.random((300, 19), np.float32)
    expected = total.astype(float)
    np.add.at(expected, ids, dy)
    np.testing.assert_allclose(be.embedding_grad(dy, ids, 300, add_to=total), expected, rtol=5e-7)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 5), (20, 20)])
def test_gemm_with_very_large_k(be, rows, columns):
    k = 2**21 + 5
    ones = np.broadcast_to(np.float32(1), (k, columns))
    result = be.gemm(make_tenths(rows, k), ones, np.float32([1000]), activation="relu")
    np.testing.assert_allclose(result, k * float(TENTH) + 1000, rtol=1e-5)


def test_attention_gradients_from_very_many_queries(be):
    queries, zeros = 2**19, np.zeros((2, 1), np.float32)
    q, v = np.zeros((queries, 1), np.float32), np.float32([[1], [-1]])
    _, _, dv, dbias = be.attention_grad(make_tenths(queries, 1), q, zeros, v, bias=zeros[:, 0])
    half = queries * float(TENTH) / 2
    np.testing.assert_allclose(dv[:, 0], [half, half], rtol=2e-6)
    np.testing.assert_allclose(dbias, [half, -half], rtol=2e-6)


@pytest.mark.parametrize("queries", [1, 33])
def test_attention_on_very_many_keys(be, queries):
    keys = 2**19 + 7
    y = be.attention(make_tenths(queries, 1), make_tenths(keys, 1), make_tenths(keys, 1))
    np.testing.assert_allclose(y, TENTH, rtol=1e-5)


@pytest.mark.parametrize(("queries", "masked_keys"), [(1, 0), (13, 1024)])
def test_the_gradient_of_a_query_on_very_many_keys(be, queries, masked_keys):
    """Every key has the same probability and contributes the same summand, v * k."""
    keys = 2**20 + masked_keys
    v = np.resize(np.float32([1, -1]), (keys, 1))
    k, mask = v * np.float32([0.1, 0.7]), np.ones(keys, bool)
    k[4096 : 4096 + masked_keys], mask[4096 : 4096 + masked_keys] = np.nan, False
    q, dy = np.zeros((queries, 2), np.float32), np.ones((queries, 1), np.float32)
    dq, _, _ = be.attention_grad(dy, q, k, v, mask=mask if masked_keys else None, scale=1)
    np.testing.assert_allclose(dq, np.tile([0.1, 0.7], (queries, 1)), rtol=4e-6)
