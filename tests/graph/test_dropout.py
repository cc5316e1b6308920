import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from tests.graph.checks import (
    get_first_mask,
    get_grad,
    make_leaf,
    run_graph,
    sample_normal,
    shares_memory,
    to_numpy,
)

ONES = np.ones((100, 100), np.float32)


def sample_keep_mask(**settings):
    return bo.dropout(ONES, 0.5, training=True, **settings).numpy() != 0


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("shared_axes", "mask_shape"),
    [((), (4, 3, 5)), ((0,), (1, 3, 5)), ([-1, 0], (1, 3, 1)), (np.int64(1), (4, 1, 5))],
    ids=str,
)
def test_dropout(check, shared_axes, mask_shape, inplace):
    check(
        lambda x: bo.dropout(x * 2, 0.4, shared_axes=shared_axes, inplace=inplace) * x,
        lambda x: x * 2 * get_first_mask(mask_shape, 0.4) * x,
        (4, 3, 5),
    )


@pytest.mark.parametrize("inplace", [False, True])
def test_a_view_is_masked_in_its_own_order(check, inplace):
    check(
        lambda x: bo.dropout((x * 2).T[1:], 0.4, inplace=inplace),
        lambda x: (x * 2).T[1:] * get_first_mask((4, 3), 0.4),
        (3, 5),
    )


def test_uses_before_and_after_an_in_place_dropout(check):
    def actual_function(x):
        h = x * 2
        before = h * 3
        assert bo.dropout(h, 0.4, inplace=True) is h
        return before * h

    check(actual_function, lambda x: x * 6 * x * 2 * get_first_mask((3, 5), 0.4), (3, 5))


def test_kept_values_are_scaled():
    bo.seed(1)
    y = bo.dropout(ONES, 0.2, training=True).numpy()
    assert_allclose(np.unique(y), [0, 1.25])
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.03)


def test_inactive_dropout_does_not_copy():
    x = bo.Tensor(ONES)
    outputs = [bo.dropout(x, 0.5), bo.dropout(x, 0, training=True)]
    assert_array_equal(bo.dropout(ONES, 0.5).numpy(), ONES)
    with bo.Graph() as graph:
        outputs.append(bo.dropout(x, 0.5, training=False))
        assert bo.dropout(x, 0, inplace=True) is x
        assert not graph.ops
        assert not bo.dropout(x, 0.5).numpy().all()
    for y in outputs:
        assert_array_equal(y.numpy(), ONES)
        assert shares_memory(y.data, x.data)


@pytest.mark.parametrize(
    "drop_all",
    [
        lambda x: bo.dropout(x, 1),
        lambda x: bo.dropout(x * 1, 1, inplace=True, shared_axes=0),
        lambda x: bo.add_layernorm(x, None, [1] * 3, [0] * 3, dropout=1),
        lambda x: bo.attention(x, x, x, dropout=1),
    ],
)
def test_p_one(drop_all):
    x = make_leaf(np.ones((2, 3)), np.float32)
    assert_array_equal(run_graph(drop_all, x), 0)
    assert_array_equal(get_grad(x), 0)


def test_each_call_has_a_new_mask():
    bo.seed(1)
    assert (sample_keep_mask() == sample_keep_mask()).mean() == pytest.approx(0.5, abs=0.03)


def test_a_seed_gives_the_same_masks_on_every_backend():
    bo.seed(1)
    with bo.use_backend("numpy"):
        expected = [sample_keep_mask(), sample_keep_mask(shared_axes=0)]
    bo.seed(1)
    assert_array_equal([sample_keep_mask(), sample_keep_mask(shared_axes=0)], expected)
    bo.seed(2)
    assert (sample_keep_mask() == expected[0]).mean() == pytest.approx(0.5, abs=0.03)


def test_reseeding_before_backward_has_no_effect():
    x = make_leaf(ONES)
    with bo.Graph() as graph:
        y = bo.dropout(x, 0.5)
    bo.seed(123)
    graph.backward(y, np.ones(y.shape))
    assert_array_equal(get_grad(x), y.numpy())


def test_in_place_modifies_backend_array(current_backend):
    x = current_backend.asarray(ONES, copy=True)
    assert_array_equal(bo.dropout(x, 0.5, inplace=True, training=True).numpy(), to_numpy(x))
    assert not to_numpy(x).all()


def test_in_place_modifies_or_rejects_host_array(current_backend):
    x = ONES.copy()
    if current_backend.array_type is np.ndarray:
        bo.dropout(x, 1, inplace=True, training=True)
        assert not x.any()
    else:
        with pytest.raises(TypeError, match="cannot change a host array"):
            bo.dropout(x, 1, inplace=True, training=True)


@pytest.mark.parametrize("x", [[1.0, 2.0], np.broadcast_to(1.0, (2,))], ids=["list", "read-only"])
def test_in_place_needs_a_writable_array(host_memory, x):
    with pytest.raises((TypeError, ValueError), match="inplace=True"):
        bo.dropout(x, 0.5, inplace=True, training=True)


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T[1:]], ids=["itself", "view"])
@pytest.mark.parametrize("reassigned", [False, True])
def test_in_place_rejects_parameter(view, reassigned):
    w = make_leaf(sample_normal(3, 3))
    with bo.Graph():
        if reassigned:
            w.data = (w * 1).data
        with pytest.raises(bo.GraphError, match="trainable or frozen parameter"):
            bo.dropout(view(w), 0.5, inplace=True)
    assert_array_equal(w.numpy(), sample_normal(3, 3))


@pytest.mark.parametrize(
    "view",
    [
        lambda h: h[:2],
        lambda h: h.detach(),
        lambda h: h.reshape(2, 2),
        lambda h: h[::2].reshape(1, 2),
    ],
    ids=["slice", "detach", "reshape", "strided reshape"],
)
def test_tensor_modified_through_view_is_rejected(view):
    with bo.Graph() as graph:
        h = make_leaf(np.ones(4)) * 2
        bo.dropout(view(h), 0.5, inplace=True)
        with pytest.raises(bo.GraphError, match="in-place dropout"):
            h.sum()
    with pytest.raises(bo.GraphError, match="in-place dropout"):
        graph.backward(h, np.ones(4))
