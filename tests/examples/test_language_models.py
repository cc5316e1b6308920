"""The transformer and the LSTM, against PyTorch on the same weights."""

import numpy as np
import pytest
from characters import CharacterDataset, read_python_documentation
from lstm import LayerNormLSTM
from numpy.testing import assert_allclose, assert_array_equal
from transformer import Transformer

import backendops as bo

pytestmark = pytest.mark.usefixtures("backend")

LENGTH = 19


@pytest.fixture(scope="module")
def text():
    return CharacterDataset(read_python_documentation()[:20_000], LENGTH)


@pytest.fixture(params=["transformer", "lstm"])
def model(request, text):
    classes = len(text.alphabet)
    if request.param == "lstm":
        model = LayerNormLSTM(classes, 20)
    else:
        model = Transformer(classes, 36, layers=2, heads=3, max_length=LENGTH + 2)
    normal = np.random.default_rng(1).normal
    for param in model.params.values():  # gammas of 1 and biases of 0 would mask bugs
        param.data = param.numpy() + normal(0, 0.05, param.shape).astype(np.float32)
    return model


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def torch_model(torch, model):
    from torch_reference import TorchLSTM, TorchTransformer

    return (TorchLSTM if isinstance(model, LayerNormLSTM) else TorchTransformer)(model).double()


def compute_gradients(model, batch):
    with bo.Graph() as graph:
        loss = model.loss(*batch)
    graph.backward(loss)
    return float(loss)


def test_logits_and_gradients_match_pytorch(torch, model, torch_model, text):
    batch = text.sample_batch(0, 5)
    ids, targets = map(torch.tensor, batch)
    assert_allclose(model.logits(batch[0]).numpy(), torch_model(ids).detach().numpy(), atol=2e-5)
    compute_gradients(model, batch)
    torch_model.loss(ids, targets).backward()
    for name, param in model.params.items():
        expected = torch_model.params[name].grad.numpy()
        grad = param.backend.to_numpy(param.grad)
        assert_allclose(grad, expected, atol=2e-5 * abs(expected).max(), err_msg=name)


def test_training_losses_match_pytorch(torch, model, torch_model, text):
    optimizer = bo.Adam(model.params, 5e-3, weight_decay=0.1, max_grad_norm=1.0)
    torch_optimizer = torch.optim.AdamW(torch_model.parameters(), 5e-3, weight_decay=0.1)
    losses, expected_losses = [], []
    for step in range(30):
        batch = text.sample_batch(step, 4)
        losses.append(compute_gradients(model, batch))
        optimizer.step()
        loss = torch_model.loss(*map(torch.tensor, batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(torch_model.parameters(), 1.0)
        torch_optimizer.step()
        torch_optimizer.zero_grad()
        expected_losses.append(loss.item())
    assert_allclose(losses, expected_losses, atol=1e-4)
    assert losses[-1] < losses[0] - 0.5


def test_logits_are_causal(model, text):
    ids, _ = text.sample_batch(0, 3)
    assert_allclose(model.logits(ids[:, :7]).numpy(), model.logits(ids).numpy()[:, :7], atol=1e-5)


def test_dropout_acts_only_in_training():
    ids = np.arange(8).reshape(2, 4)
    without_dropout, with_dropout = (Transformer(8, 8, 1, 2, 4, dropout) for dropout in (0, 0.5))
    assert_array_equal(with_dropout.logits(ids).numpy(), without_dropout.logits(ids).numpy())
    with bo.Graph():
        assert not np.allclose(
            with_dropout.logits(ids).numpy(), without_dropout.logits(ids).numpy()
        )


def test_invalid_sizes_are_rejected():
    with pytest.raises(ValueError, match="multiple of heads"):
        Transformer(8, 10, 1, 4, 4)
    with pytest.raises(ValueError, match="at most 4 tokens"):
        Transformer(8, 8, 1, 2, 4).logits(np.zeros((1, 5), int))
