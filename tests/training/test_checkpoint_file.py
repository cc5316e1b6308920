"""The format, as docs/training.md states it, and files that violate it."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from tests.training.run import Run, assert_matches_stored_run, get_state, to_host

safetensors = pytest.importorskip("safetensors")
save_file = pytest.importorskip("safetensors.numpy").save_file

# Never regenerate these files: they represent the checkpoints that users already have.
VERSION_1 = Path(__file__).with_name("version1.safetensors")
VERSION_2 = VERSION_1.with_stem("version2")


def make_version_1_model():
    params = {
        "weight": bo.Tensor(np.zeros((2, 3), np.float32), requires_grad=True),
        "bias": bo.Tensor(np.zeros(2), requires_grad=True),
    }
    return params, bo.Adam(params)


def read_file(path):
    with safetensors.safe_open(path, "np") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata()


def write_edited_file(path, edit):
    """Write an edited copy of the version 1 file, with a valid checksum."""
    arrays, metadata = read_file(VERSION_1)
    saved = json.loads(metadata["backendops.state"])
    edit(arrays, saved)
    text = json.dumps(saved)
    checksum = zlib.crc32(text.encode() + b"".join(arrays[key].tobytes() for key in sorted(arrays)))
    save_file(
        arrays, path, metadata | {"backendops.state": text, "backendops.crc32": f"{checksum:08x}"}
    )


def assert_rejected(path, message):
    params, optimizer = make_version_1_model()
    bo.seed(1)
    before = get_state(params, optimizer)
    with pytest.raises(bo.CheckpointError, match=message) as caught:
        bo.load_checkpoint(path, params, optimizer)
    assert str(path) in str(caught.value)
    assert get_state(params, optimizer) == before


@pytest.mark.usefixtures("backend")
def test_version_1_loads():
    """It holds one step from weight 0..5 with gradient 4, and from bias [1, -1] with none."""
    params, optimizer = make_version_1_model()
    assert bo.load_checkpoint(VERSION_1, params, optimizer) == {"step": 1}
    assert_allclose(params["weight"].numpy().ravel(), np.arange(6) * 0.95 - 0.5, rtol=1e-6)
    assert_array_equal(params["bias"].numpy(), [1, -1])
    assert optimizer.settings == bo.AdamSettings(0.5, (0.5, 0.75), 1e-8, 0.1, 100)
    weight, bias = optimizer.moments
    assert (weight.steps, bias.steps) == (1, 0)
    assert_array_equal(
        [to_host(weight.exp_avg), to_host(weight.exp_avg_sq)], [[[2] * 3] * 2, [[4] * 3] * 2]
    )
    ones = bo.get_backend().asarray(np.ones(64, np.float32))
    third_mask = bo.get_backend().dropout(ones, bo.DropoutMask(0.5, 2**63 + 7, 2))
    assert_array_equal(bo.dropout(ones, 0.5, training=True).numpy(), to_host(third_mask))


@pytest.mark.usefixtures("backend")
def test_version_2_loads():
    params, optimizer = make_version_1_model()
    extra = bo.load_checkpoint(VERSION_2, params | {"tied": params["weight"]}, optimizer)
    assert extra == {"step": 1, (0, "a"): [(1, 2.5), None]}
    assert get_state(params, optimizer)[-1] == (2**63 + 7, 2)
    assert_matches_stored_run(params["weight"], params["bias"], optimizer)


def test_version_1_with_a_max_grad_norm_of_0_loads_and_does_not_update():
    w = bo.Tensor([0.0, 0.0], requires_grad=True)
    optimizer = bo.Adam([w])
    bo.load_checkpoint(VERSION_1.with_stem("version1-zero-norm"), {"w": w}, optimizer)
    w.grad = [1.0, 1.0]
    optimizer.step()
    assert_array_equal(w.numpy(), [1, 2])


def test_groups_and_tuples_make_it_version_2(path):
    w = bo.Tensor([1.0])
    bo.save_checkpoint(path, {"w": w}, bo.Adam([{"params": [w], "eps": 2}]), extra={1: (2,)})
    metadata = read_file(path)[1]
    saved = json.loads(metadata["backendops.state"])
    assert metadata["backendops.version"] == "2"
    assert saved["groups"] == {"w": {"eps": 2}}
    assert saved["tagged_extra"] == {"dict": [[1, {"tuple": [2]}]]}


def test_version_1_is_written_when_it_suffices(path):
    params, optimizer = make_version_1_model()
    extra = bo.load_checkpoint(VERSION_1, params, optimizer)
    bo.save_checkpoint(path, params, optimizer, extra=extra)
    (arrays, metadata), (expected_arrays, expected_metadata) = read_file(path), read_file(VERSION_1)
    assert metadata == expected_metadata
    np.testing.assert_equal(arrays, expected_arrays)


def test_truncated_at_every_length(path):
    contents = VERSION_1.read_bytes()
    for length in range(len(contents)):
        path.write_bytes(contents[:length])
        assert_rejected(path, "truncated")


def test_any_changed_value_is_detected(path):
    contents = VERSION_1.read_bytes()
    header_end = 8 + int.from_bytes(contents[:8], "little")
    for offset in [contents.index(b"0.75") + 2, *range(header_end, len(contents))]:
        path.write_bytes(contents[:offset] + bytes([contents[offset] ^ 1]) + contents[offset + 1 :])
        assert_rejected(path, "checksum")


def test_other_files(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_rejected(path, "not a checkpoint")
    arrays, metadata = read_file(VERSION_1)
    save_file(arrays, path)
    assert_rejected(path, "a safetensors file, but not a backendops checkpoint")
    save_file(arrays, path, metadata | {"backendops.version": "3"})
    assert_rejected(path, "version 3.*upgrade")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda arrays, _: arrays.update({"adam.mean/bias": np.zeros(3)}),
            "Adam's state for 'bias'",
        ),
        (lambda arrays, _: arrays.pop("adam.square/bias"), "is missing 'adam.square/bias'"),
        (lambda _, saved: saved["steps"].update(bias=-1), "steps must be"),
        (lambda _, saved: saved["adam"].update(lr="fast"), "lr must be"),
        (lambda _, saved: saved["adam"].update(lr=10**400), "is damaged"),
        (lambda _, saved: saved.update(dropout=[]), "is missing 'dropout'"),
        (lambda _, saved: saved.update(dropout=[[1, -1]]), "position must be"),
    ],
)
def test_inconsistent_state(path, edit, message):
    write_edited_file(path, edit)
    assert_rejected(path, message)


def test_deeply_nested_state(path):
    text = "[" * 100_000
    metadata = {"state": text, "version": "2", "crc32": f"{zlib.crc32(text.encode()):08x}"}
    save_file({}, path, {f"backendops.{key}": value for key, value in metadata.items()})
    assert_rejected(path, "is damaged")


def test_a_missing_file_or_a_directory_is_an_os_error(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        Run().load(path)
    with pytest.raises(IsADirectoryError):
        Run().load(path.parent)
