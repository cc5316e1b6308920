"""The functions of cuBLASLt that the backend calls, with the rules of its manual enforced."""

# ruff: noqa: N802 - the library's names

import ctypes
import itertools
import threading
from ctypes import POINTER, c_int, c_int64, c_size_t, c_uint64

import numpy as np

from .cublas import BFLOAT16, Matrices, compute_gemm
from .memory import find_allocation, require
from .state import state, wrap_c_function
from .streams import submit

_TYPES = {0: np.dtype(np.float32), 1: np.dtype(np.float64), 14: BFLOAT16}
_TF32 = 77
_COMBINATIONS = {(68, 0, 0), (68, 0, 14), (_TF32, 0, 0), (70, 1, 1)}  # compute, scale, operands
_TRANSA, _TRANSB, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_DESCRIPTOR_BYTES = {_TRANSA: 4, _TRANSB: 4, _EPILOGUE: 4, _BIAS_POINTER: 8}
_PREFERENCE_BYTES = {1: 8, 5: 4, 6: 4, 7: 4, 8: 4}  # workspace and alignments
_EPILOGUE_BIAS, _EPILOGUE_GELU = 4, 32
_NOT_SUPPORTED, _WORKSPACE_BYTES = 15, 64

_objects, _handle_ids = {}, itertools.count(1)
_Handle = POINTER(c_size_t)


def _create(handle, **contents):
    handle[0] = next(_handle_ids)
    _objects[handle[0]] = contents


def _create_setter(sizes):
    @wrap_c_function(c_size_t, c_int, c_size_t, c_size_t)
    def set_attribute(handle, attribute, address, size):
        require(sizes[attribute] == size, f"attribute {attribute} does not have {size} bytes")
        _objects[handle][attribute] = int.from_bytes(ctypes.string_at(address, size), "little")

    return set_attribute


@wrap_c_function(_Handle)
def cublasLtCreate(handle):
    _create(handle, device=state.device)


@wrap_c_function(_Handle, c_int, c_int)
def cublasLtMatmulDescCreate(handle, compute, scale):
    _create(handle, compute=compute, scale=scale, thread=threading.get_ident())


@wrap_c_function(_Handle, c_int, c_uint64, c_uint64, c_int64)
def cublasLtMatrixLayoutCreate(handle, data_type, rows, columns, leading_dim):
    _create(handle, data_type=data_type, sizes=(rows, columns, leading_dim))


@wrap_c_function(c_size_t)
def _destroy(handle):
    del _objects[handle]


globals().update(
    cublasLtMatmulPreferenceCreate=wrap_c_function(_Handle)(_create),
    cublasLtMatmulDescSetAttribute=_create_setter(_DESCRIPTOR_BYTES),
    cublasLtMatmulPreferenceSetAttribute=_create_setter(_PREFERENCE_BYTES),
    **{f"cublasLt{x}Destroy": _destroy for x in ("MatmulDesc", "MatrixLayout", "MatmulPreference")},
)


@wrap_c_function(*[c_size_t] * 7, c_int, POINTER(c_uint64), POINTER(c_int))
def cublasLtMatmulAlgoGetHeuristic(
    handle, descriptor, a, b, c, d, preference, _, result, result_count
):
    """The returned algorithm encodes the alignments that the preference declared."""
    if not state.has_algorithms:
        return _NOT_SUPPORTED
    result[0], result[1], result[2], result[3] = (_objects[preference][n] for n in (5, 6, 7, 8))
    result[8], result_count[0] = _WORKSPACE_BYTES, 1
    return 0


@wrap_c_function(*[c_size_t] * 12, POINTER(c_uint64), *[c_size_t] * 3)
def cublasLtMatmul(handle, descriptor, alpha, a, a_layout, b, b_layout, beta, *rest):
    """It copies the descriptor and the scalars, which may change before a graph replays."""
    c, c_layout, d, d_layout, alignments, workspace, workspace_bytes, stream = rest
    attributes = dict(_objects[descriptor])
    layouts = [_objects[x] for x in (a_layout, b_layout, d_layout)]
    require(_objects[handle]["device"] == state.device, "the handle is another device's")
    require(
        attributes["thread"] == threading.get_ident(), "threads would race for the bias pointer"
    )
    if state.rejects_matmul:
        return _NOT_SUPPORTED
    require((c, c_layout) == (d, d_layout), "c is not d")
    data_types = [layout["data_type"] for layout in layouts]
    require(
        (attributes["compute"], attributes["scale"], data_types[0]) in _COMBINATIONS,
        "the combination of types is unsupported",
    )
    require(data_types[1:] == [data_types[0], attributes["scale"]], "the types differ")
    epilogue, bias_address = attributes.get(_EPILOGUE, 0), attributes.get(_BIAS_POINTER, 0)
    require(not epilogue & ~(_EPILOGUE_BIAS | _EPILOGUE_GELU), f"{epilogue=} is not emulated")
    for address, alignment in zip((a, b, c, d | bias_address), alignments, strict=False):
        require(address % alignment == 0, "an address is less aligned than the preference declared")
    dtype, rows = _TYPES[attributes["scale"]], layouts[2]["sizes"][0]
    alpha, beta = (np.frombuffer(ctypes.string_at(x, dtype.itemsize), dtype) for x in (alpha, beta))
    ta, tb, tf32 = attributes[_TRANSA], attributes[_TRANSB], attributes["compute"] == _TF32

    def run_matmul():
        workspace_size = find_allocation(workspace).size
        require(workspace_size >= workspace_bytes >= _WORKSPACE_BYTES, "the workspace is too small")
        left, right, out = (
            Matrices(name, _TYPES[layout["data_type"]], np.array([address]), *layout["sizes"])
            for name, layout, address in zip("abc", layouts, (a, b, d), strict=True)
        )
        bias = None
        if epilogue & _EPILOGUE_BIAS:
            bias = Matrices("bias", dtype, np.array([bias_address]), rows, 1, rows)
        state.calls.append("matmul, bfloat16" if _TYPES[data_types[0]] == BFLOAT16 else "matmul")
        compute_gemm(alpha, left, ta, right, tb, beta, out, tf32, bias)
        if epilogue & _EPILOGUE_GELU:
            out.at_each_offset[out.offsets] = _compute_gelu(out.read())

    return submit(run_matmul, stream)


@np.errstate(all="ignore")
def _compute_gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
