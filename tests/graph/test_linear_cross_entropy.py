import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from tests.graph.checks import get_grad, make_leaf, run_graph, sample_normal, torch

TARGETS = np.array([[0, 4, -100], [2, 2, 1]])
REDUCTIONS = ["mean", "sum", "none"]


def compute_torch_loss(x, weight, bias=None, targets=TARGETS, **settings):
    logits = torch.nn.functional.linear(x, weight, bias).movedim(-1, min(1, x.ndim - 1))
    return torch.nn.functional.cross_entropy(logits, torch.tensor(targets), **settings)


@pytest.mark.parametrize("classes", [5, 1100])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_loss_and_gradients(check, reduction, label_smoothing, classes):
    settings = {"reduction": reduction, "label_smoothing": label_smoothing}
    check(
        lambda x, weight, bias: bo.linear_cross_entropy(x, weight, TARGETS, bias=bias, **settings),
        lambda x, weight, bias: compute_torch_loss(x, weight, bias, **settings),
        (2, 3, 4),
        (classes, 4),
        (classes,),
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_one_row(check, reduction):
    check(
        lambda x, weight: bo.linear_cross_entropy(x, weight, 3, reduction=reduction),
        lambda x, weight: compute_torch_loss(x, weight, targets=3, reduction=reduction),
        (4,),
        (5, 4),
    )


def test_weight_tied_to_the_embedding(check):
    ids = np.array([[1, 0, 3], [3, 4, 2]])
    check(
        lambda table: bo.linear_cross_entropy(bo.embedding(table, ids), table, TARGETS),
        lambda table: compute_torch_loss(table[ids], table),
        (5, 4),
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_prepared_weight(check, current_backend, reduction):
    weight = sample_normal(1100, 4).astype(np.float32)

    def compute_loss(x, bias):
        b = current_backend.asarray(weight, x.dtype)
        layer = current_backend.prepare_gemm(b, trans_b=True)
        return bo.linear_cross_entropy(x, layer, TARGETS, bias=bias, reduction=reduction)

    check(
        compute_loss,
        lambda x, bias: compute_torch_loss(
            x, torch.tensor(weight).double(), bias, reduction=reduction
        ),
        (2, 3, 4),
        (1100,),
    )


@pytest.mark.parametrize("is_trainable", [False, True])
def test_the_dloss_of_an_ignored_row_is_not_read(is_trainable):
    x, weight = make_leaf(sample_normal(2, 3, 4)), bo.Tensor(sample_normal(5, 4), is_trainable)
    run_graph(
        lambda: bo.linear_cross_entropy(x, weight, TARGETS, reduction="none"),
        dy=np.where(TARGETS < 0, np.nan, 2.0),
    )
    assert_array_equal(get_grad(x)[0, 2], 0)
    assert np.isfinite(get_grad(x)).all()


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_operands_changed_before_backward(reduction):
    x, targets, weight = sample_normal(2, 3, 4), TARGETS.copy(), make_leaf(sample_normal(5, 4))
    expected = torch.tensor(weight.numpy(), requires_grad=True)
    compute_torch_loss(torch.tensor(x), expected, reduction=reduction).sum().backward()
    with bo.Graph() as graph:
        loss = bo.linear_cross_entropy(x, weight, targets, reduction=reduction).sum()
    x[...] = targets[...] = 0
    graph.backward(loss)
    assert_allclose(get_grad(weight), expected.grad.numpy(), atol=1e-12)


@pytest.mark.parametrize(
    ("reduction", "is_trainable", "expected_count"),
    [("mean", True, 1), ("sum", False, 1), ("none", False, 1), ("none", True, 2)],
)
def test_passes_over_the_labelled_rows(
    current_backend, monkeypatch, reduction, is_trainable, expected_count
):
    """Each pass receives only the rows that are not ignored, and forward's precision."""
    if current_backend.array_type is not np.ndarray:
        pytest.skip("gpu computes the ignored rows too, so that it need not synchronize")
    calls, hook = [], type(current_backend)._linear_cross_entropy

    def record_call(backend, x, weight, bias, targets, smoothing, precision, *arguments):
        calls.append((len(x), precision))
        return hook(backend, x, weight, bias, targets, smoothing, precision, *arguments)

    monkeypatch.setattr(type(current_backend), "_linear_cross_entropy", record_call)
    x, weight = make_leaf(sample_normal(2, 3, 4)), bo.Tensor(sample_normal(5, 4), is_trainable)
    with bo.use_precision("bfloat16"), bo.Graph() as graph:
        loss = bo.linear_cross_entropy(x, weight, TARGETS, reduction=reduction).sum()
    graph.backward(loss)
    assert calls == [(5, "bfloat16")] * expected_count


def test_evaluation_does_not_transpose_a_prepared_weight(current_backend):
    x, weight = sample_normal(2, 3, 4), sample_normal(1100, 4)
    layer = current_backend.prepare_gemm(current_backend.asarray(weight), trans_b=True)
    loss = bo.linear_cross_entropy(make_leaf(x), layer, TARGETS)
    assert float(loss) == pytest.approx(float(compute_torch_loss(*map(torch.tensor, (x, weight)))))
    assert layer._transposed is None
