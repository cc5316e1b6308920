"""`accelerate` on PyTorch's own modules."""

import copy
import logging

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils.rnn import pack_padded_sequence  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

import backendops.torch as bt  # noqa: E402


def compute_outputs_and_grads(module, *inputs):
    outputs = [y for y in tree_leaves(module(*inputs)) if y is not None and y.is_floating_point()]
    sources = [x for x in tree_leaves(inputs) if x is not None and x.requires_grad]
    loss = sum(y.float().sin().sum() for y in outputs)
    return outputs, torch.autograd.grad(loss, [*sources, *module.parameters()], retain_graph=True)


def list_backward_nodes(tensor):
    nodes = [tensor.grad_fn]
    for node in nodes:
        nodes += [child for child, _ in node.next_functions if child and child not in nodes]
    return " ".join(node.name() for node in nodes)


def assert_same_module(original, *inputs, node):
    """`node` is a part of the name of the autograd node that shows which implementation ran."""
    actual = compute_outputs_and_grads(bt.accelerate(copy.deepcopy(original)), *inputs)
    assert node in list_backward_nodes(actual[0][0])
    expected = compute_outputs_and_grads(original, *inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.mark.parametrize("bias", [False, True])
def test_linear(bias):
    x = torch.randn(512, 3, 10, requires_grad=True)
    model = nn.Sequential(nn.Linear(512, 520, bias), nn.ReLU(inplace=True))
    assert_same_module(model, x.permute(1, 2, 0), node="Project")


@pytest.mark.parametrize(
    ("settings", "node"),
    [
        ({}, "BackendopsEmbedding"),
        ({"padding_idx": -1}, "BackendopsEmbedding"),
        ({"scale_grad_by_freq": True}, "EmbeddingBackward0"),
    ],
)
def test_a_large_embedding(settings, node):
    module = nn.Embedding.from_pretrained(torch.rand(2**15, 256), freeze=False, **settings)
    assert_same_module(module, torch.tensor([[3, 2**15 - 1], [0, 3]]), node=node)


def test_a_small_linear_stays_with_pytorch():
    assert_same_module(nn.Linear(4, 4), torch.randn(2, 4), node="Addmm")


@pytest.mark.parametrize(
    "module", [nn.LayerNorm(256), nn.LayerNorm(256, bias=False), nn.RMSNorm(256)]
)
def test_norms(module):
    nn.init.normal_(module.weight)
    assert_same_module(module, torch.randn(2, 1024, 256, requires_grad=True), node="Backendops")


def test_a_norm_over_several_axes_stays_with_pytorch():
    x = torch.randn(2048, 16, 16, requires_grad=True)
    assert_same_module(nn.LayerNorm((16, 16)), x, node="NativeLayerNorm")


@pytest.mark.parametrize("input_kind", ["batch_first", "length_first", "sorted", "unsorted"])
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("settings", [{"bias": False}, {"num_layers": 2, "bidirectional": True}])
def test_lstm(settings, has_state, input_kind):
    module = nn.LSTM(5, 8, batch_first=input_kind == "batch_first", **settings)
    x = torch.randn((3, 6, 5) if module.batch_first else (6, 3, 5), requires_grad=True)
    if input_kind.endswith("sorted"):
        is_sorted = input_kind == "sorted"
        x = pack_padded_sequence(x, [6, 4, 1] if is_sorted else [4, 1, 5], enforce_sorted=is_sorted)
    state = tuple(torch.randn(2, len(module.all_weights), 3, 8, requires_grad=True))
    assert_same_module(module, x, state if has_state else None, node="BackendopsLstm")


def test_lstm_dropout_acts_between_layers_in_training():
    original = nn.LSTM(5, 8, num_layers=2, dropout=1.0)
    x = torch.randn(6, 3, 5, requires_grad=True)
    assert_same_module(original.train(), x, node="BackendopsLstm")
    assert_same_module(original.eval(), x, node="BackendopsLstm")


def test_autocast_gives_pytorchs_dtype():
    original, x = nn.Linear(512, 512), torch.randn(32, 512)
    with torch.autocast("cpu"):
        actual, expected = bt.accelerate(copy.deepcopy(original))(x), original(x)
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)


def test_function_transforms_and_tracing_use_pytorchs_ops():
    original, x = nn.Linear(512, 512), torch.randn(2, 32, 512)
    module = bt.accelerate(copy.deepcopy(original), "int8").eval()
    with torch.no_grad():
        torch.testing.assert_close(torch.vmap(module)(x), original(x))
        compiled = torch.compile(module, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(x), original(x))
        assert not torch.allclose(module(x), original(x), atol=1e-4)


def test_a_second_derivative_raises():
    x = torch.randn(32, 512, requires_grad=True)
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(bt.accelerate(nn.Linear(512, 512))(x).sum(), x, create_graph=True)


def test_bad_input_gets_pytorchs_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        bt.accelerate(nn.Linear(512, 512))(torch.randn(32, 511))
    with pytest.raises(RuntimeError, match="Expected hidden"):
        bt.accelerate(nn.LSTM(5, 8))(torch.randn(6, 3, 5), tuple(torch.randn(2, 1, 4, 8)))


def test_bad_arguments_change_nothing():
    model = nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 2, device="meta"))
    with pytest.raises(ValueError, match=r"1\.weight is on the device meta"):
        bt.accelerate(model)
    with pytest.raises(ValueError, match="precision"):
        bt.accelerate(model[0], "int4")
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, got str"):
        bt.accelerate("bert-base-uncased")
    assert "forward" not in vars(model[0])


def test_it_logs_what_it_replaced(caplog):
    with caplog.at_level(logging.INFO, "backendops.torch"):
        bt.accelerate(nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 2), nn.LayerNorm(2)))
    assert caplog.messages == ["accelerate replaced the forward of 1 Linear, 1 LayerNorm"]


def test_a_class_that_is_assigned_afterwards():
    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    module, x = bt.accelerate(nn.Linear(512, 512)), torch.randn(32, 512)
    module.__class__ = Negated
    torch.testing.assert_close(module(x), -nn.functional.linear(x, module.weight, module.bias))


def copy_shallowly(module):
    result = copy.copy(module)
    result._parameters = module._parameters.copy()
    return result


@pytest.mark.parametrize(
    ("copy_module", "node"),
    [
        (copy_shallowly, "Project"),
        (lambda module: copy_shallowly(copy.deepcopy(copy.copy(module))), "Project"),
        (lambda module: module._replicate_for_data_parallel(), "Addmm"),
    ],
)
def test_a_copy_reads_its_own_parameters(copy_module, node):
    source, x = bt.accelerate(nn.Linear(512, 512)), torch.randn(32, 512)
    expected, module = source(x), copy_module(source)
    module.weight, module.bias = nn.Parameter(-source.weight), nn.Parameter(-source.bias)
    torch.testing.assert_close((module(x), source(x)), (-expected, expected))
    assert node in list_backward_nodes(module(x))


def test_a_copy_of_a_module_whose_patch_was_deleted_has_none():
    module = bt.accelerate(nn.LayerNorm(2))
    del module.forward
    assert vars(copy.copy(module)).keys() == vars(nn.LayerNorm(2)).keys()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_submodule_is_left_alone():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(512, 512)))
    model, x = nn.Sequential(scripted, nn.Linear(512, 512)), torch.randn(32, 512)
    expected = model(x)
    torch.testing.assert_close(bt.accelerate(model)(x), expected)
