from functools import partial

import numpy as np
import pytest

import backendops as bo
from tests.graph.checks import make_leaf, sample_normal, shares_memory, torch


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.reshape(4, -1),
        lambda x: x.reshape((24,)),
        lambda x: x[:, 1:].reshape(-1),
        lambda x: x[1],
        lambda x: x[-1, 2, np.int64(0)],
        lambda x: x[None, ..., 1::2],
        lambda x: x[:, 5:],
        lambda x: x[()],
        lambda x: x[0].T,
        lambda x: x[:, :2] * x[:, 1:] + x[:, :1],
        lambda x: sum(row * row for row in x),
        lambda x: x[0] * 3 + x + x.sum(),
        lambda x: x[0] * x[1] + x[0] * x[0],
        lambda x: x[:, 0] * x[:, 2],
        lambda x: x[:, :2] * x[:, 1:2] * x[:, 0, None],
        lambda x: x[0, :2] * x[:, 0] + x[1].sum() + x[..., 1:].sum(),
        lambda x: x[..., ::2] * x[..., 1::2],
        lambda x: x[1] * (x * x).sum(0) * x[0],
        lambda x: x[None, :9, ..., None] * 2,
        lambda x: x[0].T[1] * x[0].T[2] * x.reshape(8, 3)[1] * x[:, :, 0][1],
        lambda x: x[0].T.reshape(6, 2)[1:4, 0] * x[1:][0][:, 1:][0],
        lambda x: x[:, 1:][:, :, 1:][1:][..., 1:][0].T[1:][0] * x[1, 1, :2],
    ],
)
def test_views(check, view):
    check(view, None, (2, 3, 4))


@pytest.mark.parametrize("axes", [(), (1, 2, 0), (0, -1, 1)], ids=str)
def test_transpose(check, axes):
    check(lambda x: x.transpose(*axes) * 2, lambda x: x.permute(axes or (2, 1, 0)) * 2, (2, 3, 4))


@pytest.mark.parametrize("axes", [(1, 2, 0, 3), (2, 0, 1, 3), (3, 0, 2, 1)], ids=str)
@pytest.mark.parametrize("depth", [1, 2])
def test_iteration_over_a_transpose(check, axes, depth):
    def sum_slices(transpose, x):
        view = x
        for _ in range(depth):
            view = transpose(view, axes)
        return sum(item * item * index for index, item in enumerate(view, 1)) + x.sum()

    check(
        partial(sum_slices, bo.Tensor.transpose), partial(sum_slices, torch.permute), (2, 3, 4, 5)
    )


def test_reversed_slice(check):
    check(lambda x: x[::-1, ::-2], lambda x: x.flip(0, 1)[:, ::2], (3, 5))


@pytest.mark.parametrize("shapes", [[(2, 3)], [(2, 3), (2, 0), (2, 1)]], ids=str)
def test_concat(check, shapes):
    check(lambda *xs: bo.concat(xs, -1), lambda *xs: torch.cat(xs, -1), *shapes)


@pytest.mark.parametrize(("shape", "axis"), [((), 0), ((2, 3), 0), ((2, 3), 1), ((2, 3), -1)])
def test_stack(check, shape, axis):
    check(lambda *xs: bo.stack(iter(xs), axis), lambda *xs: torch.stack(xs, axis), shape, shape)


def test_one_tensor_concatenated_twice(check):
    check(
        lambda x: bo.concat([x, bo.stack([x[0], x[0]]), x]),
        lambda x: torch.cat([x, torch.stack([x[0], x[0]]), x]),
        (2, 3),
    )


def test_views_share_memory():
    x = make_leaf(sample_normal(2, 3, 4))
    with bo.Graph():
        views = x.reshape(6, 4), x.T, x[1, ::2], x[1, 1, 1], x.detach(), x[:, 1:].reshape(2, 8)
    assert all(shares_memory(view.data, x.data) for view in views)
