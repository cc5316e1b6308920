"""Builds a callable for a benchmark case, on the current backend or through the graph."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .. import graph as ops
from ..backend import AdamSettings, Array, Backend, DropoutMask
from ..backend.precision import use_precision
from ..graph import Graph, Tensor
from ..registry import get_backend
from .case import Case
from .cases import ADAM_LEARNING_RATE


class Call(NamedTuple):
    """A prepared case, which `measure_call` times and whose results can be compared."""

    run: Callable[[], Any]
    """The timed function. All one-time setup has already been done."""
    read_results: Callable[[Any], list[NDArray[Any]]]
    """Converts the return value of `run` to host arrays: the result, then each gradient."""
    synchronize: Callable[[], object] = lambda: None
    """Blocks until queued device work has finished."""


def exists(case: Case) -> bool:
    """Return whether the API that `case` selects has its op. Backward requires the graph."""
    if any(x.is_float16 for x in case.operands):
        return not (case.graph or case.backward) and case.dtype == "float32"
    if "recompute" in case.options:
        return case.graph
    if "dropout" in case.options:  # a norm with fused dropout
        return case.graph and case.backward
    if case.graph:
        return case.op == "activate" or hasattr(ops, case.op) or hasattr(Tensor, case.op)
    return not case.backward and case.op != "stack"


def prepare(case: Case, base_arrays: Sequence[NDArray[Any]] | None = None) -> Call:
    """Prepare `case` on the current backend, which must still be current when the call runs.

    `base_arrays` replaces the input values of `case.generate_inputs()`.
    """
    if not exists(case):
        raise ValueError(f"unsupported combination of op, graph and backward: {case.name}")
    backend = get_backend()
    # Ids stay on the host, like a data loader's, so their bounds check needs no device sync.
    arrays = [
        backend.asarray(x, copy=True) if x.dtype.kind == "f" else x
        for x in base_arrays or case.generate_inputs()
    ]
    dy = arrays.pop() if case.backward else None
    arrays = [
        x.view(backend.xp, array.astype("float16") if x.is_float16 else array)
        for x, array in zip(case.operands, arrays, strict=True)
    ]
    if case.graph:
        return _prepare_graph_call(backend, case, arrays, dy)
    options = _make_backend_options(case)
    arrays, options = _move_bias_to_options(case, arrays, options)
    run = _bind_backend_method(backend, case.op, arrays, options)
    return Call(run, lambda y: [backend.to_numpy(get_first_result(y))], backend.synchronize)


def get_first_result(returned: Any) -> Any:
    """Return an op's result, or the first element if it returned a tuple."""
    return returned[0] if isinstance(returned, tuple) else returned


def _move_bias_to_options(
    case: Case, operands: list[Any], options: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    if case.operands[-1].name == "bias":
        return operands[:-1], options | {"bias": operands[-1]}
    return operands, options


def _make_backend_options(case: Case) -> dict[str, Any]:
    options = dict(case.options)
    if case.precision != "float32":
        options["precision"] = case.precision
    if case.op == "dropout":
        options["mask"] = DropoutMask(options.pop("p"), seed=0)
    if case.op == "mean":
        options["scale"] = math.prod(case.result_shape) / case.operands[0].size
    return options


def _bind_backend_method(
    backend: Backend, op: str, arrays: list[Array], options: dict[str, Any]
) -> partial[Any]:
    match op:
        case "gemm_accumulate":
            return partial(backend.gemm, *arrays, out=arrays[2], **options)
        case "prepare_gemm" | "apply_gemm":
            return partial(backend.prepare_gemm(*arrays[1:], **options), arrays[0])
        case "mean":
            return partial(backend.sum, *arrays, **options)
        case "concat":
            return partial(backend.concat, arrays, **options)
        case "write_kv_cache":
            write = partial(backend.write_kv_cache, *arrays, **options)
            return partial(_run_in_place, write, arrays[0])
        case "adam":
            param, grad = arrays
            exp_avgs, exp_avg_sqs = ([backend.zeros(param.shape, param.dtype)] for _ in range(2))
            settings = AdamSettings(ADAM_LEARNING_RATE)
            step = partial(backend.adam_step, [param], [grad], exp_avgs, exp_avg_sqs, [1], settings)
            return partial(_run_in_place, step, param)
    return partial(getattr(backend, op), *arrays, **options)


def _run_in_place(step: Callable[[], object], output: Array) -> Array:
    step()
    return output


def _prepare_graph_call(backend: Backend, case: Case, arrays: list[Array], dy: Array) -> Call:
    operands = [
        Tensor(array, case.backward and x.has_gradient, copy=False)
        if x.index_bound is None
        else array
        for x, array in zip(case.operands, arrays, strict=True)
    ]
    forward = bind_function(ops, backend.prepare_gemm, case, operands)
    if not case.backward:
        return Call(forward, lambda y: [get_first_result(y).numpy()], backend.synchronize)
    leaves = [x for x in operands if isinstance(x, Tensor) and x.requires_grad]

    def run() -> Any:
        for leaf in leaves:
            leaf.grad = None
        with Graph() as graph:
            y = forward()
        y = y[0] if type(y) is tuple else y
        graph.backward(y, dy)
        return y

    def read_results(y: Tensor) -> list[NDArray[Any]]:
        return [y.numpy(), *(backend.to_numpy(leaf.grad) for leaf in leaves)]

    return Call(run, read_results, backend.synchronize)


def bind_function(
    namespace: Any, prepare_gemm: Callable[..., Any], case: Case, operands: list[Any]
) -> Callable[[], Any]:
    """Return the forward call of `case`, in a `namespace` that has the graph functions."""
    if case.op == "apply_gemm":
        layer = prepare_gemm(operands[1].data, precision=case.precision)
        return partial(namespace.apply_gemm, layer, operands[0])
    forward = _bind_arguments(namespace, case, operands)
    return forward if case.precision == "float32" else use_precision(case.precision)(forward)


def _bind_arguments(namespace: Any, case: Case, operands: list[Any]) -> Callable[[], Any]:
    operands, options = _move_bias_to_options(case, operands, case.options)
    match case.op:
        case "gemm" if "recompute" in options:
            function = partial(namespace.gemm, activation=options["activation"])
            return partial(namespace.recompute, function, *operands)
        case "activate" if options["activation"] == "gelu_tanh":
            return partial(namespace.gelu, *operands, approximate="tanh")
        case "activate":
            return partial(getattr(namespace, options["activation"]), *operands)
        case "dropout":
            return partial(namespace.dropout, *operands, **options, training=True)
        case "sum" | "mean":
            return partial(getattr(operands[0], case.op), **options)
        case "concat" | "stack":
            return partial(getattr(namespace, case.op), operands, **options)
    return partial(getattr(namespace, case.op), *operands, **options)
