"""Each case computes what its name, FLOP count and byte count describe."""

import numpy as np
import pytest

import backendops as bo
from backendops import bench
from backendops.bench import Operand, cases
from backendops.bench.case import LAYOUTS
from peer_bench.libraries import numpy_eager

EVERY_OP = cases.every_op(16, 32)
parametrize_ops = pytest.mark.parametrize("case", EVERY_OP, ids=lambda case: case.name)


def run_call(call):
    return call.read_results(call.run())


@parametrize_ops
@pytest.mark.parametrize("graph", [False, True])
def test_forward_matches_numpy(case, graph):
    case = case.using(graph=graph, dtype="float64")
    if not bench.exists(case):
        pytest.skip("this API lacks the op")
    (actual,) = run_call(bench.prepare(case))
    assert actual.shape == case.result_shape
    if case.op == "adam":  # the first step changes each value by the learning rate
        param, grad = case.generate_inputs()
        np.testing.assert_allclose(
            actual, param - cases.ADAM_LEARNING_RATE * np.sign(grad), atol=1e-4
        )
    elif case.op == "dropout":
        assert 0.8 < np.mean(actual != 0) < 0.97
        np.testing.assert_allclose(actual, case.generate_inputs()[0] * (actual != 0) / 0.9)
    else:
        np.testing.assert_allclose(actual, run_call(numpy_eager.prepare(case))[0], atol=1e-10)


@parametrize_ops
def test_backward_matches_finite_differences(case):
    case = case.using(graph=True, backward=True, dtype="float64")
    if not bench.exists(case):
        pytest.skip("the graph lacks this op")
    inputs, rng = case.generate_inputs(), np.random.default_rng(1)
    float_indices = [index for index, x in enumerate(case.operands) if x.has_gradient]
    steps = {index: 1e-7 * rng.normal(size=inputs[index].shape) for index in float_indices}

    def run_perturbed(sign):
        bo.seed(0)
        perturbed = [x + sign * steps[i] if i in steps else x for i, x in enumerate(inputs)]
        return run_call(bench.prepare(case, perturbed))

    change = np.sum((run_perturbed(1)[0] - run_perturbed(-1)[0]) * inputs[-1]) / 2
    pairs = zip(run_perturbed(0)[1:], steps.values(), strict=True)
    assert sum(np.sum(grad * step) for grad, step in pairs) == pytest.approx(change, rel=1e-5)


def test_repeated_backward_does_not_accumulate():
    call = bench.prepare(cases.mul((4, 16)).using(graph=True, backward=True))
    expected = [x.copy() for x in run_call(call)]
    np.testing.assert_array_equal(run_call(call), expected)


@pytest.mark.parametrize(
    ("layout", "strides"),
    list(zip(LAYOUTS, [(16, 4), (4, 12), (32, 8), (36, 4), (0, 4)], strict=True)),
)
def test_layout_strides(layout, strides):
    operand = Operand("x", (3, 4), layout=layout)
    view = operand.view(np, operand.generate_array(np.random.default_rng(0), "float32"))
    assert (view.shape, view.strides) == ((3, 4), strides)


def test_unknown_layout_raises():
    with pytest.raises(ValueError, match="layout must be one of"):
        cases.mul((2, 2)).with_layouts(a="diagonal")


def test_backward_without_the_graph_raises():
    with pytest.raises(ValueError, match=r"unsupported .*: mul 2x2 f\+b"):
        bench.prepare(cases.mul((2, 2)).using(backward=True))


def test_flop_and_byte_counts():
    gemm = cases.gemm(2, 3, 5)
    assert (gemm.flops, gemm.using(backward=True).flops) == (60, 180)
    backward_case = cases.mul((10, 10)).using(backward=True, dtype="float64")
    assert backward_case.bytes == 8 * 100 * (3 + 5)  # a, b and y; then dy, a, b, da and db


def test_name_lists_every_non_default_option():
    case = cases.gemm(2, 3, 5, bias=True, activation="gelu").with_layouts(b="transposed")
    name = case.using(graph=True, backward=True, dtype="float64").name
    assert name == "gemm 2x3x5 +c b:transposed gelu float64 graph f+b"
