"""Checks common to all ops: sizes, layouts, `out`, overlap, dtypes and determinism."""

import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from .check import FLOAT32_ONLY, register_check
from .context import Case, CheckContext, add_error_note
from .expected import Expected, require
from .layouts import LAYOUTS, copy_with_huge_stride, get_layout_names

CaseFactory = Callable[[CheckContext, int, int], Case]
"""Creates a case on about `rows` by `width` random elements."""

_SMALL_SHAPE = 6, 19
_MULTITHREADED_SHAPE = 301, 263
_WIDTHS = (*range(1, 71), 96, 127, 128, 129, 255, 256, 257, 768, 1025, 2051, 4099)
_TALL_SHAPE = 65537, 3  # more rows than the 65,535 that a CUDA grid's y axis allows
_WIDE_SHAPE = 2, 70001


def register_contract_checks(*, out: bool) -> Callable[[CaseFactory], CaseFactory]:
    """Register the common checks for the decorated `make_<op>_case`. `out`: the op takes one."""

    def decorate(factory: CaseFactory) -> CaseFactory:
        def add_check(function: Callable[..., None], name: str, **options: Any) -> None:
            op = factory.__name__.removeprefix("make_").removesuffix("_case")
            bound = partial(function, factory=factory)
            register_check(factory.__module__, f"{op}.{name}", bound, **options)

        add_check(_check_widths, "widths")
        add_check(_check_empty, "empty")
        add_check(_check_input_layouts, "input_layouts")
        add_check(_check_stride_zero, "stride_zero")
        add_check(_check_huge_stride, "stride_of_2_to_the_31", dtypes=FLOAT32_ONLY)
        add_check(_check_result_aliasing, "results_are_not_aliased")
        add_check(partial(_check_invalid_dtypes, out=out), "invalid_dtypes")
        add_check(partial(_check_large, out=out), "large", large=True)
        add_check(_check_extreme_shapes, "extreme_shapes", large=True, dtypes=FLOAT32_ONLY)
        add_check(_check_concurrent, "concurrent", large=True, dtypes=FLOAT32_ONLY)
        if out:
            add_check(_check_out_layouts, "out_layouts")
            add_check(_check_overlap, "overlap")
            add_check(_check_invalid_out, "invalid_out")
        return factory

    return decorate


def add_out_argument(ctx: CheckContext, call: Case, fill_value: float = math.nan) -> Case:
    """Return `call` with an `out` argument filled with `fill_value`."""
    return call.replace(out=ctx.full(fill_value, *np.shape(call.compute_expected()[0].value)))


def _check_widths(ctx: CheckContext, factory: CaseFactory) -> None:
    for width in _WIDTHS:
        ctx.verify(factory(ctx, 1 + width % 5, width))


def _check_empty(ctx: CheckContext, factory: CaseFactory) -> None:
    for rows, width in ((0, 5), (3, 0), (0, 0)):
        ctx.verify(factory(ctx, rows, width))


def _check_input_layouts(ctx: CheckContext, factory: CaseFactory) -> None:
    call = factory(ctx, *_SMALL_SHAPE)
    expected, names = call.compute_expected(), list(call.arrays)
    for layout in get_layout_names(ctx.backend):
        for group in (names, *([name] for name in names if len(names) > 1)):
            ctx.verify(call.with_layouts(**dict.fromkeys(group, layout)), expected)
    # Rows of 64 elements are multiples of the vector width, where a kernel may assume alignment.
    call = factory(ctx, 4, 64)
    for layout in ("offset", "padded"):
        ctx.verify(call.with_layouts(**dict.fromkeys(names, layout)))


def _check_stride_zero(ctx: CheckContext, factory: CaseFactory) -> None:
    call = factory(ctx, *_SMALL_SHAPE)
    for name, x in call.arrays.items():
        for axis in range(x.ndim):
            first = x.take([0], axis)
            view = ctx.backend.xp.broadcast_to(ctx.to_device(first), x.shape)
            with add_error_note(f"a call where {name} has stride 0 on axis {axis}"):
                ctx.verify(call.replace(**{name: np.broadcast_to(first, x.shape)}), **{name: view})


def _check_huge_stride(ctx: CheckContext, factory: CaseFactory) -> None:
    call = factory(ctx, 3, 9)
    expected = call.compute_expected()
    for axis in (-1, -2, -3):
        arrays = {name: x for name, x in call.arrays.items() if x.ndim >= -axis}
        strided = {name: copy_with_huge_stride(ctx.backend, x, axis) for name, x in arrays.items()}
        with add_error_note(f"a call where axis {axis} has a stride of 2**31 elements"):
            ctx.verify(call, expected, **strided)


def _check_result_aliasing(ctx: CheckContext, factory: CaseFactory) -> None:
    """Results must not alias the inputs, or memory that a later call reuses."""
    call = factory(ctx, *_SMALL_SHAPE)
    inputs = {name: ctx.to_device(x) for name, x in call.arrays.items()}
    results = ctx.invoke(call, inputs)
    ctx.run(factory(ctx, *_SMALL_SHAPE))
    with add_error_note(f"{call}, read after a later call"):
        ctx.compare(results, call.compute_expected())
    for result, (name, x) in itertools.product(results, inputs.items()):
        shared = ctx.backend.xp.may_share_memory(result, x)
        require(not shared, f"a result of {call} shares memory with {name}")


def _check_invalid_dtypes(ctx: CheckContext, factory: CaseFactory, out: bool) -> None:
    call = factory(ctx, *_SMALL_SHAPE)
    floats = call.float_arrays
    if out:
        call = add_out_argument(ctx, call, 7)
    other_dtype = np.float64 if ctx.dtype == np.float32 else np.float32
    for name, x in floats.items():
        for dtype in (np.int32, np.float16, np.complex64, *[other_dtype] * (len(floats) > 1)):
            ctx.assert_raises(TypeError, name, call.replace(**{name: x.astype(dtype)}))
        ctx.assert_raises(TypeError, name, call.replace(**{name: "text"}))


def _check_large(ctx: CheckContext, factory: CaseFactory, out: bool) -> None:
    """A size that uses several threads, where repeated runs must be bitwise identical."""
    call = factory(ctx, *_MULTITHREADED_SHAPE)
    expected = call.compute_expected()
    ctx.verify_twice(call, expected)
    for layout in ("padded", "transposed", "strided", "reversed"):
        ctx.verify(call.with_layouts(**dict.fromkeys(call.arrays, layout)), expected)
    if out:
        _verify_in_place(ctx, call, expected, "contiguous")


def _verify_in_place(ctx: CheckContext, call: Case, expected: list[Expected], layout: str) -> None:
    for name, x in call.float_arrays.items():
        if x.shape == np.shape(expected[0].value):
            array = ctx.to_device(x, layout)
            with add_error_note(f"a call where out is {name}, {layout}"):
                ctx.verify(call, expected, **{name: array, "out": array})


def _check_extreme_shapes(ctx: CheckContext, factory: CaseFactory) -> None:
    ctx.verify(factory(ctx, *_TALL_SHAPE))
    ctx.verify(factory(ctx, *_WIDE_SHAPE))


def _check_concurrent(ctx: CheckContext, factory: CaseFactory) -> None:
    """Eight concurrent callers, each with different sizes and layouts."""
    calls = [factory(ctx, 40 + index, 200 - index) for index in range(8)]
    operands = [
        {name: ctx.to_device(x, layout) for name, x in call.arrays.items()}
        for call, layout in zip(calls, LAYOUTS, strict=False)
    ]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(ctx.invoke, calls * 2, operands * 2))
    for call, actual, expected in zip(
        calls * 2, results, [call.compute_expected() for call in calls] * 2, strict=True
    ):
        with add_error_note(f"{call}, called concurrently with 7 other threads"):
            ctx.compare(actual, expected)


def _check_out_layouts(ctx: CheckContext, factory: CaseFactory) -> None:
    for size in (_SMALL_SHAPE, (4, 64)):
        call = add_out_argument(ctx, factory(ctx, *size))
        expected = call.compute_expected()
        for layout in get_layout_names(ctx.backend, writable=True):
            (result, *rest) = ctx.run(call.with_layouts(out=layout))
            with add_error_note(call.with_layouts(out=layout)):
                ctx.compare([ctx.backend.asarray(result), *rest], expected)
    ctx.verify(add_out_argument(ctx, factory(ctx, 0, 5)))


def _check_overlap(ctx: CheckContext, factory: CaseFactory) -> None:
    call = factory(ctx, *_SMALL_SHAPE)
    expected = call.compute_expected()
    shape = np.shape(expected[0].value)
    size = math.prod(shape)
    for (name, x), shift in itertools.product(call.float_arrays.items(), (-1, 0, 1, None)):
        buffer = ctx.full(0, max(size, x.size) + 2)
        buffer[1 : 1 + x.size] = x.ravel()
        buffer = ctx.to_device(buffer)
        array = buffer[1 : 1 + x.size].reshape(x.shape)
        if shift is None:
            out = buffer[1 : 1 + size][::-1].reshape(shape)
        else:
            out = buffer[1 + shift : 1 + shift + size].reshape(shape)
        overlap = "reversed" if shift is None else f"shifted by {shift}"
        with add_error_note(f"a call where out overlaps {name}, {overlap}"):
            ctx.verify(call, expected, **{name: array, "out": out})
    for layout in ("contiguous", "padded"):
        _verify_in_place(ctx, call, expected, layout)


def _check_invalid_out(ctx: CheckContext, factory: CaseFactory) -> None:
    call = add_out_argument(ctx, factory(ctx, *_SMALL_SHAPE), 7)
    out = call.arguments["out"]
    ctx.assert_raises(ValueError, "out", call.replace(out=out[..., 1:]))
    ctx.assert_raises(ValueError, "out", call.replace(out=out[None]))
    ctx.assert_raises(TypeError, "out", call.replace(out=out.astype(np.float16)))
    ctx.assert_raises(TypeError, "out", call.replace(out=[0.0]))
    if ctx.backend.array_type is np.ndarray:
        ctx.assert_raises(ValueError, "out", call.with_layouts(out="read-only"))
