"""The checkpoint format, which docs/training.md describes."""

import math
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO
from zlib import crc32

from ..backend import AdamSettings, Array
from ..backend.arguments import check_integer
from ..graph.rng import DropoutGenerator
from ..imports import import_lazily
from .adam import Moments
from .atomic_write import FilePath
from .groups import Group, parse_group
from .tensor_file import CheckpointError, Source, TensorReader, open_tensors, write_tensors

_VERSIONS = "1", "2"
_VERSION_KEY, _STATE_KEY, _CRC_KEY = "backendops.version", "backendops.state", "backendops.crc32"
_PARAM_PREFIX, _EXP_AVG_PREFIX, _EXP_AVG_SQ_PREFIX = "param/", "adam.mean/", "adam.square/"


@dataclass
class Snapshot:
    """A checkpoint's contents. Arrays are Sources when writing, and NumPy arrays after reading."""

    params: dict[str, Array]
    settings: AdamSettings | None
    moments: dict[str, Moments]
    groups: dict[str, Group]
    """Only for the parameters whose group overrides a setting."""
    dropout: list[tuple[int, int]]
    """The generator's seed and position on each rank."""
    extra: Any


def write_snapshot(file: BinaryIO, snapshot: Snapshot) -> None:
    json = import_lazily("json")
    sources: dict[str, Source] = {_PARAM_PREFIX + name: x for name, x in snapshot.params.items()}
    for name, moments in snapshot.moments.items():
        sources[_EXP_AVG_PREFIX + name], sources[_EXP_AVG_SQ_PREFIX + name] = (
            moments.exp_avg,
            moments.exp_avg_sq,
        )
    state = {
        "adam": None if snapshot.settings is None else asdict(snapshot.settings),
        "steps": {name: moments.steps for name, moments in snapshot.moments.items()},
        "dropout": snapshot.dropout,
    }
    if snapshot.groups:
        state["groups"] = {name: group.to_spec() for name, group in snapshot.groups.items()}
    try:
        if _round_trips_through_json(snapshot.extra):
            state["extra"] = snapshot.extra
        else:
            state["tagged_extra"] = _encode_tagged(snapshot.extra)
        text = json.dumps(state)
    except (RecursionError, TypeError, ValueError) as error:
        raise TypeError(
            f"extra must hold only JSON-serializable values and tuples: {error}"
        ) from None
    # Write the lowest version that can represent the state, so that older releases can read it.
    version = "2" if state.keys() & {"groups", "tagged_extra"} else "1"
    checksum = crc32(text.encode())

    def add_to_checksum(block: bytes) -> None:
        nonlocal checksum
        checksum = crc32(block, checksum)

    def get_metadata() -> dict[str, str]:
        return {_VERSION_KEY: version, _STATE_KEY: text, _CRC_KEY: f"{checksum:08x}"}

    write_tensors(file, sources, get_metadata, add_to_checksum)


def read_snapshot(path: FilePath, with_optimizer: bool) -> Snapshot:
    """If `with_optimizer` is false, the moments are checksummed but not kept in memory."""
    json = import_lazily("json")
    with open_tensors(path, "a checkpoint") as file:
        _check_version(path, file.metadata.get(_VERSION_KEY))
        try:
            arrays = _read_verified_arrays(path, file, "" if with_optimizer else _PARAM_PREFIX)
            return _parse_snapshot(arrays, json.loads(file.metadata[_STATE_KEY]), with_optimizer)
        except CheckpointError:
            raise
        except KeyError as error:
            raise CheckpointError(f"{path} is damaged: it is missing {error}") from error
        except (AttributeError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise CheckpointError(f"{path} is damaged: {error}") from error


def _read_verified_arrays(path: FilePath, file: TensorReader, prefix: str) -> dict[str, Array]:
    """Return the arrays whose names start with `prefix`, after verifying the file's checksum."""
    arrays, checksum = {}, crc32(file.metadata[_STATE_KEY].encode())
    for name in file.names:
        if name.startswith(prefix):
            arrays[name] = file.read_array(name)
        for block in [arrays[name].data] if name in arrays else file.read_blocks(name):
            checksum = crc32(block, checksum)
    if f"{checksum:08x}" != file.metadata[_CRC_KEY]:
        raise CheckpointError(f"{path} is damaged: its contents do not match their checksum")
    return arrays


def _check_version(path: FilePath, version: str | None) -> None:
    if version is None:
        raise CheckpointError(
            f"{path} is a safetensors file, but not a backendops checkpoint; load_weights reads it"
        )
    if version not in _VERSIONS:
        raise CheckpointError(
            f"{path} has format version {version}, and this backendops reads up to version"
            f" {_VERSIONS[-1]}; upgrade backendops"
        )


def _parse_snapshot(
    arrays: dict[str, Array], state: dict[str, Any], with_optimizer: bool
) -> Snapshot:
    params = {
        key.removeprefix(_PARAM_PREFIX): x
        for key, x in arrays.items()
        if key.startswith(_PARAM_PREFIX)
    }
    moments = {
        name: Moments(
            arrays[_EXP_AVG_PREFIX + name],
            arrays[_EXP_AVG_SQ_PREFIX + name],
            check_integer("steps", steps, 0),
        )
        for name, steps in (state["steps"].items() if with_optimizer else ())
    }
    groups = {name: parse_group(spec) for name, spec in state.get("groups", {}).items()}
    dropout = [(seed, position) for seed, position in state["dropout"]]
    if not dropout:
        raise KeyError("dropout")
    for entry in dropout:
        DropoutGenerator().set_state(*entry)  # a temporary generator, to validate the ranges
    settings = state["adam"]
    if settings is not None:
        if settings["max_grad_norm"] == 0:  # in files of 0.1.0; the smallest float is equivalent
            settings["max_grad_norm"] = math.ulp(0)
        settings = AdamSettings(**settings)
    extra = _decode_tagged(state["tagged_extra"]) if "tagged_extra" in state else state["extra"]
    return Snapshot(params, settings, moments, groups, dropout, extra)


def _round_trips_through_json(value: Any) -> bool:
    """JSON would convert a tuple to a list, and any key to a string."""
    if isinstance(value, dict):
        return all(
            isinstance(key, str) and _round_trips_through_json(x) for key, x in value.items()
        )
    if isinstance(value, list):
        return all(map(_round_trips_through_json, value))
    return not isinstance(value, tuple)


def _encode_tagged(value: Any) -> Any:
    if isinstance(value, dict):
        return {"dict": [[_encode_tagged(key), _encode_tagged(x)] for key, x in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": _encode_tagged(list(value))}
    return [_encode_tagged(x) for x in value] if isinstance(value, list) else value


def _decode_tagged(value: Any) -> Any:
    if isinstance(value, dict):
        return (
            dict(_decode_tagged(value["dict"]))
            if "dict" in value
            else (*_decode_tagged(value["tuple"]),)
        )
    return [_decode_tagged(x) for x in value] if isinstance(value, list) else value
