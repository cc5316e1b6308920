import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from tests.graph.checks import get_grad, make_leaf, run_graph, sample_normal, to_numpy, torch

TARGETS = np.array([[0, 4, -100], [2, 2, 1]])


def torch_cross_entropy(logits, targets=TARGETS, **settings):
    classes_second = logits.movedim(-1, 1) if logits.ndim > 1 else logits
    return torch.nn.functional.cross_entropy(classes_second, torch.tensor(targets), **settings)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(check, reduction, label_smoothing):
    settings = {"reduction": reduction, "label_smoothing": label_smoothing}
    check(
        lambda x: bo.cross_entropy(x * 2, TARGETS, **settings),
        lambda x: torch_cross_entropy(x * 2, **settings),
        (2, 3, 5),
    )


def test_a_class_can_be_ignored(check):
    check(
        lambda x: bo.cross_entropy(x, [2, 0, 2, 1], ignore_index=2),
        lambda x: torch_cross_entropy(x, [2, 0, 2, 1], ignore_index=2),
        (4, 3),
    )


def test_one_row(check):
    check(lambda x: bo.cross_entropy(x, 3), lambda x: torch_cross_entropy(x, 3), (5,))


def test_logits_saved_by_another_op(check):
    def sum_losses(loss, tanh, x):
        h, g = tanh(x), x * 2
        return loss(h, TARGETS) + (g * g).sum() * loss(g, TARGETS) * loss(g[..., :5], TARGETS)

    check(
        lambda x: sum_losses(bo.cross_entropy, bo.tanh, x),
        lambda x: sum_losses(torch_cross_entropy, torch.tanh, x),
        (2, 3, 5),
    )


@pytest.mark.parametrize(
    "get_alias",
    [
        lambda logits: logits,
        lambda logits: logits.data,
        lambda logits: logits.numpy(),
        lambda logits: logits.detach(),
        lambda logits: logits[1:],
        lambda logits: bo.Tensor(logits.data, copy=False),
    ],
    ids=["tensor", "data", "numpy", "detach", "view", "shared"],
)
def test_referenced_logits_are_not_overwritten_by_backward(get_alias):
    with bo.Graph() as graph:
        logits = make_leaf(sample_normal(2, 3, 5)) * 2
        alias, loss = get_alias(logits), bo.cross_entropy(logits, TARGETS)
    del logits
    graph.backward(loss)
    assert_array_equal(to_numpy(alias)[-1], 2 * sample_normal(2, 3, 5)[-1])


def test_ignored_rows():
    logits = make_leaf([[0] * 4, [np.nan] * 4], np.float32)
    loss = run_graph(
        lambda: bo.cross_entropy(logits, [1, -100], label_smoothing=0.1, reduction="sum")
    )
    assert_allclose(loss, np.log(4), rtol=1e-6)
    assert_allclose(get_grad(logits), [[0.225, -0.675, 0.225, 0.225], [0] * 4], rtol=1e-6)


def test_the_mean_of_no_rows_is_nan_with_zero_gradients():
    logits = make_leaf(np.zeros((2, 4)))
    assert np.isnan(run_graph(bo.cross_entropy, logits, [-100, -100]))
    assert_array_equal(get_grad(logits), 0)
