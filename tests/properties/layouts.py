"""Runs a case with operands at random strides, and an `out` that may overlap them."""

import math

import numpy as np

from backendops.testing.context import CheckContext, add_error_note
from tests.properties.calls import CASE_SAMPLERS, CASE_SAMPLERS_WITH_OUT


def allocate_nan_buffer(size):
    """Return `size` bytes that read as NaN in both float32 and float64."""
    return np.full(size, 0xFF, np.uint8)


class RandomLayout:
    """Random strides for an array. `span` is the exact extent of its elements, in bytes."""

    def __init__(self, sampler, like, allow_zero_stride):
        self.shape, self.dtype = like.shape, like.dtype
        if sampler.sample_bool(0.03):
            self.dtype = self.dtype.newbyteorder()
        axes, p_irregular = list(range(like.ndim))[::-1], sampler.choice([0, 0, 0.2, 0.5])
        if sampler.sample_bool(p_irregular * 1.5):
            sampler.shuffle(axes)
        elif sampler.sample_bool(0.2):
            axes[:2] = axes[1::-1]  # a matrix transpose, which is common in backward
        self.strides, extent = [0] * like.ndim, like.itemsize
        for axis in axes:
            step = (
                sampler.choice([-1, 2, -3, 0 if allow_zero_stride else 1])
                if sampler.sample_bool(p_irregular)
                else 1
            )
            self.strides[axis] = extent * step
            extent *= max(like.shape[axis] * abs(step), 1) + 3 * sampler.sample_bool(p_irregular)
        byte_offsets = [
            max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        self.origin = -sum(offset for offset in byte_offsets if offset < 0)
        self.span = sum(map(abs, byte_offsets)) + like.itemsize

    def view(self, buffer, start=0):
        return np.ndarray(self.shape, self.dtype, buffer, start + self.origin, self.strides)


def verify_random_call(backend, op, sampler, allocate=allocate_nan_buffer):
    """Results must match the reference, and no byte outside `out` may change."""
    call, arrays, buffers = CASE_SAMPLERS[op](sampler), {}, {}
    for name, x in call.arrays.items():
        layout, start = RandomLayout(sampler, x, allow_zero_stride=True), sampler.sample_bool(0.02)
        buffers[name] = allocate(start + layout.span)
        arrays[name] = layout.view(buffers[name], start)
        arrays[name][...] = x
    # A zero stride overwrites elements, so the reference uses the arrays' final values.
    call = call.replace(**{name: x.astype(call.arrays[name].dtype) for name, x in arrays.items()})
    expected = compute_expected_for_strides(call, arrays)
    if op in CASE_SAMPLERS_WITH_OUT and sampler.sample_bool():
        like = np.empty(np.shape(expected[0].value), sampler.dtype)
        _add_out(sampler, like, arrays, buffers, allocate)
    before = {name: buffer.copy() for name, buffer in buffers.items()}
    ctx = CheckContext(backend, sampler.dtype, 0)
    with add_error_note(f"{call} with {_describe_arrays(arrays)}"):
        old_out = arrays["out"].copy() if "out" in arrays else None
        ctx.compare([backend.asarray(x) for x in ctx.invoke(call, arrays)], expected)
        if old_out is not None:
            arrays["out"][...] = old_out
        for name, buffer in buffers.items():
            assert np.array_equal(buffer, before[name]), f"the memory of {name} was modified"


def compute_expected_for_strides(call, arrays):
    """Scale tolerances for zero strides: equal summands have correlated rounding errors."""
    repeats = max(
        math.prod(
            size for size, stride in zip(x.shape, x.strides, strict=True) if size and not stride
        )
        for x in arrays.values()
    )
    return [
        x._replace(tolerance=np.multiply(x.tolerance, repeats**0.5))
        for x in call.compute_expected()
    ]


def _add_out(sampler, like, arrays, buffers, allocate):
    """Add an `out` that is a separate array, one of the inputs, or overlaps an input."""
    layout = RandomLayout(sampler, like, allow_zero_stride=False)
    name = sampler.choice([name for name, x in arrays.items() if x.dtype.kind == "f"])
    x = arrays[name]
    if x.shape == like.shape and all(x.strides) and sampler.sample_bool():
        arrays["out"] = x
    elif layout.span <= buffers[name].size and sampler.sample_bool():
        max_start = (buffers[name].size - layout.span) // like.itemsize
        arrays["out"] = layout.view(buffers[name], sampler.randint(0, max_start) * like.itemsize)
    else:
        buffers["out"] = allocate(layout.span)
        arrays["out"] = layout.view(buffers["out"])


def _describe_arrays(arrays):
    return {name: (x.dtype.str, x.strides, hex(x.ctypes.data)) for name, x in arrays.items()}
