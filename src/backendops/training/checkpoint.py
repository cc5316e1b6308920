"""Saving and restoring a training run."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..graph import Tensor
from ..graph.rng import generator
from .adam import Adam, block_updates
from .atomic_write import FilePath, replace_file
from .checkpoint_file import Snapshot, read_snapshot, write_snapshot
from .groups import Group
from .params import check_named_params, overwrite_params
from .signals import call_with_signals_deferred
from .tensor_file import CheckpointError, Source, format_names


def save_checkpoint(
    path: FilePath,
    params: Mapping[str, Tensor],
    optimizer: Adam | None = None,
    *,
    extra: Any = None,
) -> None:
    """Save named parameters, their optimizer and the dropout generator, to resume from.

    `extra` is your own state, such as a position in the data: JSON-serializable values, tuples,
    and dicts with any of those as keys. A save that fails leaves the previous file intact. Other
    threads' Adam steps and in-place operators block while the values are written.
    """
    save_run(path, params, optimizer, None, extra)


def load_checkpoint(
    path: FilePath, params: Mapping[str, Tensor], optimizer: Adam | None = None
) -> Any:
    """Restore in place what `save_checkpoint` saved, and return its `extra`.

    With no `optimizer` it loads the parameters alone, and leaves the dropout generator as it is.
    A damaged or mismatched file raises CheckpointError, and nothing changes.
    """
    return restore_run(path, read_snapshot(path, optimizer is not None), params, optimizer)


def get_dropout_state() -> tuple[int, int]:
    return generator.seed, generator.position


def save_run(
    path: FilePath,
    params: Mapping[str, Tensor],
    optimizer: Adam | None,
    dropout: list[tuple[int, int]] | None,
    extra: Any,
) -> None:
    """`dropout` has the state of each rank, or is None for that of this process."""
    names = _get_optimizer_param_names(params, optimizer)

    def write_contents(file: BinaryIO) -> None:
        with block_updates(params.values()):
            arrays = {name: Source(x._array, x.backend) for name, x in params.items()}
            snapshot = Snapshot(arrays, None, {}, {}, dropout or [get_dropout_state()], extra)
            if optimizer is not None:
                snapshot.settings = optimizer.settings
                states = zip(names, optimizer.moments, optimizer._groups, strict=True)
                for name, moments, group in states:
                    source = partial(Source, backend=params[name].backend)
                    snapshot.moments[name] = moments.map_arrays(source)
                    if group != Group():
                        snapshot.groups[name] = group
            write_snapshot(file, snapshot)

    replace_file(path, write_contents)


def restore_run(
    path: FilePath, snapshot: Snapshot, params: Mapping[str, Tensor], optimizer: Adam | None
) -> Any:
    """Validate all of `snapshot` against the arguments, restore it and return its `extra`."""
    names = _get_optimizer_param_names(params, optimizer)
    _check_names(path, "parameters", snapshot.params, params)
    values: dict[Tensor, NDArray[Any]] = {}
    for name, param in params.items():
        saved = snapshot.params[name]
        _check_shape_and_dtype(path, repr(name), saved, param)
        if param in values and not _are_bitwise_equal(values[param], saved):
            raise CheckpointError(f"{name!r} is tied to another parameter, but not in {path}")
        values[param] = saved
    settings = snapshot.settings
    if optimizer is None:
        with block_updates(values):
            overwrite_params(values)
        return snapshot.extra
    if settings is None:
        raise CheckpointError(f"{path} was saved without an optimizer; load it without one")
    _check_names(path, "optimizer's parameters", snapshot.moments, names)
    moments = []
    for name in names:
        state, param = snapshot.moments[name], params[name]
        for moment in (state.exp_avg, state.exp_avg_sq):
            _check_shape_and_dtype(path, f"Adam's state for {name!r}", moment, param)
        moments.append(state.map_arrays(param.backend.asarray))
    groups = [snapshot.groups.get(name, Group()) for name in names]

    def restore_state() -> None:
        overwrite_params(values)  # the last operation that can fail
        for current, saved in zip(optimizer.moments, moments, strict=True):
            current.exp_avg[...] = saved.exp_avg
            current.exp_avg_sq[...] = saved.exp_avg_sq
            current.steps = saved.steps
        optimizer._reset_consecutive_skips()
        if snapshot.groups:
            optimizer._groups = tuple(groups)
        optimizer.settings = settings
        # A rank that did not exist in the saved run has an unused stream, so any position works.
        generator.set_state(*snapshot.dropout[generator.stream % len(snapshot.dropout)])

    with block_updates(values):
        call_with_signals_deferred(restore_state)
    return snapshot.extra


def _are_bitwise_equal(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Compare contiguous arrays of the same shape and dtype, without allocating a temporary."""
    return a.reshape(-1).view(np.uint32).data == b.reshape(-1).view(np.uint32).data


def _get_optimizer_param_names(params: Mapping[str, Tensor], optimizer: Adam | None) -> list[str]:
    """Return a name for each of `optimizer.params`: for a tied one, the first in sorted order."""
    check_named_params(params)
    if optimizer is None:
        return []
    if not isinstance(optimizer, Adam):
        raise TypeError(f"optimizer must be an Adam or None, got {type(optimizer).__name__}")
    names = {params[name]: name for name in sorted(params, reverse=True)}
    for param in optimizer.params:
        if param not in names:
            raise ValueError(f"params is missing an optimizer parameter of shape {param.shape}")
    return [names[param] for param in optimizer.params]


def _check_names(
    path: FilePath, description: str, saved: Collection[str], expected: Collection[str]
) -> None:
    differences = {"is missing": set(expected) - set(saved), "also has": set(saved) - set(expected)}
    if details := [f"{verb} {format_names(names)}" for verb, names in differences.items() if names]:
        raise CheckpointError(
            f"{path} does not match the {description}: it {' and '.join(details)}"
        )


def _check_shape_and_dtype(path: FilePath, label: str, saved: NDArray[Any], param: Tensor) -> None:
    if saved.shape != param.shape or saved.dtype != param.dtype:
        raise CheckpointError(
            f"{label} is {saved.dtype} of shape {saved.shape} in {path},"
            f" but the parameter is {param.dtype} of shape {param.shape}"
        )
