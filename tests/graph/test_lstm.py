import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from tests.graph.checks import get_grad, make_leaf, run_graph, sample_normal, torch, torch_cell

WIDTH = 3
SHAPES = [(4, 5, 4 * WIDTH), (4 * WIDTH, WIDTH), (4, WIDTH), (4, WIDTH)]


def torch_lstm(inputs, weight, hidden, cell, lengths, reverse):
    """One direction of a bidirectional nn.LSTM, whose input weights pass the inputs through."""
    rnn, identity = torch.nn.utils.rnn, torch.eye(4 * WIDTH, dtype=inputs.dtype)
    module = torch.nn.LSTM(4 * WIDTH, WIDTH, bias=False, bidirectional=True, dtype=inputs.dtype)
    params = {
        name: identity if "ih" in name else 1 * weight for name, _ in module.named_parameters()
    }
    packed = rnn.pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False)
    state = torch.stack([hidden, hidden]), torch.stack([cell, cell])
    outputs, state = torch.func.functional_call(module, params, (packed, state))
    outputs, _ = rnn.pad_packed_sequence(outputs, batch_first=True, total_length=inputs.shape[1])
    return outputs.chunk(2, -1)[reverse], [x[int(reverse)] for x in state]


OUTPUT_SELECTORS = {
    "outputs": lambda outputs, _: outputs,
    "hidden": lambda _, state: state[0],
    "cell": lambda _, state: state[1],
    "all": lambda outputs, state: outputs * state[0][:, None] + state[1][:, None],
}


@pytest.mark.parametrize(
    ("selector", "lengths", "reverse"),
    [
        ("all", None, False),
        ("all", [2, 4, 1, 4], True),
        *((selector, [2, 5, 1, 3], False) for selector in OUTPUT_SELECTORS),
    ],
    ids=str,
)
def test_lstm(check, selector, lengths, reverse):
    check(
        lambda x, w, *state: OUTPUT_SELECTORS[selector](
            *bo.lstm(x, w, state, lengths=lengths, reverse=reverse)
        ),
        lambda *x: OUTPUT_SELECTORS[selector](*torch_lstm(*x, lengths or [5] * 4, reverse)),
        *SHAPES,
    )


@pytest.mark.parametrize(("reverse", "has_bias"), [(False, True), (True, False)])
def test_projection(check, reverse, has_bias):
    lengths, combine = [2, 4, 1, 3], OUTPUT_SELECTORS["all"]

    def run_lstm(x, weight, hidden, cell, projection_weight, bias=None):
        options = {"lengths": lengths, "reverse": reverse, "projection": (projection_weight, bias)}
        return combine(*bo.lstm(x, weight, (hidden, cell), **options))

    def reference_function(x, weight, hidden, cell, projection_weight, bias=None):
        inputs = torch.nn.functional.linear(x, projection_weight, bias)
        return combine(*torch_lstm(inputs, weight, hidden, cell, lengths, reverse))

    projection_shapes = [(4 * WIDTH, 2), (4 * WIDTH,)][: 1 + has_bias]
    check(run_lstm, reference_function, (4, 5, 2), *SHAPES[1:], *projection_shapes)


def test_invalid_projection_raises(current_backend):
    inputs, weight = sample_normal(*SHAPES[0]), sample_normal(*SHAPES[1])
    for projection in (weight, (None, None)):
        with pytest.raises(TypeError, match=r"projection must be None or a pair \(weight, bias\)"):
            bo.lstm(inputs, weight, projection=projection)
    inputs, weight = map(current_backend.asarray, (inputs, weight))
    saved = current_backend.lstm(inputs, weight)[2]
    with pytest.raises(ValueError, match="lstm had no projection"):
        current_backend.lstm_grad(None, None, weight, saved, projection_weight=weight)


def test_normalized_gates_without_initial_state(check):
    def reference_function(inputs, weight, gamma, beta):
        hidden = cell = inputs.new_zeros(4, WIDTH)
        for x in inputs.unbind(1):
            gates = torch.nn.functional.layer_norm(x + hidden @ weight.T, [4 * WIDTH], gamma, beta)
            hidden, cell = torch_cell(gates, cell)
        return hidden

    vector = (4 * WIDTH,)
    check(
        lambda x, w, *norm: bo.lstm(x, w, norm=norm)[1][0],
        reference_function,
        *SHAPES[:2],
        vector,
        vector,
    )


def test_backward_uses_forward_values():
    """The caller overwrites `lengths` and its non-Tensor operands."""
    grads = []
    for overwrite in (False, True):
        inputs, lengths = make_leaf(sample_normal(*SHAPES[0])), np.array([2, 5, 1, 3])
        weight, hidden, gamma = (
            sample_normal(*SHAPES[1]),
            sample_normal(*SHAPES[2]),
            sample_normal(4 * WIDTH),
        )
        with bo.Graph() as graph:
            y = bo.lstm(inputs, weight, (hidden, hidden), lengths=lengths, norm=(gamma, gamma))[0]
            total = y.sum()
        for array in (lengths, weight, hidden, gamma) if overwrite else ():
            array.fill(1)
        graph.backward(total)
        grads.append(get_grad(inputs))
    assert_array_equal(*grads)


def test_final_state_continues_the_sequence():
    inputs, weight = sample_normal(*SHAPES[0]), sample_normal(*SHAPES[1])
    one_call_weight, two_call_weight = make_leaf(weight), make_leaf(weight)

    def run_in_two_calls():
        _, state = bo.lstm(inputs[:, :2], two_call_weight)
        return bo.lstm(inputs[:, 2:], two_call_weight, state)[0]

    expected = run_graph(lambda: bo.lstm(inputs, one_call_weight)[0][:, 2:])
    assert_allclose(run_graph(run_in_two_calls), expected, atol=1e-12)
    assert_allclose(get_grad(two_call_weight), get_grad(one_call_weight), atol=1e-12)


def test_state_must_be_a_pair():
    with pytest.raises(TypeError, match=r"state must be None or a pair \(hidden, cell\)"):
        bo.lstm(sample_normal(2, 5, 12), sample_normal(12, 3), bo.Tensor(sample_normal(2, 3)))
