"""JAX: one jitted function per workload, which returns the result and, by vjp, the gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from asv_bench.workloads import TrainingStep
from backendops.bench import Call, Case
from backendops.bench.cases import ADAM_LEARNING_RATE

from .. import CACHE_DIRECTORY
from ..pretrained_models import MiniLMInference, SmolLMGeneration
from ..workloads import BiLSTM, PreparedLayers
from . import UnsupportedWorkloadError, jax_models
from .formulas import attend_packed, rotary

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)  # avoids a thread switch per call
jax.config.update("jax_compilation_cache_dir", str(CACHE_DIRECTORY / "jax"))

ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax_models.gelu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
}


def describe() -> dict[str, Any]:
    return {"version": jax.__version__}


def prepare(
    workload: Case | TrainingStep | MiniLMInference | SmolLMGeneration | BiLSTM | PreparedLayers,
) -> Call:
    jax.clear_caches()
    jax.config.update("jax_enable_x64", getattr(workload, "dtype", None) == "float64")
    match workload:
        case TrainingStep():
            return jax_models.prepare_training(workload)
        case BiLSTM():
            return jax_models.prepare_bilstm(workload)
        case MiniLMInference():
            return jax_models.prepare_minilm(workload)
        case PreparedLayers():
            return _prepare_layers(workload)
        case SmolLMGeneration() | Case(op="write_kv_cache"):
            raise UnsupportedWorkloadError
    arrays = [jnp.array(x) for x in workload.generate_inputs()]
    if workload.op in ("adam", "gemm_accumulate"):
        return _prepare_in_place(workload, arrays)
    if workload.op == "prepare_gemm":  # constant weights may use the fastest layout
        arrays[1:] = _make_views(workload, arrays)[1:]
        workload = workload.with_layouts(b="contiguous", c="contiguous")

    @jax.jit
    def compute(seed: Array | None, *base_arrays: Array) -> Any:
        function, operands = _build_function(workload, seed), _make_views(workload, base_arrays)
        leaf_count = sum(x.has_gradient for x in workload.operands)

        def split_results(*leaves: Array) -> tuple[tuple[Array], tuple[Array, ...]]:
            """Return the first result, and the rest, which are computed but not compared."""
            results = function(*leaves, *operands[leaf_count:])
            return (results[:1], results[1:]) if isinstance(results, tuple) else ((results,), ())

        if not workload.backward:
            return split_results(*operands[:leaf_count])
        y, vjp, auxiliary = jax.vjp(split_results, *operands[:leaf_count], has_aux=True)
        return y + vjp(base_arrays[-1:]), auxiliary

    seed = jnp.uint32(0) if "dropout" in (workload.op, *workload.options) else None
    launch = partial(compute, seed, *arrays)

    def run() -> tuple[Array, ...]:
        results = launch()[0]
        results[0].block_until_ready()
        return results

    return Call(run, lambda results: [np.asarray(x) for x in results])


def _prepare_layers(workload: PreparedLayers) -> Call:
    """Each layer gets a copy of the input, or XLA would concatenate the weights on every call."""
    gemm, (a, layers) = _build_function(workload.case, None), workload.generate_inputs()
    arrays = [[jnp.array(x) for x in (a, *layer)] for layer in layers]
    compute = jax.jit(lambda arrays: [gemm(*operands) for operands in arrays])
    return Call(lambda: jax.block_until_ready(compute(arrays)), lambda x: [*map(np.asarray, x)])


def _make_views(case: Case, base_arrays: Any) -> list[Array]:
    """JAX has no strided arrays, so each view becomes an op that XLA can fuse."""
    return [x.view(jnp, array) for x, array in zip(case.operands, base_arrays, strict=False)]


def _build_function(case: Case, seed: Array | None) -> Callable[..., Array]:
    options = case.options
    match case.op:
        case "gemm" if "recompute" in options:
            return jax.checkpoint(lambda a, b: ACTIVATIONS[options["activation"]](a @ b))
        case "addmm_batch" | "gemm" | "prepare_gemm" | "apply_gemm":
            activate = ACTIVATIONS[options.get("activation")]
            return lambda a, b, *c: activate(sum(c, a @ b))
        case "add":
            return jnp.add
        case "mul":
            return jnp.multiply
        case "mul_mul_add":
            return lambda a, b, c, d: a * b + c * d
        case "activate":
            return ACTIVATIONS[options["activation"]]
        case "dropout":
            return partial(_dropout, seed, **options)
        case "add_layernorm":
            drop = partial(_dropout, seed, p=options["dropout"]) if options else lambda x: x
            return lambda x, residual, gamma, beta: jax_models.layernorm(
                drop(x) + residual, gamma, beta
            )
        case "add_rmsnorm":
            drop = partial(_dropout, seed, p=options["dropout"]) if options else lambda x: x
            return lambda x, residual, gamma: _rmsnorm(drop(x) + residual, gamma)
        case "glu":
            activate, half_width = ACTIVATIONS[options["activation"]], case.result_shape[-1]
            return lambda x: activate(x[..., :half_width]) * x[..., half_width:]
        case "rotary":
            return partial(rotary, jnp, **options)
        case "lstm_cell":
            return jax_models.lstm_cell
        case "lstm":
            return jax_models.lstm
        case "softmax":
            return partial(jax.nn.softmax, **options)
        case "attention" if "cu_seqlens" in options:
            return partial(attend_packed, jnp, jax_models.attention, **options)
        case "attention":
            return partial(jax_models.attention, **options)
        case "cross_entropy":
            return jax_models.cross_entropy
        case "linear_cross_entropy":
            return lambda x, weight, targets: jax_models.cross_entropy(x @ weight.T, targets)
        case "embedding":
            return lambda table, ids: table[ids]
        case "sum" | "mean":
            return partial(getattr(jnp, case.op), **options)
        case "concat" | "stack":
            return lambda *operands: getattr(jnp, case.op)(operands, **options)
    raise ValueError(f"unknown op {case.op}")


def _rmsnorm(x: Array, gamma: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gamma


def _dropout(seed: Array, x: Array, p: float, shared_axes: tuple[int, ...] = ()) -> Array:
    shape = [1 if axis in shared_axes else size for axis, size in enumerate(x.shape)]
    keep_mask = jax.random.bernoulli(jax.random.key(seed), jnp.float32(1 - p), shape)
    return jnp.where(keep_mask, x / (1 - p), 0)


def _prepare_in_place(case: Case, arrays: list[Array]) -> Call:
    """Donating the state buffers lets XLA update them in place."""
    if case.op == "adam":
        param, *inputs = arrays
        state = param, jnp.zeros_like(param), jnp.zeros_like(param)

        def update(state: Any, grad: Array) -> Any:
            return jax_models.adam(*state, grad, 1, ADAM_LEARNING_RATE)
    else:
        inputs, state = arrays[:2], (arrays[2],)

        def update(state: Any, *matrices: Array) -> Any:
            a, b = _make_views(case, matrices)
            return (state[0] + a @ b,)

    jitted = jax.jit(update, donate_argnums=0)

    def run() -> Array:
        nonlocal state
        state = jitted(state, *inputs)
        return state[0].block_until_ready()

    return Call(run, lambda updated: [np.array(updated)])
