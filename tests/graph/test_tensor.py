"""Tensor's methods, accepted operand types, and error messages."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from tests.arrays import DLPackProducer
from tests.graph.checks import get_grad, make_leaf, run_graph, sample_normal, shares_memory, torch


def test_constructor_copies_unless_copy_is_false(current_backend):
    array = current_backend.asarray(np.ones(3))
    copied, shared = bo.Tensor(array), bo.Tensor(array, copy=False)
    array.fill(2)
    assert_array_equal([copied.numpy(), shared.numpy()], [[1] * 3, [2] * 3])
    assert not shares_memory(bo.Tensor(shared).data, array)


def test_copy_false_rejects_memory_that_needs_conversion(current_backend):
    is_host = current_backend.array_type is np.ndarray
    with pytest.raises(ValueError, match="copy=False cannot share"):
        bo.Tensor(np.ones(3, ">f8" if is_host else float), copy=False)


def test_values_can_be_made_read_only_and_writable_again(host_memory):
    y = (make_leaf([[1, 2], [3, 4]]) * 2).T
    values = y.numpy()
    values.flags.writeable = False
    values.flags.writeable = True
    values[0] = 0
    assert_array_equal(y.numpy(), [[0, 0], [4, 8]])
    values.flags.writeable = False
    with pytest.raises(ValueError, match="WRITEABLE"):
        bo.Tensor(values, copy=False).numpy().flags.writeable = True


@pytest.mark.parametrize("number", [1 / np.sqrt(16), np.float32(0.25), np.float16(0.25)], ids=repr)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_numpy_scalar_is_a_number(number, dtype):
    x = make_leaf([4], dtype)
    y = run_graph(lambda: number * x + x * number - np.int64(1) + x / number)
    assert_array_equal([y, get_grad(x)], np.array([[17], [4.5]], dtype), strict=True)


def test_numbers_and_lists_take_the_arrays_type():
    assert bo.Tensor([1, 2]).dtype == bo.mul(2, [True, 3]).dtype == np.float32
    assert_array_equal(
        (make_leaf([1]) * 0.1 + [1e-12]).numpy(), np.array([0.1 + 1e-12]), strict=True
    )


@pytest.mark.parametrize(
    "layout",
    [
        DLPackProducer,
        np.ndarray.tolist,
        np.asfortranarray,
        lambda x: x.astype(">f8"),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(x.shape),
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
    ids=["DLPack", "list", "Fortran", "swapped", "unaligned and read-only", "unpickled"],
)
@pytest.mark.parametrize(
    "function",
    [
        bo.mul,
        bo.add,
        bo.gemm,
        bo.addmm_batch,
        lambda x, w: x - w,
        lambda x, w: w @ x,
        lambda x, w: bo.concat([x, w]),
        lambda x, w: bo.stack([x, w]),
        lambda x, w: bo.attention(x, w, x),
        lambda x, w: bo.add_layernorm(x, w, w[0], w[1]),
    ],
)
def test_any_layout_is_an_operand(current_backend, function, layout):
    if layout is DLPackProducer:
        layout = lambda x: DLPackProducer(current_backend.asarray(x))  # noqa: E731
    x, w, expected = (
        sample_normal(3, 3),
        make_leaf(sample_normal(3, 3, seed=1)),
        make_leaf(sample_normal(3, 3, seed=1)),
    )
    np.testing.assert_allclose(run_graph(function, layout(x), w), run_graph(function, x, expected))
    np.testing.assert_allclose(get_grad(w), get_grad(expected), atol=1e-12)


def test_conversions():
    x = make_leaf([[1.5]], np.float32, name="x")
    assert (float(x), bool(x), bool(x * 0), len(x), x.ndim) == (1.5, True, False, 1, 2)
    assert_array_equal(np.asarray(x, np.float64), np.array([[1.5]]), strict=True)
    assert (x.item(), f"{x:.2f}", f"{x}") == (1.5, "1.50", repr(x))
    assert repr(x) == "Tensor([[1.5]], float32, requires_grad=True, name='x')"


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_dlpack_export_shares_memory(host_memory, library):
    w = make_leaf([[1, 2], [3, 4]])
    for tensor in (bo.Tensor([1.5]), w.sum(), w.T, w):
        exported = np.asarray(pytest.importorskip(library).from_dlpack(tensor))
        assert_array_equal(exported, tensor.numpy(), strict=True)
        assert np.shares_memory(exported, tensor.numpy())


def test_write_through_dlpack_does_not_change_a_gradient(host_memory):
    w, x = make_leaf([1, 1]), bo.Tensor(np.array([2.0, 3.0]))
    exported = torch.from_dlpack(x)
    with bo.Graph() as graph:
        y = (w * x).sum()
    exported.zero_()
    graph.backward(y)
    assert_array_equal([get_grad(w), x.numpy()], [[2, 3], [0, 0]])


def test_dlpack_export_inside_a_graph_rejects_only_tensors_with_a_gradient(host_memory):
    with bo.Graph():
        assert_array_equal(np.from_dlpack(bo.Tensor([1.5]) * 2), [3])
        with pytest.raises(BufferError, match="would lose its gradient"):
            np.from_dlpack(make_leaf([1.5]) * 2)


@pytest.mark.parametrize("convert", [lambda x: x * [x[0], x[1]], lambda x: np.stack([x, x])])
def test_no_gradient_is_lost_through_numpy(convert):
    with pytest.raises(TypeError, match=r"would lose its gradient; [^.]*$"):
        run_graph(convert, make_leaf([1, 2]))


def test_freezing_and_unfreezing():
    w, x = make_leaf(2), make_leaf(3)
    w.requires_grad = False
    run_graph(bo.mul, w, x)
    assert w.grad is None
    w.requires_grad = True
    run_graph(bo.mul, w, x)
    assert get_grad(w) == 3


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copy_is_an_independent_leaf(duplicate):
    original = make_leaf(sample_normal(2, 3), np.float32, name="w")
    run_graph(original.sum)
    clone = duplicate(original)
    assert (clone.name, clone.requires_grad) == ("w", True)
    assert_array_equal(clone.numpy(), original.numpy(), strict=True)
    assert not shares_memory(clone.data, original.data)
    assert not shares_memory(clone.grad, original.grad)
    run_graph(clone.sum)
    assert_array_equal(get_grad(clone), 2)
    assert_array_equal(get_grad(original), 1)


class Parameter(bo.Tensor):
    __slots__ = ("__dict__", "group")

    def __init__(self, size, group):
        super().__init__(np.ones(size), requires_grad=True)
        self.group, self.notes = group, {"owner": self}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_keeps_class_and_attributes(duplicate):
    clone = duplicate(Parameter(2, "bias"))
    assert (type(clone), clone.group, clone.requires_grad) == (Parameter, "bias", True)
    assert clone.notes["owner"] is clone


def test_tensor_pickled_by_0_1_0_loads():
    w = pickle.loads(Path(__file__).with_name("tensor-0.1.0.pickle").read_bytes())
    assert (w.name, w.requires_grad, w.dtype) == ("w", True, np.float32)
    assert_array_equal([w.numpy(), get_grad(w)], [[1, 2], [3, 4]])


def test_tensors_pickled_by_0_2_0_load():
    tensors = pickle.loads(Path(__file__).with_name("tensors-0.2.0.pickle").read_bytes())
    w, frozen, constant, result = map(tensors.get, ("parameter", "frozen", "constant", "result"))
    assert (w.name, w.requires_grad, w.dtype) == ("w", True, np.float32)
    assert (frozen.requires_grad, frozen.dtype, constant.is_leaf) == (False, np.float64, True)
    assert_array_equal([x.numpy() for x in (w, frozen, constant)], [[1, 2], [5, 6], [7, 8]])
    assert_array_equal([get_grad(w), result.numpy()], [[3, 4], [2, 4]])
    with bo.Graph():
        with pytest.raises(bo.GraphError, match="parameter cannot be updated"):
            frozen -= 1
        with pytest.raises(bo.GraphError, match="outside this Graph"):
            w * result


def test_a_result_pickles_without_its_graph():
    with bo.Graph():
        y = (make_leaf([[1, 2]]) * 2).T
    assert_array_equal(pickle.loads(pickle.dumps(y)).numpy(), [[2], [4]])


def test_a_subclass_that_skips_init_gets_an_error():
    class Empty(bo.Tensor):
        def __init__(self):
            pass

    with pytest.raises((AttributeError, TypeError)):
        Empty().get_writable_data()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: bo.Tensor(np.arange(3)), TypeError, "data must be float32 or float64"),
        (lambda x: bo.Tensor("1"), TypeError, "data must be an array"),
        (lambda x: bo.Tensor([[1], [1, 2]]), ValueError, "data is not a rectangular"),
        (lambda x: bo.Tensor(1, name=2), TypeError, "name must be a string"),
        (lambda x: setattr(x, "grad", np.ones(2)), ValueError, "grad must have shape"),
        (lambda x: setattr(x, "data", np.ones((2, 3), "f4")), TypeError, "data is float32"),
        (lambda x: float(x), TypeError, "one element"),
        (lambda x: x * np.ones(3, "f4"), TypeError, "b is float32 but a is float64"),
        (lambda x: x - np.ma.ones(3), TypeError, "is a masked array"),
        (lambda x: x - [1, 2], ValueError, r"a has \(2, 3\), b has \(2,\)$"),
        (lambda x: x + None, TypeError, "b must be an array"),
        (lambda x: x @ x, ValueError, "as many columns"),
        (lambda x: x @ 2, ValueError, "b must be a matrix"),
        (lambda x: x @ "b", TypeError, "b must be an array"),
        (lambda x: x[x], TypeError, "index must be made of"),
        (lambda x: bo.Tensor(1, np.float32), TypeError, "requires_grad must be True or False"),
        (lambda x: x[True], TypeError, "index must be made of"),
        (lambda x: x[2], IndexError, "out of bounds"),
        (lambda x: x.reshape(4), ValueError, "cannot reshape"),
        (lambda x: x.transpose(0), ValueError, "axes must list all 2"),
        (lambda x: x.transpose(0, 0), ValueError, "axes names an axis twice"),
        (lambda x: x.sum(2), ValueError, "axis is 2"),
        (lambda x: bo.softmax(x, 1.0), TypeError, "axis must be an integer"),
        (lambda x: bo.gelu(x, approximate=True), ValueError, "approximate must be one of"),
        (lambda x: bo.gemm(x, x.T, activation="swish"), ValueError, "activation must be one of"),
        (lambda x: bo.dropout(x, 1.5), ValueError, "p must be a number from 0 to 1"),
        (lambda x: bo.dropout(x, 0.5, shared_axes=[2]), ValueError, "shared_axes is 2"),
        (lambda x: bo.attention(x, x, x, dropout=np.nan), ValueError, "dropout must be"),
        (
            lambda x: bo.attention(x, x, x, mask=np.ones((2, 2))),
            TypeError,
            "mask must hold boolean",
        ),
        (lambda x: bo.add_layernorm(x, x, x, x[0]), ValueError, "gamma must have shape"),
        (lambda x: bo.embedding(x, [2]), IndexError, "ids must be at least 0 and below 2"),
        (lambda x: bo.cross_entropy(x, x[:, 0]), TypeError, "targets must hold integers"),
        (lambda x: bo.concat([]), ValueError, "at least one"),
        (lambda x: bo.concat([x, x.T]), ValueError, r"\[1\] must have the shape"),
        (lambda x: bo.stack([x, x.T]), ValueError, r"tensors\[1\] must have shape"),
        (lambda x: bo.seed(-1), ValueError, "seed must be an integer from 0"),
    ],
)
def test_error_messages(call, error, message):
    with bo.Graph(), pytest.raises(error, match=message):
        call(make_leaf(sample_normal(2, 3)))
